"""What `greedy` and `tune` share: chips of their own, and repeatable noise."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nomac.analog.layer import AnalogLayer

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
