"""The compiled, threaded product on packed bytes. `cpu.py` prepares what it reads.

Weights are decoded a few rows at a time into a panel that stays in cache, and never exist whole. Values too
large for a byte are split into two digits, each multiplied apart, so every result is exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from nomac.numerics.butterflies import mix_row
from nomac.numerics.simd import Floats
from nomac.runtime.jit import kernel
from nomac.shift.format import BLOCK
from nomac.shift.kernels.loops import ROWS, by_codes, by_words, decode_row, multiply_rows, multiply_tile
from nomac.shift.kernels.vector import best_for

_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()
PATH = best_for(_triple, _features)

WEIGHT_BASE, X_BASE = 127, 256
_TOKENS = PATH.TOKENS
_PANEL_ROWS = 64
_PANEL_TOKENS = 1024
_SPAN = 4096  # lanes of a tile's tokens that stay in the first-level cache
_WORTH_THREADS = 1 << 17  # weights times tokens


class Plan(NamedTuple):
    """A layer as the addresses and sizes that compiled code reads. One record is quicker to pass than its arrays."""

    packed: int
    rows: int
    row_bytes: int
    first_in_tail: int  # The last rows are read from a padded copy, as loads may reach past a row's end.
    tail: int  # where row 0 of that copy would be
    signs_at: int  # 0 with one basis, whose signs and strides are read from `zeros`
    strides_at: int
    zeros: int
    scales: int
    scale_bytes: int  # of a row; 0 if all rows share their scales
    tables: int
    table_bytes: int  # of a digit
    by_words: int
    digits: int
    bits: int
    width: int
    half: int
    steps: int
    bias: int
    inputs: int
    mean: int
    gain: int
    passes: int
    limit: int
    step: float
    clip: float


RECORD = np.dtype(list(Plan.__annotations__.items()))


def _compiled(loop: Callable[..., None], variant: Any) -> Any:
    """An inner loop as a function that Numba code calls with a tuple of integers."""

    def define(context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            loop(PATH(builder), variant, *(builder.extract_value(values[0], k) for k in range(len(arguments))))

        return numba.void(numba.types.UniTuple(numba.int64, len(arguments))), generate

    return intrinsic(define)


_DECODERS = (by_codes, by_words if PATH.WORD_BITS else by_codes)
_decode_codes, _decode_words = (_compiled(decode_row, decoder) for decoder in _DECODERS)
_multiply_codes, _multiply_words = (_compiled(multiply_rows, decoder) for decoder in _DECODERS)
_tall_tile, _flat_tile = (_compiled(multiply_tile, height) for height in (_TOKENS, 1))


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(numba.int64), generate


@kernel(inline="always")
def _floats(address: int, count: int) -> Floats:
    return numba.carray(pointer(address), count, np.float32)


@kernel(inline="always")
def _address(array: NDArray) -> int:
    return numba.int64(array.ctypes.data)


@kernel(nogil=True)
def run(plans: NDArray, x_at: int, out_at: int, groups: int, tokens: int, bf16: bool, parts: int) -> None:
    """Whole layers, in fp32 or bf16: from [groups, tokens, inputs] at one address to each one's [tokens, rows]."""
    inputs, outputs = groups * tokens * plans[0].inputs, tokens * plans["rows"].sum()
    x, out = _floats(x_at, inputs), _floats(out_at, outputs)
    if bf16:
        x, out = np.empty(inputs, np.float32), np.empty(outputs, np.float32)
        source, words = numba.carray(pointer(x_at), inputs, np.uint16), x.view(np.uint32)
        for i in range(inputs):
            words[i] = source[i] << 16
    parts = parts if outputs * plans[0].width >= _WORTH_THREADS else 1
    vectors = x.reshape(groups, tokens, plans[0].inputs)
    if groups * tokens == 1 and parts > 1:
        _one_vector(plans, vectors, out, parts)
    else:
        done = 0
        for k in range(len(plans)):
            own, size = plans[k:], tokens * plans[k].rows
            multiply(*digits(own, vectors, parts), own, out[done : done + size].reshape(tokens, plans[k].rows), parts)
            done += size
    if bf16:
        target, words = numba.carray(pointer(out_at), outputs, np.uint16), out.view(np.uint32)
        for i in range(outputs):
            target[i] = np.uint32(words[i] + 0x7FFF + (words[i] >> 16 & 1)) >> 16


