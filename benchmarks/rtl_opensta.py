"""OpenSTA's clock period and energy for a mapped core, under the switching that nomac simulated.

This is written for OpenSTA 2.0.17, which is Debian's. Its timing is taken as it is. Its `report_power` cannot be: it
overwrites the activity that is set on a pin, and it weighs tables by rules that OpenSTA has since replaced. So its
trace supplies every load, table entry, state and function, and this file weighs them by the rules of the present
`power/Power.cc`. No code of nomac's Liberty reader, timing or energy takes part.
"""

import gzip
import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

PERIOD_NS = 100
SCRIPT = """
foreach file [lsort [glob *.lib]] {{ read_liberty $file }}
read_verilog core.v
link_design core
set_cmd_units -time ns
create_clock -name clock -period {period} {clock}
set_input_delay -clock clock 0 {{ {data_inputs} }}
{wire_load}
report_worst_slack -digits 5

foreach port {{ {clock} {data_inputs} }} {{
  set pin [[sta::top_instance] find_pin $port]
  puts "port $port [$pin capacitance rise [sta::cmd_corner] max] [$pin capacitance fall [sta::cmd_corner] max]"
}}
foreach {{ cell pin }} {{ {outputs} }} {{
  puts "function $cell/$pin [[[sta::find_liberty_cell $cell] find_liberty_port $pin] function]"
}}

# The present OpenSTA takes an ideal clock to have no slew in its tables of power too.
foreach pin [all_registers -clock_pins] {{ set_assigned_transition 0 $pin }}
set_power_activity -global -activity 1
report_worst_slack
sta::set_debug power 3
report_power
exit
"""


@dataclass
class Trace:
    """What OpenSTA printed, in SI units. Instances are by their place in the netlist."""

    slack_ns: float = 0
    volts: float = 0
    port_loads: dict = field(default_factory=dict)  # by net
    functions: dict = field(default_factory=dict)  # by "cell/pin"
    edge_energies: dict = field(default_factory=dict)  # C V^2 / 2, by instance and output
    tables: dict = field(default_factory=lambda: defaultdict(list))  # (source, when, supply, energy), by those too
    leakages: dict = field(default_factory=lambda: defaultdict(list))  # (when, power), by instance


def check(files, netlist, switching, wire_load):
    """The period in ns, and the pJ of a cycle in nets, inside cells and by leakage."""
    trace = read_trace(run(files, netlist, wire_load))
    period = PERIOD_NS - trace.slack_ns
    nets = sum(switching.edges.get(net, 0) * load * trace.volts**2 / 2 for net, load in trace.port_loads.items())
    internal = leakage = 0
    for k, gate in enumerate(netlist.gates):
        pins = gate.inputs | gate.outputs
        edges = {pin: switching.edges.get(net, 0) for pin, net in pins.items()}
        duties = {pin: float(net) if isinstance(net, str) else switching.duties[net] for pin, net in pins.items()}
        functions = {pin: trace.functions[f"{gate.kind}/{pin}"] for pin in gate.outputs}
        for pin in gate.inputs:
            internal += edges[pin] * input_energy(pin, trace.tables[k, pin], functions, duties)
        for pin in gate.outputs:
            internal += edges[pin] * output_energy(trace.tables[k, pin], functions[pin], edges, duties)
            nets += edges[pin] * trace.edge_energies[k, pin]
        leakage += leakage_power(trace.leakages[k], duties)
    return period, {"nets": 1e12 * nets, "internal": 1e12 * internal, "leakage": 1e3 * leakage * period}


