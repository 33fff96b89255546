"""What a datapath costs: gates and depth, or with a library delay, area and energy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from amaranth.lib import wiring

from nomac.rtl.core import Core, CoreShape
from nomac.rtl.design import Design
from nomac.rtl.liberty import Library, area
from nomac.rtl.switching import Workload, edges_per_cycle
from nomac.rtl.synthesis import Net, Netlist, generic, mapped
from nomac.rtl.timing import EDGES, Timing


@dataclass(frozen=True)
class Cost:
    """An operation is a multiplication or an addition, so each lane does two a cycle."""

    gates: int
    registers: int  # flip-flops and clock gates
    depth: int
    delay_ns: float | None = None
    area: float | None = None  # in the library's unit, which is usually um2
    femtojoules_per_op: float | None = None
    tops_per_watt: float | None = None

    @classmethod
    def of(cls, netlist: Netlist) -> Cost:
        registers = sum(gate.clocked for gate in netlist.gates)
        return cls(len(netlist.gates) - registers, registers, netlist.depth)


def core_cost(design: Design, library: Library | None = None, workload: Workload | None = None) -> Cost:
    """The cost of the design's core with one accumulator. Energy needs both `library` and `workload`."""
    shape = replace(design.core, tokens=1)
    if library is None:
        return Cost.of(generic(Core(shape)))
    return mapped_cost(best_mapping(Core(shape), library), shape, workload)


def mapped_cost(timing: Timing, shape: CoreShape, workload: Workload | None) -> Cost:
    """The cost of one netlist of `Core(shape)`."""
    cost = replace(Cost.of(timing.netlist), delay_ns=timing.period, area=total_area(timing))
    if workload is None:
        return cost
    picojoules = cycle_energy(timing, edges_per_cycle(timing, shape, workload)) / (2 * shape.lanes)
    return replace(cost, femtojoules_per_op=1e3 * picojoules, tops_per_watt=1 / picojoules)


def best_mapping(component: wiring.Component, library: Library) -> Timing:
    """The netlist with the least area x delay."""
    timings = (Timing(netlist, library) for netlist in mapped(component, library))
    return min(timings, key=lambda timing: total_area(timing) * timing.period)


def total_area(timing: Timing) -> float:
    return sum(area(timing.library.cells[gate.kind]) for gate in timing.netlist.gates)


def cycle_energy(timing: Timing, edges: Mapping[Net, float]) -> float:
    """In pJ: C V^2 / 2 for each edge of a net, the cells' own energy for each edge of a pin, and leakage.

    Where a pin has several `internal_power` tables, for different causes or states, they weigh equally.
    """
    library = timing.library

    def load(net: Net) -> float:
        return fmean(timing.load[net, edge] for edge in EDGES)

    energy = sum(count * load(net) for net, count in edges.items()) * library.voltage**2 / 2
    leakage = 0.0
    for gate in timing.netlist.gates:
        cell = library.cells[gate.kind]
        leakage += library.leakage(cell)
        for pin, net in (gate.inputs | gate.outputs).items():
            per_edge = [
                table(slew=timing.slew[gate.inputs.get(arc.get("related_pin"), net), edge], load=load(net))
                for arc in cell.pins[pin].all("internal_power")
                for edge in EDGES
                if (table := library.table(arc, f"{edge}_power") or library.table(arc, "power"))
            ]
            energy += edges.get(net, 0) * fmean(per_edge or [0])
    return energy + leakage * timing.period
