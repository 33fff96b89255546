"""What `greedy` and `tune` share: repeatable noise, and the end-to-end score."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nomac.analog.layer import AnalogLayer
from nomac.errors import NomacError
from nomac.network.batches import Batch
from nomac.network.metrics import Metric, choose_metric, positions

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


def set_noise(layers: Iterable[AnalogLayer], batch: int) -> None:
    """Give the next call of the model the noise of a numbered batch."""
    for layer in layers:
        layer.draw = batch << 20


class Judge:
    """Scores outputs on some batches against the float model's. Lower is better."""

    def __init__(self, original: nn.Module, batches: list[Batch], metric: str | Metric | None) -> None:
        with torch.no_grad():
            self.batches, self.references = batches, [batch.run(original) for batch in batches]
        self.metric = choose_metric(metric, self.references[0], batches[0])
        self.sizes = [len(positions(*pair)) for pair in zip(self.references, batches, strict=True)]
        # Fail now, not after the long work, if the metric needs what the data lacks.
        self(self.references)

    @torch.no_grad()
    def __call__(self, outputs: Iterable[Any]) -> float:
        rows = zip(outputs, self.references, self.batches, strict=True)
        try:
            scores = [float(self.metric(*row)) for row in rows]
        except TypeError as error:
            raise NomacError(f"A metric takes (output, reference, batch) and returns a number: {error}") from error
        return sum(score * size for score, size in zip(scores, self.sizes, strict=True)) / sum(self.sizes)
