"""A layer as memory images for the engine, with test vectors and a self-checking testbench."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from amaranth.hdl import Shape, signed, unsigned
from numpy.typing import NDArray

from nomac.errors import NomacError
from nomac.rtl.design.config import Design
from nomac.rtl.design.engine import Engine
from nomac.rtl.design.hexfile import hex_lines
from nomac.rtl.design.verilog import ENGINE, render, to_verilog
from nomac.rtl.design.weights import Image, ShiftWeights
from nomac.shift.format import BLOCK, GROUP, PackedMatrix
from nomac.shift.reference import accumulate

Integers = NDArray[np.integer]


def export_memory(
    matrix: PackedMatrix,
    act_bits: int,
    x: Integers,
    name: str,
    folder: Path,
    lanes: int = BLOCK,
    tokens: int = 4,
) -> Design:
    """Write the layer `name`, the smallest engine that runs it, and a test on `x` [vectors, width]."""
    design = Design(ShiftWeights.of(matrix), act_bits, lanes, tokens, matrix.width)
    if x.ndim != 2 or not len(x) or x.shape[1] != matrix.width or x.dtype.kind not in "iu":
        raise NomacError(f"Test vectors must be integers of shape [n, {matrix.width}], not {x.dtype} {x.shape}.")
    if not -(2 ** (act_bits - 1)) <= x.min() <= x.max() < 2 ** (act_bits - 1):
        raise NomacError(f"Test vectors from {x.min()} to {x.max()} do not fit {act_bits} bits.")
    x = np.pad(x, ((0, -len(x) % tokens), (0, 0)))
    expected = np.concatenate([accumulate(vector[None], matrix) for vector in x])
    files = simulation(design, design.weights.image(matrix), x, expected, name)
    files["engine.v"] = to_verilog(Engine(design))
    files["steps.hex"] = hex_lines(unsigned(32), matrix.steps.view(np.uint32))
    files["layer.json"] = json.dumps({"layer": name, "rows": len(matrix.steps), **design.summary}, indent=2)
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (folder / file).write_text(text, "utf-8")
    return design


@dataclass(frozen=True)
class _Stream:
    name: str
    bits: int
    stored_bits: int
    words: int
    repeats: int


def simulation(
    design: Design, image: Image, x: Integers, expected: Integers, name: str, passes: int = 0, shift: int = 0
) -> dict[str, str]:
    """A testbench and its hex files, by file name.

    `x` is [whole batches, width] and `expected` [whole batches, rows]. `passes` and `shift` are for the
    Hadamard stage.
    """
    rows, width = image.terms.shape[:2]
    batches = len(x) // design.tokens
    image = image.padded(design.lanes)
    payloads = {
        "inputs": {"values": x, "shift": np.full(x.size // BLOCK, shift)} if design.hadamard else x,
        "weights": image.blocks,
        "scales": image.scales,
        "offsets": _offsets(design, image),
        "results": expected.reshape(batches, design.tokens, rows).swapaxes(1, 2),
    }
    files, streams = {}, []
    for stream, shape in (design.streams | {"results": design.streams["offsets"]}).items():
        # Whole offsets suit an engine of any width, which takes their low bits.
        stored = signed(64) if stream == "offsets" else shape
        files[f"{stream}.hex"] = text = hex_lines(stored, payloads[stream])
        bits, stored_bits = Shape.cast(shape).width, Shape.cast(stored).width
        streams.append(_Stream(stream, bits, stored_bits, text.count("\n"), 1 if stream == "inputs" else batches))
    values = {"blocks": width // BLOCK, "rows": rows, "passes": passes}
    files["testbench.v"] = render(
        "testbench.v",
        engine=ENGINE,
        name=json.dumps(name),  # quoted, on one line and in ASCII, so it cannot leave its comment
        streams=streams[:-1],
        results=streams[-1],
        settings=[(port, bits, values[port]) for port, bits in design.settings.items()],
        patience=1000 + 8 * len(x) * (width // BLOCK + 1) * (rows + passes + 3),
    )
    return files


def _offsets(design: Design, image: Image) -> NDArray[np.int64]:
    """For each row, minus what the cores give for x = 0."""
    products = design.core.products(image.terms, 2 ** (design.act_bits - 1))
    if image.scales is not None:
        groups = np.add.reduceat(products, np.arange(0, products.shape[1], GROUP), axis=1)
        products = design.scale_core.products(design.scale_core.recoding.split(image.scales), groups)
    return -products.sum((1, 2))
