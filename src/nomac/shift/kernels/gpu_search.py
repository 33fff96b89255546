"""`search.search` in Triton. A program takes some rows under all strides at once."""

import triton
import triton.language as tl
from torch import Tensor

from nomac.numerics.gpu import launch

_ROWS = 4


def search(
    targets: Tensor, units: Tensor, feedback: Tensor, costs: Tensor, levels: tuple[int, ...], c1: int, c2: int,
    values: Tensor, words: Tensor, strides: Tensor, losses: Tensor,
) -> None:  # fmt: skip
    rows, tensors = targets.shape[1], (targets, units, feedback, costs, values, words, strides, losses)
    launch(_search, (triton.cdiv(rows, _ROWS),), *tensors, rows, levels, c1, c2, len(costs), _ROWS)


@triton.jit
def _round(u: tl.tensor, LEVELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The nearest level, and its code."""
    level, code = tl.full(u.shape, LEVELS[0], tl.float32), tl.zeros(u.shape, tl.int32)
    for k in tl.static_range(1, len(LEVELS)):
        above = u > (LEVELS[k - 1] + LEVELS[k]) / 2
        level, code = tl.where(above, LEVELS[k], level), tl.where(above, k, code)
    return level, code


@triton.jit
def _nearest(
    a: tl.tensor, b: tl.tensor, cost: tl.tensor, C1: tl.constexpr, TURN: tl.constexpr, LEVELS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For one sign: the loss, the nearest point's two weights, and its two codes as a byte each."""
    along, across = C1 / (C1 * C1 + TURN * TURN), TURN / (C1 * C1 + TURN * TURN)
    p, first = _round(along * a - across * b, LEVELS)
    q, second = _round(along * b + across * a, LEVELS)
    low, high = C1 * p + TURN * q, C1 * q - TURN * p
    x, y = a - low, b - high
    return (tl.load(cost) * x + tl.load(cost + 1) * y) * x + tl.load(cost + 2) * y * y, low, high, first | second << 8


@triton.jit
def _search(
    targets: tl.tensor, units: tl.tensor, feedback: tl.tensor, costs: tl.tensor, values: tl.tensor, words: tl.tensor,
    strides: tl.tensor, losses: tl.tensor, rows: int,
    LEVELS: tl.constexpr, C1: tl.constexpr, C2: tl.constexpr, STRIDES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [rows, strides, pairs]."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None, None]
    stride, pair = tl.arange(0, STRIDES)[None, :, None], tl.arange(0, 16)[None, None, :]
    unit = tl.load(units + row, row < rows, 1)
    low_at, high_at = (pair + 0 * stride) * rows + row, (16 + (pair ^ stride)) * rows + row
    # Until its turn, a pair holds its goal. From then on it holds its weights.
    low, high = tl.load(targets + low_at, row < rows, 0) / unit, tl.load(targets + high_at, row < rows, 0) / unit
    low_push, high_push = tl.zeros_like(low), tl.zeros_like(low)
    codes, loss = tl.zeros(low.shape, tl.int32), tl.zeros([ROWS, STRIDES, 1], tl.float32)
    for k in range(16):
        now = pair == k
        wanted_a = tl.sum(tl.where(now, low, 0), 2, keep_dims=True)
        wanted_b = tl.sum(tl.where(now, high, 0), 2, keep_dims=True)
        a = wanted_a + tl.sum(tl.where(now, low_push, 0), 2, keep_dims=True)
        b = wanted_b + tl.sum(tl.where(now, high_push, 0), 2, keep_dims=True)
        cost = costs + (stride * 16 + k) * 3
        plus, minus = _nearest(a, b, cost, C1, C2, LEVELS), _nearest(a, b, cost, C1, -C2, LEVELS)
        flip = minus[0] < plus[0]
        found_a, found_b = tl.where(flip, minus[1], plus[1]), tl.where(flip, minus[2], plus[2])
        loss += tl.where(flip, minus[0], plus[0])
        low, high = tl.where(now, found_a, low), tl.where(now, found_b, high)
        codes = tl.where(now, tl.where(flip, minus[3] | 1 << 16, plus[3]), codes)
        moves, miss_a, miss_b = feedback + (stride * 32 + 2 * pair) * 32 + 2 * k, wanted_a - found_a, wanted_b - found_b
        low_push += tl.load(moves) * miss_a + tl.load(moves + 1) * miss_b
        high_push += tl.load(moves + 32) * miss_a + tl.load(moves + 33) * miss_b

    best = (stride == tl.argmin(loss, 1, keep_dims=True)) & (row < rows)
    tl.store(values + low_at, low * unit, best)
    tl.store(values + high_at, high * unit, best)
    for part in tl.static_range(3):
        tl.store(words + (part * rows + row) * 16 + pair + 0 * stride, (codes >> 8 * part).to(tl.uint8), best)
    tl.store(strides + row + 0 * stride, (stride + 0 * row).to(tl.uint8), best)
    tl.store(losses + row + 0 * stride, tl.load(losses + row, row < rows) + loss * unit * unit, best)
