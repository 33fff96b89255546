"""The elementwise work on either side of a tile's matrix product, one compiled pass each, and its gradients.

`tiles[index]` is the tile. Arrays are [tokens, rows] or [tokens, columns]. An empty one is an output that nobody wants.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from nomac.analog.hardware.noise import normal
from nomac.numerics.simd import (
    LANES,
    Floats,
    Lanes,
    counting,
    full,
    load,
    magnitude,
    prefetch,
    rint,
    sqrt,
    store,
    to_float,
    total,
    where,
)
from nomac.runtime.jit import kernel

_BAND = 16  # tokens whose gradients are summed by one task


@kernel(inline="always")
def _clip(x: Lanes, bound: float) -> Lanes:
    return where(x > bound, bound, where(x < -bound, -bound, x))


@kernel(inline="always")
def _dac(scaled: Lanes, levels: float) -> Lanes:
    return rint(_clip(scaled, 1.0) * levels) * (1 / levels) if levels else scaled


@kernel(parallel=True, nogil=True)
def drive(x: Floats, tiles: NDArray, index: int, u: NDArray, extra: NDArray) -> None:
    """u = DAC(x / alpha). `extra` gets u^2, |u| and u weighted by its row's distance, stacked."""
    for token in numba.prange(len(u)):
        _drive_token(token, x, tiles[index], u, extra)


@kernel(error_model="numpy", inline="always")
def _drive_token(token: int, x: Floats, tile: Any, u: NDArray, extra: NDArray) -> None:
    tokens, inputs, start, inverse, levels = len(u), x[tile.group], tile.first_input, 1 / tile.alpha, tile.levels
    for row in range(0, u.shape[1], LANES):
        prefetch(inputs, token + 1, start + row)
        value = _dac(load(inputs, token, start + row) * inverse, levels)
        store(u, token, row, value)
        if len(extra):
            store(extra, token, row, value * value)
        if len(extra) > tokens:
            left = 1 - to_float(counting(row)) * (1 / tile.rows)
            store(extra, tokens + token, row, magnitude(value))
            store(extra, 2 * tokens + token, row, value * (1 - left * left))


@kernel(parallel=True, nogil=True)
def read(
    sums: NDArray, loads: NDArray, far: NDArray, tiles: NDArray, index: int, columns: Floats, transfer: Floats,
    out: Floats, slopes: NDArray,
) -> None:  # fmt: skip
    """Add a tile's result to `out`: IR drop, noise, ADC and the scale back.

    `sums` is w u. `loads` stacks |w| u^2 and |w||u|, and `far` is w (u distance), where they are needed.

    `slopes` stacks up to three derivatives of the result, before its scale. The first is by the log of the DAC range,
    at a fixed u: all that does not shrink with the signal, which is output noise, offset, rounding, or the bound if
    the ADC saturates. The second is by the log of the ADC range. The third is the read noise. One draw serves all
    the noises, so each gets its share of it.
    """
    for token in numba.prange(len(sums)):
        _read_token(token, sums, loads, far, tiles[index], columns, transfer, out, slopes)


@kernel(error_model="numpy", inline="always")
def _read_token(
    token: int, sums: NDArray, loads: NDArray, far: NDArray, tile: Any, columns: Floats, transfer: Floats,
    out: Floats, slopes: NDArray,
) -> None:  # fmt: skip
    # In locals, as a store might change the record for all that the compiler knows.
    alpha, bound, step, droop, key, salt = tile.alpha, tile.bound, tile.step, tile.droop, tile.key, tile.salt
    output_variance, rounding_variance, read_variance = tile.output_variance, tile.rounding_variance, tile.read_variance
    tokens, start, position = len(sums), tile.first_output, token * np.int64(tile.columns)
    variance = output_variance + rounding_variance
    inverse_spread = 1 / np.sqrt(variance + 1e-30)
    for column in range(0, sums.shape[1], LANES):
        prefetch(sums, token + 1, column)
        prefetch(out, token + 1, start + column)
        z, drop, reading, share = load(sums, token, column), full(0), full(0), full(0)
        if droop:
            a = droop * load(loads, tokens + token, column)
            drop = a * (0.5 + a * (0.05 * a - 0.2)) * load(far, token, column)
        if variance or read_variance:
            share = normal(key, salt, position + column)
        if read_variance:
            reading = read_variance * load(loads, token, column)
            share = share / sqrt(reading + (variance + 1e-30))
        else:
            share *= inverse_spread
        offset = load(columns, 1, column)
        z = (z - drop) * load(columns, 0, column) + offset + share * (reading + variance)
        level = _clip(z, bound)
        if len(transfer):
            level = _clip(_bend(level * (1 / bound), transfer) * bound, bound)
        if step:
            level = rint(level * (1 / step)) * step
        # Past the tile's last column the scale is 0, so the next tile's outputs stay as they are.
        store(out, token, start + column, load(out, token, start + column) + level * (load(columns, 2, column) * alpha))
        if len(slopes):
            saturated, rounding = magnitude(z) > bound, level - z + share * rounding_variance
            store(slopes, token, column, where(saturated, level, rounding + share * output_variance + offset + drop))
            if len(slopes) > tokens:
                store(slopes, tokens + token, column, where(saturated, level, rounding))
                store(slopes, 2 * tokens + token, column, where(saturated, 0, share * reading))


