"""The threaded CPU product on packed bytes.

Weights are decoded a few rows at a time into a panel that stays in cache, and never exist whole. Values too
large for a byte are split into two digits, each multiplied apart, so every result is exact.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from nomac.network.precondition import Floats, mix_row
from nomac.network.threads import threads
from nomac.shift.format import BLOCK, GROUP, PAIRS, Format, PackedMatrix, activation_limit
from nomac.shift.kernels.loops import ROWS, decode_row, multiply_tile
from nomac.shift.kernels.vector import best_for

_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()
PATH = best_for(_triple, _features)

_TOKENS = PATH.TOKENS
_PANEL_ROWS = 64
_PANEL_TOKENS = 1024
_WEIGHT_BASE, _X_BASE = 127, 256
_OVERREAD = 128  # how far past a row's end the vector loads may reach

_PARTNERS = (np.arange(256)[:, None, None] >> np.array([[0], [4]]) & 15 ^ np.arange(PAIRS)).astype(np.uint8)


class Inputs(NamedTuple):
    """How a layer turns vectors into integers: precondition, divide by a step, round and clip."""

    mean: Floats
    gain: Floats
    passes: int
    limit: int
    step: float  # 0 to give each token its own
    clip: float  # the share of a token's largest magnitude that its own step covers


class Kernel:
    """A packed matrix, ready to multiply. It reads the matrix's arrays in place."""

    def __init__(self, matrix: PackedMatrix) -> None:
        self.matrix = matrix
        format = matrix.format
        self._half = -(-matrix.width // GROUP) * GROUP // 2
        fits = np.abs(matrix.scales.astype(np.int16)).sum(-1).max() * format.top <= 127
        words, signs, _ = format.sections(matrix.width)
        sections = (words, words + signs) if format.bases == 2 else (0, 0)
        self._weights = (
            matrix.packed,
            matrix.scales,
            _levels(format, bool(fits)),
            _PARTNERS,
            format.bits,
            *sections,
        )

    def digits(self, x: Floats, inputs: Inputs) -> tuple[NDArray[np.int8], NDArray[np.int32], Floats]:
        """[groups, tokens, inputs] as bytes in the kernel's layout, the sum of each digit's, and the steps."""
        return _digits(x, *inputs, self.matrix.width, self._half, threads())

    def multiply(self, x: Floats, inputs: Inputs, bias: Floats) -> Floats:
        """[groups, tokens, inputs] to [tokens, rows]."""
        out = np.empty((x.shape[1], len(bias)), np.float32)
        _multiply(*self.digits(x, inputs), *self._weights, self.matrix.steps, bias, out, threads())
        return out

    def integers(self, x: Floats, inputs: Inputs) -> tuple[NDArray[np.int64], Floats]:
        """The integer activations, as [groups, tokens, width], and each token's step."""
        digits, _, steps = self.digits(x, inputs)
        values = np.einsum("gtdk,d->gtk", digits.astype(np.int64), _X_BASE ** np.arange(digits.shape[2]))
        lanes = values.reshape(*steps.shape, 2, self._half // PAIRS, PAIRS).swapaxes(2, 3)
        return lanes.reshape(*steps.shape, 2 * self._half)[..., : self.matrix.width], steps

    def accumulate(self, x: NDArray[np.integer], act_bits: int) -> NDArray[np.int64]:
        """The accumulators of `reference.accumulate`, by the same code as `multiply`."""
        ones, rows = np.ones(x.shape[1], np.float32), np.ones_like(self.matrix.steps)
        inputs = Inputs(0 * ones, ones, 0, activation_limit(act_bits), 1.0, 1.0)
        out = np.empty((len(x), len(rows)), np.float64)
        _multiply(
            *self.digits(x[None].astype(np.float32), inputs), *self._weights, rows, 0 * rows, out, threads()
        )
        return out.astype(np.int64)


@cache
def _levels(format: Format, fits: bool) -> NDArray[np.int8]:
    """[digits, scale as a byte, code]. The codes repeat to fill 16, so stray bits above a code do no harm."""
    scaled = np.arange(256).astype(np.int8)[:, None] * np.resize(np.array(format.levels), 16)
    high = (scaled + _WEIGHT_BASE // 2) // _WEIGHT_BASE
    return np.array([scaled] if fits else [scaled - high * _WEIGHT_BASE, high]).astype(np.int8)


def _compiled(loop: Callable[..., None]) -> Any:
    """An inner loop as a function that Numba code calls with a tuple of integers."""

    def define(context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            loop(PATH(builder), *(builder.extract_value(values[0], k) for k in range(len(arguments))))

        return numba.void(numba.types.UniTuple(numba.int64, len(arguments))), generate

    return intrinsic(define)


_decode = _compiled(decode_row)
_tall_tile = _compiled(lambda v, *arguments: multiply_tile(v, _TOKENS, *arguments))
_flat_tile = _compiled(lambda v, *arguments: multiply_tile(v, 1, *arguments))


@numba.njit(cache=True, inline="always")
def _address(array: NDArray) -> int:
    return numba.int64(array.ctypes.data)


@numba.njit(cache=True, parallel=True, nogil=True)
def _digits(
    x: Floats, mean: Floats, gain: Floats, passes: int, limit: int, step: float, clip: float,
    width: int, half: int, parts: int,
) -> tuple[NDArray[np.int8], NDArray[np.int32], Floats]:  # fmt: skip
    groups, tokens, _ = x.shape
    digits = np.empty((groups, tokens, 1 if limit <= 127 else 2, 2 * half), np.int8)
    sums = np.empty(digits.shape[:3], np.int32)
    steps = np.empty((groups, tokens), np.float32)
    for part in numba.prange(parts):
        scratch, lanes = np.empty((2, width), np.float32), np.empty((2, width), np.int8)
        for index in range(groups * tokens * part // parts, groups * tokens * (part + 1) // parts):
            group, token = divmod(index, tokens)
            row = mix_row(x[group, token], mean, gain, passes, scratch[0], scratch[1])
            steps[group, token] = _round_row(row, limit, step, clip, lanes)
            for digit in range(digits.shape[2]):
                sums[group, token, digit] = _split_halves(lanes[digit], digits[group, token, digit])
    return digits, sums, steps


@numba.njit(cache=True, error_model="numpy")
def _round_row(row: Floats, limit: int, step: float, clip: float, lanes: NDArray[np.int8]) -> float:
    """Write the low and the high digit of each integer, and return the step."""
    # As integers, magnitudes keep their order and NaN is the largest.
    bits, top = row.view(np.int32), np.int32(0)
    for i in range(len(bits)):
        top = max(top, np.int32(bits[i] & 0x7FFFFFFF))
    largest = np.int32(top).view(np.float32)
    if not np.isfinite(largest):
        step = np.nan
    elif step == 0:
        step = max(largest * clip / limit, 1e-37)
    inverse, bound, low, high = np.float32(1 / step), np.float32(limit), lanes[0], lanes[1]
    for i in range(len(row)):
        value = np.int32(np.rint(min(max(row[i] * inverse, -bound), bound)))
        low[i], high[i] = value, (value + 128) >> 8
    return step


@numba.njit(cache=True)
def _split_halves(lanes: NDArray[np.int8], out: NDArray[np.int8]) -> int:
    """Lay one digit out as `loops.py` wants it, padded with zeros, and return its sum."""
    source, target = lanes.view(np.int64), out.view(np.int64)
    upper = target[len(target) // 2 :]
    target[:] = 0
    for block in range(len(lanes) // BLOCK):
        target[2 * block], target[2 * block + 1] = source[4 * block], source[4 * block + 1]
        upper[2 * block], upper[2 * block + 1] = source[4 * block + 2], source[4 * block + 3]
    total = np.int32(0)
    for i in range(len(lanes)):
        total = np.int32(total + lanes[i])
    return total


@numba.njit(cache=True, parallel=True, nogil=True)
def _multiply(
    x: NDArray[np.int8], x_sums: NDArray[np.int32], x_steps: Floats,
    packed: NDArray[np.uint8], scales: NDArray[np.int8], levels: NDArray[np.int8], partners: NDArray[np.uint8],
    bits: int, signs_at: int, strides_at: int, steps: Floats, bias: Floats, out: NDArray, parts: int,
) -> None:  # fmt: skip
    for part in numba.prange(parts):
        weights = (packed, scales, levels, partners, bits, signs_at, strides_at)
        _multiply_part(x, x_sums, x_steps, weights, steps, bias, out, part, parts)


@numba.njit(cache=True)
def _multiply_part(
    x: NDArray[np.int8], x_sums: NDArray[np.int32], x_steps: Floats, weights: tuple,
    steps: Floats, bias: Floats, out: NDArray, part: int, parts: int,
) -> None:  # fmt: skip
    """One thread's share of the panels: runs of a group's rows, by runs of tokens."""
    groups, tokens, x_digits, width = x.shape
    packed, levels = weights[0], weights[2]
    rows, digits = len(packed) // groups, len(levels)
    across, down = -(-rows // _PANEL_ROWS), -(-tokens // _PANEL_TOKENS)
    memory = np.empty(digits * _PANEL_ROWS * width + 64, np.int8)
    panel = _address(memory) + -_address(memory) % 64
    spare = np.zeros((2, packed.shape[1] + _OVERREAD), np.uint8)
    sums = np.empty((digits, _TOKENS, _PANEL_ROWS), np.int32)

    tasks = groups * down * across
    for task in range(tasks * part // parts, tasks * (part + 1) // parts):
        group, start, row = (
            task // (down * across),
            task // across % down * _PANEL_TOKENS,
            task % across * _PANEL_ROWS,
        )
        row, count = group * rows + row, min(_PANEL_ROWS, rows - row)
        end = min(tokens, start + _PANEL_TOKENS)
        # With one tile's worth of tokens, each row is used once, and a few slots of the panel will do.
        slots = _PANEL_ROWS if (end - start) * x_digits > _TOKENS else ROWS
        for token in range(start, end, _TOKENS // x_digits):
            height = min(_TOKENS, (end - token) * x_digits)
            first = (group * tokens + token) * x_digits
            for offset in range(0, count, ROWS):
                for digit in range(digits):
                    tile = panel + (digit * slots + (offset & (slots - 1))) * width
                    if token == start:
                        _decode_rows(
                            weights, digit, row + offset, min(ROWS, count - offset), tile, width, spare
                        )
                    target = _address(sums) + 4 * (digit * _TOKENS * _PANEL_ROWS + offset)
                    _tile(
                        tile, _address(x) + first * width, _address(x_sums) + 4 * first, width, target, height
                    )
            for k in range(height // x_digits):
                _scale(
                    sums,
                    k * x_digits,
                    x_digits,
                    x_steps[group, token + k],
                    steps,
                    bias,
                    out,
                    token + k,
                    row,
                    count,
                )
    # Numba frees an array after its last mention, and the panel is known only by its address.
    memory[0] = sums[0, 0, 0]


@numba.njit(cache=True, inline="always")
def _decode_rows(
    weights: tuple, digit: int, first: int, count: int, out: int, width: int, spare: NDArray[np.uint8]
) -> None:
    """`spare` has a row for copies and a row of zeros, the signs and strides of a matrix with one basis."""
    packed, scales, levels, partners, bits, signs_at, strides_at = weights
    rows, size = packed.shape
    scale_step = 0 if scales.size == 2 else 2
    for row in range(first, first + count):
        words = _address(packed) + row * size
        if (rows - 1 - row) * size < _OVERREAD:
            for k in range(size):
                spare[0, k] = packed[row, k]
            words = _address(spare)
        rest = words if signs_at else _address(spare) + spare.shape[1]
        scale = _address(scales) + row * scales.shape[1] * scale_step
        table, target = _address(levels) + digit * 256 * 16, out + (row - first) * width
        _decode(
            (
                words,
                rest + signs_at,
                rest + strides_at,
                scale,
                scale_step,
                table,
                _address(partners),
                bits,
                target,
                width // 2,
            )
        )


@numba.njit(cache=True, inline="always")
def _tile(weights: int, x: int, x_sums: int, width: int, out: int, height: int) -> None:
    step = 4 * _PANEL_ROWS
    if height == _TOKENS:
        _tall_tile((weights, x, x_sums, width, out, step))
    else:
        for k in range(height):
            _flat_tile((weights, x + k * width, x_sums + 4 * k, width, out + k * step, step))


@numba.njit(cache=True, inline="always")
def _scale(
    sums: NDArray[np.int32], first: int, x_digits: int, x_step: float, steps: Floats, bias: Floats,
    out: NDArray, token: int, row: int, count: int,
) -> None:  # fmt: skip
    """Join a token's digits into its accumulators, and apply the float steps and the bias."""
    # Unsigned indices spare Numba the test for negative ones, which would keep the loop scalar.
    start, kind = np.uint64(row), out.dtype.type
    if x_digits == 1 and len(sums) == 1:
        for k in range(np.uint64(count)):
            out[token, start + k] = kind(sums[0, first, k]) * (x_step * steps[start + k]) + bias[start + k]
        return
    last, x_weight, weight = first + x_digits - 1, _X_BASE * (x_digits - 1), _WEIGHT_BASE * (len(sums) - 1)
    for k in range(np.uint64(count)):
        low = sums[0, first, k] + x_weight * sums[0, last, k]
        high = sums[-1, first, k] + x_weight * sums[-1, last, k]
        out[token, start + k] = kind(low + weight * high) * (x_step * steps[start + k]) + bias[start + k]
