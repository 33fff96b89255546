"""The CPU kernels of the preconditioner. `precondition.py` defines T, B, the mean m and the gains."""

import numba
import numpy as np

from nomac.numerics.simd import LANES, Floats, load, store
from nomac.runtime.jit import kernel


@kernel(fastmath=True, nogil=True)
def mix_row(x: Floats, mean: Floats, gain: Floats, passes: int, row: Floats, spare: Floats) -> Floats:
    """T (x - m). The result is in `row` or in `spare`, whichever is returned."""
    row[len(x) :] = 0
    for i in range(len(x)):
        row[i] = (x[i] - mean[i]) * gain[i]
    for _ in range(passes // 2):
        _butterflies(row, spare)
        _butterflies(spare, row)
    if passes % 2:
        _butterflies(row, spare)
        return spare
    return row


@kernel()
def _butterflies(row: Floats, out: Floats) -> None:
    half = np.uint64(len(row) // 2)
    for i in range(half):
        a, b = row[i], row[half + i]
        out[i + i], out[i + i + np.uint64(1)] = a + b, a - b


@kernel(parallel=True)
def mix_rows(x: Floats, mean: Floats, gain: Floats, passes: int, out: Floats, parts: int) -> None:
    for part in numba.prange(parts):
        scratch = np.empty((2, out.shape[1]), np.float32)
        for token in range(len(x) * part // parts, len(x) * (part + 1) // parts):
            _copy(mix_row(x[token], mean, gain, passes, scratch[0], scratch[1]), out[token])


@kernel(parallel=True)
def mix_columns(x: Floats, gain: Floats, passes: int, parts: int) -> None:
    """Multiply by T from the left, in place."""
    for part in numba.prange(parts):
        scratch = np.empty((2, len(x), LANES), np.float32)
        for start in range(part * LANES, x.shape[1], parts * LANES):
            _mix_band(x, start, gain, passes, scratch[0], scratch[1])


@kernel()
def _mix_band(x: Floats, start: int, gain: Floats, passes: int, band: Floats, spare: Floats) -> None:
    for i in range(len(x)):
        store(band, i, 0, load(x, i, start) * gain[i])
    for _ in range(passes):
        for i in range(len(x) // 2):
            a, b = load(band, i, 0), load(band, len(x) // 2 + i, 0)
            store(spare, 2 * i, 0, a + b)
            store(spare, 2 * i + 1, 0, a - b)
        band, spare = spare, band
    for i in range(len(x)):
        store(x, i, start, load(band, i, 0))


@kernel(parallel=True, fastmath=True)
def unmix_rows(rows: Floats, passes: int, parts: int) -> None:
    """Multiply each row by B^k from the right, in place."""
    half = rows.shape[1] // 2
    for part in numba.prange(parts):
        spare = np.empty(2 * half, np.float32)
        upper = spare[half:]
        for token in range(len(rows) * part // parts, len(rows) * (part + 1) // parts):
            row = rows[token]
            for _ in range(passes):
                for i in range(half):
                    a, b = row[2 * i], row[2 * i + 1]
                    spare[i], upper[i] = a + b, a - b
                _copy(spare, row)


@kernel(inline="always")
def _copy(source: Floats, target: Floats) -> None:
    # Numba's slice assignment is not vectorised.
    for i in range(len(source)):
        target[i] = source[i]
