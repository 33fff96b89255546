"""`joint`: ORP's format, with its bits chosen to minimise the layer's output error.

The error of a row is e H e^T, with e = w - q and H = E[x x^T]. Write H = L^T L with L lower triangular. Then
micro-block B adds |L_B,<B e_<B + L_BB e_B|^2 whatever comes after it. So B is given the target
w_B + L_BB^-1 L_B,<B e_<B and the metric L_BB^T L_BB, and `kernels/search.py` finds its best bits.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nomac.numerics.matmul import product
from nomac.runtime.device import gpu_kernels
from nomac.runtime.ranks import ALONE, Ranks
from nomac.runtime.threads import parallel
from nomac.shift.format import BLOCK, GROUP, PAIRS, RATIO, Format, PackedMatrix, Pairs, pack
from nomac.shift.kernels.search import plan, search
from nomac.shift.solvers import orp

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
_GROUP_TRIALS = 6
_PANEL = 256  # rows of the factor that are found at once


class Solver:
    """The elimination of one Hessian, which all matrices that read the same inputs share.

    `gram` is E[x x^T] of `count` preconditioned inputs, and `noise` the variance that rounding adds to each.
    With no `gram`, all inputs count alike. `grouped` gives each group of a row a scale of its own.

    The noise only damps the feedback, which would otherwise grow weights that the noise then meets. Shrinking the
    weights, as a Wiener filter does, lowers each layer's error but tripled ViT-B's KL.
    """

    def __init__(
        self,
        width: int,
        gram: Tensor | None = None,
        count: int = 0,
        noise: float = 0.0,
        grouped: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        """It may overwrite `gram`."""
        blocks, self.grouped = width // BLOCK, grouped
        self._damped, self._feedback, self._plans = None, None, dict[int, tuple[Tensor, ...]]()
        self._metrics = np.broadcast_to(np.eye(BLOCK), (blocks, BLOCK, BLOCK)).copy()
        if gram is None or not (level := gram.diagonal().mean().item()) > 0:
            return
        # Few samples miss many directions, which damping must then protect.
        gram.diagonal().add_(noise + level * (_DAMPING + min(10.0, 0.05 * (width / count) ** 2)))
        self._damped = gram.clone() if grouped else None
        self._feedback = lower = _factor(gram, ranks)
        own = lower.view(blocks, BLOCK, blocks, BLOCK).diagonal(dim1=0, dim2=2).permute(2, 0, 1).double()
        self._metrics = (own.mT @ own).cpu().numpy() / level
        for block, inverse in enumerate(torch.linalg.inv(own).float()):
            rows = lower[block * BLOCK : (block + 1) * BLOCK, : block * BLOCK]
            rows.copy_(inverse @ rows)

    def solve(self, weight: Tensor, format: Format) -> PackedMatrix:
        """`weight` is [rows, width], preconditioned."""
        grouped = self.grouped
        rows, width = weight.shape
        targets = weight.T.contiguous()  # The search runs along rows.
        ratio = RATIO if format.bases == 2 else (1, 0)
        reach = _HEADROOM * _REACH[format.lattice][format.bases - 1] / math.hypot(*ratio) / format.top
        most = format.scale_limit // ratio[0] if grouped else 1
        if grouped:
            steps = (
                torch.stack([_trial_units(part, reach, ratio, format)[-1] for part in targets.split(GROUP)]).amax(0)
                / most
            )
        else:
            steps = targets.square().mean(0).sqrt() * reach
        steps = steps.bfloat16().float()
        safe = torch.where(steps > 0, steps, 1)

        if (count := PAIRS if format.bases == 2 else 1) not in self._plans:
            with parallel():
                parts = plan(self._metrics, count)
            self._plans[count] = tuple(torch.from_numpy(part).to(weight.device) for part in parts)
        search = _Search(format, ratio, self._feedback, *self._plans[count])
        errors, found, multiples = torch.empty_like(targets), [], []
        for start in range(0, width, GROUP):
            span = slice(start, start + GROUP)
            goal = targets[span]
            if start and self._feedback is not None:
                goal = goal + product(self._feedback[span, :start], errors[:start].T)
            trials = weight.new_ones(1, rows)
            if grouped:
                trials = (_trial_units(goal, reach, ratio, format) / safe).round().clamp(1, most)
            misses, bits, best = search.group(start, targets[span], goal, trials * safe)
            errors[span] = misses
            found.append(bits)
            multiples.append(trials.gather(0, best[None])[0])

        words, strides = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
        first, second, negative = words.transpose(1, 2, 0, 3)
        pairs = Pairs(first, second, negative.view(bool), strides.T)
        if not grouped:
            return PackedMatrix(format, width, pack(pairs, format), np.array([[ratio]], np.int8), steps.cpu().numpy())
        scales = (torch.stack(multiples, 1) * steps[:, None])[..., None] * steps.new_tensor(ratio)
        if self._damped is not None:
            # Unmixed, a few channels can hold nearly all of an important input, and nothing after them can make
            # up for their error. The groups' scales can, as they have many more bits than a code.
            scales = orp.refit(targets.T, self._damped, pairs, format, scales)
        return orp.with_scales(pairs, format, scales)


def _factor(matrix: Tensor, ranks: Ranks) -> Tensor:
    """L, in place, a panel of rows at a time from the last. The ranks share out the products."""
    for start in reversed(range(0, len(matrix), _PANEL)):
        end = min(start + _PANEL, len(matrix))
        panel, share = matrix[start:end, :end], ranks.share(len(matrix) - end)
        explained = torch.zeros_like(panel)
        for rows in matrix[end + share.start : end + share.stop, :end].split(4 * _PANEL) if share else ():
            explained += product(rows[:, start:].T.contiguous(), rows.contiguous().T)
        panel -= ranks.sum(explained)
        own = torch.linalg.cholesky(panel[:, start:].flip(0, 1)).flip(0, 1)
        # A product with the inverse is quicker than a triangular solve of the whole panel.
        inverse = torch.linalg.inv(own.double())
        panel[:, :start] = product(inverse.float(), panel[:, :start].contiguous().T)
        panel[:, start:], matrix[start:end, end:] = own.T, 0
    return matrix


def _trial_units(group: Tensor, reach: float, ratio: tuple[int, int], format: Format) -> Tensor:
    """[trials, rows]: from the unit that suits a Gaussian group to one that spans the group's largest weight.

    Unmixed rows have outliers, which often meet the strongest inputs. Clipping one ruins the model.
    """
    least = 0.85 * reach * group.square().mean(0).sqrt()
    most = torch.maximum(1.6 * least, group.abs().amax(0) / (ratio[0] * format.top))
    return least * (most / least.clamp(min=1e-30)) ** torch.linspace(0, 1, _GROUP_TRIALS, device=group.device)[:, None]


@dataclass(frozen=True)
class _Search:
    format: Format
    ratio: tuple[int, int]
    feedback: Tensor | None  # [width, width]: between micro-blocks
    inner_feedback: Tensor  # these two are from `plan`
    costs: Tensor

    def group(self, start: int, weights: Tensor, goal: Tensor, units: Tensor) -> tuple[Tensor, tuple, Tensor]:
        """Search one group, [inputs, rows], with each of several `units` [trials, rows].

        Returns, for each row's best trial, the errors, the words and strides, and the trial's index.
        """
        trials, rows = units.shape
        if trials > 1:
            weights, goal = weights.repeat(1, trials), goal.repeat(1, trials)
        blocks, errors, losses = len(goal) // BLOCK, torch.empty_like(goal), goal.new_zeros(1, trials * rows)
        words = goal.new_empty(blocks, 3, trials * rows, PAIRS, dtype=torch.uint8)
        strides = goal.new_empty(blocks, trials * rows, dtype=torch.uint8)
        kernel = search if goal.is_cpu else gpu_kernels("shift.kernels.gpu_search").search
        for block in range(blocks):
            done, span = block * BLOCK, slice(block * BLOCK, (block + 1) * BLOCK)
            target, values = goal[span], errors[span]
            if done and self.feedback is not None:
                target = target.addmm(self.feedback[start:][span, start : start + done], errors[:done])
            index = start // BLOCK + block
            plans = (self.inner_feedback[index], self.costs[index], self.format.levels, *self.ratio)
            with parallel():
                kernel(target, units.view(1, -1), *plans, values, words[block], strides[block], losses)
            torch.sub(weights[span], values, out=values)
        best = losses.view(trials, rows).argmin(0)
        kept = best * rows + torch.arange(rows, device=best.device) if trials > 1 else slice(None)
        return errors[:, kept], (words[:, :, kept], strides[:, kept]), best
