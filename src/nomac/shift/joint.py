"""`joint`: ORP's format, with its bits chosen to minimise the layer's output error.

The error of a row is e H e^T, with e = w - q and H = E[x x^T]. Write H = U U^T with U upper triangular. Then
micro-block B adds |(e_<B U_<B,B + e_B U_BB)|^2 whatever comes after it. So B is given the target
w_B + e_<B U_<B,B U_BB^-1 and the metric U_BB U_BB^T, and `kernels/search.py` finds its best bits.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nomac.network.matmul import product
from nomac.network.precondition import Floats
from nomac.network.threads import threads
from nomac.shift.format import BLOCK, GROUP, PAIRS, Format, PackedMatrix, Pairs, pack
from nomac.shift.kernels.search import plan, search

# c1 : c2. The best ratio is near 2.4 : 1, but this one is within 0.05 dB of it and costs a chip no multiplier.
RATIO = (2, 1)

# The top level, in standard deviations of a row, that suits Gaussian weights best: with one basis, and with two.
_REACH = {
    "pot2": (1.4, 1.45),
    "wide2": (1.5, 1.55),
    "pot3": (2.2, 2.15),
    "pot4": (2.55, 2.7),
    "sum4": (2.75, 2.4),
}
# Feedback widens what is rounded, and a clipped weight hurts the model more than its share of the error.
_HEADROOM = 1.07
_DAMPING = 0.01
# Without the Hadamard step, a group's scale is the best of these multiples of its first guess.
_GROUP_TRIALS = (0.85, 1.0, 1.2, 1.45)


class Solver:
    """The elimination of one Hessian, which all matrices that read the same inputs share.

    `gram` is E[x x^T] of `count` preconditioned inputs, and `noise` the variance that rounding adds to each.
    With no `gram`, all inputs count alike.
    """

    def __init__(self, width: int, gram: Tensor | None = None, count: int = 0, noise: float = 0.0) -> None:
        blocks = width // BLOCK
        self._noise, self._upper, self._feedback = noise, None, None
        self._metrics = np.broadcast_to(np.eye(BLOCK), (blocks, BLOCK, BLOCK)).copy()
        if gram is None or not (level := gram.diagonal().mean().item()) > 0:
            return
        # Few samples miss many directions, which damping must then protect.
        damped = gram.flip(0, 1)
        damped.diagonal().add_(noise + level * (_DAMPING + min(10.0, 0.05 * (width / count) ** 2)))
        self._upper = torch.linalg.cholesky(damped).flip(0, 1)
        own = self._upper.view(blocks, BLOCK, blocks, BLOCK).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        rows = self._upper.T.reshape(blocks, BLOCK, width)
        self._feedback = (
            torch.linalg.solve_triangular(own.mT, rows, upper=False).reshape(width, width).contiguous()
        )
        self._metrics = (own.double() @ own.double().mT).numpy() / level

    def solve(self, weight: Tensor, format: Format, grouped: bool) -> PackedMatrix:
        """`weight` is [rows, width], preconditioned. `grouped` gives each group a scale of its own."""
        rows, width = weight.shape
        targets = weight.T.contiguous()  # The search runs along rows.
        if self._noise and self._upper is not None:
            # Noisy inputs are best met by smaller weights, most of all where the signal is weak.
            targets -= self._noise * torch.cholesky_solve(targets.flip(0), self._upper.flip(0, 1)).flip(0)
        ratio = RATIO if format.bases == 2 else (1, 0)
        reach = _HEADROOM * _REACH[format.lattice][format.bases - 1] / math.hypot(*ratio) / format.top
        most = format.scale_limit // ratio[0] if grouped else 1
        if grouped:
            guesses = torch.stack([_group_unit(part, reach, ratio, format) for part in targets.split(GROUP)])
            steps = guesses.amax(0) * (max(_GROUP_TRIALS) / most)
        else:
            steps = targets.square().mean(0).sqrt() * reach
        steps = steps.bfloat16().float()
        safe = torch.where(steps > 0, steps, 1)

        threads()
        search = _Search(
            format, ratio, self._feedback, *plan(self._metrics, PAIRS if format.bases == 2 else 1)
        )
        errors, found, multiples = torch.empty(width, rows), [], []
        for start in range(0, width, GROUP):
            span = slice(start, start + GROUP)
            goal = targets[span]
            if start and self._feedback is not None:
                goal = goal + product(self._feedback[span, :start], errors[:start].T)
            trials = torch.ones(1, rows)
            if grouped:
                guess = _group_unit(goal, reach, ratio, format) / safe
                trials = (torch.tensor(_GROUP_TRIALS)[:, None] * guess).round().clamp(1, most)
            misses, bits, best = search.group(start, targets[span], goal, trials * safe)
            errors[span] = misses
            found.append(bits)
            multiples.append(trials.gather(0, best[None])[0])

        words, strides = (np.concatenate(parts) for parts in zip(*found, strict=True))
        first, second, negative = words.transpose(1, 2, 0, 3)
        pairs = Pairs(first, second, negative.view(bool), strides.T)
        scales = torch.stack(multiples, 1)[..., None].numpy() * ratio if grouped else np.array([[ratio]])
        return PackedMatrix(format, width, pack(pairs, format), scales.astype(np.int8), steps.numpy())


def _group_unit(group: Tensor, reach: float, ratio: tuple[int, int], format: Format) -> Tensor:
    """Between the unit that suits a Gaussian group and the one that just spans its largest weight."""
    gaussian, spanning = (
        group.square().mean(0).sqrt() * reach,
        group.abs().amax(0) / (sum(ratio) * format.top),
    )
    return (gaussian * torch.maximum(gaussian, spanning)).sqrt()


@dataclass(frozen=True)
class _Search:
    format: Format
    ratio: tuple[int, int]
    feedback: Tensor | None  # [width, width]: between micro-blocks
    inner_feedback: Floats  # these two are from `plan`
    costs: Floats

    def group(self, start: int, weights: Tensor, goal: Tensor, units: Tensor) -> tuple[Tensor, tuple, Tensor]:
        """Search one group, [inputs, rows], with each of several `units` [trials, rows].

        Returns, for each row's best trial, the errors, the words and strides, and the trial's index.
        """
        trials, rows = units.shape
        if trials > 1:
            weights, goal = weights.repeat(1, trials), goal.repeat(1, trials)
        blocks, errors, losses = (
            len(goal) // BLOCK,
            torch.empty_like(goal),
            np.zeros((1, trials * rows), np.float32),
        )
        words = np.empty((blocks, 3, trials * rows, PAIRS), np.uint8)
        strides = np.empty((blocks, trials * rows), np.uint8)
        levels = tuple(map(np.float32, self.format.levels))
        for block in range(blocks):
            done, span = block * BLOCK, slice(block * BLOCK, (block + 1) * BLOCK)
            target, values = goal[span], errors[span]
            if done and self.feedback is not None:
                target = target.addmm(self.feedback[start:][span, start : start + done], errors[:done])
            index = start // BLOCK + block
            plans = (self.inner_feedback[index], self.costs[index], levels, *map(float, self.ratio))
            search(
                target.numpy(),
                units.view(1, -1).numpy(),
                *plans,
                values.numpy(),
                words[block],
                strides[block],
                losses,
            )
            torch.sub(weights[span], values, out=values)
        best = losses.reshape(trials, rows).argmin(0)
        kept = best * rows + np.arange(rows) if trials > 1 else slice(None)
        return errors[:, kept], (words[:, :, kept], strides[:, kept]), torch.from_numpy(best)
