"""The one synthesis script that every design goes through, and the netlist that it gives."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter

from amaranth.back import rtlil
from amaranth.lib import wiring

from nomac.rtl.liberty import Library, is_clock_gate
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
_POWER_MANAGEMENT = ("is_isolation_cell", "is_level_shifter", "always_on")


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
    unwanted = " ".join(
        f"-dont_use {name}"
        for name, cell in library.cells.items()
        if any(cell.get(flag) == "true" for flag in _POWER_MANAGEMENT)
    )
    commands = [
        "clockgate -liberty cells.lib -min_net_size 8",
        "dfflibmap -liberty cells.lib",
        f"abc -liberty cells.lib -constr ends.txt -script mapping.abc {unwanted}",
    ]
    # ABC sees no registers. It takes them to drive like the smallest buffer, and to be as heavy a load.
    load = 1e3 * max(library.capacitance(pin, "rise") for pin in library.buffer.pins.values())
    files = {
        "design.il": rtlil.convert(component, emit_src=False),
        "cells.lib": library.text,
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
        directions, clocked = instance["port_directions"], "DFF" in kind
    else:
        cell = library.cells[kind]
        directions = {pin: cell.pins[pin].get("direction") for pin in nets}
        clocked = any(cell.all("ff")) or is_clock_gate(cell)
    outputs = {pin: nets.pop(pin) for pin in list(nets) if directions[pin] == "output"}
    return Gate(kind, nets, outputs, clocked)


def _in_order(gates: list[Gate]) -> list[Gate]:
    logic = [gate for gate in gates if not gate.clocked]
    drivers = {net: k for k, gate in enumerate(logic) for net in gate.outputs.values()}
    needs = {k: [drivers[net] for net in gate.inputs.values() if net in drivers] for k, gate in enumerate(logic)}
    return [gate for gate in gates if gate.clocked] + [logic[k] for k in TopologicalSorter(needs).static_order()]
