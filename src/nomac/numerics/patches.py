"""A convolution's overlapping windows, copied out as vectors."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nomac.runtime.jit import kernel
from nomac.runtime.threads import parallel


def copy_out(windows: Tensor, leading: int) -> Tensor:
    """A strided view as a matrix whose rows are its `leading` axes. torch is slow where the last axis is short."""
    rows = windows.shape[:leading].numel()
    plain = type(windows) is Tensor and windows.is_cpu and windows.dtype == torch.float32 and not windows.requires_grad
    if not (plain and windows.numel()):
        return windows.reshape(rows, windows.shape[leading:].numel())

    def offsets(axes: range) -> NDArray[np.uint64]:
        return sum(np.ix_(*(np.arange(windows.shape[k]) * windows.stride(k) for k in axes))).ravel().astype(np.uint64)  # type: ignore[union-attr]

    starts, within = offsets(range(leading)), offsets(range(leading, windows.ndim))
    out = windows.new_empty(rows, len(within))
    with parallel():
        _gather(windows.as_strided([int(starts[-1] + within[-1]) + 1], [1]).numpy(), starts, within, out.numpy())
    return out


@kernel(parallel=True)
def _gather(memory: NDArray, starts: NDArray, within: NDArray, out: NDArray) -> None:
    for row in numba.prange(len(starts)):
        for k in range(len(within)):
            out[row, k] = memory[starts[row] + within[k]]
