"""The preconditioner: y = W x becomes y = (W T^-1) T (x - m) + W m, with T = B^k diag(g).

m is the input's mean. The gains g even out the channels and carry random signs. B is one pass of butterflies
over a row of even width n:

    out[2i] = a[i] + a[i + n/2],    out[2i + 1] = a[i] - a[i + n/2].

With n = 2^k, k passes are the Walsh-Hadamard transform. For any other even n, floor(log2 n) passes are still
orthogonal, still only additions, and mix more than half the row into every output. That spreads the outliers
which are the main source of error on both targets.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nomac.numerics.butterflies import mix_columns, mix_rows, unmix_rows
from nomac.runtime.device import gpu_kernels
from nomac.runtime.threads import parallel


class Preconditioner(nn.Module):
    """T, from `inputs` channels to `width`, which is padded with zeros. Each of its parts may be absent."""

    gain: Tensor | None
    mean: Tensor | None

    def __init__(self, inputs: int, width: int, scale: bool, centre: bool, hadamard: bool) -> None:
        super().__init__()
        self.inputs, self.width = inputs, width
        self.passes = width.bit_length() - 1 if hadamard else 0
        # Any gains and any mean give an exact identity, so two bytes each are enough.
        self.register_buffer("gain", torch.ones(inputs, dtype=torch.bfloat16) if scale or hadamard else None)
        self.register_buffer("mean", torch.zeros(inputs, dtype=torch.bfloat16) if centre else None)
        self.parts = {"scale": scale, "centre": centre, "hadamard": hadamard}

    @classmethod
    def fit(
        cls, inputs: int, width: int, scale: Tensor | None, mean: Tensor | None, hadamard: bool, seed: int
    ) -> Preconditioner:
        """One that subtracts `mean` and divides by `scale`, in which infinity shuts a channel off."""
        self = cls(inputs, width, scale is not None, mean is not None, hadamard)
        gain = torch.ones(inputs) if scale is None else scale.min() / scale
        if hadamard:
            gain = gain * (torch.randint(2, (inputs,), generator=torch.Generator().manual_seed(seed)) * 2 - 1)
        if self.gain is not None:
            self.gain.copy_(gain)
        if self.mean is not None and mean is not None:
            self.mean.copy_(mean)
        return self

    def terms(self) -> tuple[Tensor, Tensor]:
        """m and g in fp32, with 0 and 1 for absent parts."""
        mean = torch.zeros(self.inputs) if self.mean is None else self.mean.float()
        return mean, torch.ones(self.inputs) if self.gain is None else self.gain.float()

    def forward(self, x: Tensor) -> Tensor:
        """T (x - m), along the last axis."""
        return _Apply.apply(x, self)

    def weights(self, weight: Tensor) -> Tensor:
        """W T^-1. B^k is 2^(k/2) times an orthogonal matrix, so its inverse is its transpose over 2^k."""
        return self._mix(weight, None, (2.0**-self.passes / self.terms()[1]).nan_to_num(0, 0, 0))

    def original_weights(self, weight: Tensor) -> Tensor:
        """W T: the inverse of `weights`."""
        rows = weight.reshape(-1, self.width).clone(memory_format=torch.contiguous_format)
        if rows.is_cpu:
            with parallel() as parts:
                unmix_rows(rows.numpy(), self.passes, parts)
        for _ in range(0 if rows.is_cpu else self.passes):
            rows = torch.cat([rows[:, 0::2] + rows[:, 1::2], rows[:, 0::2] - rows[:, 1::2]], 1)
        return (rows[:, : self.inputs] * self.terms()[1].to(rows.device)).view(*weight.shape[:-1], self.inputs)

    def gram(self, gram: Tensor) -> Tensor:
        """T G T^T. It may overwrite G, as new memory of that size costs more than the mixing."""
        gain, padding = self.terms()[1], (0, self.width - self.inputs)
        if not gram.is_cpu:
            return self._mix(self._mix(gram, None, gain).T, None, gain)
        gram, gain = F.pad(gram, padding * 2) if any(padding) else gram.contiguous(), F.pad(gain, padding)
        with parallel() as parts:
            mix_rows(gram.numpy(), np.zeros(self.width, np.float32), gain.numpy(), self.passes, gram.numpy(), parts)
            mix_columns(gram.numpy(), gain.numpy(), self.passes, parts)
        return gram

    def _mix(self, x: Tensor, mean: Tensor | None, gain: Tensor) -> Tensor:
        mean = torch.zeros(self.inputs) if mean is None else mean
        rows = x.detach().reshape(-1, self.inputs).contiguous()
        if rows.is_cpu:
            out = torch.empty(len(rows), self.width)
            with parallel() as parts:
                mix_rows(rows.numpy(), mean.numpy(), gain.numpy(), self.passes, out.numpy(), parts)
        else:
            terms = torch.stack([mean, gain]).to(rows.device, non_blocking=True)
            out = gpu_kernels("numerics.gpu").mix(rows, terms, self.width, self.passes)
        return out.view(*x.shape[:-1], self.width)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, preconditioner: Preconditioner) -> Tensor:
        ctx.preconditioner = preconditioner
        return preconditioner._mix(x, *preconditioner.terms())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.preconditioner.original_weights(gradient), None


def balanced_scale(power: Tensor, columns: Tensor, exponents: tuple[float, float] = (0.25, 0.25)) -> Tensor:
    """E[x^2]^a / (mean W^2)^b for each channel, given those two means.

    At a = b = 1/4 it minimises |W S|^2 |S^-1 x|^2, to which noise on either factor is proportional. The floors
    keep a quiet channel or a weak column from getting an extreme scale. An all-zero column is shut off.
    """
    scale = floored(power) ** exponents[0] / floored(columns) ** exponents[1]
    return scale.masked_fill(columns == 0, torch.inf) if columns.any() else scale


def floored(power: Tensor) -> Tensor:
    return power + (1e-2 * power.median() + 1e-4 * power.mean() + 1e-20)
