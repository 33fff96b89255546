"""From float layers that read the same tensor, and their inputs' statistics, to shift layers."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from nomac.fit.job import Job
from nomac.fit.statistics import Magnitudes, Moments
from nomac.model.matrix import bias_of, weight_of
from nomac.numerics.precondition import Preconditioner, balanced_scale
from nomac.settings import ShiftSettings
from nomac.shift.format import Format, PackedMatrix, activation_limit, padded_width
from nomac.shift.layer import ShiftLayer
from nomac.shift.solvers import orp
from nomac.shift.solvers.joint import Solver
from nomac.shift.solvers.rows import Rows

_LATTICES = {
    "orp": ("pot2", "pot3", "pot4"),
    "pot": ("wide2", "pot3", "pot4"),
    "best": ("wide2", "pot3", "sum4"),
}
# The share of a token's largest value that its integers span, for Gaussian values, by activation bits.
_CLIPS = {4: 0.8, 6: 0.97}
_TO_TRUST_A_MEAN = 32  # vectors
_PEAK = 3.3  # the largest of some hundreds of Gaussian values, in standard deviations


def format_for(bits: int, settings: ShiftSettings) -> Format:
    return Format(_LATTICES[settings.lattice if settings.method == "joint" else "orp"][bits - 2], settings.bases)


def is_coarse(settings: ShiftSettings) -> bool:
    """With activations of few bits, `joint` centres them and allows for their noise."""
    return settings.method == "joint" and settings.act_bits in _CLIPS


class Fitting:
    """Making one chooses the preconditioner. With static scales, show it the inputs again before `layers`."""

    def __init__(self, job: Job, names: list[str], moments: Moments, settings: ShiftSettings) -> None:
        self.sources, self.settings = [job.original.get_submodule(name) for name in names], settings
        self._ranks, self._rows = job.ranks, partial(Rows, device=job.pager.device, ranks=job.ranks)
        self.moments = moments if moments.count else None
        self.weights = [weight_of(source) for source in self.sources]
        self._coarse = is_coarse(settings)
        self._magnitudes = Magnitudes()
        language = any(not tensor.is_floating_point() for batch in job.batches[:1] for tensor in batch.tensors)
        self.preconditioner = self._precondition(language)

    def __call__(self, vectors: Tensor) -> None:
        self._magnitudes(self.preconditioner(vectors))

    def layers(self, formats: list[Format]) -> list[ShiftLayer]:
        limit, step = activation_limit(self.settings.act_bits), None
        self._magnitudes.merge(self._ranks)
        if self._magnitudes.largest:
            # Rounding adds a variance of step^2 / 12.
            step = self._magnitudes.best_range(1 / (limit * math.sqrt(12))) / limit or self._magnitudes.largest / limit
        clip = _CLIPS[self.settings.act_bits] if self._coarse and self.settings.hadamard else 1.0
        # Where each layer has a bias to absorb the error on the mean input, only the variation matters.
        absorbs = self.settings.method == "joint" and all(source.bias is not None for source in self.sources)
        absorbs &= bool(self.moments and self.moments.count >= _TO_TRUST_A_MEAN)
        matrices = self._solve(formats, absorbs, step, clip * _PEAK / limit)

        layers = []
        for source, weight, matrix in zip(self.sources, self.weights, matrices, strict=True):
            layer = ShiftLayer(source, matrix, self.preconditioner, self.settings.act_bits, clip)
            layer.input_step = None if step is None else torch.tensor(step)
            if self.moments and (absorbs or self.preconditioner.mean is not None):
                layer.bias = self._bias(source, weight, matrix, self.moments.mean if absorbs else None)
            layers.append(layer)
        return layers

    def _precondition(self, language: bool) -> Preconditioner:
        moments, inputs = self.moments, self.weights[0].shape[1]
        scale, mean, hadamard = None, None, False
        if self.settings.method == "joint":
            hadamard, mean = self.settings.hadamard, moments.mean if moments and self._coarse else None
            # Each row has a step of its own, so each counts alike.
            columns = self._rows(self.weights).column_shares()
            # Feedback already cancels much of the error on strong channels, so fine activations lean to the weights.
            on_inputs, on_weights = (0.25, 0.25) if self._coarse or not (moments and hadamard) else (0.17, 0.4)
            power, trust = (
                (moments.variance, moments.count / (moments.count + 16)) if moments else (torch.ones(inputs), 0)
            )
            scale = balanced_scale(power, columns, (on_inputs * trust, on_weights))
        elif moments:
            scale = orp.smoothing(moments.absmax if language else moments.power.sqrt())
        return Preconditioner.fit(inputs, padded_width(inputs), scale, mean, hadamard, self.settings.seed)

    def _solve(
        self, formats: list[Format], centred: bool, step: float | None, relative_step: float
    ) -> list[PackedMatrix]:
        transform, moments, method = self.preconditioner, self.moments, self.settings.method
        gram = None
        if moments and method != "geo":
            gram = transform.gram(moments.covariance.clone() if centred else moments.gram)
        grouped = method != "joint" or not self.settings.hadamard
        solver = None
        if method == "joint":
            noise = 0.0
            if moments and self._coarse:
                power = (moments.variance * transform.terms()[1].square()).sum().item()
                power *= 2**transform.passes / transform.width
                noise = (step**2 if step else power * relative_step**2) / 12
            solver = Solver(transform.width, gram, moments.count if moments else 0, noise, grouped, self._ranks)

        def solve(format: Format, rows: Tensor) -> PackedMatrix:
            weight = transform.weights(rows)
            return solver.solve(weight, format) if solver else orp.solve(weight, format, gram)

        # Matrices of one format are solved as one.
        matrices: dict[int, PackedMatrix] = {}
        for format in dict.fromkeys(formats):
            members = [index for index, each in enumerate(formats) if each == format]
            solved = self._rows([self.weights[index] for index in members]).solved(
                partial(solve, format), format, grouped
            )
            matrices.update(zip(members, solved, strict=True))
        return [matrices[index] for index in range(len(formats))]

    def _bias(self, source: nn.Module, weight: Tensor, matrix: PackedMatrix, mean: Tensor | None) -> Tensor:
        """Puts back what centring takes from the output. Given the inputs' `mean`, makes that input exact."""
        rounded = self.preconditioner.original_weights(torch.from_numpy(matrix.dequantize()))
        bias = rounded @ self.preconditioner.terms()[0]
        if mean is not None:
            bias += (weight.float() - rounded) @ mean
        return bias if (own := bias_of(source)) is None else bias + own
