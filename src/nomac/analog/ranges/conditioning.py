"""Each layer's preconditioner, chosen by the error that it gives on simulated tiles."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from nomac.analog.hardware.config import Hardware
from nomac.analog.layer import AnalogLayer, preconditioner_for
from nomac.fit.statistics import Moments, Reservoir
from nomac.model.matrix import Geometry, weight_of
from nomac.numerics.precondition import Preconditioner, balanced_scale
from nomac.runtime.ranks import Ranks
from nomac.settings import AnalogSettings

_TOKENS, _COLUMNS = 256, 64
_RANGES = 0.6 ** np.arange(-1, 6)  # shares of the largest input
# A part costs logic on the chip, so it has to earn its place.
_WORTH_A_PART = 0.99
_OPENINGS_SHARE = 0.02  # of the power that a scale is balanced for
_NEGLIGIBLE = 1e-9  # of a token's power: float rounding


class InputSample:
    """What choosing needs to know of the vectors that some layers read."""

    def __init__(self, shape: Geometry, seed: int, device: torch.device, ranks: Ranks) -> None:
        self.moments, self.openings = (Moments(shape.width, device=device) for _ in range(2))
        self.sample, self.peaks = Reservoir(_TOKENS, shape, seed + ranks.rank), torch.empty(0, shape.width)

    def __call__(self, vectors: Tensor) -> None:
        self.moments(vectors)
        self.sample(vectors)
        # A few tokens can be far larger than the rest. They set the range, and a sample would miss them.
        rows = vectors.flatten(0, 1)
        self._keep_largest(torch.cat([self.peaks, rows[rows.norm(dim=1).argmax(), None].cpu()]))

    def merge(self, ranks: Ranks) -> None:
        for part in (self.moments, self.openings, self.sample):
            part.merge(ranks)
        self._keep_largest(ranks.concat(self.peaks))

    def _keep_largest(self, peaks: Tensor) -> None:
        self.peaks = peaks[peaks.norm(dim=1).topk(min(4, len(peaks))).indices]


def choose(
    source: nn.Module, inputs: InputSample, hardware: Hardware, settings: AnalogSettings
) -> tuple[Preconditioner | None, float]:
    """The best allowed preconditioner, or None, and its error as a share of the error without one."""
    weight = weight_of(source).float()
    probe = nn.Linear(weight.shape[1], 1, bias=False, device="meta")
    probe.weight = nn.Parameter(weight[:: -(-len(weight) // _COLUMNS)], requires_grad=False)
    vectors = inputs.sample.vectors.flatten(0, 1)
    x = torch.cat([inputs.peaks, vectors[:: -(-len(vectors) // _TOKENS)]])[None]
    if hardware.wires.model == "kirchhoff":
        hardware = hardware.changed(wires={"model": "formula"})

    candidates = [None, *_candidates(weight, inputs, settings)]
    errors = [_error(AnalogLayer(probe, "probe", hardware, each), x, len(inputs.peaks)) for each in candidates]
    parts = [sum(each.parts.values()) if each else 0 for each in candidates]
    best = int(np.argmin(np.divide(errors, _WORTH_A_PART ** np.array(parts))))
    return candidates[best], errors[best] / errors[0]


def _candidates(weight: Tensor, inputs: InputSample, settings: AnalogSettings) -> Iterator[Preconditioner]:
    moments, openings, width = inputs.moments, inputs.openings, weight.shape[1]
    mean = moments.mean if settings.centre else torch.zeros(width)
    scales: list[Tensor | None] = [None]
    if settings.scale:
        power = moments.variance + (moments.mean - mean).square()
        if openings.count:
            power += _OPENINGS_SHARE * (openings.variance + (openings.mean - mean).square())
        # Noise follows the channels' power, but the range must also span their peaks.
        peak = (moments.absmax - mean.abs()).square() + power
        scales += [balanced_scale(each, weight.square().mean(0)) for each in (power, peak)]
    for scale, mix in product(scales, (False, True)[: 1 + settings.hadamard]):
        if mix or scale is not None or settings.centre:
            padded = preconditioner_for(width, False, False, mix).width
            yield Preconditioner.fit(width, padded, scale, mean if settings.centre else None, mix, settings.seed)


def _error(layer: AnalogLayer, x: Tensor, peaks: int) -> float:
    """The squared error at the best of a few ranges. A token far above the usual size counts by its share."""
    exact = x[0] @ layer.matrix.T
    sizes = exact.square().sum(1)
    importance = 1 / sizes.clamp(min=4 * sizes[peaks:].median().item() + 1e-30)
    conditioned = layer.conditioned(x)
    largest = [conditioned[0, :, tile.inputs].abs().max().clamp(min=1e-30) for tile in layer.tiles]
    errors = []
    for share in _RANGES:
        layer.input_range, layer.draw = torch.stack(largest).view_as(layer.input_range) * share, 0
        errors.append(float((layer.multiply(x) - exact).square().sum(1) @ importance))
        if errors[-1] > min(errors):
            break
    return min(errors) + _NEGLIGIBLE * len(exact)
