"""What a datapath costs: gates and depth, or with a library delay, area and energy."""

from dataclasses import dataclass, replace

from amaranth.lib import wiring

from nomac.rtl.design.config import Design
from nomac.rtl.design.core import Core, CoreShape
from nomac.rtl.flow.energy import Switching, cycle_energy
from nomac.rtl.flow.liberty import Library
from nomac.rtl.flow.switching import Workload, simulate
from nomac.rtl.flow.synthesis import Netlist, generic, mapped
from nomac.rtl.flow.timing import Timing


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
    femtojoules_counted_twice: float | None = None  # of those an operation; see `Energy`
    clock_gates: int | None = None
    wire_load: str | None = None  # the name of the library's model
    cells_without_energy: list[str] | None = None  # those in use for which the library gives no internal power

    @classmethod
    def of(cls, netlist: Netlist) -> Cost:
        registers = sum(gate.clocked for gate in netlist.gates)
        return cls(len(netlist.gates) - registers, registers, netlist.depth)


def core_cost(design: Design, library: Library | None = None, workload: Workload | None = None) -> Cost:
    """The cost of the design's core with one accumulator. Energy needs both `library` and `workload`."""
    shape = replace(design.core, tokens=1)
    if library is None:
        return Cost.of(generic(Core(shape)))
    timing = best_mapping(Core(shape), library)
    return mapped_cost(timing, shape, simulate(timing, shape, workload) if workload else None)


def mapped_cost(timing: Timing, shape: CoreShape, switching: Switching | None) -> Cost:
    """The cost of one netlist of `Core(shape)`."""
    cells = [timing.library.cell(gate.kind) for gate in timing.netlist.gates]
    cost = replace(
        Cost.of(timing.netlist),
        delay_ns=timing.period,
        area=timing.area,
        clock_gates=sum(cell.is_clock_gate for cell in cells),
        wire_load=timing.wire_load.name if timing.wire_load else None,
    )
    if switching is None:
        return cost
    energy, operations = cycle_energy(timing, switching), 2 * shape.lanes
    return replace(
        cost,
        femtojoules_per_op=1e3 * energy.total / operations,
        tops_per_watt=operations / energy.total,
        femtojoules_counted_twice=1e3 * energy.counted_twice / operations,
        cells_without_energy=sorted({cell.name for cell in cells if cell.lacks_internal_energy}),
    )


def best_mapping(component: wiring.Component, library: Library) -> Timing:
    """The netlist with the least area x delay."""
    timings = (Timing(netlist, library) for netlist in mapped(component, library))
    return min(timings, key=lambda timing: timing.area * timing.period)
