"""What each feature of a Liberty library does to the figures of netlists that are small enough to work by hand."""

import gzip
import itertools

import pytest
from rtl import toy_library as toy
from rtl.toy_library import TEXT, arc, cell, energy, input_pin, leakage, output_pin

from nomac.errors import NomacError
from nomac.rtl.flow.energy import Switching, cycle_energy, leakage_power
from nomac.rtl.flow.liberty import Library, logic
from nomac.rtl.flow.synthesis import Gate, Netlist
from nomac.rtl.flow.timing import Timing

RING_PERIOD = 0.140 + 0.120 + 0.120 + 0.050
# Each edge takes C V^2 / 2, and 1 fJ more if a cell drives it.
RING_PICOJOULES = 1e-3 * (2 * 1 + 3 + 2 + 0.5 * 2)
WIRES = """
wire_load (short) { capacitance : 0.5; slope : 1; fanout_length (1, 2); fanout_length (2, 2); }
wire_load ("long") { capacitance : 0.5; slope : 1; fanout_length (2, 6, 0.1, 0.2, 7); fanout_length (1, 6); }
"""


def ring(library, **tied):
    """The timing and energy of a flip-flop, an inverter and a NAND in a loop."""
    gates = [
        Gate("DFF", {"CK": 1, "D": 4, **tied}, {"Y": 2}, clocked=True),
        Gate("INV", {"A": 2}, {"Y": 3}, clocked=False),
        Gate("NAND", {"A": 2, "B": 3}, {"Y": 4}, clocked=False),
    ]
    timing = Timing(Netlist(gates, {"clk": [1]}), library)
    return timing, cycle_energy(timing, Switching({1: 2, 2: 1, 3: 1, 4: 0.5}, dict.fromkeys(range(1, 5), 0.5)))


def assert_plain_ring(library, **tied):
    timing, energies = ring(library, **tied)
    assert timing.area == 13
    assert timing.period == pytest.approx(RING_PERIOD)
    assert energies.total == pytest.approx(RING_PICOJOULES)


@pytest.fixture
def with_groups(write_library):
    return lambda *groups: Library(write_library(toy.library(toy.BUFFERS, toy.LOGIC, toy.FLIP_FLOP, *groups)))


@pytest.fixture
def one_gate(with_groups):
    """The timing of a cell alone, with its pin A on net 1, B on net 2 unless it is tied, and Y on net 3."""

    def build(*body, b=2):
        gates = [Gate("CELL", {"A": 1, "B": b}, {"Y": 3}, clocked=False)]
        return Timing(Netlist(gates, {"y": [3]}), with_groups(cell("CELL", 1, *body)))

    return build


def test_figures_of_a_small_netlist_match_a_calculation_by_hand(liberty_file):
    assert_plain_ring(Library(liberty_file))
    assert ring(Library(liberty_file))[0].netlist.depth == 2


@pytest.mark.parametrize(
    "text",
    [
        toy.in_other_units(TEXT),
        TEXT.replace("nom_voltage : 1.0", "nom_voltage : 10").replace('"1V"', '"100mV"').replace('("1")', '("100")'),
        "\N{BYTE ORDER MARK}" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("delay_model", '// Not } a brace, nor a " quote\n comment : "a /* b // c"; delay_model'),
        TEXT.replace("capacitance : 2;", "").replace("nom_voltage", "default_input_pin_cap : 2; nom_voltage"),
        TEXT.replace("capacitance : 2;", "rise_capacitance_range (1, 2); fall_capacitance_range (1.5, 2);"),
        TEXT.replace(input_pin("A") + input_pin("B"), input_pin("A, B")),
        TEXT.replace(
            "nom_voltage : 1.0;",
            "nom_voltage : 3; operating_conditions (x) { voltage : 1; } default_operating_conditions : x;",
        ),
        TEXT.replace("nom_voltage : 1.0;", "voltage_map (CORE, 1);").replace(
            "area : 1;", "area : 1; pg_pin (VDD) { pg_type : primary_power; voltage_name : CORE; }"
        ),
    ],
    ids=["ns and pF", "mV", "Windows", "comments", "default pin", "ranges", "pin list", "conditions", "voltage map"],
)
def test_another_spelling_gives_the_same_figures(text, write_library):
    assert text != TEXT
    assert_plain_ring(Library(write_library(text)))


