from dataclasses import replace

import numpy as np
import pytest
from rtl import toy_library as toy

from nomac.rtl.design.core import Core, CoreShape
from nomac.rtl.design.weights import ShiftWeights
from nomac.rtl.flow.compare import caveats
from nomac.rtl.flow.cost import best_mapping, mapped_cost
from nomac.rtl.flow.energy import cycle_energy
from nomac.rtl.flow.liberty import Library
from nomac.rtl.flow.switching import Workload, simulate
from nomac.rtl.flow.synthesis import mapped
from nomac.rtl.flow.timing import Timing

SHAPE = CoreShape(ShiftWeights().recoding, lanes=4, operand_bits=4, sum_bits=12)


@pytest.fixture(scope="module")
def library(liberty_file):
    return Library(liberty_file)


@pytest.fixture(scope="module")
def mapped_core(library):
    return best_mapping(Core(SHAPE), library)


def workload(weights):
    rng = np.random.default_rng(0)
    terms = SHAPE.recoding.split(rng.choice(weights, (8, 8, 1)))
    return Workload.sample(terms, rng.integers(-8, 8, (32, 8)), SHAPE.lanes)


def test_zero_weights_leave_the_tree_idle(mapped_core):
    busy = simulate(mapped_core, SHAPE, workload([-20, -7, 3, 12]))
    idle = simulate(mapped_core, SHAPE, workload([0]))
    assert not any(idle.edges[net] for net in mapped_core.netlist.ports["totals"])
    assert 0 < cycle_energy(mapped_core, idle).total < 0.5 * cycle_energy(mapped_core, busy).total


def test_stationary_weights_are_not_clocked(mapped_core):
    edges = simulate(mapped_core, SHAPE, workload([1])).edges
    clocks = sorted(edges[gate.outputs["Y"]] for gate in mapped_core.netlist.gates if gate.kind == "GATE")
    assert clocks == pytest.approx([2 / 32, 2, 2])


def test_a_wrong_netlist_gets_no_energy_figure(mapped_core, library):
    gates = [replace(gate, kind="NOR") if gate.kind == "NAND" else gate for gate in mapped_core.netlist.gates]
    with pytest.raises(RuntimeError, match="does not compute"):
        simulate(Timing(replace(mapped_core.netlist, gates=gates), library), SHAPE, workload([3, 12]))


def test_duties_are_simulated(mapped_core):
    duties = simulate(mapped_core, SHAPE, workload([1])).duties
    ports = mapped_core.netlist.ports
    assert [duties[ports[name][0]] for name in ("clk", "advance", "load")] == pytest.approx([0.5, 1, 1 / 32])


@pytest.mark.parametrize("flip_flop", [toy.FLIP_FLOP_WITH_RESET, toy.FALLING_FLIP_FLOP], ids=["reset", "falling"])
def test_other_flip_flops_give_the_same_delay(flip_flop, mapped_core, write_library):
    # One file alone has too few kinds of gate for ABC.
    parts = map(toy.library, (toy.BUFFERS, toy.LOGIC, flip_flop + toy.CLOCK_GATE))
    timing = best_mapping(Core(SHAPE), Library(write_library(*parts)))
    assert timing.period == pytest.approx(mapped_core.period, rel=0.03)
    assert any(simulate(timing, SHAPE, workload([3, 12])).edges[net] for net in timing.netlist.ports["totals"])


def test_special_cells_are_not_used(write_library):
    flags = {"FORBIDDEN": "dont_use", "ISOLATION": "is_isolation_cell", "PAD": "pad_cell"}
    bargains = [
        toy.gate(name, 1, "A B", "A B", "positive").replace("area", f"{flag} : true; area")
        for name, flag in flags.items()
    ]
    text = toy.library(toy.BUFFERS, toy.LOGIC, toy.FLIP_FLOP, *bargains)
    netlist = next(mapped(Core(SHAPE), Library(write_library(text))))
    assert not flags.keys() & {gate.kind for gate in netlist.gates}


def test_cells_without_tables_of_energy_are_named(mapped_core, write_library):
    nand = toy.gate("NAND", 2, "A B", "(A B)'", "negative")
    library = Library(write_library(toy.TEXT.replace(nand, nand.replace("internal_power", "unknown"))))
    timing = Timing(mapped_core.netlist, library)
    notes = caveats(mapped_cost(timing, SHAPE, simulate(timing, SHAPE, workload([1]))), library)
    assert any("no internal power for NAND," in note for note in notes)
