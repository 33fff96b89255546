"""The CPU kernels of `statistics.py`."""

import numba
import numpy as np
from numpy.typing import NDArray

from nomac.runtime.jit import kernel


@kernel(fastmath=True, parallel=True)
def add_channels(x: NDArray[np.float32], sums: NDArray[np.float64], parts: int) -> None:
    """Update each channel's sum, sum of squares and largest magnitude, which are the rows of `sums`."""
    for part in numba.prange(parts):
        start, end = x.shape[1] * part // parts, x.shape[1] * (part + 1) // parts
        total, squares, largest = sums[0, start:end], sums[1, start:end], sums[2, start:end]
        for token in range(len(x)):
            row = x[token, start:end]
            for channel in range(len(row)):
                value = np.float64(row[channel])
                total[channel] += value
                squares[channel] += value * value
                largest[channel] = max(largest[channel], abs(value))


@kernel()
def add_magnitudes(bits: NDArray[np.uint32], counts: NDArray[np.int64]) -> int:
    """Count floats, given as their bits, by the top half of their magnitude. Returns the bits of the largest."""
    largest = 0
    for token in range(len(bits)):
        for word in bits[token]:
            magnitude = word & 0x7FFFFFFF
            counts[min(magnitude >> 16, len(counts) - 1)] += 1
            largest = max(largest, magnitude)
    return largest
