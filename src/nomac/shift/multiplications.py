"""The multiplications that a converted model still needs.

Norms and activation functions are the same before and after, and are left out.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nomac.data.batches import Batch
from nomac.model.matrix import converted_layers, geometry_of, is_matrix
from nomac.runtime.operators import OperatorMode
from nomac.runtime.trees import tensors_in
from nomac.shift.layer import ShiftLayer

aten = torch.ops.aten


def of_one_vector(model: nn.Module) -> dict[str, Any]:
    """With no data to run, the count is of one vector through each layer."""
    counts: Counter[str] = Counter()
    for module in model.modules():
        if isinstance(module, ShiftLayer):
            counts.update(_of_shift_layer(module, 1))
        elif is_matrix(module) and isinstance(module.weight, Tensor):
            counts["float layers"] += geometry_of(module).outputs * geometry_of(module).width
    return _totals(counts, "vector", 1)


@contextmanager
def counting(model: nn.Module, batch: Batch, totals: dict[str, Any]) -> Iterator[None]:
    """Puts into `totals` the multiplications of the batch's run within: for each token of text, or else each sample."""
    counter = _Counter()

    def converted(layer: Any, args: tuple, output: Tensor) -> None:
        counter.counts.update(_of_shift_layer(layer, output.numel() // layer.geometry.outputs))

    def enter(module: nn.Module, args: tuple) -> None:
        counter.running.append(module)

    def leave(module: nn.Module, args: tuple, output: Any) -> None:
        counter.running.pop()
        if isinstance(module, nn.RNNBase):
            steps = tensors_in(output)[0].shape[:-1].numel()
            counter.counts["float layers"] += steps * sum(p.numel() for p in module.parameters() if p.ndim == 2)

    with ExitStack() as hooks, counter:
        for layer in converted_layers(model).values():
            hooks.enter_context(layer.register_forward_hook(converted, prepend=True))
        for module in model.modules():
            if is_matrix(module) or any(p.squeeze().ndim > 1 for p in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave, prepend=True))
        yield
    tokens = batch.kwargs.get("input_ids")
    if tokens is not None:
        totals["multiplications"] = _totals(counter.counts, "token", tokens.numel())
    elif batch.divisible:
        totals["multiplications"] = _totals(counter.counts, "sample", len(batch))
    else:
        totals["multiplications"] = _totals(counter.counts, "batch", 1)


def _of_shift_layer(layer: ShiftLayer, vectors: int) -> dict[str, int]:
    shape = layer.geometry
    # One for each input's step, and two for each output: the token's step and the row's.
    scales = shape.groups * layer.preconditioner.width + 2 * shape.outputs
    if layer.grouped:
        scales += layer.scales[..., : layer.format.bases].numel()
    return {
        "replaced": vectors * shape.outputs * shape.width,
        "scales": vectors * scales,
        "preconditioner": vectors * shape.groups * shape.width * layer.preconditioner.parts["scale"],
    }


def _totals(counts: Counter[str], unit: str, units: int) -> dict[str, Any]:
    original = counts["replaced"] + counts["float layers"] + counts["attention"]
    remaining = {use: total / units for use, total in counts.items() if total and use != "replaced"}
    return {"per": unit, "original": original / units, "remaining": remaining}


class _Counter(OperatorMode):
    """Counts the float products. Those outside any module that holds a matrix are between activations."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.running: list[nn.Module] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (self.running and isinstance(self.running[-1], nn.RNNBase)):  # Its fused operators are counted whole.
            self.counts["float layers" if self.running else "attention"] += _of_operator(func, args, result)
        return result


def _of_operator(func: Any, args: tuple, result: Any) -> int:
    operator = func.overloadpacket
    if operator in (aten.mm, aten.bmm, aten.mv, aten.dot) or operator.__name__ == "_linear_pointwise":
        return result.numel() * args[0].shape[-1]
    if operator in (aten.addmm, aten.baddbmm, aten.addmv):
        return result.numel() * args[1].shape[-1]
    if operator is aten.convolution:
        transposed = args[6]
        return (args[0] if transposed else result).numel() * math.prod(args[1].shape[1:])
    if operator is aten._trilinear:
        return result.numel() * math.prod(args[1].shape[1:])
    if operator.__name__.startswith("_scaled_dot_product"):
        query, key, value = args[:3]
        return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    return 0
