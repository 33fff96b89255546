"""A Liberty library whose figures are simple enough to work with by hand.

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
_SETUP = """
  timing () {
    related_pin : "CK"; timing_type : setup_rising;
    rise_constraint (scalar) { values ("50"); }
    fall_constraint (scalar) { values ("50"); }
  }
"""


def _input(name: str, body: str = "") -> str:
    return f"pin ({name}) {{ direction : input; capacitance : 2; {body} }}\n"


def _output(function: str, causes: str, kind: str) -> str:
    arcs = "".join(
        f"""timing () {{ related_pin : "{pin}"; {kind}; {_TABLES} }}
        internal_power () {{ related_pin : "{pin}"; power (scalar) {{ values ("1"); }} }}\n"""
        for pin in causes.split()
    )
    return f'pin (Y) {{ direction : output; function : "{function}"; max_capacitance : 100;\n{arcs} }}\n'


def _gate(name: str, area: int, inputs: str, function: str, sense: str) -> str:
    pins = "".join(map(_input, inputs.split())) + _output(function, inputs, f"timing_sense : {sense}_unate")
    return f"cell ({name}) {{ area : {area};\n{pins} }}\n"


TEXT = "".join(
    [
        _HEAD,
        _gate("BUF", 2, "A", "A", "positive"),
        _gate("INV", 1, "A", "A'", "negative"),
        _gate("NAND", 2, "A B", "(A B)'", "negative"),
        _gate("NOR", 2, "A B", "!(A+B)", "negative"),
        _gate("XOR", 4, "A B", "A^B", "non"),
        'cell (DFF) { area : 10; ff (IQ, IQN) { clocked_on : "CK"; next_state : "D"; }\n',
        _input("CK", "clock : true;") + _input("D", _SETUP) + _output("IQ", "CK", "timing_type : rising_edge"),
        "}\n",
        "cell (GATE) { area : 10; clock_gating_integrated_cell : latch_posedge;\n",
        _input("CK", "clock_gate_clock_pin : true;") + _input("E", "clock_gate_enable_pin : true;"),
        "pin (Y) { direction : output; clock_gate_out_pin : true; }\n}\n}\n",
    ]
)
