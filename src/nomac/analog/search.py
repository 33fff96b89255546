"""What `greedy` and `tune` share: repeatable noise, and the end-to-end score."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nomac.analog.layer import AnalogLayer
from nomac.errors import NomacError
from nomac.network.batches import Batch
from nomac.network.job import Job
from nomac.network.metrics import positions
from nomac.network.objectives import Metric, choose_metric

# A search meets other devices and noise than any evaluation, whose seeds lie below this.
_SEARCH_SEEDS = 2**31


@contextmanager
def searching(layers: Iterable[AnalogLayer], seed: int) -> Iterator[None]:
    layers = list(layers)
    for layer in layers:
        layer.searching = True
        layer.configure(layer.hardware, _SEARCH_SEEDS + seed)
    try:
        yield
    finally:
        for layer in layers:
            layer.searching = False
            layer.configure(layer.hardware, seed)


def set_noise(layers: Iterable[AnalogLayer], batch: int) -> None:
    """Give the next call of the model the noise of a numbered batch."""
    for layer in layers:
        layer.draw = batch << 20


class Judge:
    """Scores outputs on some batches against the float model's. Lower is better.

    Each rank gives it the outputs for its `own` batches, and all get the same score.
    """

    def __init__(self, job: Job, batches: list[Batch], metric: str | Metric | None) -> None:
        self.batches, self.own, self._ranks = batches, job.ranks.share(len(batches)), job.ranks
        with torch.no_grad():
            self._references = [batches[index].run(job.original) for index in self.own]
            first = self._references[0] if self.own else batches[0].run(job.original)
        self.metric = choose_metric(metric, first, batches[0])
        self._sizes = [len(positions(output, batches[i])) for i, output in zip(self.own, self._references, strict=True)]
        # Fail now, not after the long work, if the metric needs what the data lacks.
        self(self._references)

    @torch.no_grad()
    def __call__(self, outputs: Iterable[Any]) -> float:
        rows = zip(outputs, self._references, (self.batches[index] for index in self.own), strict=True)
        try:
            scores = [float(self.metric(*row)) for row in rows]
        except TypeError as error:
            raise NomacError(f"A metric takes (output, reference, batch) and returns a number: {error}") from error
        sums = [sum(score * size for score, size in zip(scores, self._sizes, strict=True)), sum(self._sizes)]
        total, size = self._ranks.sum(torch.tensor(sums, dtype=torch.float64)).tolist()
        return total / size