def test_a_library_in_several_files_is_one(write_library):
    # The second file gives the name `grid` to a template with other indices, in other units.
    parts = [toy.library(toy.BUFFERS), toy.in_other_units(toy.library(toy.LOGIC)), toy.library(toy.FLIP_FLOP)]
    parts[1] = parts[1].replace('"0, 0.01"', '"0, 0.02"').replace('"0.1, 0.2"', '"0.1, 0.3"')
    folder = write_library(*parts)
    (folder / "README").write_text("Not a library.")
    files = sorted(folder.glob("*.lib"))
    for paths in ([folder], files[::-1], [folder, files[0]]):
        assert_plain_ring(Library(*paths))
    assert_plain_ring(Library(write_library(*parts[1:], parts[0])))
    assert_plain_ring(Library(write_library("".join(parts))))
    # Synthesis is given one file, in one set of units.
    assert ring(Library(write_library(Library(folder).text())))[0].period == pytest.approx(RING_PERIOD)


def test_leakage_is_converted_between_files(write_library):
    leaky = toy.library(cell("ONE", 1, "cell_leakage_power : 3000;"), cell("OTHER", 1, leakage(5000)))
    library = Library(write_library(TEXT, toy.in_other_units(leaky)))
    assert [leakage_power(library.cell(name), {}) for name in ("ONE", "OTHER")] == pytest.approx([3e-6, 5e-6])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (toy.library(toy.BUFFERS), "The cell BUF is in both .*part0.lib and .*part1.lib"),
        (toy.library().replace("nom_voltage : 1.0", "nom_voltage : 0.7"), "part0.lib is for 1 V and .* for 0.7 V"),
        (toy.library("nom_temperature : 125;"), "part0.lib is for 25 C and .*part1.lib for 125 C"),
    ],
    ids=["cell", "voltage", "temperature"],
)
def test_files_of_different_corners_are_refused(second, message, write_library):
    with pytest.raises(NomacError, match=message):
        Library(write_library(TEXT.replace("nom_voltage", "nom_temperature : 25; nom_voltage"), second))


def test_a_folder_without_a_library_is_named(tmp_path):
    with pytest.raises(NomacError, match=r"holds no \.lib"):
        Library(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (gzip.compress(TEXT.encode())[:200], "Cannot read"),
        ("", "no library group"),
        (bytes(range(256)), "not a usable Liberty"),
        (TEXT[:3000], "cut short"),
        (TEXT.replace("ff (IQ", "latch (IQ"), "no flip-flop.*several files"),
        (TEXT.replace("area : 10;", "area : 10; dont_use : true;"), "no flip-flop that synthesis may use"),
        (toy.library(toy.LOGIC, toy.FLIP_FLOP), "no buffer.*several files"),
        (toy.library(toy.BUFFERS, toy.FLIP_FLOP), "no gate of two inputs.*several files"),
        (TEXT.replace('"1ps"', '"1 tick"'), "unknown unit"),
        (TEXT.replace("table_lookup", "generic_cmos"), "delay model is generic_cmos"),
        (TEXT.replace('"0, 10"', '"0, 5, 10"'), "cell BUF.*does not fit the template grid"),
        (TEXT.replace('"0, 10"', '"10, 10"'), "does not increase"),
        (TEXT.replace("(A B)'", "(A B'"), "in the expression"),
        (TEXT.replace("nom_voltage", "default_wire_load : none; nom_voltage"), "model none, but does not define"),
        (TEXT.replace("nom_voltage", "include_file (more.lib); nom_voltage"), "includes more.lib"),
    ],
    ids=lambda value: value if isinstance(value, str) and 0 < len(value) < 50 else "",
)
def test_a_bad_library_is_named(content, message, tmp_path):
    path = tmp_path / "cells.lib"
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(NomacError, match=message) as error:
        Library(path)
    assert "cells.lib" in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("A + B * C", lambda a, b, c: a or (b and c)),
        ("A B | !C", lambda a, b, c: (a and b) or not c),
        ("A & B ^ C", lambda a, b, c: a and b != c),
        ("(A + B)' C'", lambda a, b, c: not (a or b or c)),
        ("!(A !B) (C + 0) * 1", lambda a, b, c: (b or not a) and c),
    ],
)
def test_an_expression_has_libertys_precedence(text, function):
    for levels in itertools.product((False, True), repeat=3):
        assert logic.given(logic.parse(text), dict(zip("ABC", levels, strict=True))) is function(*levels)


