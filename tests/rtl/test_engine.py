"""The generated Verilog against the integer reference, under Icarus, with every stream pausing at random."""

import json
import re

import numpy as np
import pytest
import torch
from rtl.support import assert_lint_clean, assert_passes, hard_matrix, hard_vectors, run_testbench, write

from nomac.errors import NomacError
from nomac.numerics.precondition import Preconditioner
from nomac.rtl.design.config import Design
from nomac.rtl.design.engine import Engine
from nomac.rtl.design.memory import export_memory, simulation
from nomac.rtl.design.verilog import to_verilog
from nomac.rtl.design.weights import IntegerWeights, ShiftWeights
from nomac.rtl.programs import yosys
from nomac.shift.format import Format
from nomac.shift.reference import accumulate

HOSTILE_NAME = 'a */ "b"\n`include <script>\\'


def multiplier_cells(verilog: str) -> list[str]:
    commands = ["read_verilog design.v", "proc", "tee -o cells.txt stat"]
    return re.findall(r"\$(?:mul|macc\w*|pow)\b", yosys(commands, {"design.v": verilog}, "cells.txt"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The default format, with a row that is as wide as the accumulator allows."""
    folder, matrix = tmp_path_factory.mktemp("export"), hard_matrix(Format(), 160)
    export_memory(matrix, 8, hard_vectors(matrix.integers(), 8), HOSTILE_NAME, folder)
    return folder


def test_default_engine_is_exact_and_clean(exported):
    assert_passes(exported, 12 * 6)
    assert_lint_clean(exported / "engine.v")
    assert multiplier_cells((exported / "engine.v").read_text()) == []
    assert json.loads((exported / "layer.json").read_text())["layer"] == HOSTILE_NAME


def test_engine_takes_a_tile_every_cycle(exported):
    cycles = int(re.search(r"in (\d+) cycles", run_testbench(exported, "+steady").stdout)[1])
    loading, working, latency = 12 * 5, 12 * 5 * 6, 10
    assert loading + working <= cycles <= loading + working + latency


def test_images_suit_a_wider_engine(exported):
    matrix, design = hard_matrix(Format(), 160), Design(ShiftWeights(), tokens=1, width=4096)
    x = np.zeros((1, 160), int)
    files = simulation(design, design.weights.image(matrix), x, accumulate(x, matrix), "layer")
    for image in ("weights.hex", "offsets.hex"):
        assert files[image] == (exported / image).read_text()


def test_testbench_notices_one_wrong_bit(exported, tmp_path):
    files = {file.name: file.read_text() for file in exported.glob("*.*")}
    first, rest = files["weights.hex"].split("\n", 1)
    write(tmp_path, files | {"weights.hex": f"{int(first, 16) ^ 1:x}\n{rest}"})
    run = run_testbench(tmp_path)
    assert run.returncode != 0 and "FAIL" in run.stdout and "PASS" not in run.stdout


@pytest.mark.parametrize(
    ("lattice", "bases", "grouped", "act_bits", "lanes", "tokens", "width"),
    [
        ("pot3", 1, False, 8, 96, 1, 128),
        ("wide2", 2, False, 6, 32, 2, 32),
        ("sum4", 2, False, 4, 32, 3, 96),
        ("sum4", 1, False, 16, 32, 4, 64),
        ("pot3", 2, True, 8, 32, 4, 288),
        ("pot2", 2, True, 4, 64, 1, 160),
        ("pot4", 1, True, 4, 128, 2, 160),
    ],
)
def test_every_kind_of_shift_engine_is_exact(lattice, bases, grouped, act_bits, lanes, tokens, width, tmp_path):
    matrix = hard_matrix(Format(lattice, bases), width, grouped)
    x = hard_vectors(matrix.integers(), act_bits)
    design = export_memory(matrix, act_bits, x, "layer", tmp_path, lanes, tokens)
    assert design.weights.grouped == grouped
    assert_passes(tmp_path, 12 * 6)
    if lattice == "pot2":
        assert_lint_clean(tmp_path / "engine.v")
        assert multiplier_cells((tmp_path / "engine.v").read_text()) == []


@pytest.mark.parametrize(
    "weights",
    [IntegerWeights(3), IntegerWeights(4, radix=2), IntegerWeights(8), IntegerWeights(4, dequantize=True)],
    ids=lambda weights: weights.name,
)
def test_multiplier_engines_are_exact(weights, tmp_path):
    design = Design(weights, act_bits=4, tokens=2, width=64)
    image = weights.image(hard_matrix(Format("sum4"), 64))
    integers = image.terms.sum((2, 3))
    x = hard_vectors(integers, 4)
    verilog = to_verilog(Engine(design))
    write(tmp_path, simulation(design, image, x, x @ integers.T, "layer") | {"engine.v": verilog})
    assert_passes(tmp_path, 12 * 6)
    if weights.dequantize:
        assert multiplier_cells(verilog), "the check for multipliers must be able to find one"


@pytest.fixture(scope="module")
def hadamard_engine():
    design = Design(ShiftWeights(Format("wide2", 1)), tokens=2, width=128, hadamard=True)
    return design, to_verilog(Engine(design))


@pytest.mark.parametrize(("width", "mix", "shift"), [(128, True, 15), (96, True, 11), (32, True, 9), (64, False, 0)])
def test_hadamard_stage_matches_the_preconditioner(hadamard_engine, width, mix, shift, tmp_path):
    design, verilog = hadamard_engine
    matrix = hard_matrix(design.weights.format, width)
    samples = hard_vectors(matrix.integers(), 16)
    preconditioner = Preconditioner(width, width, scale=False, centre=False, hadamard=mix)
    mixed = preconditioner(torch.tensor(samples, dtype=torch.float32)).double().numpy()  # exact below 2^24
    x = np.floor(mixed / 2**shift + 0.5).clip(-127, 127).astype(int)
    image = design.weights.image(matrix)
    files = simulation(design, image, samples, accumulate(x, matrix), "layer", preconditioner.passes, shift)
    write(tmp_path, files | {"engine.v": verilog})
    assert_passes(tmp_path, 12 * 6)
    if width == 128:
        assert_lint_clean(tmp_path / "engine.v")


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros((2, 31), int), {}, r"shape \[n, 128\]"),
        (np.zeros((2, 128)), {}, "must be integers"),
        (np.full((2, 128), 128), {}, "do not fit 8 bits"),
        (np.zeros((2, 128), int), {"lanes": 48}, "micro-blocks of 32"),
        (np.zeros((2, 128), int), {"lanes": 96}, "must divide a group"),
        (np.zeros((2, 128), int), {"tokens": 0}, "tokens must be from 1"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(x, options, message, tmp_path):
    with pytest.raises(NomacError, match=message):
        export_memory(hard_matrix(Format(), 128, grouped=True), 8, x, "layer", tmp_path, **options)
    assert not any(tmp_path.iterdir())
