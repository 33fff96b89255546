"""A tensor that stands in for a weight whose numbers are elsewhere, or gone.

Models do more with a layer than call it. They ask its weight for its type and shape, slice a stack of experts,
and multiply by the slice. A `WeightView` answers those questions and follows those slices. It hands each matrix
product to its `Owner`, which can run a converted layer. Any other use needs the numbers, which the owner may refuse.
"""

import copy
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import redispatch_function
from torch.utils._pytree import tree_leaves, tree_map_only

from nomac.record import Convolution

aten = torch.ops.aten


class Owner(Protocol):
    """A `layout` is a meta tensor. Its shape, strides and offset say which part of the contiguous weight is meant."""

    def multiply(self, layout: Tensor, x: Tensor) -> Tensor:
        """x W^T, for a layout of [outputs, inputs]."""

    def convolve(self, layout: Tensor, x: Tensor, convolution: Convolution) -> Tensor:
        """A convolution with no bias."""

    def read(self, layout: Tensor) -> Tensor:
        """The numbers."""


class WeightView(Tensor):
    owner: Owner
    place: Tensor  # the layout

    @staticmethod
    def __new__(cls, owner: Owner, layout: Tensor, dtype: torch.dtype, device: torch.device) -> WeightView:
        with torch.inference_mode(False):  # A view of a normal tensor must be a normal tensor.
            self = Tensor._make_wrapper_subclass(
                cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=dtype, device=device
            )
        self.owner, self.place = owner, layout
        return self

    @classmethod
    def whole(cls, owner: Owner, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> WeightView:
        return cls(owner, torch.empty(tuple(shape), device="meta"), dtype, device)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return WeightView, (self.owner, self.place, self.dtype, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightView:
        return WeightView(copy.deepcopy(self.owner, memo), self.place, self.dtype, self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a converted weight of shape {tuple(self.shape)} and type {self.dtype}>"

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        """Products are caught here, above autograd, so that the owner's layer supplies the gradient."""
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            return redispatch_function(func, types, args, kwargs)  # Its products are inside.
        if func in _PRODUCTS and "out" not in kwargs:
            result = _PRODUCTS[func](*args, **kwargs)
            if result is not None:
                return result
        if func in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
            return func(args[0].owner.read(args[0].place), *args[1:], **kwargs)
        if func is Tensor.__getitem__ and isinstance(args[1], Tensor) and not args[1].ndim:
            args = (args[0], args[1].item())  # An expert's number, which a view can follow.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Everything else arrives here, as one of torch's few basic operators."""
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if args and isinstance(args[0], cls):
                result = args[0]._without_numbers(func, args[1:], kwargs)
                if result is not None:
                    return result
            others = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and not isinstance(leaf, cls)]

            def numbers(view: WeightView) -> Tensor:
                device = next((other.device for other in others if other.ndim), view.device)
                return view.owner.read(view.place).to(device, view.dtype, copy=func._schema.is_mutable)

            args, kwargs = tree_map_only(cls, numbers, (args, kwargs))
            return func(*args, **kwargs)

    def _without_numbers(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a view, a cast or a factory such as `new_zeros`. None for any other operator."""
        operator = func.overloadpacket
        if operator is aten.to:  # In inference mode this arrives whole.
            return func.decompose(self, *args, **kwargs)
        if operator is aten._to_copy or (operator is aten.clone and self.place.is_contiguous()):
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            return WeightView(self.owner, self.place, dtype, device) if dtype.is_floating_point else None
        if func.is_view and func is not aten.view.dtype:
            layouts = func(self.place, *args, **kwargs)
            if all(layout.untyped_storage() is self.place.untyped_storage() for layout in tree_leaves(layouts)):
                return tree_map_only(
                    Tensor, lambda part: WeightView(self.owner, part, self.dtype, self.device), layouts
                )
        if operator.__name__.startswith("new_") or operator.__name__.endswith("_like"):
            blank = torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)
            return func(blank, *args, **kwargs)
        return None


# Each function below takes the arguments of one of torch's products. It returns None unless they multiply
# activations by a weight.


def _only_weight(weight: Any, x: Any) -> bool:
    return isinstance(weight, WeightView) and not isinstance(x, WeightView)


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    if not _only_weight(weight, input) or weight.ndim != 2:
        return None
    product = weight.owner.multiply(weight.place, input)
    return product if bias is None else product + bias


def _matmul(input: Any, other: Any) -> Tensor | None:
    if _only_weight(other, input) and other.ndim == 2:
        return other.owner.multiply(other.place.T, input)
    if _only_weight(input, other) and input.ndim == 2:
        if other.ndim == 1:
            return input.owner.multiply(input.place, other)
        return input.owner.multiply(input.place, other.mT).mT.contiguous()
    if input.ndim == other.ndim == 3 and len(input) == len(other):
        return _einsum("bij,bjk->bik", input, other)
    return None


def _addmm(input: Tensor, first: Any, second: Any, *, beta: float = 1, alpha: float = 1) -> Tensor | None:
    product = _matmul(first, second) if beta == alpha == 1 else None
    return None if product is None else product + input


def _einsum(equation: Any, *operands: Any) -> Tensor | None:
    if len(operands) != 2 or not isinstance(equation, str) or "->" not in equation:
        return None
    terms, output = equation.replace(" ", "").split("->")
    x, weight = operands
    x_axes, weight_axes = terms.split(",")
    if isinstance(x, WeightView):
        x, weight, x_axes, weight_axes = weight, x, weight_axes, x_axes
    if not _only_weight(weight, x) or "..." in weight_axes:
        return None
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    elided = unused[: x.ndim - len(x_axes.replace("...", ""))]
    return _contract(x, x_axes.replace("...", elided), weight, weight_axes, output.replace("...", elided))


def _contract(x: Tensor, x_axes: str, weight: WeightView, weight_axes: str, output_axes: str) -> Tensor | None:
    """An einsum as one matrix product for each index of the axes that both operands and the output have."""
    stacked = [axis for axis in weight_axes if axis in x_axes and axis in output_axes]
    inputs = [axis for axis in weight_axes if axis in x_axes and axis not in output_axes]
    outputs = [axis for axis in weight_axes if axis not in x_axes]
    tokens = [axis for axis in x_axes if axis not in weight_axes]
    result_axes = stacked + tokens + outputs
    if not (inputs and outputs) or sorted(result_axes) != sorted(output_axes):
        return None
    sizes = dict(zip(x_axes + weight_axes, x.shape + weight.shape, strict=True))
    count, width = math.prod(sizes[axis] for axis in stacked), math.prod(sizes[axis] for axis in inputs)
    try:
        matrices = weight.place.permute([weight_axes.index(axis) for axis in stacked + outputs + inputs])
        matrices = matrices.view(count, -1, width)
        vectors = x.permute([x_axes.index(axis) for axis in stacked + tokens + inputs])
        vectors = vectors.reshape(count, *(sizes[axis] for axis in tokens), width)
    except RuntimeError:  # An axis repeats or broadcasts, or the weight's axes do not lie as a matrix's.
        return None
    products = torch.stack([weight.owner.multiply(*pair) for pair in zip(matrices, vectors, strict=True)])
    products = products.view([sizes[axis] for axis in result_axes])
    return products.permute([result_axes.index(axis) for axis in output_axes])


def _convolution(
    input: Tensor,
    weight: Any,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not _only_weight(weight, input):
        return None
    axes = weight.ndim - 2

    def for_each_axis(value: Any) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * axes if len(values) == 1 else values

    # The padding is done here, as a causal convolution pads a prompt but not a decoding step.
    if not isinstance(padding, str):
        input = F.pad(input, [size for size in reversed(for_each_axis(padding)) for _ in range(2)])
    convolution = Convolution(
        stride=for_each_axis(stride), dilation=for_each_axis(dilation), groups=groups, same=padding == "same"
    )
    product = weight.owner.convolve(weight.place, input, convolution)
    return product if bias is None else product + bias.view(-1, *[1] * axes)


_PRODUCTS: dict[Callable, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    torch.einsum: _einsum,
    Tensor.__rmatmul__: lambda second, first: _matmul(first, second),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([torch.mm, Tensor.mm, torch.bmm, Tensor.bmm], _matmul),
    **dict.fromkeys([torch.addmm, Tensor.addmm, torch.baddbmm, Tensor.baddbmm], _addmm),
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _convolution),
}
