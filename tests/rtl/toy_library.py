"""A Liberty library whose figures are simple enough to work with by hand, and the parts to build variants of it.

Every pin is 2 fF, every delay 100 ps plus 10 ps a fF, setup 50 ps, and an output's edge takes 1 fJ inside its
cell. The supply is 1 V. It is written in ps and fF, so that reading it takes a conversion.
"""

_HEAD = """
/* A comment { with a brace. */
library (toy) {
  delay_model : table_lookup;
  time_unit : "1ps"; voltage_unit : "1V"; current_unit : "1mA"; leakage_power_unit : "1nW";
  pulling_resistance_unit : "1kohm";
  capacitive_load_unit (1, ff);
  nom_voltage : 1.0;
  input_threshold_pct_rise : 50; input_threshold_pct_fall : 50;
  output_threshold_pct_rise : 50; output_threshold_pct_fall : 50;
  slew_lower_threshold_pct_rise : 20; slew_lower_threshold_pct_fall : 20;
  slew_upper_threshold_pct_rise : 80; slew_upper_threshold_pct_fall : 80;
  lu_table_template (grid) {
    variable_1 : input_net_transition; variable_2 : total_output_net_capacitance;
    index_1 ("0, 100"); index_2 ("0, 10");
  }
"""
_TABLES = """
  cell_rise (grid) { values ("100, 200", \\
                             "100, 200"); }
  cell_fall (grid) { values ("100, 200", "100, 200"); }
  rise_transition (grid) { values ("20, 40", "20, 40"); }
  fall_transition (grid) { values ("20, 40", "20, 40"); }
"""
SUPPLIES = "pg_pin (VDD) { pg_type : primary_power; } pg_pin (VSS) { pg_type : primary_ground; }\n"


def library(*groups: str) -> str:
    return f"{_HEAD}{''.join(groups)}}}\n"


def cell(name: str, area: int, *body: str) -> str:
    return f"cell ({name}) {{ area : {area};\n{''.join(body)} }}\n"


def input_pin(name: str, *body: str) -> str:
    return f"pin ({name}) {{ direction : input; capacitance : 2; {''.join(body)} }}\n"


def output_pin(function: str, *body: str) -> str:
    return f'pin (Y) {{ direction : output; function : "{function}"; max_capacitance : 100;\n{"".join(body)} }}\n'


def _attributes(values: dict[str, str]) -> str:
    return "".join(f'{name} : "{value}"; ' for name, value in values.items())


def arc(source: str, ps: int = 100, **attributes: str) -> str:
    tables = _TABLES.replace("100, 200", f"{ps}, {ps + 100}")
    return f'timing () {{ related_pin : "{source}"; {_attributes(attributes)} {tables} }}\n'


def setup(ps: int = 50, timing_type: str = "setup_rising", **attributes: str) -> str:
    tables = "".join(f'{edge}_constraint (scalar) {{ values ("{ps}"); }}\n' for edge in ("rise", "fall"))
    return f'timing () {{ related_pin : "CK"; timing_type : {timing_type}; {_attributes(attributes)} {tables} }}\n'


def energy(femtojoules: float, **attributes: str) -> str:
    return f'internal_power () {{ {_attributes(attributes)} power (scalar) {{ values ("{femtojoules}"); }} }}\n'


def leakage(nanowatts: float, **attributes: str) -> str:
    return f"leakage_power () {{ {_attributes(attributes)} value : {nanowatts}; }}\n"


def gate(name: str, area: int, inputs: str, function: str, sense: str) -> str:
    tables = [arc(pin, timing_sense=f"{sense}_unate") + energy(1, related_pin=pin) for pin in inputs.split()]
    return cell(name, area, *map(input_pin, inputs.split()), output_pin(function, *tables))


_CLOCK_PIN = input_pin("CK", "clock : true;")
_CLOCK_TO_OUTPUT = arc("CK", timing_type="rising_edge") + energy(1, related_pin="CK")

BUFFERS = gate("BUF", 2, "A", "A", "positive") + gate("INV", 1, "A", "A'", "negative")
LOGIC = (
    gate("NAND", 2, "A B", "(A B)'", "negative")
    + gate("NOR", 2, "A B", "!(A+B)", "negative")
    + gate("XOR", 4, "A B", "A^B", "non")
)
FLIP_FLOP = cell(
    "DFF",
    10,
    'ff (IQ, IQN) { clocked_on : "CK"; next_state : "D"; }\n',
    _CLOCK_PIN,
    input_pin("D", setup()),
    output_pin("IQ", _CLOCK_TO_OUTPUT),
)
# Its reset is slow and costly, which must not show while that pin is tied off.
FLIP_FLOP_WITH_RESET = cell(
    "DFF",
    10,
    'ff (IQ, IQN) { clocked_on : "CK"; next_state : "D"; clear : "!RESET_B"; }\n',
    _CLOCK_PIN,
    input_pin("D", setup(), setup(900, when="!RESET_B"), energy(70, when="!RESET_B")),
    input_pin("RESET_B", setup(900)),
    output_pin(
        "IQ",
        _CLOCK_TO_OUTPUT,
        arc("RESET_B", 900, timing_type="clear", timing_sense="positive_unate"),
        energy(70, related_pin="RESET_B"),
    ),
)
FALLING_FLIP_FLOP = (
    FLIP_FLOP.replace('clocked_on : "CK"', 'clocked_on : "!CK"')
    .replace("rising_edge", "falling_edge")
    .replace("setup_rising", "setup_falling")
)
CLOCK_GATE = cell(
    "GATE",
    10,
    "clock_gating_integrated_cell : latch_posedge;\n",
    input_pin("CK", "clock_gate_clock_pin : true;"),
    input_pin("E", "clock_gate_enable_pin : true;"),
    f"pin (Y) {{ direction : output; clock_gate_out_pin : true; {energy(1, related_pin='CK')} }}\n",
)
FORBIDDEN_CLOCK_GATE = CLOCK_GATE.replace("area : 10;", "area : 10; dont_use : true;")

TEXT = library(BUFFERS, LOGIC, FLIP_FLOP, CLOCK_GATE)


def in_other_units(text: str) -> str:
    """The same library in ns, pF and pW, so with energies in pJ."""
    for old, new in {
        '"1ps"': '"1ns"',
        "(1, ff)": "(1, pf)",
        '"1nW"': '"1pW"',
        '"0, 100"': '"0, 0.1"',
        '"0, 10"': '"0, 0.01"',
        '"100, 200"': '"0.1, 0.2"',
        '"20, 40"': '"0.02, 0.04"',
        '("50")': '("0.05")',
        '("1")': '("0.001")',
        "capacitance : 2;": "capacitance : 0.002;",
        "capacitance : 100;": "capacitance : 0.1;",
    }.items():
        text = text.replace(old, new)
    return text
