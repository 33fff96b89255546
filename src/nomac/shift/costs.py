"""What a converted model stores, and the multiplications that it still needs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nomac.network.batches import Batch
from nomac.network.matrix import converted_layers, geometry_of, is_matrix, weight_count
from nomac.shift.layer import ShiftLayer

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)


def stored_bytes(layers: Iterable[ShiftLayer]) -> Counter[str]:
    """Every byte of the layers' tensors, by its use. A tensor that layers share counts once."""
    counts: Counter[str] = Counter()
    seen = set()
    for layer in layers:
        sections = layer.format.sections(layer.preconditioner.width)
        counts.update(
            {use: size * len(layer.packed) for use, size in zip(("codes", "signs", "strides"), sections, strict=True)}
        )
        for name, tensor in layer.named_buffers():
            if name != "packed" and tensor.data_ptr() not in seen:
                seen.add(tensor.data_ptr())
                counts["preconditioner" if "." in name else "bias" if name == "bias" else "scales"] += tensor.nbytes
    return counts


def bits_per_weight(layers: Iterable[ShiftLayer]) -> float:
    layers = list(layers)
    return 8 * stored_bytes(layers).total() / weight_count(layers)


@contextmanager
def counting(model: nn.Module, batch: Batch | None, totals: dict[str, Any]) -> Iterator[None]:
    """Adds to `totals` the multiplications of the batch's run within, for each token if it is text, or each sample.

    With no batch, they are of one vector through each layer. Norms and activation functions are the same before and
    after, and are left out.
    """
    counts: Counter[str] = Counter()
    converted = set(converted_layers(model).values())

    def count(layer: Any, vectors: int) -> None:
        shape = geometry_of(layer)
        counts["original"] += vectors * shape.outputs * shape.width
        if layer not in converted:
            counts["float layers"] += vectors * shape.outputs * shape.width
            return
        # One for each input's step, and two for each output: the token's step and the row's.
        counts["scales"] += vectors * (shape.groups * layer.preconditioner.width + 2 * shape.outputs)
        if layer.grouped:
            counts["scales"] += vectors * layer.scales[..., : layer.format.bases].numel()
        counts["preconditioner"] += vectors * shape.groups * shape.width * layer.preconditioner.parts["scale"]

    def called(layer: nn.Module, args: tuple, output: Tensor) -> None:
        count(layer, output.numel() // geometry_of(layer).outputs)

    layers = [module for module in model.modules() if module in converted or is_matrix(module)]
    with ExitStack() as hooks:
        if batch is None:
            unit, units = "vector", 1
            for layer in layers:
                count(layer, 1)
        else:
            ids = batch.kwargs.get("input_ids")
            unit, units = ("sample", len(batch)) if ids is None else ("token", ids.numel())
            hooks.enter_context(_Attention(counts.update))
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(called))
        yield
    original = counts.pop("original") + counts["attention"]
    remaining = {use: total / units for use, total in counts.items() if total}
    totals["multiplications"] = {"per": unit, "original": original / units, "remaining": remaining}


class _Attention(TorchFunctionMode):
    """Counts the products between activations."""

    def __init__(self, add: Callable[[dict[str, int]], None]) -> None:
        super().__init__()
        self.add = add

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention and len(args) > 1:
            self.add({"attention": (args[0].numel() + result.numel()) * args[1].shape[-2]})
        elif func is F.multi_head_attention_forward:
            self.add({"attention": 2 * args[0].numel() * len(args[1])})
        elif func in _PRODUCTS and isinstance(args[1], Tensor):
            self.add({"attention": result.numel() * args[0].shape[-1]})
        return result
