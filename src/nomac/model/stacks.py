"""Weights that a model multiplies by without calling a layer, such as a mixture's experts, turned into layers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nomac.errors import NomacError
from nomac.model.matrix import CONVOLUTIONS, MatrixLayer, Unreadable
from nomac.model.views import WeightView
from nomac.record import Convolution, Split


class Projection(nn.Linear):
    """A matrix that the source model did not hold as a layer. Its weight is a view of the model's parameter."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = nn.Parameter(weight.detach(), requires_grad=False)
        if bias is not None:
            self.bias = nn.Parameter(bias.detach(), requires_grad=False)
        self.eval()


def split_of(layout: Tensor, convolution: Convolution | None = None) -> Split | None:
    """How a parameter must be cut for `layout` to be one of its parts. None if no cut gives that."""
    if not layout.numel() or layout.storage_offset() % layout.numel():
        return None
    if layout.is_contiguous():
        return Split(shape=tuple(layout.shape), convolution=convolution)
    if convolution is None and layout.T.is_contiguous():
        return Split(shape=tuple(layout.shape), transposed=True)
    return None


class MatrixStack(nn.Module):
    """Takes a parameter's place, and holds its equal parts as the layers `0`, `1` and so on.

    The parent goes on using it as a tensor. Each product with one of the parts becomes a call of that layer.
    """

    def __init__(self, parameter: Tensor, split: Split) -> None:
        super().__init__()
        self._shape, self._split = parameter.shape, split
        stored = split.shape[::-1] if split.transposed else split.shape
        for index, part in enumerate(parameter.detach().reshape(-1, *stored)):
            if split.convolution:
                self.add_module(str(index), _convolution(part, split.convolution))
            else:
                self.add_module(str(index), Projection(part.T if split.transposed else part))
        self.eval()

    def multiply(self, layout: Tensor, x: Tensor) -> Tensor:
        return self._run(layout, x, None)

    def convolve(self, layout: Tensor, x: Tensor, convolution: Convolution) -> Tensor:
        return self._run(layout, x, convolution)

    def read(self, layout: Tensor) -> Tensor:
        layers: list[Any] = list(self.children())
        if any(isinstance(layer, MatrixLayer) for layer in layers):
            return Unreadable().read(layout)
        parts = [layer.weight.T if self._split.transposed else layer.weight for layer in layers]
        return torch.stack(parts).as_strided(layout.shape, layout.stride(), layout.storage_offset())

    def _run(self, layout: Tensor, x: Tensor, convolution: Convolution | None) -> Tensor:
        if split_of(layout, convolution) != self._split:
            raise NomacError("The model multiplies by another part of a converted weight than it did on the data.")
        layer: Any = self._modules[str(layout.storage_offset() // math.prod(self._split.shape))]
        if isinstance(layer, MatrixLayer) or x.dtype == layer.weight.dtype:
            return layer(x)
        # The parent had cast the weight to the input's type.
        return torch.func.functional_call(layer, {"weight": layer.weight.to(x.dtype)}, x)

    def _as_tensor(self) -> WeightView:
        first: Any = self._modules["0"]
        return WeightView.whole(self, self._shape, first.weight.dtype, first.weight.device)

    # The rest makes this module pass for a tensor.

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            return getattr(self._as_tensor(), name)
        return super().__getattr__(name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._as_tensor()[index]

    def __len__(self) -> int:
        return self._shape[0]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self._as_tensor() @ other

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_tensor().to(*args, **kwargs)

    def float(self) -> Any:
        return self._as_tensor().float()

    def type(self, dst_type: Any) -> Any:
        return self._as_tensor().type(dst_type)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._as_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def stack_in(module: nn.Module, name: str, split: Split) -> None:
    """Put a `MatrixStack` in the place of one of a module's own parameters."""
    parameter = module.get_parameter(name)
    delattr(module, name)
    module.add_module(name, MatrixStack(parameter, split))


def _convolution(weight: Tensor, convolution: Convolution) -> nn.Module:
    outputs, channels, *window = weight.shape
    kind: Any = CONVOLUTIONS[len(window) - 1]
    layer = kind(
        channels * convolution.groups,
        outputs,
        tuple(window),
        convolution.stride,
        "same" if convolution.same else 0,
        convolution.dilation,
        convolution.groups,
        bias=False,
        device="meta",
    )
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
