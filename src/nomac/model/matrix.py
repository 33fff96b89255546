"""Any Linear, Conv1D or ConvNd seen as one matrix."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nomac.errors import NomacError
from nomac.model.views import WeightView
from nomac.numerics.patches import copy_out
from nomac.runtime import defaults
from nomac.runtime.device import choose_device

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYOUT_BYTES = 4  # of the digest in a layer's state dict
_SETTINGS = (int, float, str, tuple, type(None))


@dataclass(frozen=True)
class Window:
    """How a convolution slides. `padding` is in `F.pad`'s order."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    mode: str


@dataclass(frozen=True)
class Geometry:
    """How a layer's input becomes vectors for an [outputs, width] matrix, and the products its output.

    A grouped convolution's rows fall into `groups` equal runs, and each run has vectors of its own.
    """

    outputs: int
    width: int
    groups: int = 1
    window: Window | None = None

    def unfold(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The vectors, as [groups, tokens, width], and the shape that the tokens had."""
        if (window := self.window) is None:
            if x.shape[-1] != self.width:
                raise NomacError(f"A layer with {self.width} inputs was given shape {tuple(x.shape)}.")
            return x.reshape(1, -1, self.width), x.shape[:-1]
        axes = len(window.size)
        if x.shape[-axes - 1] * math.prod(window.size) != self.groups * self.width:
            raise NomacError(f"A convolution was given the wrong number of channels in {tuple(x.shape)}.")
        if any(window.padding):
            x = F.pad(x, window.padding, window.mode)
        channel = x.ndim - axes - 1
        for axis, (size, stride, gap) in enumerate(zip(window.size, window.stride, window.dilation, strict=True)):
            x = x.unfold(channel + 1 + axis, (size - 1) * gap + 1, stride)[..., ::gap]
        x = x.movedim(channel, -axes - 1)  # [batch, *positions, channels, *window]
        shape = x.shape[: -axes - 1]
        return copy_out(x, len(shape)).reshape(-1, self.groups, self.width).transpose(0, 1), shape

    def unfold_output(self, y: Tensor) -> Tensor:
        """The inverse of `fold`."""
        return (y if self.window is None else y.movedim(-len(self.window.size) - 1, -1)).reshape(-1, self.outputs)

    def fold(self, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        """[tokens, outputs] to the layer's output."""
        y = y.view(*shape, self.outputs)
        return y if self.window is None else y.movedim(-1, -len(self.window.size) - 1).contiguous()


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D, known by name so that plain models never import transformers."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_matrix(module: nn.Module) -> bool:
    """Whether the module is a linear layer or a convolution. A subclass may compute more than W x + b."""
    return isinstance(module, (nn.Linear, *CONVOLUTIONS)) or is_transposed(module)


def weight_of(module: nn.Module) -> Tensor:
    """The layer's weight as [outputs, width], in its own type. It is a view wherever it can be."""
    weight = module.weight
    assert isinstance(weight, Tensor)
    return weight.detach().T if is_transposed(module) else weight.detach().flatten(1)


def bias_of(module: nn.Module) -> Tensor | None:
    bias = module.bias
    return bias.detach().to(torch.float32, copy=True) if isinstance(bias, Tensor) else None


def geometry_of(module: nn.Module) -> Geometry:
    if isinstance(module, MatrixLayer):
        return module.geometry
    outputs, width = weight_of(module).shape
    if not isinstance(module, CONVOLUTIONS):
        return Geometry(outputs, width)
    padding = tuple(module._reversed_padding_repeated_twice)
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    window = Window(module.kernel_size, module.stride, module.dilation, padding, mode)
    return Geometry(outputs, width, module.groups, window)


class Unreadable:
    """The owner of a converted layer's `.weight`, which has a type and a shape but nothing to compute with."""

    def read(self, *args: Any) -> NoReturn:
        raise NomacError(
            "The model computes with a converted layer's weight instead of calling the layer. Convert it with data "
            "that takes this path, so that nomac finds such layers, or exclude the layer."
        )

    multiply = convolve = read


class MatrixLayer(nn.Module):
    """A converted layer. It is called as its source was; subclasses supply the product.

    Its tensors stay on the CPU. It computes where its input is, and keeps what it needs there until `rest`.
    """

    BORROWED: ClassVar[frozenset[str]] = frozenset()  # keys of the state dict that are the source layer's own

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.draw = 0  # A noisy layer counts its calls here, and each count has its own noise.
        self.before_use: Callable[[MatrixLayer], None] | None = None  # for a pager to make room
        # Parents read sizes and strides from their layers.
        for key, value in vars(source).items():
            if not key.startswith("_") and isinstance(value, _SETTINGS) and not hasattr(type(self), key):
                setattr(self, key, value)
        self.geometry, self.source_kind = geometry_of(source), getattr(source, "source_kind", type(source).__name__)
        weight = source.weight
        assert isinstance(weight, Tensor)
        self.weight = WeightView.whole(Unreadable(), weight.shape, weight.dtype, torch.device("cpu"))
        self._seen: list[tuple[nn.Module, str, Any, Any]] = []  # each watched buffer, with its address and version
        self._handle, self._description = _register(self), f"{type(self).__name__} {self.geometry}"

    def multiply(self, vectors: Tensor) -> Tensor:
        """[groups, tokens, width] to [tokens, outputs], bias included, in contiguous fp32."""
        raise NotImplementedError

    def effective(self) -> tuple[Tensor, Tensor]:
        """The float weight, as [outputs, width], and the bias that this layer stands for."""
        raise NotImplementedError

    def layout(self) -> dict[str, Any]:
        """What, with the source layer and the state dict, rebuilds this layer."""
        raise NotImplementedError

    def working_bytes(self) -> int:
        """The memory that running takes."""
        raise NotImplementedError

    def rest(self, rebuild: bool) -> None:
        """Free a GPU's memory. With `rebuild`, also what takes long to make again."""
        raise NotImplementedError

    def forget(self) -> None:
        """Drop all that was worked out from the layer's tensors."""

    def watched(self) -> list[tuple[nn.Module, str]]:
        """The buffers that `forget` must follow, each as its module and its name."""
        return [(module, name) for module in self.modules() for name in module._buffers]

    def follow_changes(self) -> None:
        """Call `forget` if a watched buffer was replaced or written to since the last time."""
        for module, name, tensor, stamp in self._seen:
            now: Any = module._buffers[name]
            if now is not tensor or (stamp and stamp != (now.data_ptr(), now._version)):
                self.forget()
                self._seen = []
                break
        if not self._seen:
            for module, name in self.watched():
                buffer = module._buffers[name]
                if buffer is None or buffer.is_inference():  # Inference tensors have no version.
                    self._seen.append((module, name, buffer, None))
                else:
                    self._seen.append((module, name, buffer, (buffer.data_ptr(), buffer._version)))

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            if input.requires_grad:
                return torch.compiler.disable(self.run_as_usual)(input)
            return torch.ops.nomac.layer(input, self._handle, self._description)
        return self.run_as_usual(input)

    def run_as_usual(self, input: Tensor) -> Tensor:
        """`compute`, whatever torch's defaults are, and with the tensors as they are now."""
        self.follow_changes()
        if defaults.are_usual():
            return self.compute(input)
        with defaults.usual_defaults():
            return self.compute(input)

    def compute(self, input: Tensor) -> Tensor:
        vectors, shape = self.geometry.unfold(input)
        return self.geometry.fold(self.multiply(vectors.float().contiguous()).to(input.dtype), shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `model.half()` changes the type that flows between layers. It must not round the chip's numbers.
        probe = fn(torch.empty(0, dtype=self.weight.dtype))
        if probe.device != self.weight.device:
            choose_device(probe.device)
            self.rest(rebuild=False)
        self.weight = WeightView.whole(Unreadable(), self.weight.shape, probe.dtype, probe.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The layout goes with the tensors, as another lattice's have the same shapes and another meaning."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}layout"] = self._layout_digest()

    def _layout_digest(self) -> Tensor:
        text = json.dumps(self.layout(), sort_keys=True)
        return torch.tensor(list(hashlib.sha256(text.encode()).digest()[:LAYOUT_BYTES]), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.pop(f"{prefix}layout", None)  # 0.2.1 wrote none.
        if saved is not None and not saved.cpu().equal(self._layout_digest()):
            raise NomacError(
                f"The tensors for layer {prefix[:-1]!r} were made for another layout than its own, {self.layout()}. "
                "Use nomac.save and nomac.load, and do not edit nomac.json."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = _register(self)


# torch.compile sees a layer as one operator, which finds the layer by its handle. Handles count up, so each run of
# a program has the same ones, and finds its graphs in torch's cache.
LAYERS: WeakValueDictionary[int, MatrixLayer] = WeakValueDictionary()
_HANDLES = itertools.count()
OPERATORS = torch.library.Library("nomac", "DEF")
# A CUDA graph would replay an analog layer's noise.
OPERATORS.define("layer(Tensor input, int handle, str geometry) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
OPERATORS.impl("layer", lambda input, handle, _: LAYERS[handle].run_as_usual(input), "CompositeExplicitAutograd")


@torch.library.register_fake("nomac::layer", lib=OPERATORS)
def _output_like(input: Tensor, handle: int, description: str) -> Tensor:
    """The description is there for torch's cache, to tell apart the layers that other runs gave this handle."""
    geometry = LAYERS[handle].geometry
    vectors, shape = geometry.unfold(input)
    return geometry.fold(input.new_empty(vectors.shape[1], geometry.outputs), shape)


def _register(layer: MatrixLayer) -> int:
    LAYERS[handle := next(_HANDLES)] = layer
    return handle


def converted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, MatrixLayer)}


def weight_count(layers: Iterable[MatrixLayer]) -> int:
    return sum(layer.geometry.outputs * layer.geometry.width for layer in layers)


def find_layer(model: nn.Module, name: str | None) -> tuple[str, Any]:
    """A converted layer by its name, or the first."""
    layers = converted_layers(model)
    if name is not None and name not in layers:
        raise NomacError(f"{name!r} is no converted layer. Their names look like: {', '.join(list(layers)[:3])}")
    name = next(iter(layers)) if name is None else name
    return name, layers[name]
