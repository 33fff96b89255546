"""A shift design beside the multipliers that it would replace."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nomac.progress import track
from nomac.rtl.cost import Cost, core_cost
from nomac.rtl.design import Design
from nomac.rtl.liberty import Library
from nomac.rtl.switching import Workload
from nomac.rtl.weights import IntegerWeights
from nomac.shift.format import PackedMatrix

MULTIPLIERS = (
    *(IntegerWeights(bits, radix) for bits in (3, 4, 8) for radix in (4, 2)),
    IntegerWeights(4, dequantize=True),
)

# A layer's weights, and integer activations of [tokens, width].
Activity = tuple[PackedMatrix, NDArray[np.integer]]


def compare(design: Design, library: Library | None = None, activity: Activity | None = None) -> dict[str, Cost]:
    """The cost of the core of `design`, and of each multiplier's at the same size, by name."""
    designs = (design.weights, *MULTIPLIERS)
    return {
        weights.name: _cost_on(replace(design, weights=weights), library, activity)
        for weights in track(designs, "Synthesizing")
    }


def _cost_on(design: Design, library: Library | None, activity: Activity | None) -> Cost:
    """The core's cost, with its energy on that layer. A multiplier rounds the layer to its own codes."""
    if activity is None:
        return core_cost(design, library)
    matrix, x = activity
    return core_cost(design, library, Workload.sample(design.weights.image(matrix).terms, x, design.lanes))