@kernel(parallel=True, nogil=True)
def multiply_few(
    x: Floats, tiles: NDArray, weights: Floats, columns: Floats, transfer: Floats, out: Floats, parts: int
) -> None:
    """All tiles in one call, for so few tokens that the Python around each product would cost more than it does."""
    (count, width, rows), tokens = weights.shape, x.shape[1]
    driven, sums = np.empty((count, 4 * tokens, rows), np.float32), np.empty((count, 4 * tokens, width), np.float32)
    for index in range(count):
        for token in range(tokens):
            _drive_token(token, x, tiles[index], driven[index, :tokens], driven[index, tokens:])
    for part in numba.prange(parts):
        _add_up(driven, tiles, weights, sums, count * width * part // parts, count * width * (part + 1) // parts)
    for index in range(count):
        own, loads, far = sums[index, :tokens], sums[index, tokens : 3 * tokens], sums[index, 3 * tokens :]
        for token in range(tokens):
            _read_token(token, own, loads, far, tiles[index], columns[index], transfer, out, own[:0])


@kernel(fastmath=True)
def _add_up(driven: Floats, tiles: NDArray, weights: Floats, sums: Floats, start: int, end: int) -> None:
    """The four products that `read` takes, or the first alone, for a run of all tiles' columns."""
    (_, width, rows), tokens = weights.shape, driven.shape[1] // 4
    for index in range(start // width, -(-end // width)):
        u, w, plain = driven[index], weights[index], not (tiles[index].droop or tiles[index].read_variance)
        for column in range(max(0, start - index * width), min(width, end - index * width)):
            for token in range(tokens):
                z, power, current, far = full(0), full(0), full(0), full(0)
                for row in range(0, rows, LANES):
                    prefetch(w, column + 4, row)
                    cell = load(w, column, row)
                    z += cell * load(u, token, row)
                    if not plain:
                        power += magnitude(cell) * load(u, tokens + token, row)
                        current += magnitude(cell) * load(u, 2 * tokens + token, row)
                        far += cell * load(u, 3 * tokens + token, row)
                sums[index, token, column] = total(z)
                if not plain:
                    sums[index, tokens + token, column] = total(power)
                    sums[index, 2 * tokens + token, column] = total(current)
                    sums[index, 3 * tokens + token, column] = total(far)


@kernel()
def _bend(level: Lanes, table: Floats) -> Lanes:
    lanes = np.empty((1, LANES), np.float32)
    store(lanes, 0, 0, (level + 1) * ((len(table) - 1) / 2))
    for k in range(LANES):
        below = max(0, min(int(lanes[0, k]), len(table) - 2))
        lanes[0, k] = table[below] + (lanes[0, k] - below) * (table[below + 1] - table[below])
    return load(lanes, 0, 0)


@kernel(parallel=True, nogil=True)
def read_gradient(
    gradient: Floats, tiles: NDArray, index: int, columns: Floats, slopes: NDArray, out: NDArray
) -> Floats:
    """Write the gradient of the bit-line sums to `out`. Returns gradient x slope as [bands, kinds, columns]."""
    totals = np.empty(((len(out) + _BAND - 1) // _BAND, len(slopes) // len(out), out.shape[1]), np.float32)
    for band in numba.prange(len(totals)):
        _read_band(band * _BAND, gradient, tiles, index, columns, slopes, out, totals[band])
    return totals


@kernel()
def _read_band(
    first: int, gradient: Floats, tiles: NDArray, index: int, columns: Floats, slopes: NDArray, out: NDArray,
    totals: Floats,
) -> None:  # fmt: skip
    (tokens, width), start, alpha, bound = out.shape, tiles[index].first_output, tiles[index].alpha, tiles[index].bound
    totals[:] = 0
    for token in range(first, min(tokens, first + _BAND)):
        for column in range(0, width, LANES):
            scaled = load(gradient, token, start + column) * (load(columns, 2, column) * alpha)
            prefetch(gradient, token + 1, start + column)
            prefetch(slopes, token + 1, column)
            passes = magnitude(load(slopes, token, column)) < 0.9 * bound
            store(out, token, column, where(passes, scaled * load(columns, 0, column), 0))
            for kind in range(len(totals)):
                term = scaled * load(slopes, kind * tokens + token, column)
                store(totals, kind, column, load(totals, kind, column) + term)


@kernel(parallel=True, nogil=True)
def drive_gradient(x: Floats, tiles: NDArray, index: int, gradient: NDArray, x_gradient: Floats) -> Floats:
    """Add to `x_gradient`, straight through the rounding. Returns each token's term of log alpha's gradient."""
    terms = np.empty(len(gradient), np.float32)
    for token in numba.prange(len(gradient)):
        terms[token] = _drive_token_gradient(token, x, tiles[index], gradient, x_gradient)
    return terms


@kernel(error_model="numpy")
def _drive_token_gradient(token: int, x: Floats, tile: Any, gradient: NDArray, x_gradient: Floats) -> float:
    start, inverse, levels = tile.first_input, 1 / tile.alpha, tile.levels
    inputs, out, term = x[tile.group], x_gradient[tile.group], full(0)
    for row in range(0, gradient.shape[1], LANES):
        prefetch(inputs, token + 1, start + row)
        prefetch(out, token + 1, start + row)
        scaled, own = load(inputs, token, start + row) * inverse, load(gradient, token, row)
        clipped = magnitude(scaled) > (1 if levels else np.inf)
        term += own * (_dac(scaled, levels) - where(clipped, 0, scaled))
        store(out, token, start + row, load(out, token, start + row) + where(clipped, 0, own * inverse))
    return total(term)
