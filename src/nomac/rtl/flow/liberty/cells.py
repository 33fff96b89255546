"""A cell's pins, timing arcs, internal energies and leakage."""

from dataclasses import dataclass

from nomac.rtl.flow.liberty import logic
from nomac.rtl.flow.liberty.logic import Logic
from nomac.rtl.flow.liberty.syntax import Group, split_names
from nomac.rtl.flow.liberty.tables import Table
from nomac.rtl.flow.liberty.units import Units

EDGES = ("rise", "fall")


@dataclass(frozen=True)
class Arc:
    """A path from the pin `source` to an output. Tables are by the output's edge."""

    source: str
    sense: str
    when: Logic
    delays: dict[str, Table]
    slews: dict[str, Table]

    def causes(self, edge: str) -> tuple[str, ...]:
        """The edges of the source that can make `edge` at the output."""
        if self.sense == "positive_unate":
            return (edge,)
        if self.sense == "negative_unate":
            return ("fall" if edge == "rise" else "rise",)
        return EDGES


@dataclass(frozen=True)
class Setup:
    """How long before the clock an input must settle, by its edge."""

    when: Logic
    times: dict[str, Table]


@dataclass(frozen=True)
class InternalEnergy:
    """What a pin's edge takes inside the cell, by edge, from the power or ground pin `supply`."""

    source: str | None  # the input that caused an output's edge
    supply: str
    when: Logic
    energies: dict[str, Table]


@dataclass(frozen=True)
class Leakage:
    supply: str
    when: Logic | None
    power: float


@dataclass(frozen=True)
class Pin:
    is_output: bool
    capacitance: dict[str, float]  # by edge
    function: Logic | None
    clock_gate_role: str | None  # "clock", "enable" or "out"
    arcs: list[Arc]
    setups: list[Setup]
    internal: list[InternalEnergy]


@dataclass(frozen=True)
class Cell:
    name: str
    area: float
    is_flip_flop: bool
    is_clock_gate: bool
    pins: dict[str, Pin]
    leakages: list[Leakage]
    default_leakage: float  # for the states that `leakages` leave out

    @property
    def lacks_internal_energy(self) -> bool:
        """Whether the cell can switch, and yet no pin has a table of internal power."""
        pins = self.pins.values()
        return not all(pin.is_output for pin in pins) and not any(pin.internal for pin in pins)


def is_clock_gate(cell: Group) -> bool:
    return "clock_gating_integrated_cell" in cell.attributes


@dataclass(frozen=True)
class CellReader:
    """Makes a `Cell` of a `cell` group."""

    templates: dict[str, Group]
    units: Units

    def read(self, cell: Group) -> Cell:
        others = {pin.name for pin in cell.all("pg_pin") if pin.get("pg_type") != "primary_power"}
        return Cell(
            name=cell.name,
            area=cell.number("area"),
            is_flip_flop=bool(cell.all("ff")),
            is_clock_gate=is_clock_gate(cell),
            pins={pin.name: self._pin(pin) for pin in cell.all("pin")},
            # A current that leaks from the supply comes back through the ground, and counts once.
            leakages=[
                self._leakage(group) for group in cell.all("leakage_power") if group.get("related_pg_pin") not in others
            ],
            default_leakage=cell.number("cell_leakage_power") * self.units.mw,
        )

    def _leakage(self, group: Group) -> Leakage:
        when = _when(group) if group.get("when") else None
        return Leakage(group.get("related_pg_pin"), when, group.number("value") * self.units.mw)

    def _pin(self, pin: Group) -> Pin:
        function = logic.parse(pin.get("function")) if pin.get("function") else None
        roles = [role for role in ("clock", "enable", "out") if pin.is_set(f"clock_gate_{role}_pin")]
        return Pin(
            is_output=pin.get("direction") == "output",
            capacitance={edge: _capacitance(pin, edge) * self.units.pf for edge in EDGES},
            function=function,
            clock_gate_role=roles[0] if roles else None,
            arcs=[arc for group in pin.all("timing") for arc in self._arcs(group, function)],
            setups=[
                Setup(_when(group), self._by_edge(group, "{}_constraint"))
                for group in pin.all("timing")
                if group.get("timing_type") in ("setup_rising", "setup_falling")
            ],
            internal=[energy for group in pin.all("internal_power") for energy in self._internal(group)],
        )

    def _arcs(self, group: Group, function: Logic | None) -> list[Arc]:
        delays, slews = self._by_edge(group, "cell_{}"), self._by_edge(group, "{}_transition")
        if delays.keys() - slews.keys():
            raise ValueError("it has a table of delays without one of transition times")
        if not delays:
            return []
        arcs = []
        for source in split_names(group.get("related_pin")):
            sense = group.get("timing_sense") or logic.timing_sense(function or False, source)
            arcs.append(Arc(source, sense, _when(group), delays, slews))
        return arcs

    def _internal(self, group: Group) -> list[InternalEnergy]:
        # A table named `power` serves both edges.
        energies = self._by_edge(group, "power") | self._by_edge(group, "{}_power")
        sources = split_names(group.get("related_pin")) or [""]
        supply = group.get("related_pg_pin")
        return [InternalEnergy(source or None, supply, _when(group), energies) for source in sources]

    def _by_edge(self, group: Group, kind: str) -> dict[str, Table]:
        """The tables that the group has of `kind`, in which "{}" stands for the edge."""
        return {
            edge: Table.read(table, self.templates, self.units)
            for edge in EDGES
            for table in group.all(kind.format(edge))
        }


def _capacitance(pin: Group, edge: str) -> float:
    """The most exact figure that the pin has. Of a range, the slowest path sees the top."""
    if span := pin.numbers(f"{edge}_capacitance_range"):
        return max(span)
    return pin.number(f"{edge}_capacitance", pin.number("capacitance"))


def _when(group: Group) -> Logic:
    return logic.parse(group.get("when") or "1")