@kernel(parallel=True)
def _one_vector(plans: NDArray, x: Floats, out: Floats, parts: int) -> None:
    """Each thread rounds the vector for itself, so the threads meet only once."""
    for part in numba.prange(parts):
        _one_vector_part(plans, x, out, np.int64(part), parts)


@kernel()
def _one_vector_part(plans: NDArray, x: Floats, out: Floats, part: int, parts: int) -> None:
    for k in range(len(plans)):
        own, rows = plans[k:], plans[k].rows
        _multiply_part(*digits(own, x, np.int64(1)), own, out[:rows].reshape(1, rows), part, parts)
        out = out[rows:]


@kernel(parallel=True)
def digits(plans: NDArray, x: Floats, parts: int) -> tuple[NDArray[np.int8], NDArray[np.int32], Floats]:
    """[groups, tokens, inputs] as bytes in the kernel's layout, the sum of each digit's, and the steps."""
    groups, tokens, _ = x.shape
    count, width = 1 if plans[0].limit <= 127 else 2, 2 * plans[0].half
    out = _aligned(groups * tokens * count * width).reshape(groups, tokens, count, width)
    sums, steps = np.empty(out.shape[:3], np.int32), np.empty((groups, tokens), np.float32)
    if parts == 1 or groups * tokens == 1:
        _digits_part(plans, x, out, sums, steps, np.int64(0), np.int64(1))
    else:
        for part in numba.prange(parts):
            _digits_part(plans, x, out, sums, steps, np.int64(part), parts)
    return out, sums, steps


