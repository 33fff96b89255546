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
from nomac.shift.kernels.loops import ROWS, decode_row, multiply_row, multiply_tile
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


class _Weights(NamedTuple):
    """A packed matrix as the addresses and sizes that the compiled loops read."""

    packed: int
    row_bytes: int
    first_in_tail: int  # The last rows are read from a padded copy, as loads may reach past a row's end.
    tail: int  # where row 0 of that copy would be
    signs_at: int  # 0 with one basis, whose signs and strides are read from `zeros`
    strides_at: int
    zeros: int
    scales: int
    scale_bytes: int  # of a row; 0 if all rows share their scales
    levels: int
    digits: int
    partners: int
    bits: int
    half: int


_RECORD = np.dtype([(field, np.int64) for field in _Weights._fields])


class Kernel:
    """A packed matrix, ready to multiply. It reads the matrix's arrays in place."""

    def __init__(self, matrix: PackedMatrix) -> None:
        self.matrix, format = matrix, matrix.format
        self._half = -(-matrix.width // GROUP) * GROUP // 2
        packed, scales = np.ascontiguousarray(matrix.packed), np.ascontiguousarray(matrix.scales)
        rows, size = packed.shape
        first_in_tail = max(0, rows - 1 - _OVERREAD // size)
        tail, zeros = np.pad(packed[first_in_tail:].ravel(), (0, _OVERREAD)), np.zeros(size + _OVERREAD, np.uint8)
        levels = _levels(format, bool(np.abs(scales.astype(np.int16)).sum(-1).max() * format.top <= 127))
        words, signs, _ = format.sections(matrix.width)
        self._arrays = (packed, scales, tail, zeros)  # These must outlive their addresses.
        weights = _Weights(
            packed=packed.ctypes.data,
            row_bytes=size,
            first_in_tail=first_in_tail,
            tail=tail.ctypes.data - first_in_tail * size,
            signs_at=words if signs else 0,
            strides_at=words + signs if signs else 0,
            zeros=zeros.ctypes.data,
            scales=scales.ctypes.data,
            scale_bytes=0 if scales.size == 2 else scales[0].nbytes,
            levels=levels.ctypes.data,
            digits=len(levels),
            partners=_PARTNERS.ctypes.data,
            bits=format.bits,
            half=self._half,
        )
        self._weights = np.array([tuple(weights)], _RECORD)

    def digits(self, x: Floats, inputs: Inputs) -> tuple[NDArray[np.int8], NDArray[np.int32], Floats]:
        """[groups, tokens, inputs] as bytes in the kernel's layout, the sum of each digit's, and the steps."""
        return _digits(x, *inputs, self.matrix.width, self._half, threads())

    def multiply(self, x: Floats, inputs: Inputs, bias: Floats) -> Floats:
        """[groups, tokens, inputs] to [tokens, rows]."""
        out = np.empty((x.shape[1], len(bias)), np.float32)
        _multiply(*self.digits(x, inputs), self._weights, self.matrix.steps, bias, out, threads())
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
        _multiply(*self.digits(x[None].astype(np.float32), inputs), self._weights, rows, 0 * rows, out, threads())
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


_decode, _row_product = _compiled(decode_row), _compiled(multiply_row)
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
    count = 1 if limit <= 127 else 2
    digits = _aligned(groups * tokens * count * 2 * half).reshape(groups, tokens, count, 2 * half)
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
    largest = float(np.int32(top).view(np.float32))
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
    return int(total)


@numba.njit(cache=True, parallel=True, nogil=True)
def _multiply(
    x: NDArray[np.int8], x_sums: NDArray[np.int32], x_steps: Floats, weights: NDArray,
    steps: Floats, bias: Floats, out: NDArray, parts: int,
) -> None:  # fmt: skip
    for part in numba.prange(parts):
        _multiply_part(x, x_sums, x_steps, weights, steps, bias, out, part, parts)


@numba.njit(cache=True)
def _multiply_part(
    x: NDArray[np.int8], x_sums: NDArray[np.int32], x_steps: Floats, fields: NDArray,
    steps: Floats, bias: Floats, out: NDArray, part: int, parts: int,
) -> None:  # fmt: skip
    """One thread's share of the panels: runs of a group's rows, by runs of tokens."""
    weights = fields[0]
    groups, tokens, x_digits, width = x.shape
    rows, fused = len(steps) // groups, tokens * x_digits == 1
    across, down = -(-rows // _PANEL_ROWS), -(-tokens // _PANEL_TOKENS)
    panel = _aligned(0 if fused else weights.digits * _PANEL_ROWS * width)
    sums = np.empty((weights.digits, _TOKENS, _PANEL_ROWS), np.int32)

    tasks = groups * down * across
    for task in range(tasks * part // parts, tasks * (part + 1) // parts):
        group, start = task // (down * across), task // across % down * _PANEL_TOKENS
        row, end = group * rows + task % across * _PANEL_ROWS, min(tokens, start + _PANEL_TOKENS)
        count = min(_PANEL_ROWS, (group + 1) * rows - row)
        # With one tile's worth of tokens, each row is used once, and a few slots of the panel will do.
        slots = _PANEL_ROWS if (end - start) * x_digits > _TOKENS else ROWS
        for token in range(start, end, _TOKENS // x_digits):
            height, first = min(_TOKENS, (end - token) * x_digits), (group * tokens + token) * x_digits
            inputs = (_address(x) + first * width, _address(x_sums) + 4 * first)
            for digit in range(weights.digits):
                target = _address(sums) + 4 * digit * _TOKENS * _PANEL_ROWS
                for k in range(count if fused else 0):
                    _row_product(_row(weights, digit, row + k) + inputs + (target + 4 * k,))
                for offset in range(0, 0 if fused else count, ROWS):
                    tile = _address(panel) + (digit * slots + (offset & (slots - 1))) * width
                    for k in range(min(ROWS, count - offset) if token == start else 0):
                        _decode(_row(weights, digit, row + offset + k) + (tile + k * width,))  # noqa: RUF005
                    _tile(tile, inputs[0], inputs[1], width, target + 4 * offset, height)
            for k in range(height // x_digits):
                step = x_steps[group, token + k]
                _scale(sums, k * x_digits, x_digits, step, steps, bias, out, token + k, row, count)


@numba.njit(cache=True, inline="always")
def _row(w: _Weights, digit: int, row: int) -> tuple[int, ...]:
    """A `loops.Row`."""
    words = (w.packed if row < w.first_in_tail else w.tail) + row * w.row_bytes
    rest = words if w.signs_at else w.zeros
    scales, levels = w.scales + row * w.scale_bytes, w.levels + digit * 256 * 16
    return (
        words,
        rest + w.signs_at,
        rest + w.strides_at,
        scales,
        min(w.scale_bytes, 2),
        levels,
        w.partners,
        w.bits,
        w.half,
    )


@numba.njit(cache=True)
def _aligned(size: int) -> NDArray[np.int8]:
    """Bytes that start a cache line, so that no vector load straddles two."""
    memory = np.empty(size + 64, np.int8)
    return memory[-_address(memory) % 64 :][:size]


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