def run(files, netlist, wire_load):
    clock = netlist.ports["clk"][0]
    data_inputs = [net for port, nets in netlist.ports.items() if port not in ("clk", "totals") for net in nets]
    script = SCRIPT.format(
        period=PERIOD_NS,
        clock=f"n{clock}",
        data_inputs=" ".join(f"n{net}" for net in data_inputs),
        # OpenSTA reads a library's selection of wire loads by area, but never applies it.
        wire_load=f"set_wire_load_model -name {wire_load}" if wire_load else "",
        outputs=" ".join({f"{gate.kind} {pin}" for gate in netlist.gates for pin in gate.outputs}),
    )
    with TemporaryDirectory() as folder:
        for k, file in enumerate(files):
            # This version passes over the tables of a rail at exactly 0 V, where the present one counts them.
            text = re.sub(rb"(voltage_map\s*\([^,]*,)\s*0[.0]*\s*\)", rb"\1 1e-9)", gzip.decompress(file.read_bytes()))
            Path(folder, f"{k}.lib").write_bytes(text)
        Path(folder, "core.v").write_text(verilog(netlist, [clock, *data_inputs]))
        Path(folder, "script.tcl").write_text(script)
        command = ["sta", "-no_splash", "-no_init", "-exit", "script.tcl"]
        done = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def verilog(netlist, inputs):
    ports = ", ".join(f"n{net}" for net in inputs)
    lines = [f"module core ({ports});", f"input {ports};"]
    for k, gate in enumerate(netlist.gates):
        names = {
            pin: f"1'b{net}" if isinstance(net, str) else f"n{net}" for pin, net in (gate.inputs | gate.outputs).items()
        }
        lines.append(f"{gate.kind} g{k} ({', '.join(f'.{pin}({name})' for pin, name in names.items())});")
    return "\n".join([*lines, "endmodule\n"])


def read_trace(output):
    trace, entries, switched = Trace(), [], None
    trace.slack_ns = float(re.search(r"worst slack (\S+)", output)[1])
    for line in output.splitlines():
        match line.removeprefix("power:").split():
            case ["port", net, rise, fall]:
                trace.port_loads[int(net[1:])] = max(float(rise), float(fall))
            case ["function", name, *function]:
                trace.functions[name] = "".join(function)
            case ["switching", _, "activity", "=", activity, "volt", "=", volts, power]:
                trace.volts, switched = float(volts), float(power) / float(activity)
            case ["internal", name, _]:
                instance, pin = name.removeprefix("g").split("/")
                place = int(instance), pin
                # An output's line on switching comes just before.
                trace.edge_energies[place], switched = switched, None
            case [_, "energy", "=", energy, *_]:
                entries.append(float(energy))
            case [source, "->", _, *rest]:
                supply, rest = (None, rest[:-2]) if rest[-1] == "pg_pin" else (rest[-1], rest[:-1])
                trace.tables[place].append((source, "".join(rest[:-4]), supply, sum(entries) / 2))
                entries = []
            case ["leakage", "cell" | "default" as kind, _, power]:
                trace.leakages[place[0]].append((kind, float(power)))
            case ["leakage", _, when, power, "*", _]:
                trace.leakages[place[0]].append((when, float(power)))
    return trace


def input_energy(pin, tables, functions, duties):
    total = 0
    for _, when, _, energy in tables:
        output = next((name for name in names_in(when) if name in functions), None)
        if output and pin in names_in(functions[output]):
            total += energy * chance(functions[output], duties, follows=pin)
        else:
            total += energy * (chance(when, duties) if when else 1)
    return total


def output_energy(tables, function, edges, duties):
    by_supply = defaultdict(list)
    for source, when, supply, energy in tables:
        if source in names_in(function):
            share = chance(function, duties, follows=source)
        else:
            share = chance(when, duties) if when else 0.5
        by_supply[supply].append((edges[source] * share, energy))
    total = 0
    for causes in by_supply.values():
        weights, energies = zip(*causes, strict=True)
        total += np.average(energies, weights=weights) if any(weights) else 0
    return total


def leakage_power(leakages, duties):
    of_cell = sum(power for when, power in leakages if when == "cell")
    states = [(chance(when, duties), power) for when, power in leakages if when not in ("cell", "default")]
    if not states:
        return sum(power for when, power in leakages if when == "default") or of_cell
    listed = sum(share for share, power in states if power > 0)
    return sum(share * power for share, power in states) + (1 - listed) * of_cell


@cache
def names_in(expression):
    return list(dict.fromkeys(re.findall(r"[A-Za-z_]\w*", expression)))


@cache
def true_rows(expression, follows):
    """The inputs at which the expression holds, or at which it follows one of them, as [rows, names]."""
    names = names_in(expression)
    grid = np.indices([2] * len(names)).astype(bool)
    python = expression.translate(str.maketrans("!*+", "~&|"))
    truth = eval(python, {"__builtins__": {}}, dict(zip(names, grid, strict=True)))
    if follows:
        truth = truth ^ np.flip(truth, names.index(follows))
    return np.argwhere(truth)


def chance(expression, duties, follows=None):
    high = np.array([duties.get(name, 0.5) for name in names_in(expression)])
    return np.where(true_rows(expression, follows), high, 1 - high).prod(1).sum()
