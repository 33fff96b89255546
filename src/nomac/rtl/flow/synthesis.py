"""The one synthesis script that every design goes through, and the netlist that it gives."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter

from amaranth.back import rtlil
from amaranth.lib import wiring

from nomac.rtl.flow.liberty import Library
from nomac.rtl.programs import yosys

# Yosys's number for a net, or the constant "0" or "1".
Net = int | str

# ABC's result moves by a tenth with the mapper, and neither mapper always wins. So each design gets both.
_MAPPERS = ("&get -n; &dch; &nf; &put", "dch; amap -m")
_SIZING = "topo; buffer -c -p; upsize -c; dnsize -c"
_TO_GATES = (
    "read_rtlil design.il",
    "proc -norom",
    "flatten -noscopeinfo",
    "opt -nosdff",
    "memory",
    "techmap",
    "opt -fast -nosdff",
)


@dataclass(frozen=True)
class Gate:
    """One instance of the cell `kind`, with the net on each pin."""

    kind: str
    inputs: dict[str, Net]
    outputs: dict[str, Net]
    clocked: bool


@dataclass(frozen=True)
class Netlist:
    """Clocked gates come first, and every other gate after those that drive it."""

    gates: list[Gate]
    ports: dict[str, list[Net]]  # lowest bit first

    @property
    def depth(self) -> int:
        """The most gates on a path between registers."""
        levels: dict[Net, int] = {}
        for gate in self.gates:
            if not gate.clocked:
                level = 1 + max((levels.get(net, 0) for net in gate.inputs.values()), default=0)
                levels.update(dict.fromkeys(gate.outputs.values(), level))
        return max(levels.values(), default=0)


def generic(component: wiring.Component) -> Netlist:
    """`component` as two-input gates and flip-flops."""
    files = {"design.il": rtlil.convert(component, emit_src=False), "mapping.abc": f"strash; {_MAPPERS[0]}"}
    return _netlist(["abc -g gates -script mapping.abc"], files, None)


def mapped(component: wiring.Component, library: Library) -> Iterator[Netlist]:
    """`component` as cells of `library`, with gated clocks, once for each mapper."""
    commands = [
        "libcache -scl -disable",  # or Yosys leaves a copy of the library in the temporary folder
        "clockgate -liberty cells.lib -min_net_size 8",
        "dfflibmap -liberty cells.lib",
        "abc -liberty cells.lib -constr ends.txt -script mapping.abc",
    ]
    # ABC sees no registers. It takes them to drive like the smallest buffer, and to be as heavy a load.
    load = 1e3 * max(pin.capacitance["rise"] for pin in library.buffer.pins.values())
    files = {
        "design.il": rtlil.convert(component, emit_src=False),
        "cells.lib": library.text(),
        "ends.txt": f"set_driving_cell {library.buffer.name}\nset_load {load}\n",
    }
    for mapper in _MAPPERS:
        yield _netlist(commands, files | {"mapping.abc": f"strash; {mapper}; {_SIZING}"}, library)


def _netlist(mapping: list[str], files: dict[str, str], library: Library | None) -> Netlist:
    commands = [*_TO_GATES, *mapping, "opt_clean -purge", "write_json netlist.json"]
    module = json.loads(yosys(commands, files, "netlist.json"))["modules"]["top"]
    gates = [_gate(cell, library) for cell in module["cells"].values()]
    return Netlist(_in_order(gates), {name: port["bits"] for name, port in module["ports"].items()})


def _gate(instance: dict, library: Library | None) -> Gate:
    kind = instance["type"]
    nets = {pin: bits[0] for pin, bits in instance["connections"].items() if bits}
    if library is None:
        is_output = {pin: direction == "output" for pin, direction in instance["port_directions"].items()}
        clocked = "DFF" in kind
    else:
        cell = library.cell(kind)
        is_output = {pin: cell.pins[pin].is_output for pin in nets}
        clocked = cell.is_flip_flop or cell.is_clock_gate
    outputs = {pin: nets.pop(pin) for pin in list(nets) if is_output[pin]}
    return Gate(kind, nets, outputs, clocked)


def _in_order(gates: list[Gate]) -> list[Gate]:
    logic = [gate for gate in gates if not gate.clocked]
    drivers = {net: k for k, gate in enumerate(logic) for net in gate.outputs.values()}
    needs = {k: [drivers[net] for net in gate.inputs.values() if net in drivers] for k, gate in enumerate(logic)}
    return [gate for gate in gates if gate.clocked] + [logic[k] for k in TopologicalSorter(needs).static_order()]
