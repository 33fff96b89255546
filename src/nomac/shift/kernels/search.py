"""The joint search of one micro-block's codes, signs and stride, for many rows at once.

With scales (c1, c2), a pair's weights (a, b) are a lattice point (p, q) turned and stretched:

    a = c1 p + e c2 q,    b = c1 q - e c2 p.

Turning (a, b) back and rounding gives the nearest point for a sign e. Both signs are tried, and every stride.
Under each stride, a pair's error is fed to the pairs after it, so the winner is the best with feedback.
"""

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nomac.numerics.simd import LANES, Floats, Lanes, full, load, store, where
from nomac.runtime.jit import kernel
from nomac.shift.format import BLOCK, PAIRS

f32 = np.float32


@kernel(parallel=True)
def plan(metrics: NDArray[np.float64], strides: int) -> tuple[Floats, Floats]:
    """For each micro-block's 32 x 32 metric and each stride, an elimination of the pairs in their order.

    Returns feedback [blocks, strides, 32, 32], where [n, m] is how much of pair-ordered lane m's error moves
    lane n, and costs [blocks, strides, 16, 3], the 2 x 2 metric of each pair once later pairs have adapted.
    """
    feedback = np.zeros((len(metrics), strides, BLOCK, BLOCK), np.float32)
    costs = np.empty((len(metrics), strides, PAIRS, 3), np.float32)
    for block in numba.prange(len(metrics)):
        m = np.empty((BLOCK, BLOCK))
        for stride in range(strides):
            for n in range(BLOCK):
                for k in range(BLOCK):
                    m[n, k] = metrics[block, _lane(n, stride), _lane(k, stride)]
            for i in range(BLOCK - 2, -1, -2):
                aa, ab, bb = m[i, i], m[i, i + 1], m[i + 1, i + 1]
                cost = costs[block, stride, i // 2]
                cost[0], cost[1], cost[2] = aa, 2 * ab, bb
                for k in range(i):
                    to_a = (bb * m[i, k] - ab * m[i + 1, k]) / (aa * bb - ab * ab)
                    to_b = (aa * m[i + 1, k] - ab * m[i, k]) / (aa * bb - ab * ab)
                    feedback[block, stride, i, k], feedback[block, stride, i + 1, k] = to_a, to_b
                    for n in range(i):
                        m[k, n] -= to_a * m[i, n] + to_b * m[i + 1, n]
    return feedback, costs


@kernel(inline="always")
def _lane(position: int, stride: int) -> int:
    return position // 2 if position % 2 == 0 else PAIRS + (position // 2 ^ stride)


def search(
    targets: Tensor, units: Tensor, feedback: Tensor, costs: Tensor, levels: tuple[int, ...], c1: int, c2: int,
    values: Tensor, words: Tensor, strides: Tensor, losses: Tensor,
) -> None:  # fmt: skip
    """Quantize `targets` [32, rows] in steps of `units` [1, rows].

    Writes the weights' `values` [32, rows], the `strides` [rows], and `words` [3, rows, 16]: each pair's two
    codes and whether its sign is negative. Adds to each row's `losses` [1, rows].
    """
    inputs, outputs = (targets, units, feedback, costs), (values, words, strides, losses)
    _search(*(t.numpy() for t in inputs), tuple(map(f32, levels)), float(c1), float(c2), *(t.numpy() for t in outputs))


@kernel(parallel=True)
def _search(
    targets: Floats, units: Floats, feedback: Floats, costs: Floats, levels: tuple[float, ...],
    c1: float, c2: float, values: Floats, words: NDArray[np.uint8], strides: NDArray[np.uint8], losses: Floats,
) -> None:  # fmt: skip
    for tile in numba.prange((targets.shape[1] + LANES - 1) // LANES):
        outputs = (values, words, strides, losses)
        _search_rows(targets, units, feedback, costs, levels, f32(c1), f32(c2), outputs, tile * LANES)


@kernel(error_model="numpy")
def _search_rows(
    targets: Floats, units: Floats, feedback: Floats, costs: Floats, levels: tuple[float, ...],
    c1: float, c2: float, outputs: tuple, start: int,
) -> None:  # fmt: skip
    """LANES rows, one in each vector lane."""
    values, words, strides, losses = outputs
    goal, error = np.empty((BLOCK, LANES), f32), np.empty((BLOCK, LANES), f32)
    # For each pair p, q and e; then the stride.
    trial, kept = np.empty((3 * PAIRS + 1, LANES), f32), np.zeros((3 * PAIRS + 1, LANES), f32)
    unit, least = load(units, 0, start), full(np.inf)
    for lane in range(BLOCK):
        store(goal, lane, 0, load(targets, lane, start) / unit)

    for stride in range(len(costs)):
        loss = full(0)
        for pair in range(PAIRS):
            n, wanted_a, wanted_b = 2 * pair, load(goal, pair, 0), load(goal, PAIRS + (pair ^ stride), 0)
            a, b = wanted_a, wanted_b
            for m in range(n):
                earlier = load(error, m, 0)
                a, b = a + feedback[stride, n, m] * earlier, b + feedback[stride, n + 1, m] * earlier
            cost = (costs[stride, pair, 0], costs[stride, pair, 1], costs[stride, pair, 2])
            plus, minus = _nearest(a, b, c1, c2, levels, cost), _nearest(a, b, c1, -c2, levels, cost)
            flip = minus[0] < plus[0]
            p, q, e = where(flip, minus[1], plus[1]), where(flip, minus[2], plus[2]), where(flip, -1, 1)
            loss += where(flip, minus[0], plus[0])
            store(error, n, 0, wanted_a - c1 * p - c2 * e * q)
            store(error, n + 1, 0, wanted_b - c1 * q + c2 * e * p)
            store(trial, pair, 0, p)
            store(trial, PAIRS + pair, 0, q)
            store(trial, 2 * PAIRS + pair, 0, e)
        store(trial, 3 * PAIRS, 0, full(stride))
        better = loss < least
        least = where(better, loss, least)
        for k in range(len(kept)):
            store(kept, k, 0, where(better, load(trial, k, 0), load(kept, k, 0)))

    store(losses, 0, start, load(losses, 0, start) + least * unit * unit)
    for pair in range(PAIRS):
        p, q, e = load(kept, pair, 0), load(kept, PAIRS + pair, 0), load(kept, 2 * PAIRS + pair, 0)
        store(values, pair, start, (c1 * p + c2 * e * q) * unit)
        store(error, pair, 0, (c1 * q - c2 * e * p) * unit)
        store(trial, pair, 0, _code(p, levels))
        store(trial, PAIRS + pair, 0, _code(q, levels))
    for r in range(min(LANES, len(strides) - start)):
        strides[start + r] = stride = int(kept[3 * PAIRS, r])
        for pair in range(PAIRS):
            values[PAIRS + (pair ^ stride), start + r] = error[pair, r]
            words[0, start + r, pair], words[1, start + r, pair] = trial[pair, r], trial[PAIRS + pair, r]
            words[2, start + r, pair] = kept[2 * PAIRS + pair, r] < 0


@kernel(inline="always")
def _nearest(
    a: Lanes, b: Lanes, c1: float, turn: float, levels: tuple[float, ...], cost: tuple[float, float, float]
) -> tuple[Lanes, Lanes, Lanes]:
    """The loss and the levels (p, q) of the nearest point, for one sign."""
    along, across = c1 / (c1 * c1 + turn * turn), turn / (c1 * c1 + turn * turn)
    u, v = along * a - across * b, along * b + across * a
    p = q = full(levels[0])
    for k in range(1, len(levels)):
        threshold = (levels[k - 1] + levels[k]) * f32(0.5)
        p, q = where(u > threshold, levels[k], p), where(v > threshold, levels[k], q)
    x, y = a - c1 * p - turn * q, b - c1 * q + turn * p
    return (cost[0] * x + cost[1] * y) * x + cost[2] * y * y, p, q


@kernel(inline="always")
def _code(level: Lanes, levels: tuple[float, ...]) -> Lanes:
    code = full(0)
    for k in range(1, len(levels)):
        code = where(level > levels[k - 1], k, code)
    return code
