"""A shift design beside the multipliers that it would replace."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nomac.progress import track
from nomac.rtl.design.config import Design
from nomac.rtl.design.weights import IntegerWeights
from nomac.rtl.flow.cost import Cost, core_cost
from nomac.rtl.flow.liberty import Library
from nomac.rtl.flow.switching import Workload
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


def caveats(cost: Cost, library: Library) -> list[str]:
    """What the library kept out of a core's figures, or put into them, that a reader would not expect."""
    notes = []
    if not cost.clock_gates:
        if library.forbidden_clock_gates:
            cause = f"the library marks {_some(library.forbidden_clock_gates)} dont_use"
        else:
            cause = "the library has no clock gate that Yosys can use"
        notes.append(f"Clocks are not gated, as {cause}. Every register is clocked in every cycle.")
    if cost.wire_load is None:
        notes.append("The library has no default wire-load model, so wires add no delay or energy.")
    if cost.cells_without_energy:
        notes.append(f"The library gives no internal power for {_some(cost.cells_without_energy)}, so energy is low.")
    if cost.femtojoules_counted_twice:
        notes.append(
            "As in OpenSTA, a pin's default table of internal power is added to that of its state. "
            f"That is {cost.femtojoules_counted_twice:,.1f} of the first core's {cost.femtojoules_per_op:,.1f} fJ/op."
        )
    return notes


def _some(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} other cells"


def _cost_on(design: Design, library: Library | None, activity: Activity | None) -> Cost:
    """The core's cost, with its energy on that layer. A multiplier rounds the layer to its own codes."""
    if activity is None:
        return core_cost(design, library)
    matrix, x = activity
    return core_cost(design, library, Workload.sample(design.weights.image(matrix).terms, x, design.lanes))