@kernel()
def _digits_part(
    plans: NDArray, x: Floats, out: NDArray[np.int8], sums: NDArray[np.int32], steps: Floats, part: int, parts: int
) -> None:
    plan = plans[0]
    mean, gain = _floats(plan.mean, plan.inputs), _floats(plan.gain, plan.inputs)
    scratch, lanes = np.empty((2, plan.width), np.float32), np.empty((2, plan.width), np.int8)
    for index in range(steps.size * part // parts, steps.size * (part + 1) // parts):
        group, token = divmod(index, x.shape[1])
        row = mix_row(x[group, token], mean, gain, plan.passes, scratch[0], scratch[1])
        steps[group, token] = _round_row(row, plan.limit, plan.step, plan.clip, lanes)
        for digit in range(out.shape[2]):
            sums[group, token, digit] = _split_halves(lanes[digit], out[group, token, digit])


@kernel(error_model="numpy")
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


@kernel()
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


@kernel(parallel=True)
def multiply(
    x: NDArray[np.int8], x_sums: NDArray[np.int32], x_steps: Floats, plans: NDArray, out: NDArray, parts: int
) -> None:
    """From the result of `digits` to [tokens, rows]."""
    if parts == 1:
        _multiply_part(x, x_sums, x_steps, plans, out, np.int64(0), parts)
    else:
        for part in numba.prange(parts):
            _multiply_part(x, x_sums, x_steps, plans, out, np.int64(part), parts)


@kernel()
def _multiply_part(
    x: NDArray[np.int8], x_sums: NDArray[np.int32], x_steps: Floats, plans: NDArray, out: NDArray, part: int, parts: int
) -> None:
    """One thread's share of the panels: runs of a group's rows, by runs of tokens."""
    if x_sums.size == 1:
        _multiply_vector(x, x_sums, x_steps[0, 0], plans, out, part, parts)
        return
    plan = plans[0]
    steps, bias = _floats(plan.steps, plan.rows), _floats(plan.bias, plan.rows)
    groups, tokens, x_digits, width = x.shape
    rows = len(steps) // groups
    across, down = -(-rows // _PANEL_ROWS), -(-tokens // _PANEL_TOKENS)
    panel = _aligned(plan.digits * _PANEL_ROWS * width)
    sums = np.empty((plan.digits, _TOKENS, _PANEL_ROWS), np.int32)

    tasks = groups * down * across
    for task in range(tasks * part // parts, tasks * (part + 1) // parts):
        group, start = task // (down * across), task // across % down * _PANEL_TOKENS
        row, end = group * rows + task % across * _PANEL_ROWS, min(tokens, start + _PANEL_TOKENS)
        count = min(_PANEL_ROWS, (group + 1) * rows - row)
        # With one tile's worth of tokens, each row is used once, and a few slots of the panel will do.
        slots, span = (_PANEL_ROWS, _SPAN) if (end - start) * x_digits > _TOKENS else (ROWS, width)
        for token in range(start, end, _TOKENS // x_digits):
            height, first = min(_TOKENS, (end - token) * x_digits), (group * tokens + token) * x_digits
            inputs = (_address(x) + first * width, _address(x_sums) + 4 * first)
            for digit in range(plan.digits):
                target = _address(sums) + 4 * digit * _TOKENS * _PANEL_ROWS
                for lane in range(0, width, span):
                    lanes = (width, lane, min(width, lane + span))
                    for offset in range(0, count, ROWS):
                        tile = _address(panel) + (digit * slots + (offset & (slots - 1))) * width
                        for k in range(min(ROWS, count - offset) if token == start and not lane else 0):
                            source = _row(plan, digit, row + offset + k, 0) + (tile + k * width,)  # noqa: RUF005
                            _decode_words(source) if plan.by_words else _decode_codes(source)
                        _tile(tile, inputs[0], inputs[1], lanes, target + 4 * offset, height)
            for k in range(height // x_digits):
                step = x_steps[group, token + k]
                _scale(sums, k * x_digits, x_digits, step, steps, bias, out, token + k, row, count)


@kernel()
def _multiply_vector(
    x: NDArray[np.int8], x_sum: NDArray[np.int32], x_step: float, plans: NDArray, out: NDArray, part: int, parts: int
) -> None:
    """One thread's share of the rows, for a lone vector of one digit. It needs no panel."""
    plan = plans[0]
    first, last = plan.rows * part // parts, plan.rows * (part + 1) // parts
    sums, turn = np.empty((plan.digits, 1, last - first), np.int32), min(max(first, plan.first_in_tail), last)
    for digit in range(plan.digits):
        for row, count in ((first, turn - first), (turn, last - turn)):
            rows = _row(plan, digit, row, 0) + _row(plan, digit, row, 1)
            arguments = rows + (count, _address(x), _address(x_sum), _address(sums[digit, 0, row - first :]))  # noqa: RUF005
            _multiply_words(arguments) if plan.by_words else _multiply_codes(arguments)
    steps, bias = _floats(plan.steps, plan.rows), _floats(plan.bias, plan.rows)
    _scale(sums, 0, 1, x_step, steps, bias, out, 0, first, last - first)


@kernel(inline="always")
def _row(w: Plan, digit: int, row: int, further: int) -> tuple[int, ...]:
    """The `loops.Row` that is `further` after a row, in the same copy of the weights."""
    base, row = w.packed if row < w.first_in_tail else w.tail, row + further
    words = base + row * w.row_bytes
    rest = words if w.signs_at else w.zeros
    scales, tables = w.scales + row * w.scale_bytes, w.tables + digit * w.table_bytes
    return words, rest + w.signs_at, rest + w.strides_at, scales, min(w.scale_bytes, 2), tables, w.bits, w.half


@kernel()
def _aligned(size: int) -> NDArray[np.int8]:
    """Bytes that start a cache line, so that no vector load straddles two."""
    memory = np.empty(size + 64, np.int8)
    return memory[-_address(memory) % 64 :][:size]


@kernel(inline="always")
def _tile(weights: int, x: int, x_sums: int, lanes: tuple[int, int, int], out: int, height: int) -> None:
    (width, start, end), step = lanes, 4 * _PANEL_ROWS
    if height == _TOKENS:
        _tall_tile((weights, x, x_sums, width, start, end, out, step))
    else:
        for k in range(height):
            _flat_tile((weights, x + k * width, x_sums + 4 * k, width, start, end, out + k * step, step))


@kernel(inline="always")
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
    last, x_weight, weight = first + x_digits - 1, X_BASE * (x_digits - 1), WEIGHT_BASE * (len(sums) - 1)
    for k in range(np.uint64(count)):
        low = sums[0, first, k] + x_weight * sums[0, last, k]
        high = sums[-1, first, k] + x_weight * sums[-1, last, k]
        out[token, start + k] = kind(low + weight * high) * (x_step * steps[start + k]) + bias[start + k]
