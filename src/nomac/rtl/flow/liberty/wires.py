"""Wire-load models, which estimate a net's wire from its fanout and the design's area."""

from dataclasses import dataclass

import numpy as np

from nomac.rtl.flow.liberty.syntax import Group
from nomac.rtl.flow.liberty.units import Units


@dataclass(frozen=True)
class Curve:
    """A figure by fanout."""

    points: list[tuple[float, float]]  # by rising fanout
    slope: float  # beyond the points

    @classmethod
    def of_lengths(cls, model: Group, per_length: float) -> Curve:
        # Arguments after the second are statistics of the nets that were measured.
        points = sorted(
            (float(fanout), float(length) * per_length) for fanout, length, *_ in model.rows("fanout_length")
        )
        return cls(points or [(0, 0)], model.number("slope") * per_length)

    @classmethod
    def of_table(cls, model: Group, attribute: str, unit: float) -> Curve:
        points = sorted({float(fanout): float(value) * unit for fanout, value in model.rows(attribute)}.items())
        if len(points) < 2:
            return cls(points or [(0, 0)], 0)
        (fanout, value), (last_fanout, last_value) = points[-2:]
        return cls(points, (last_value - value) / (last_fanout - fanout))

    def __call__(self, fanout: int) -> float:
        fanouts, values = zip(*self.points, strict=True)
        nearest = min(max(fanout, fanouts[0]), fanouts[-1])
        return max(0.0, float(np.interp(nearest, fanouts, values)) + (fanout - nearest) * self.slope)


@dataclass(frozen=True)
class Wire:
    """The wire of one net, in pF and kilohms."""

    fanout: int
    capacitance: float
    resistance: float
    tree: str  # Liberty's `tree_type`

    def delay(self, pin: float, net: float) -> float:
        """The Elmore delay in ns, to a pin of `pin` pF on a net of `net` pF in all."""
        if self.tree == "best_case_tree":
            return 0.0
        if self.tree == "worst_case_tree":
            return self.resistance * net
        # In a balanced tree each pin has a branch of its own.
        return self.resistance / self.fanout * (self.capacitance / self.fanout + pin)


@dataclass(frozen=True)
class WireLoad:
    name: str
    capacitance: Curve
    resistance: Curve
    tree: str

    @classmethod
    def named(cls, name: str, library: Group) -> WireLoad:
        units = Units.of(library)
        if model := library.find("wire_load", name):
            capacitance = Curve.of_lengths(model, model.number("capacitance") * units.pf)
            resistance = Curve.of_lengths(model, model.number("resistance") * units.kilohms)
        elif model := library.find("wire_load_table", name):
            capacitance = Curve.of_table(model, "fanout_capacitance", units.pf)
            resistance = Curve.of_table(model, "fanout_resistance", units.kilohms)
        else:
            raise ValueError(f"it names the wire-load model {name}, but does not define it")
        conditions = library.find("operating_conditions", library.get("default_operating_conditions"))
        return cls(name, capacitance, resistance, conditions.get("tree_type") if conditions else "")

    def wire(self, fanout: int) -> Wire:
        return Wire(fanout, self.capacitance(fanout), self.resistance(fanout), self.tree)


def has_wire_loads(library: Group) -> bool:
    return bool(library.get("default_wire_load") or _selection(library))


def wire_loads_by_area(library: Group) -> dict[float, WireLoad]:
    """The library's default models, each by the least area of a design that takes it."""
    if selection := _selection(library):
        rows = selection.rows("wire_load_from_area")
        return {float(least): WireLoad.named(name, library) for least, _, name in rows}
    if name := library.get("default_wire_load"):
        return {0.0: WireLoad.named(name, library)}
    return {}


def _selection(library: Group) -> Group | None:
    """The default selection. A library that has only one need not name it."""
    selections = library.all("wire_load_selection")
    if name := library.get("default_wire_load_selection"):
        if selection := library.find("wire_load_selection", name):
            return selection
        raise ValueError(f"it names the wire-load selection {name}, but does not define it")
    return selections[0] if len(selections) == 1 else None
