"""The end-to-end score that `greedy` and `tune` lower."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nomac.data.batches import Batch
from nomac.errors import NomacError, first_line
from nomac.fit import objectives
from nomac.fit.gradients import Trial, try_out
from nomac.fit.job import Job
from nomac.fit.metrics import main_output, positions
from nomac.fit.objectives import Metric
from nomac.runtime.trees import tensors_in

_TRIAL_ERROR = 0.5  # the relative error of a layer on very noisy tiles
_OTHER_WAYS = "Use a method that needs no metric, such as quantile, or pass your own metric from Python."


def reads_hidden(job: Job, metric: str | Metric | None) -> bool:
    """Whether the metric is `hidden`, which a text classifier gets by default."""
    return metric == "hidden" or (metric is None and objectives.is_text_classifier(job.original, job.batches[0]))


class Judge:
    """Scores outputs on some batches against the float model's. Lower is better.

    Each rank gives it the outputs for its `own` batches, and all get the same score. Models must run within
    `reading`. Making a judge takes only the float model, and refuses a metric that cannot work, so make it before the
    long work. With `gradients`, the metric must also pass one back to the layers.
    """

    def __init__(self, job: Job, batches: list[Batch], metric: str | Metric | None, gradients: bool = False) -> None:
        self.batches, self.own, self._ranks = batches, job.ranks.share(len(batches)), job.ranks
        self.reads_hidden = reads_hidden(job, metric)
        self._chosen = metric
        with self.reading(job.original), torch.no_grad():
            self._references = [batches[index].run(job.original) for index in self.own]
            first = self._references[0] if 0 in self.own else batches[0].run(job.original)
            trial = self._try_out(job, gradients)
        self.overwrites = trial.overwrites
        self._check_output(first)
        self._metric = self._make_metric(first)
        self._sizes = [self._size(output, batches[i]) for i, output in zip(self.own, self._references, strict=True)]

        # The first batch is scored with noise, as a search would, and every other must have what the metric needs.
        with torch.set_grad_enabled(gradients):
            score = self.score(trial.output, first, batches[0])
        if gradients and not (isinstance(score, Tensor) and score.requires_grad):
            raise NomacError("The metric or the model passes no gradient, which tune needs. Use the method greedy.")
        if math.isnan(_number(score)):
            raise NomacError("The metric is NaN on this data, so a search has nothing to go on.")
        for index, reference in zip(self.own, self._references, strict=True):
            if index > 0:
                self.score(reference, reference, batches[index])

    def reading(self, model: nn.Module) -> AbstractContextManager:
        """Within this context, the model's output has all that the metric reads."""
        return objectives.giving_hidden_states(model) if self.reads_hidden else nullcontext()

    def score(self, output: Any, reference: Any, batch: Batch) -> Any:
        """The metric on one batch."""
        compares = not callable(self._chosen) and self._chosen not in ("accuracy", "perplexity")
        if compares and main_output(output).shape != main_output(reference).shape:
            raise NomacError(
                f"The shape of the model's output changes with noise, so it cannot be compared. {_OTHER_WAYS}"
            )
        try:
            score = self._metric(output, reference, batch)
            if isinstance(score, Tensor) and score.numel() != 1:
                raise TypeError(f"this one returns a tensor of shape {tuple(score.shape)}")
            _number(score)
        except TypeError as error:
            raise NomacError(f"A metric takes (output, reference, batch) and returns a number: {error}") from error
        return score

    @torch.no_grad()
    def __call__(self, outputs: Iterable[Any]) -> float:
        rows = zip(outputs, self._references, (self.batches[index] for index in self.own), strict=True)
        scores = [float(self.score(*row)) for row in rows]
        sums = [sum(score * size for score, size in zip(scores, self._sizes, strict=True)), sum(self._sizes)]
        total, size = self._ranks.sum(torch.tensor(sums, dtype=torch.float64)).tolist()
        return total / size

    def _try_out(self, job: Job, gradients: bool) -> Trial:
        try:
            return try_out(job.original, job.layers, self.batches[0], _TRIAL_ERROR, gradients)
        except RuntimeError as error:
            if not gradients:
                raise
            cause = first_line(error)
            raise NomacError(f"The model cannot run with gradients ({cause}). Use the method greedy.") from error

    def _check_output(self, reference: Any) -> None:
        if callable(self._chosen):
            return
        try:
            output = main_output(reference)
        except NomacError as error:
            raise NomacError(f"{error} {_OTHER_WAYS}") from None
        if not output.numel():
            raise NomacError(f"The model's output is empty on this data. {_OTHER_WAYS}")
        if self._chosen == "kl" and output.shape[-1:].numel() < 2:
            raise NomacError("The metric kl needs two or more logits, and this model gives one. Use l2.")
        if self._chosen == "perplexity":
            tokens = self.batches[0].kwargs.get("input_ids")
            if tokens is not None and tokens.max() >= output.shape[-1:].numel():
                raise NomacError("Perplexity needs a causal language model, and batches with input_ids.")

    def _make_metric(self, first: Any) -> Metric:
        if not self.reads_hidden:
            return objectives.choose_metric(self._chosen, first, self.batches[0])
        pairs = zip(self.own, self._references, strict=True)
        power = sum(objectives.power_of(reference, self.batches[index]).item() for index, reference in pairs)
        return objectives.hidden_metric(self._ranks.sum(torch.tensor(float(power))).item() / len(self.batches))

    def _size(self, reference: Any, batch: Batch) -> int:
        """How much a batch counts: as many positions as the metric reads."""
        if self.reads_hidden and reference["hidden"]:
            reference = reference["hidden"][-1]
        if not tensors_in(reference) or not main_output(reference).numel():
            return len(batch)
        return len(positions(reference, batch))


def _number(score: Any) -> float:
    return float(score.detach() if isinstance(score, Tensor) else score)
