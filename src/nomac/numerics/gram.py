"""Sums of x x^T, of which only the lower triangle is computed, a panel of rows at a time."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nomac.numerics.matmul import product
from nomac.numerics.simd import Floats
from nomac.runtime.jit import kernel
from nomac.runtime.threads import parallel

PANEL = 256
# With these instructions, torch multiplies bytes four times as fast as fp32.
_BYTES = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_vnni", False)
_LEAST_WIDTH, _TOKENS = 512, 1024


def add_products(gram: Tensor, x: Tensor, origin: Tensor) -> Tensor:
    """Add d^T d with d = x - origin, for contiguous fp32 [tokens, width].

    Returns the sum of the rows of d as it was rounded. With the exact mean, the covariance could come out indefinite.
    """
    starts = range(0, len(gram), PANEL)
    if not (_BYTES and x.is_cpu and len(gram) >= _LEAST_WIDTH):
        channels = torch.sub(x.T, origin[:, None], out=x.new_empty(x.T.shape))
        for start in starts:
            gram[start : start + PANEL, : start + PANEL] += product(
                channels[start : start + PANEL], channels[: start + PANEL]
            )
        return channels.sum(1)
    # Each channel is rounded to a byte. Of 1024 values the largest is at most 32 times their RMS, so that adds at
    # most 0.5 % to the channel's power, and usually 0.05 %. The solvers damp by 1 %.
    total, room = torch.zeros_like(origin), torch.empty(PANEL * len(gram), dtype=torch.int32)
    for part in x.split(_TOKENS):
        rounded, steps = torch.empty(part.shape, dtype=torch.int8), np.empty(len(gram), np.float32)
        with parallel() as parts:
            _round(part.numpy(), origin.numpy(), rounded.numpy(), steps, total.numpy(), parts)
        for start in starts:
            rows, columns = rounded[:, start : start + PANEL].T, rounded[:, : start + PANEL]
            sums = torch._int_mm(rows, columns, out=room[: len(rows) * columns.shape[1]].view(len(rows), -1))
            with parallel():
                _add_scaled(sums.numpy(), steps, start, gram.numpy())
    return total


@kernel(parallel=True)
def _round(x: Floats, origin: Floats, out: NDArray[np.int8], steps: Floats, total: Floats, parts: int) -> None:
    for part in numba.prange(parts):
        start, end = x.shape[1] * part // parts, x.shape[1] * (part + 1) // parts
        _round_channels(x, start, origin[start:end], out, steps[start:end], total[start:end])


@kernel(fastmath={"nnan", "nsz"})
def _round_channels(x: Floats, start: int, origin: Floats, out: NDArray[np.int8], steps: Floats, total: Floats) -> None:
    largest, sums = np.full(len(origin), 1e-28, np.float32), np.zeros(len(origin), np.int32)
    for token in range(len(x)):
        row = x[token, start:]
        for channel in range(len(origin)):
            largest[channel] = max(largest[channel], abs(row[channel] - origin[channel]))
    steps[:] = largest / np.float32(127)
    inverse = np.float32(1) / steps
    for token in range(len(x)):
        row, rounded = x[token, start:], out[token, start:]
        for channel in range(len(origin)):
            rounded[channel] = value = np.int32(np.rint((row[channel] - origin[channel]) * inverse[channel]))
            sums[channel] += value
    total += sums * steps


@kernel(parallel=True)
def _add_scaled(sums: NDArray[np.int32], steps: Floats, start: int, gram: Floats) -> None:
    for row in numba.prange(len(sums)):
        target, step = gram[start + row], steps[start + row]
        for column in range(sums.shape[1]):
            target[column] += np.float32(sums[row, column]) * step * steps[column]