@pytest.mark.parametrize(("boundary", "name", "femtofarads"), [(14, "short", 1), (13, "long", 3)])
def test_the_wire_load_is_selected_by_area(boundary, name, femtofarads, with_groups):
    selection = f"""wire_load_selection ("4_layers") {{
        wire_load_from_area (0, {boundary}, short); wire_load_from_area ({boundary}, 1e+06, "long"); }}
        default_wire_load : short; default_wire_load_selection : "4_layers";"""
    timing, energies = ring(with_groups(WIRES, selection))
    assert timing.wire_load.name == name
    assert timing.period == pytest.approx(RING_PERIOD + 3 * 0.010 * femtofarads)
    assert energies.total == pytest.approx(RING_PICOJOULES + 1e-3 * 4.5 * femtofarads / 2)


def test_wire_loads_come_from_whichever_file_has_them(write_library):
    library = Library(write_library(toy.in_other_units(TEXT), toy.library(WIRES, "default_wire_load : long;")))
    assert ring(library)[0].period == pytest.approx(RING_PERIOD + 3 * 0.030)
    assert library.wire_load(13).wire(4).capacitance == pytest.approx(0.004)


@pytest.mark.parametrize(
    ("tree", "picoseconds"),
    # The path has a net of two pins with 1 kilohm and 2 fF of wire, then two of one pin with half of each.
    [("balanced_tree", 0.5 * 3 + 2 * 0.5 * 3), ("worst_case_tree", 1 * 6 + 2 * 0.5 * 3), ("best_case_tree", 0)],
)
def test_a_wires_resistance_delays_its_pins(tree, picoseconds, with_groups):
    wires = f"""wire_load_table (table) {{
        fanout_capacitance (1, 1); fanout_capacitance (3, 3); fanout_resistance (1, 0.5); fanout_resistance (3, 1.5); }}
        operating_conditions (x) {{ tree_type : {tree}; }} default_operating_conditions : x;
        default_wire_load : table;"""
    assert ring(with_groups(wires))[0].period == pytest.approx(RING_PERIOD + 0.040 + 1e-3 * picoseconds)


def test_a_tied_off_reset_is_neither_timed_nor_charged(write_library):
    assert_plain_ring(
        Library(write_library(toy.library(toy.BUFFERS, toy.LOGIC, toy.FLIP_FLOP_WITH_RESET))), RESET_B="1"
    )


def test_a_tie_cell_ties_off_too(write_library):
    tie = cell("TIE", 1, output_pin("1"))
    library = Library(write_library(toy.library(toy.BUFFERS, toy.LOGIC, toy.FLIP_FLOP_WITH_RESET, tie)))
    gates = [
        Gate("DFF", {"CK": 1, "D": 2, "RESET_B": 4}, {"Y": 2}, clocked=True),
        Gate("TIE", {}, {"Y": 3}, clocked=False),
        Gate("BUF", {"A": 3}, {"Y": 4}, clocked=False),
    ]
    assert Timing(Netlist(gates, {"clk": [1]}), library).period == pytest.approx(0.120 + 0.050)


