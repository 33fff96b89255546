"""Matrices, vectors and simulator runs for the RTL tests."""

import subprocess
from pathlib import Path

import numpy as np

from nomac.shift.format import BLOCK, GROUP, PAIRS, Format, PackedMatrix, Pairs, pack


def hard_matrix(format: Format, width: int, grouped: bool = False, rows: int = 6) -> PackedMatrix:
    """Random rows, after one of the least code and one of the greatest, both with the largest scales."""
    rng = np.random.default_rng(width)
    shape = (rows, width // BLOCK, PAIRS)
    first, second = rng.integers(2**format.bits, size=(2, *shape), dtype=np.uint8)
    first[0] = second[0] = 0
    first[1] = second[1] = 2**format.bits - 1
    negative = rng.integers(format.bases, size=shape).astype(bool)
    # Every stride in turn.
    strides = np.arange(rows * shape[1], dtype=np.uint8).reshape(shape[:2]) % PAIRS * (format.bases - 1)
    scales = np.array([[[2, 1] if format.bases == 2 else [1, 0]]], np.int8)
    if grouped:
        limit = format.scale_limit
        scales = rng.integers(-limit, limit + 1, size=(rows, -(-width // GROUP), 2), dtype=np.int8)
        scales[0], scales[1] = limit, -limit
    packed = pack(Pairs(first, second, negative, strides), format)
    return PackedMatrix(format, width, packed, scales, rng.random(rows, np.float32))


def hard_vectors(weights: np.ndarray, bits: int) -> np.ndarray:
    """Twelve vectors: constant, driving the first two rows to their extremes, and random."""
    least, most = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    constant = [np.full(weights.shape[1], value) for value in (least, most, 0, -1)]
    aligned = [np.where(sign * row > 0, most, least) for row in weights[:2] for sign in (1, -1)]
    random = np.random.default_rng(bits).integers(least, most + 1, size=(4, weights.shape[1]))
    return np.stack([*constant, *aligned, *random])


def write(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).write_text(text)


def run_testbench(folder: Path, *arguments: str) -> subprocess.CompletedProcess:
    """As the testbench's own header says to."""
    subprocess.run(["iverilog", "-o", "testbench", "engine.v", "testbench.v"], cwd=folder, check=True)
    return subprocess.run(["vvp", "testbench", *arguments], cwd=folder, capture_output=True, text=True)


def assert_passes(folder: Path, results: int) -> None:
    run = run_testbench(folder)
    assert run.returncode == 0 and f"PASS: {results} results" in run.stdout, run.stdout


def assert_lint_clean(file: Path) -> None:
    lint = subprocess.run(["verilator", "--lint-only", file], capture_output=True, text=True)
    assert (lint.returncode, lint.stderr) == (0, "")
