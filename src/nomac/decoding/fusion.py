"""A pass for torch.compile that takes Python out of the shift layers on a CPU.

Layers that read the same tensor, as q, k and v do, become one call of `nomac::packed`. The graph holds only the
layers' handles, so torch can cache it. One operator at its start looks up where their weights now lie.
"""

from collections import defaultdict
from functools import lru_cache
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from nomac.model.matrix import LAYERS, OPERATORS
from nomac.runtime.defaults import usual_defaults
from nomac.runtime.jit import source_digest
from nomac.runtime.threads import threads
from nomac.shift.kernels import operator, panels  # noqa: F401  Importing `operator` registers nomac::packed.
from nomac.shift.layer import ShiftLayer

_CPU = torch.device("cpu")


class FuseLayers(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        runs = _runs(graph)
        handles = " ".join(str(node.args[1]) for run in runs for node in run)
        plans, first = None, 0
        for run in runs:
            sizes = [node.meta["example_value"].shape[-1] for node in run]
            with graph.inserting_before(run[0]):
                plans = plans or graph.call_function(torch.ops.nomac.plans, (handles,))
                outputs = graph.call_function(_together, (run[0].args[0], plans, first, sizes))
                results = [graph.call_function(getitem, (outputs, index)) for index in range(len(run))]
            for node, result in zip(run, results, strict=True):
                node.replace_all_uses_with(result)
                graph.erase_node(node)
            first += len(run)

    def uuid(self) -> str:
        return source_digest(__name__)


def _runs(graph: fx.Graph) -> list[list[Any]]:
    """The calls of shift layers, gathered by their input unless the graph changes that in place."""
    readers = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=torch.ops.nomac.layer):
        x, handle, _ = node.args
        layer, example = LAYERS[handle], x.meta["example_value"]
        if isinstance(layer, ShiftLayer) and example.is_cpu and layer.takes_directly(example):
            readers[node if example.is_inference() or example._version else x].append(node)
    return list(readers.values())


def _together(x: Tensor, plans: Tensor, first: int, sizes: list[int]) -> list[Tensor]:
    tokens = x.numel() // x.shape[-1]
    out = x.new_empty(sum(sizes) * tokens)
    torch.ops.nomac.packed(x.contiguous(), out, plans, first, len(sizes), tokens, x.element_size(), threads())
    return [part.view(*x.shape[:-1], -1) for part in out.split([size * tokens for size in sizes])]


def _plans(handles: str) -> Tensor:
    threads()
    for handle in _numbers(handles):
        LAYERS[handle].follow_changes()
    return _records(handles, ShiftLayer.rests).clone()


@lru_cache(maxsize=16)
def _numbers(handles: str) -> list[int]:
    return [int(handle) for handle in handles.split()]


@lru_cache(maxsize=16)
def _records(handles: str, rests: int) -> Tensor:
    """They hold addresses, which stay good until some layer next rests."""
    layers: list[Any] = [LAYERS[handle] for handle in _numbers(handles)]
    with usual_defaults():
        return torch.frombuffer(bytearray().join(layer.kernel(_CPU).record for layer in layers), dtype=torch.uint8)


OPERATORS.define("plans(str handles) -> Tensor")
OPERATORS.impl("plans", _plans, "CompositeExplicitAutograd")


@torch.library.register_fake("nomac::plans", lib=OPERATORS)
def _plans_like(handles: str) -> Tensor:
    return torch.empty(len(handles.split()) * panels.RECORD.itemsize, dtype=torch.uint8)