def test_a_tied_input_rules_out_other_arcs(one_gate):
    inputs = input_pin("A, B")
    xor = output_pin("A^B", arc("A", 300, when="B"), arc("A", 200, when="!B"), arc("B", 250))
    assert [one_gate(inputs, xor, b=b).period for b in (2, "1", "0")] == pytest.approx([0.3, 0.3, 0.2])
    masked = output_pin("A B", arc("A B"))
    assert [one_gate(inputs, masked, b=b).period for b in (2, "0")] == pytest.approx([0.1, 0])


def test_a_missing_timing_sense_follows_from_the_function(with_groups):
    library = with_groups(cell("CELL", 1, input_pin("A, B, C"), output_pin("A !B ^ C", arc("A B C"))))
    assert [each.sense for each in library.cell("CELL").pins["Y"].arcs] == ["positive_unate", "non_unate", "non_unate"]
    assert logic.timing_sense(logic.parse("A !B"), "B") == "negative_unate"


def internal_femtojoules(timing, edges):
    """Pin A is high for half of the time, and B for a quarter."""
    energies = cycle_energy(timing, Switching(edges, {1: 0.5, 2: 0.25, 3: 0.125}))
    return 1e3 * energies.internal, 1e3 * energies.counted_twice


def test_an_outputs_tables_are_averaged_over_causes_and_summed_over_supplies(one_gate):
    tables = [
        energy(femtojoules, related_pin=pin, related_pg_pin=supply)
        for pin, supply, femtojoules in [("A", "VDD", 4), ("A", "VSS", 1), ("B", "VDD", 10), ("B", "VSS", 7)]
    ]
    timing = one_gate(toy.SUPPLIES, input_pin("A, B"), output_pin("A B", arc("A B"), *tables))
    assert internal_femtojoules(timing, {1: 1, 3: 1}) == pytest.approx((5, 0))
    # An edge of B gets through twice as often as one of A.
    assert internal_femtojoules(timing, {1: 1, 2: 1, 3: 1}) == pytest.approx(((5 + 2 * 17) / 3, 0))


def test_an_inputs_tables_count_for_as_long_as_their_states(one_gate):
    states = [energy(8, when="B", related_pg_pin="VDD"), energy(4, when="B", related_pg_pin="VSS")]
    rest = input_pin("B"), output_pin("A B", arc("A B"))
    assert internal_femtojoules(one_gate(input_pin("A", *states), *rest), {1: 2}) == pytest.approx((2 * 3, 0))
    with_default = input_pin("A", *states, energy(2, related_pg_pin="VDD"))
    assert internal_femtojoules(one_gate(with_default, *rest), {1: 2}) == pytest.approx((2 * (3 + 2), 2 * 0.5))


@pytest.mark.parametrize(
    ("body", "nanowatts"),
    [
        ([], 7),
        (["cell_leakage_power : 3;"], 3),
        ([leakage(5)], 5),
        ([leakage(8, when="A"), leakage(4, when="!A"), leakage(100)], 5),
        ([leakage(8, when="A"), "cell_leakage_power : 12;"], 11),
        ([toy.SUPPLIES, leakage(5, related_pg_pin="VDD"), leakage(5, related_pg_pin="VSS")], 5),
    ],
    ids=["the library's", "the cell's", "a group", "states", "some states", "supply and ground"],
)
def test_leakage_is_read_in_each_form(body, nanowatts, with_groups):
    library = with_groups("default_cell_leakage_power : 7;", cell("CELL", 1, input_pin("A"), *body))
    assert leakage_power(library.cell("CELL"), {"A": 0.25}) == pytest.approx(1e-6 * nanowatts)


def test_cells_leak_for_one_period(with_groups):
    assert ring(with_groups("default_cell_leakage_power : 7;"))[1].leakage == pytest.approx(3 * 7e-6 * RING_PERIOD)
