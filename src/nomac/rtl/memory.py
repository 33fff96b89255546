"""A layer as memory images for the engine, with test vectors and a self-checking testbench."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from amaranth.hdl import Const, Shape
from numpy.typing import NDArray

from nomac.errors import NomacError
from nomac.rtl.core import CoreShape
from nomac.rtl.design import Design
from nomac.rtl.engine import Engine
from nomac.rtl.verilog import ENGINE, render, to_verilog
from nomac.rtl.weights import Image, ShiftWeights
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
        raise NomacError(
            f"Test vectors must be integers of shape [n, {matrix.width}], not {x.dtype} {x.shape}."
        )
    if not -(2 ** (act_bits - 1)) <= x.min() <= x.max() < 2 ** (act_bits - 1):
        raise NomacError(f"Test vectors from {x.min()} to {x.max()} do not fit {act_bits} bits.")
    x = np.pad(x, ((0, -len(x) % tokens), (0, 0)))
    expected = np.concatenate([accumulate(vector[None], matrix) for vector in x])
    files = simulation(design, ShiftWeights.of(matrix).image(matrix), x, expected, name)
    files["engine.v"] = to_verilog(Engine(design))
    files["steps.hex"] = hex_lines(matrix.steps.view(np.uint32).tolist(), 32)
    files["layer.json"] = json.dumps({"layer": name, "rows": len(matrix.steps), **design.summary}, indent=2)
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (folder / file).write_text(text, "utf-8")
    return design


@dataclass(frozen=True)
class _Stream:
    name: str
    bits: int
    words: int
    repeats: int


def simulation(
    design: Design, image: Image, x: Integers, expected: Integers, name: str, passes: int = 0, shift: int = 0
) -> dict[str, str]:
    """A testbench and its hex files, by file name.

    `x` is [whole batches, width] and `expected` [whole batches, rows]. `passes` and `shift` are for the
    Hadamard stage.
    """
    rows, width, _ = image.lanes.shape
    batches = len(x) // design.tokens
    image = image.padded(design.lanes)
    blocks = x.reshape(-1, BLOCK).tolist()
    payloads = {
        "inputs": [{"values": block, "shift": shift} for block in blocks] if design.hadamard else blocks,
        "weights": _words(image, design.lanes // BLOCK),
        "scales": [] if image.scales is None else image.scales.reshape(-1, design.weights.sums).tolist(),
        "offsets": _offsets(design, image).tolist(),
        "results": expected.reshape(batches, design.tokens, rows).swapaxes(1, 2).ravel().tolist(),
    }
    files, streams = {}, []
    for stream, shape in (design.streams | {"results": design.streams["offsets"]}).items():
        bits = Shape.cast(shape).width
        words = [Const.cast(Const(payload, shape)).value for payload in payloads[stream]]
        files[f"{stream}.hex"] = hex_lines(words, bits)
        streams.append(_Stream(stream, bits, len(words), 1 if stream == "inputs" else batches))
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
    """For each row, minus what the cores give for x = 0, wrapped to the result's width."""
    terms = lane_terms(design.core, image.lanes, 2 ** (design.act_bits - 1))
    if image.scales is not None:
        groups = np.add.reduceat(terms, np.arange(0, terms.shape[1], GROUP), axis=1)
        terms = lane_terms(design.scale_core, image.scales, groups)
    half = 2 ** (design.result_bits - 1)
    return (half - terms.sum((1, 2))) % (2 * half) - half


def lane_terms(shape: CoreShape, weights: Integers, operands: Integers | int) -> NDArray[np.int64]:
    """What a core's lanes add for these weights and unsigned operands."""
    distinct, inverse = np.unique(weights, return_inverse=True)
    surplus = np.array([shape.recoding.surplus(weight, shape.operand_bits) for weight in distinct.tolist()])
    return weights * operands + surplus[inverse]


def _words(image: Image, slots: int) -> list[list[dict]]:
    """Each row's micro-blocks, `slots` to a word."""
    fields = (values.reshape(-1, *values.shape[2:]).tolist() for values in image.blocks.values())
    blocks = [dict(zip(image.blocks, block, strict=True)) for block in zip(*fields, strict=True)]
    return [blocks[start : start + slots] for start in range(0, len(blocks), slots)]


def hex_lines(words: Iterable[int], bits: int) -> str:
    """One word a line, for `$readmemh`."""
    return "".join(f"{word % 2**bits:0{-(-bits // 4)}x}\n" for word in words)
