"""One tile as a SPICE netlist, with the topology of `circuit.py`."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from nomac.analog.hardware.config import Wires
from nomac.analog.simulator.circuit import effective_conductances
from nomac.analog.simulator.programming import program
from nomac.errors import NomacError
from nomac.files import new_file
from nomac.model.matrix import find_layer

READ_VOLTS = 0.2  # at a full input


def export_spice(model: nn.Module, path: Path, name: str | None, place: tuple[int, int], x: Tensor | None) -> None:
    """`x` is the tile's input in the layer's units. Without it, inputs are drawn across the tile's range."""
    name, layer = find_layer(model, name)
    if (tile := next((tile for tile in layer.tiles if (tile.row, tile.column) == place), None)) is None:
        rows, columns = layer.input_range.shape
        raise NomacError(f"Layer {name!r} has {rows} x {columns} tiles, counted from 0, so none at {place}.")
    weights, hardware = layer.tile_weights(tile)[0], layer.hardware
    if x is None:
        u = torch.rand(weights.shape[1], generator=torch.Generator().manual_seed(layer.seed)) * 2 - 1
    elif x.shape == weights.shape[1:]:
        u = x / layer.ranges()[place]
    else:
        raise NomacError(f"The tile has {weights.shape[1]} rows, but the input has {x.numel()} values.")
    if hardware.dac.enabled:
        u = (u.clamp(-1, 1) * hardware.dac.levels).round() / hardware.dac.levels
    wires = Wires(bit_line=0, word_line=0) if hardware.wires.model == "none" else hardware.wires
    arrays = program(weights, hardware, layer.key(tile)).aged.flatten(0, 1)
    with new_file(path, rb"\* nomac: tile ") as draft, draft.open("w", encoding="ascii") as file:
        file.write(f"* nomac: tile {tile.row},{tile.column} of layer {json.dumps(name)}, {hardware.age:g} s old\n")
        file.writelines(f"{line}\n" for line in netlist(arrays, u * READ_VOLTS, wires))


def netlist(arrays: Tensor, volts: Tensor, wires: Wires) -> Iterator[str]:
    """`arrays` is [arrays, columns, rows] in microsiemens. Source vout<a>_<j> carries array a's column j."""

    def resistor(name: str, a: str, b: str, ohms: float) -> str:
        return f"r{name} {a} {b} {ohms:.9g}" if ohms else f"v{name} {a} {b} 0"

    yield "* Arrays go slice by slice, the positive one of a pair first."
    yield from (f"vin{row} in{row} 0 {value:.9g}" for row, value in enumerate(volts.tolist()))
    for a, array in enumerate(arrays):
        currents = effective_conductances(array.double(), wires) @ volts.double() * 1e-6
        for j, column in enumerate(array.tolist()):
            yield f"* nomac expects i(vout{a}_{j}) = {currents[j]:.9g}"
            yield f"vout{a}_{j} out{a}_{j} 0 0"
            for i, conductance in enumerate(column):
                cell = f"{a}_{i}_{j}"
                before, above = (
                    f"w{a}_{i}_{j - 1}" if j else f"in{i}",
                    f"b{a}_{i - 1}_{j}" if i else f"out{a}_{j}",
                )
                yield resistor(f"w{cell}", before, f"w{cell}", wires.word_line + wires.driver * (j == 0))
                yield resistor(f"b{cell}", above, f"b{cell}", wires.bit_line + wires.sense * (i == 0))
                if conductance > 0:
                    yield resistor(f"g{cell}", f"w{cell}", f"b{cell}", 1e6 / conductance)
    yield from (".control", "set numdgt=9", "op")
    yield from (f"print i(vout{a}_{j})" for a in range(len(arrays)) for j in range(arrays.shape[1]))
    yield from ("quit", ".endc", ".end")
