"""Running statistics of a layer's input vectors. Their size does not depend on the amount of data."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nomac.errors import NomacError
from nomac.fit.replay import Replay, watch
from nomac.model.matrix import Geometry, geometry_of
from nomac.numerics.gram import PANEL, add_products
from nomac.numerics.tallies import add_channels, add_magnitudes
from nomac.runtime.defaults import usual_defaults
from nomac.runtime.ranks import ALONE, Ranks
from nomac.runtime.threads import parallel

Observer = Callable[[Tensor], None]


@contextmanager
def observing(replay: Replay, observers: Mapping[str, Observer], openings: bool | None = None) -> Iterator[None]:
    """Give each named layer's observer its vectors, as fp32 [groups, tokens, width], without padding.

    With `openings` true or false, they see only the batches that are openings, or only the others.
    """

    def show(name: str, x: Tensor) -> None:
        if openings is not None and openings != replay.batch.opening:
            return
        # The model's function modes would each see every small step.
        with torch._C.DisableTorchFunction(), usual_defaults():
            vectors, shape = geometry_of(replay.model.get_submodule(name)).unfold(x)
            if (real := replay.batch.unpadded(shape)) is not None:
                vectors = vectors[:, real]
            vectors = vectors.float().contiguous()
            if not vectors.sum().isfinite():
                raise NomacError(f"The input of layer {name!r} has NaN or infinity on the calibration data.")
            if vectors.numel():
                observers[name](vectors)

    replay.catch_up()
    with ExitStack() as hooks:
        for name in observers:
            hooks.enter_context(watch(replay.model, name, partial(show, name)))
        yield


class Moments:
    """Each channel's mean, mean square and largest magnitude; with `gram`, E[x x^T] too. Read them after `merge`.

    The matrix is on the device, and the rest on the CPU.
    """

    def __init__(self, width: int, gram: bool = False, device: torch.device | None = None) -> None:
        self.count = 0
        self._sums = torch.zeros(3, width, dtype=torch.float64, device=device)
        self._origin, self._offsets = torch.zeros(2, width, device=device)
        self._gram = torch.zeros(width, width, device=device) if gram else None

    def __call__(self, vectors: Tensor) -> None:
        x = vectors.flatten(0, -2)
        if not self.count:
            self._origin = x.mean(0)  # Products about it keep their digits where the mean dwarfs the spread.
        self.count += len(x)
        if x.is_cpu:
            with parallel() as parts:
                add_channels(x.numpy(), self._sums.numpy(), parts)
        else:
            wide = x.double()
            self._sums[:2] += torch.stack([wide.sum(0), wide.square().sum(0)])
            self._sums[2].clamp_(min=wide.abs().amax(0))
        if self._gram is not None:
            self._offsets += add_products(self._gram, x, self._origin)

    def merge(self, ranks: Ranks = ALONE) -> None:
        """Join the ranks' sums, and turn the products into the covariance."""
        count, total = self.count, self._sums[0].clone()
        self.count = int(ranks.sum(torch.tensor(count)))
        ranks.sum(self._sums[:2])
        ranks.max(self._sums[2])
        if self._gram is not None and self.count:
            # From products about this rank's origin, to those about its own mean, to those about the mean of all.
            mean = total / max(count, 1)
            shifts = torch.stack([self._offsets / max(count, 1), (mean - self._sums[0] / self.count).float()], 1)
            signed = shifts * shifts.new_tensor([-count, count])
            for start in range(0, len(mean), PANEL):
                end = start + PANEL
                panel = ranks.sum(self._gram[start:end, :end].addmm(signed[start:end], shifts[:end].T)) / self.count
                self._gram[start:end, :end], self._gram[:start, start:end] = panel, panel[:, :start].T
        self._sums = self._sums.cpu()

    @property
    def mean(self) -> Tensor:
        return (self._sums[0] / self.count).float()

    @property
    def power(self) -> Tensor:
        return (self._sums[1] / self.count).float()

    @property
    def variance(self) -> Tensor:
        mean, power = self._sums[:2] / self.count
        return (power - mean**2).float().clamp(min=0)

    @property
    def absmax(self) -> Tensor:
        return self._sums[2].float()

    @property
    def gram(self) -> Tensor:
        mean = self.mean.to(self.covariance.device)
        return self.covariance.addr(mean, mean)

    @property
    def covariance(self) -> Tensor:
        assert self._gram is not None
        return self._gram


class Magnitudes:
    """A histogram of |x| with 128 bins an octave: the bin is the top half of the float's bits."""

    # Upper edges, up to the largest finite float.
    EDGES = ((np.arange(0x7F80, dtype=np.uint32) << 16) | 0xFFFF).view(np.float32).astype(np.float64)

    def __init__(self) -> None:
        self.counts = np.zeros(len(self.EDGES), np.int64)
        self.largest = 0.0

    def __call__(self, vectors: Tensor) -> None:
        x = vectors.flatten(0, -2)
        if x.is_cpu:
            largest = float(np.uint32(add_magnitudes(x.numpy().view(np.uint32), self.counts)).view(np.float32))
        else:
            bins = (x.abs().view(torch.int32) >> 16).clamp_(max=len(self.counts) - 1)
            self.counts += bins.flatten().bincount(minlength=len(self.counts)).cpu().numpy()
            largest = x.abs().max().item()
        self.largest = max(self.largest, largest)

    def merge(self, ranks: Ranks) -> None:
        ranks.sum(torch.from_numpy(self.counts))
        self.largest = ranks.max(torch.tensor(self.largest)).item()

    def quantile(self, share: float) -> float:
        totals = self.counts.cumsum()
        return min(self.largest, float(self.EDGES[np.searchsorted(totals, share * totals[-1])]))

    def best_range(self, noise: float) -> float:
        """The range a with the least E[(|x| - a)+^2] + (noise a)^2: clipping against noise that grows with a."""
        counts, edges = self.counts[self.counts > 0], self.EDGES[self.counts > 0]
        above, first, second = ((counts * edges**power)[::-1].cumsum()[::-1] for power in range(3))
        clipping = second - 2 * edges * first + edges**2 * above
        return min(self.largest, float(edges[np.argmin(clipping + above[0] * (noise * edges) ** 2)]))


class Reservoir:
    """A uniform sample of at most `size` tokens, as [groups, tokens, width] on the CPU."""

    def __init__(self, size: int, shape: Geometry, seed: int) -> None:
        self.size = size
        self.vectors = torch.empty(shape.groups, 0, shape.width)
        self._keys = torch.empty(0)
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, vectors: Tensor) -> None:
        held = len(self._keys)
        keys = torch.cat([self._keys, torch.rand(vectors.shape[1], generator=self._generator)])
        kept = self._best(keys)
        fresh = vectors[:, kept[kept >= held] - held].cpu()
        self.vectors, self._keys = torch.cat([self.vectors[:, kept[kept < held]], fresh], 1), keys[kept]

    def merge(self, ranks: Ranks) -> None:
        """Each rank needs a seed of its own."""
        kept = self._best(keys := ranks.concat(self._keys))
        self.vectors, self._keys = (
            ranks.concat(self.vectors.transpose(0, 1))[kept].transpose(0, 1).contiguous(),
            keys[kept],
        )

    def _best(self, keys: Tensor) -> Tensor:
        return keys.topk(min(self.size, len(keys))).indices.sort().values
