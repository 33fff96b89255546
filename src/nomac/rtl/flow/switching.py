"""A core's netlist at work: a gate-level simulation with the library's delays, which counts every edge."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from amaranth.lib import data
from numpy.typing import NDArray

from nomac.rtl.design.core import CoreShape
from nomac.rtl.design.digits import Terms
from nomac.rtl.design.hexfile import hex_lines
from nomac.rtl.design.verilog import render
from nomac.rtl.flow.energy import Switching
from nomac.rtl.flow.liberty import EDGES, Library
from nomac.rtl.flow.synthesis import Gate, Net
from nomac.rtl.flow.timing import Timing
from nomac.rtl.programs import icarus, yosys

TILES = 8
TOKENS = 32  # the cycles for which weights stay
_LATENCY = 2
_TICKS_A_NS = 100_000  # a gate at 7 nm takes only a few picoseconds


@dataclass(frozen=True)
class Workload:
    """Each tile of weights meets each of its tokens."""

    weights: Terms  # [tiles, sums, lanes, digits]
    activations: NDArray[np.int64]  # [tiles, tokens, lanes]

    @classmethod
    def sample(cls, weights: Terms, x: NDArray[np.integer], lanes: int) -> Workload:
        """Tiles down the diagonal of `weights` [rows, width, ...], with tokens of `x` [tokens, width]."""
        rows, width = weights.shape[:2]
        tiles = np.arange(TILES)[:, None]
        inputs = (tiles * width // TILES // lanes * lanes + np.arange(lanes)) % width
        activations = x[np.arange(TOKENS) % len(x)][:, inputs].astype(np.int64)
        return cls(weights[tiles * rows // TILES, inputs].swapaxes(1, 2), activations.swapaxes(0, 1))


def simulate(timing: Timing, shape: CoreShape, workload: Workload) -> Switching:
    """Simulate the netlist of `Core(shape)`, check its sums, and say how each net switched."""
    netlist, library = timing.netlist, timing.library
    unsigned = workload.activations + 2 ** (shape.operand_bits - 1)
    stimulus = _stimulus(shape, workload.weights, unsigned)
    ports = dict.fromkeys(stimulus, 1) | {"operands": shape.operands, "controls": shape.controls}
    driven, cycles = [net for port in ports for net in netlist.ports[port]], len(stimulus["load"])
    outputs = [net for gate in netlist.gates for net in gate.outputs.values()]
    nets = [*netlist.ports["clk"], *driven, *outputs]
    bench = render(
        "switching.v",
        nets=nets,
        clock=netlist.ports["clk"][0],
        driven=driven,
        delays=[(net, *(_delay(timing, net, edge) for edge in EDGES)) for net in outputs],
        instances=[_instance(gate, library) for gate in netlist.gates],
        totals=[_name(net) for net in netlist.ports["totals"]],
        cycles=cycles,
        warm_up=_LATENCY,
        half_period=2 * round(_TICKS_A_NS * timing.period),  # energy does not depend on it, once all has settled
    )
    files = {
        "bench.v": bench,
        "cells.v": _models(timing),
        "stimulus.hex": hex_lines(data.StructLayout(ports), stimulus),
    }
    report: dict[str, list[str]] = defaultdict(list)
    for line in icarus(files, "report.txt").splitlines():
        label, value = line.split()
        report[label].append(value)
    _check([int(word, 16) for word in report["totals"][_LATENCY:]], shape, workload.weights, unsigned)
    edges = [int(report["edges"][int(net)]) / (cycles - _LATENCY) for net in nets]
    samples = report["levels"][2 * _LATENCY :]
    duties = [levels.count("1") / len(samples) for levels in zip(*samples, strict=True)]
    return Switching(dict(zip(nets, edges, strict=True)), dict(zip(nets, duties, strict=True)))


def _delay(timing: Timing, net: Net, edge: str) -> int:
    """The mean over the arcs that drive the net, in ticks. A table can give less than zero for a slow input."""
    return max(0, round(_TICKS_A_NS * fmean(timing.delays[net, edge] or [0])))


def _stimulus(shape: CoreShape, weights: Terms, unsigned: NDArray[np.int64]) -> dict[str, NDArray]:
    """Each input port's value in each cycle. The accumulator starts again with each tile."""
    tiles, tokens, _ = unsigned.shape
    cycle = np.arange(tiles * tokens + _LATENCY)
    tile, token = np.divmod(cycle % (tiles * tokens), tokens)
    return {
        "operands": unsigned[tile, token],
        "controls": shape.recoding.control(weights)[tile],
        "advance": np.ones_like(cycle),
        "load": token == 0,
        "accumulate": cycle >= _LATENCY,
        "keep": token != _LATENCY,
    }


def _check(totals: list[int], shape: CoreShape, weights: Terms, unsigned: NDArray[np.int64]) -> None:
    """A netlist that computed something else would switch differently too."""
    products = shape.products(weights[:, None], unsigned[:, :, None])
    expected = products.sum(-1).cumsum(1).reshape(-1, shape.sums) % 2**shape.sum_bits
    found = [[sum(halves) % 2**shape.sum_bits for halves in shape.totals.from_bits(word)] for word in totals]
    if found != expected.tolist():
        raise RuntimeError("The mapped netlist does not compute the core's sums.")


def _name(net: Net) -> str:
    return f"n{net}" if isinstance(net, int) else f"1'b{net}"


def _instance(gate: Gate, library: Library) -> tuple[str, str]:
    """The module and the connections of one gate."""
    kind, cell = gate.kind, library.cell(gate.kind)
    pins = {pin: _name(net) for pin, net in gate.inputs.items()}
    pins |= {pin: f"i{net}" for pin, net in gate.outputs.items()}
    if cell.is_clock_gate:
        # Libraries describe these with state tables, which Yosys does not read.
        kind = "clock_gate"
        pins = {role: net for pin, net in pins.items() if (role := cell.pins[pin].clock_gate_role)}
    return kind, ", ".join(f".{pin}({net})" for pin, net in pins.items())


def _models(timing: Timing) -> str:
    """Verilog for the cells in use, from their Liberty functions."""
    library = timing.library
    used = {gate.kind for gate in timing.netlist.gates if not library.cell(gate.kind).is_clock_gate}
    commands = [
        "read_liberty -ignore_miss_func -ignore_miss_dir -ignore_miss_data_latch -ignore_buses cells.lib",
        "opt",
        "setundef -zero -init",
        "write_verilog -noattr cells.v",
    ]
    return yosys(commands, {"cells.lib": library.text(sorted(used))}, "cells.v")
