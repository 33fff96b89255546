"""The elementwise work on either side of a tile's matrix product, one compiled pass each, and its gradients.

Arrays are [tokens, rows] or [tokens, columns]. An empty one is an output that nobody wants.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from nomac.analog.noise import normal
from nomac.network.precondition import Floats
from nomac.network.simd import LANES, Lanes, full, load, magnitude, rint, sqrt, store, where

_BAND = 16  # tokens whose gradients are summed by one task


class Readout(NamedTuple):
    """A tile's constants from the bit lines on. All but the last three are in output units."""

    output_variance: float
    rounding_variance: float  # stands in for the ADC's rounding while ranges are searched
    bound: float
    step: float  # 0 for no rounding
    read_variance: float  # for each unit of sum |w| u^2
    droop: float  # the IR drop's a for each unit of sum |w||u|
    key: int


@numba.njit(inline="always")
def _clip(x: Lanes, bound: float) -> Lanes:
    return where(x > bound, bound, where(x < -bound, -bound, x))


@numba.njit(inline="always")
def _dac(scaled: Lanes, levels: int) -> Lanes:
    return rint(_clip(scaled, 1.0) * levels) * (1 / levels) if levels else scaled


@numba.njit(cache=True, parallel=True, nogil=True)
def drive(x: Floats, start: int, alpha: float, levels: int, distance: Floats, u: NDArray, extra: NDArray) -> None:
    """u = DAC(x / alpha) for the inputs from `start` on. `extra` gets u^2, |u| and u times `distance`, stacked."""
    tokens = len(x)
    for token in numba.prange(tokens):
        for row in range(0, u.shape[1], LANES):
            value = _dac(load(x, token, start + row) * (1 / alpha), levels)
            store(u, token, row, value)
            if len(extra):
                store(extra, token, row, value * value)
            if len(extra) > tokens:
                store(extra, tokens + token, row, magnitude(value))
                store(extra, 2 * tokens + token, row, value * load(distance, 0, row))


@numba.njit(cache=True, parallel=True, nogil=True)
def read(
    sums: NDArray, loads: NDArray, far: NDArray, constants: Readout, columns: Floats, transfer: Floats,
    out: Floats, start: int, slopes: NDArray,
) -> None:  # fmt: skip
    """Add a tile's result to `out` from column `start` on: IR drop, noise, ADC and the scale back.

    `sums` is w u. `loads` stacks |w| u^2 and |w||u|, and `far` is w (u distance), where they are needed.
    `columns` has rows for each column's gain, offset and scale. `slopes` is as `_read_token` describes.
    """
    for token in numba.prange(len(sums)):
        _read_token(token, sums, loads, far, constants, columns, transfer, out, start, slopes)


@numba.njit(cache=True, error_model="numpy", inline="always")
def _read_token(
    token: int, sums: NDArray, loads: NDArray, far: NDArray, c: Readout, columns: Floats, transfer: Floats,
    out: Floats, start: int, slopes: NDArray,
) -> None:  # fmt: skip
    """`slopes` stacks up to three derivatives of the result, before its scale.

    The first is by the log of the DAC range, at a fixed u: all that does not shrink with the signal, which is
    output noise, offset, rounding, or the bound if the ADC saturates. The second is by the log of the ADC
    range. The third is the read noise. One draw serves all the noises, so each gets its share of it.
    """
    tokens, width = sums.shape
    for column in range(0, width, LANES):
        z, variance, drop = load(sums, token, column), full(c.output_variance + c.rounding_variance), full(0)
        if c.droop:
            a = c.droop * load(loads, tokens + token, column)
            drop = a * (0.5 + a * (0.05 * a - 0.2)) * load(far, token, column)
        offset = load(columns, 1, column)
        z = (z - drop) * load(columns, 0, column) + offset
        reading = c.read_variance * load(loads, token, column) if c.read_variance else full(0)
        share = full(0)
        if c.output_variance or c.read_variance:
            share = normal(c.key, token * width + column) / sqrt(variance + reading + 1e-30)
            z += share * (variance + reading)
        level = _clip(z, c.bound)
        if len(transfer):
            level = _clip(_bend(level * (1 / c.bound), transfer) * c.bound, c.bound)
        if c.step:
            level = rint(level * (1 / c.step)) * c.step
        # Past the tile's last column the scale reads as 0, so the next tile's outputs stay as they are.
        store(out, token, start + column, load(out, token, start + column) + level * load(columns, 2, column))
        if len(slopes):
            saturated, rounding = magnitude(z) > c.bound, level - z + share * c.rounding_variance
            store(
                slopes,
                token,
                column,
                where(saturated, level, rounding + share * c.output_variance + offset + drop),
            )
            if len(slopes) > tokens:
                store(slopes, tokens + token, column, where(saturated, level, rounding))
                store(slopes, 2 * tokens + token, column, where(saturated, 0, share * reading))


@numba.njit(cache=True)
def _bend(level: Lanes, table: Floats) -> Lanes:
    lanes = np.empty((1, LANES), np.float32)
    store(lanes, 0, 0, (level + 1) * ((len(table) - 1) / 2))
    for k in range(LANES):
        below = max(0, min(int(lanes[0, k]), len(table) - 2))
        lanes[0, k] = table[below] + (lanes[0, k] - below) * (table[below + 1] - table[below])
    return load(lanes, 0, 0)


@numba.njit(cache=True, parallel=True, nogil=True)
def read_gradient(gradient: Floats, start: int, columns: Floats, bound: float, slopes: NDArray, out: NDArray) -> Floats:
    """Write the gradient of the bit-line sums to `out`, and return each column's sum of gradient x slope."""
    tokens, width = out.shape
    bands, kinds = (tokens + _BAND - 1) // _BAND, len(slopes) // tokens
    totals = np.empty((bands * kinds, width), np.float32)
    for band in numba.prange(bands):
        for kind in range(kinds):
            totals[band * kinds + kind] = 0
        for token in range(band * _BAND, min(tokens, (band + 1) * _BAND)):
            for column in range(0, width, LANES):
                scaled = load(gradient, token, start + column) * load(columns, 2, column)
                passes = magnitude(load(slopes, token, column)) < 0.9 * bound
                store(out, token, column, where(passes, scaled * load(columns, 0, column), 0))
                for kind in range(kinds):
                    total = load(totals, band * kinds + kind, column)
                    store(
                        totals,
                        band * kinds + kind,
                        column,
                        total + scaled * load(slopes, kind * tokens + token, column),
                    )
    return totals


@numba.njit(cache=True, parallel=True, nogil=True)
def drive_gradient(x: Floats, start: int, alpha: float, levels: int, gradient: NDArray, out: Floats) -> Floats:
    """Add the gradient of x to `out`, straight through the rounding. Returns terms of log alpha's gradient."""
    terms = np.empty((len(x), LANES), np.float32)
    for token in numba.prange(len(x)):
        total = full(0)
        for row in range(0, gradient.shape[1], LANES):
            scaled, own = load(x, token, start + row) * (1 / alpha), load(gradient, token, row)
            clipped = magnitude(scaled) > (1 if levels else np.inf)
            total += own * (_dac(scaled, levels) - where(clipped, 0, scaled))
            store(out, token, start + row, load(out, token, start + row) + where(clipped, 0, own * (1 / alpha)))
        store(terms, token, 0, total)
    return terms
