"""Tiles' figures as colours and bars for the page."""

import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from nomac.analog.ranges.diagnostics import HISTOGRAM_EDGES

# Each map's key, its title, and the values at the good and the bad end of its colours.
MAPS = (("snr", "SNR", "30 dB", "0 dB"), ("clipped", "Inputs clipped", "0.001%", "30%"))
RANGE_AT = int(np.searchsorted(HISTOGRAM_EDGES, 0))
BINS = len(HISTOGRAM_EDGES) - 1


def shade(badness: float) -> str:
    return to_hex(colormaps["YlOrRd"](min(1.0, max(0.0, badness))))


def colour(tile: dict[str, Any], key: str) -> str:
    if key not in tile:
        return "#ccc"
    return shade(1 - tile[key] / 30 if key == "snr" else (math.log10(tile[key] + 1e-12) + 5) / 4.5)


def histogram(layer: dict[str, Any]) -> list[float]:
    """Bar heights from 0 to 1, on a log scale so that the clipped tail shows."""
    heights = np.log1p(sum(np.array(tile.get("input_histogram", [0] * BINS)) for tile in layer["tiles"]))
    return (heights / (heights.max() or 1)).round(2).tolist()


def mean(layer: dict[str, Any], key: str) -> float:
    values = [tile[key] for tile in layer["tiles"] if key in tile]
    return sum(values) / len(values) if values else math.nan
