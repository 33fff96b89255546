"""The energy of a clock cycle, from how each net switches. Tables are weighed as OpenSTA weighs them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from nomac.rtl.flow.liberty import EDGES, Cell, Pin, logic
from nomac.rtl.flow.liberty.cells import InternalEnergy, Leakage
from nomac.rtl.flow.synthesis import Gate, Net
from nomac.rtl.flow.timing import Timing


@dataclass(frozen=True)
class Switching:
    """Each net's edges a cycle, and the share of the time for which it is high."""

    edges: Mapping[Net, float]
    duties: Mapping[Net, float]


@dataclass(frozen=True)
class Energy:
    """In pJ a cycle."""

    nets: float
    internal: float
    leakage: float
    # The part of `internal` from pins' default tables, in states that have a table of their own too.
    counted_twice: float

    @property
    def total(self) -> float:
        return self.nets + self.internal + self.leakage


def cycle_energy(timing: Timing, switching: Switching) -> Energy:
    """C V^2 / 2 for each edge of a net, the cells' own energy for each edge of a pin, and leakage."""
    capacitance = sum(count * _load(timing, net) for net, count in switching.edges.items())
    instances = [_Instance(gate, timing, switching) for gate in timing.netlist.gates]
    return Energy(
        nets=capacitance * timing.library.voltage**2 / 2,
        internal=sum(instance.internal_energy() for instance in instances),
        leakage=sum(leakage_power(instance.cell, instance.duties) for instance in instances) * timing.period,
        counted_twice=sum(instance.energy_counted_twice() for instance in instances),
    )


def leakage_power(cell: Cell, duties: Mapping[str, float]) -> float:
    """In mW, which is pJ a ns: each state's leakage for its share of the time, summed over the supplies."""
    by_supply: dict[str, list[Leakage]] = defaultdict(list)
    for leakage in cell.leakages:
        by_supply[leakage.supply].append(leakage)
    if not by_supply:
        return cell.default_leakage
    power = 0.0
    for leakages in by_supply.values():
        states = [(logic.probability(each.when, duties), each.power) for each in leakages if each.when is not None]
        if states:
            unlisted = 1 - sum(share for share, leaked in states if leaked > 0)
            power += sum(share * leaked for share, leaked in states) + unlisted * cell.default_leakage
        else:
            power += leakages[-1].power
    return power


def _load(timing: Timing, net: Net) -> float:
    return max(timing.load[net, edge] for edge in EDGES)


class _Instance:
    """One gate, with the switching of each of its pins."""

    def __init__(self, gate: Gate, timing: Timing, switching: Switching) -> None:
        self.cell, self.timing = timing.library.cell(gate.kind), timing
        self.nets = gate.inputs | gate.outputs
        self.edges = {pin: switching.edges.get(net, 0.0) for pin, net in self.nets.items()}
        self.duties = {
            pin: float(timing.constants[net]) if net in timing.constants else switching.duties[net]
            for pin, net in self.nets.items()
        }

    def internal_energy(self) -> float:
        energy = 0.0
        for name, count in self.edges.items():
            if count:
                has_causes = self.cell.pins[name].is_output and any(t.source for t in self.cell.pins[name].internal)
                energy += count * (self._caused_edge(name) if has_causes else self._own_edge(name))
        return energy

    def energy_counted_twice(self) -> float:
        """Liberty means a table with no `when` for the states that no other covers. OpenSTA counts it in all."""
        energy = 0.0
        for name, count in self.edges.items():
            tables = [] if self.cell.pins[name].is_output else self.cell.pins[name].internal
            for default in (table for table in tables if table.when is True):
                states = [table for table in tables if table.supply == default.supply and table.when is not True]
                covered = min(1.0, sum(self._share_of_state(name, table) for table in states))
                energy += count * covered * self._own_energy(name, default)
        return energy

    def _own_edge(self, name: str) -> float:
        """The energy of an edge at an input: each table counts for as long as its state lasts."""
        tables = self.cell.pins[name].internal
        return sum(self._share_of_state(name, table) * self._own_energy(name, table) for table in tables)

    def _own_energy(self, name: str, table: InternalEnergy) -> float:
        """The mean of the pin's rise and fall."""
        net = self.nets[name]
        load = _load(self.timing, net) if self.cell.pins[name].is_output else 0.0
        return sum(lookup(slew=self.timing.slew[net, edge], load=load) for edge, lookup in table.energies.items()) / 2

    def _share_of_state(self, name: str, table: InternalEnergy) -> float:
        """For a state that names an output of this very input, OpenSTA takes how often the input moves that output."""
        for other in sorted(logic.pins(table.when) & self.cell.pins.keys()):
            function = self.cell.pins[other].function
            if function is not None and name in logic.pins(function):
                return logic.probability(logic.sensitivity(function, name), self.duties)
        return logic.probability(table.when, self.duties)

    def _caused_edge(self, name: str) -> float:
        """The energy of an edge at an output: a mean over its causes for each supply, and the sum of those means."""
        pin = self.cell.pins[name]
        weights: dict[str, float] = defaultdict(float)
        energies: dict[str, float] = defaultdict(float)
        for table in pin.internal:
            if table.source in self.nets and (weight := self._weight_of_cause(pin, table.source, table)):
                weights[table.supply] += weight
                energies[table.supply] += weight * self._energy_of_cause(name, table.source, table)
        return sum(energies[supply] / weight for supply, weight in weights.items())

    def _weight_of_cause(self, pin: Pin, source: str, table: InternalEnergy) -> float:
        """How often the source switches, times the chance that the output follows it."""
        if pin.function is not None and source in logic.pins(pin.function):
            chance = logic.probability(logic.sensitivity(pin.function, source), self.duties)
        elif table.when is not True:
            chance = logic.probability(table.when, self.duties)
        else:
            chance = 0.5
        return self.edges[source] * chance

    def _energy_of_cause(self, name: str, source: str, table: InternalEnergy) -> float:
        """The mean of the output's rise and fall."""
        arc = next((arc for arc in self.cell.pins[name].arcs if arc.source == source), None)
        load = _load(self.timing, self.nets[name])
        rise_and_fall = 0.0
        for edge, lookup in table.energies.items():
            cause = arc.causes(edge)[0] if arc and arc.sense == "negative_unate" else edge
            rise_and_fall += lookup(slew=self.timing.slew[self.nets[source], cause], load=load)
        return rise_and_fall / 2
