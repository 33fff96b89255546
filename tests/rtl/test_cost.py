import gzip
from dataclasses import replace

import numpy as np
import pytest
from rtl.toy_library import TEXT

from nomac.errors import NomacError
from nomac.rtl.core import Core, CoreShape
from nomac.rtl.cost import best_mapping, cycle_energy, total_area
from nomac.rtl.liberty import Library
from nomac.rtl.switching import Workload, edges_per_cycle
from nomac.rtl.synthesis import Gate, Netlist
from nomac.rtl.timing import Timing
from nomac.rtl.weights import ShiftWeights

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


def test_figures_of_a_small_netlist_match_a_calculation_by_hand(library):
    gates = [
        Gate("DFF", {"CK": 1, "D": 4}, {"Y": 2}, clocked=True),
        Gate("INV", {"A": 2}, {"Y": 3}, clocked=False),
        Gate("NAND", {"A": 2, "B": 3}, {"Y": 4}, clocked=False),
    ]
    timing = Timing(Netlist(gates, {"clk": [1]}), library)
    assert timing.netlist.depth == 2
    assert total_area(timing) == 13
    assert timing.period == pytest.approx(0.140 + 0.120 + 0.120 + 0.050)
    # Each edge takes C V^2 / 2, and 1 fJ more if a cell drives it.
    assert cycle_energy(timing, {1: 2, 2: 1, 3: 1, 4: 0.5}) == pytest.approx(1e-3 * (2 * 1 + 3 + 2 + 0.5 * 2))


def test_zero_weights_leave_the_tree_idle(mapped_core):
    busy = edges_per_cycle(mapped_core, SHAPE, workload([-20, -7, 3, 12]))
    idle = edges_per_cycle(mapped_core, SHAPE, workload([0]))
    assert not any(idle[net] for net in mapped_core.netlist.ports["totals"])
    assert 0 < cycle_energy(mapped_core, idle) < 0.5 * cycle_energy(mapped_core, busy)


def test_stationary_weights_are_not_clocked(mapped_core):
    edges = edges_per_cycle(mapped_core, SHAPE, workload([1]))
    clocks = sorted(edges[gate.outputs["Y"]] for gate in mapped_core.netlist.gates if gate.kind == "GATE")
    assert clocks == pytest.approx([2 / 32, 2, 2])


def test_a_wrong_netlist_gets_no_energy_figure(mapped_core, library):
    gates = [replace(gate, kind="NOR") if gate.kind == "NAND" else gate for gate in mapped_core.netlist.gates]
    with pytest.raises(RuntimeError, match="does not compute"):
        edges_per_cycle(Timing(replace(mapped_core.netlist, gates=gates), library), SHAPE, workload([3, 12]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (gzip.compress(TEXT.encode())[:200], "Cannot read"),
        (b"", "no library group"),
        (bytes(range(256)), "not a usable Liberty"),
        (TEXT[:3000].encode(), "cut short"),
        (TEXT.replace("ff (IQ", "latch (IQ").encode(), "no flip-flop"),
        (TEXT.replace('"1ps"', '"1 tick"').encode(), "unknown unit"),
    ],
    ids=["missing", "cut gzip", "empty", "binary", "cut text", "no flip-flop", "unit"],
)
def test_a_bad_library_is_named(content, message, tmp_path):
    path = tmp_path / "cells.lib"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(NomacError, match=message) as error:
        Library(path)
    assert "cells.lib" in str(error.value)
