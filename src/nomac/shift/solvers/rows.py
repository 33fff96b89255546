"""Matrices with the same inputs, stacked and taken a piece at a time. Each rank takes its share of the rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nomac.runtime.ranks import Ranks
from nomac.shift.format import GROUP, Format, PackedMatrix, padded_width

_CACHED, _SOLVED = 2**20, 2**25  # weights in a piece: for one pass over them, and for a solver


@dataclass(frozen=True)
class Rows:
    weights: list[Tensor]
    device: torch.device
    ranks: Ranks

    def column_shares(self) -> Tensor:
        """The mean over rows of each squared weight over its row's mean square."""
        total = torch.zeros(self.weights[0].shape[1], device=self.device)
        for rows in self._pieces(_CACHED):
            total += rows.square_().div_(rows.mean(1, keepdim=True).clamp(min=1e-30)).sum(0)
        return self.ranks.sum(total).cpu() / sum(map(len, self.weights))

    def solved(self, solve: Callable[[Tensor], PackedMatrix], format: Format, grouped: bool) -> list[PackedMatrix]:
        """Each matrix, whole on every rank."""
        parts, width = list(map(solve, self._pieces(_SOLVED))), padded_width(self.weights[0].shape[1])

        def join(field: str, dtype: type, *shape: int) -> NDArray:
            own = np.concatenate([np.empty((0, *shape), dtype), *(getattr(part, field) for part in parts)])
            return self.ranks.concat(torch.from_numpy(own)).numpy()

        packed, steps = join("packed", np.uint8, sum(format.sections(width))), join("steps", np.float32)
        scales = join("scales", np.int8, -(-width // GROUP), 2) if grouped else join("scales", np.int8, 1, 2)[:1]
        return PackedMatrix(format, width, packed, scales, steps).split(list(map(len, self.weights)))

    def _pieces(self, elements: int) -> Iterator[Tensor]:
        """fp32 copies on the device."""
        starts = list(accumulate(map(len, self.weights), initial=0))
        share, size = self.ranks.share(starts.pop()), max(1, elements // self.weights[0].shape[1])
        for start in share[::size]:
            end = min(start + size, share.stop)
            parts = [w[max(0, start - at) : max(0, end - at)] for w, at in zip(self.weights, starts, strict=True)]
            yield torch.cat(parts).to(self.device).float()
