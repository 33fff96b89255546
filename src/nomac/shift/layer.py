"""A layer that holds packed ORP weights and runs on the integer kernel."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nomac.model.matrix import MatrixLayer, bias_of, weight_of
from nomac.numerics.precondition import Preconditioner
from nomac.runtime.defaults import usual_defaults
from nomac.runtime.device import gpu_kernels
from nomac.shift.format import GROUP, Format, PackedMatrix, activation_limit, padded_width
from nomac.shift.kernels import Inputs, cpu

_KERNEL_TYPES = (torch.float32, torch.bfloat16)
_CACHED = 2**22  # values


class ShiftLayer(MatrixLayer):
    """y = (token's step) (row's step) accumulate(round(T (x - m) / token's step)) + bias."""

    rests: ClassVar[int] = 0  # how often any layer has dropped its kernels

    packed: Tensor
    scales: Tensor
    steps: Tensor
    bias: Tensor | None  # with the weights' product with m, if the inputs are centred
    input_step: Tensor | None  # the static scale, if there is one

    def __init__(
        self,
        source: nn.Module,
        matrix: PackedMatrix,
        preconditioner: Preconditioner,
        act_bits: int,
        clip: float = 1.0,
    ) -> None:
        super().__init__(source)
        self.format, self.act_bits, self.clip = matrix.format, act_bits, clip
        self.preconditioner = preconditioner
        self.register_buffer("packed", torch.from_numpy(matrix.packed))
        self.register_buffer("scales", torch.from_numpy(matrix.scales))
        self.register_buffer("steps", torch.from_numpy(matrix.steps).bfloat16())
        self.register_buffer("bias", bias_of(source))
        self.register_buffer("input_step", None)
        self._kernels: dict[torch.device, Any] = {}

    @classmethod
    def empty(cls, source: nn.Module, layout: dict[str, Any]) -> ShiftLayer:
        """A layer of the right shapes, for a state dict to fill."""
        rows, width = weight_of(source).shape
        format, padded = Format(layout["lattice"], layout["bases"]), padded_width(width)
        packed = np.empty((rows, sum(format.sections(padded))), np.uint8)
        scales = np.empty((rows, -(-padded // GROUP), 2) if layout["grouped"] else (1, 1, 2), np.int8)
        matrix = PackedMatrix(format, padded, packed, scales, np.zeros(rows, np.float32))
        preconditioner = Preconditioner(width, padded, **layout["preconditioner"])
        self = cls(source, matrix, preconditioner, layout["act_bits"], layout["clip"])
        self.bias = torch.empty(rows) if layout["bias"] else None
        self.input_step = torch.empty(()) if layout["static"] else None
        return self

    def layout(self) -> dict[str, Any]:
        return {
            "lattice": self.format.lattice,
            "bases": self.format.bases,
            "grouped": self.grouped,
            "preconditioner": self.preconditioner.parts,
            "act_bits": self.act_bits,
            "static": self.input_step is not None,
            "clip": self.clip,
            "bias": self.bias is not None,
        }

    @property
    def grouped(self) -> bool:
        return not self.matrix.shares_scales

    @property
    def matrix(self) -> PackedMatrix:
        arrays = (self.packed.numpy(), self.scales.numpy(), self.steps.float().numpy())
        return PackedMatrix(self.format, self.preconditioner.width, *arrays)

    def integers(self, x: Tensor) -> NDArray[np.int64]:
        """What the datapath is given for an input of the layer, as [vectors, padded width]."""
        vectors = self.geometry.unfold(x.detach().cpu())[0].float().contiguous()
        return self.kernel(vectors.device).integers(vectors)

    def random_integers(self, count: int) -> NDArray[np.int64]:
        """Seeded test vectors that span the activations' range."""
        limit = activation_limit(self.act_bits)
        return np.random.default_rng(0).integers(-limit, limit + 1, (count, self.preconditioner.width))

    def compute(self, input: Tensor) -> Tensor:
        if self.takes_directly(input) and not input.requires_grad:
            return self.kernel(input.device)(input.contiguous(), 1, input.shape[:-1])
        window, compute = self.geometry.window, super().compute
        if window and input.is_cpu and input.ndim == len(window.size) + 2 and input.numel():
            # A few samples at a time, so that their windows stay in the cache.
            samples = _CACHED * math.prod(window.stride) // (input[0].numel() * math.prod(window.size))
            if samples < len(input):
                return torch.cat([compute(part) for part in input.split(max(1, samples))])
        return compute(input)

    def takes_directly(self, input: Tensor) -> bool:
        """Decoding is bound by the Python around each product, so plain vectors go straight to the kernel."""
        return self.geometry.window is None and input.dtype in _KERNEL_TYPES and input.shape[-1] == self.geometry.width

    def multiply(self, vectors: Tensor) -> Tensor:
        return _StraightThrough.apply(vectors, self)

    def effective(self) -> tuple[Tensor, Tensor]:
        weight = self.preconditioner.original_weights(torch.from_numpy(self.matrix.dequantize()))
        return weight, self._offset() - weight @ self.preconditioner.terms()[0]

    def extra_repr(self) -> str:
        shape = f"{self.geometry.width} -> {self.geometry.outputs}"
        return f"{shape}, lattice={self.format.lattice}, bases={self.format.bases}, act_bits={self.act_bits}"

    def working_bytes(self) -> int:
        return self.packed.nbytes

    def rest(self, rebuild: bool = True) -> None:
        self._kernels = {}
        ShiftLayer.rests += 1

    def forget(self) -> None:
        self.rest()

    def _offset(self) -> Tensor:
        return torch.zeros(len(self.steps)) if self.bias is None else self.bias

    def kernel(self, device: torch.device) -> Any:
        if self.before_use:
            self.before_use(self)
        if (kernel := self._kernels.get(device)) is None:
            step = 0.0 if self.input_step is None else self.input_step.item()
            limit, transform = activation_limit(self.act_bits), self.preconditioner
            arguments = (
                self.matrix,
                Inputs(*transform.terms(), transform.passes, limit, step, self.clip),
                self._offset(),
            )
            on_cpu = device.type == "cpu"
            kernel = cpu.Kernel(*arguments) if on_cpu else gpu_kernels("shift.kernels.gpu").Kernel(*arguments, device)
            self._kernels[device] = kernel
        return kernel

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.rest()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # A copy must read its own buffers, not the addresses of ours.
        return super().__getstate__() | {"_kernels": {}}


class _StraightThrough(torch.autograd.Function):
    """The integer product, with the gradient that it would have if the activations were not rounded."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, layer: ShiftLayer) -> Tensor:
        ctx.layer = layer
        return layer.kernel(vectors.device)(vectors.detach(), len(vectors), vectors.shape[1:2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        groups, width = ctx.layer.geometry.groups, ctx.layer.geometry.width
        with usual_defaults():
            weights = ctx.layer.effective()[0].to(gradient.device).reshape(groups, -1, width)
            return gradient.unflatten(1, (groups, -1)).transpose(0, 1) @ weights, None
