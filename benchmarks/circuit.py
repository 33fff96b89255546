"""The effective matrix of a 512 x 512 crossbar, beside SciPy's sparse LU of the same circuit.

python benchmarks/circuit.py
"""

import resource
import time

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu

from nomac.analog.hardware.config import Wires
from nomac.analog.simulator.circuit import effective_conductances

SIZE = 512
WIRES = Wires(word_line=0.35, bit_line=0.35, driver=10, sense=10)


def by_sparse_lu(cells):
    def line(ohms, end_ohms):
        diagonal = np.full(SIZE, 2 / ohms)
        diagonal[0], diagonal[-1] = 1 / ohms + 1 / (ohms + end_ohms), 1 / ohms
        return sparse.diags([diagonal, [-1 / ohms] * (SIZE - 1), [-1 / ohms] * (SIZE - 1)], [0, 1, -1])

    devices, same = sparse.diags(cells.T.ravel() * 1e-6), sparse.identity(SIZE)
    words = sparse.kron(same, line(WIRES.word_line, WIRES.driver)) + devices
    bits = sparse.kron(line(WIRES.bit_line, WIRES.sense), same) + devices
    system = sparse.bmat([[words, -devices], [-devices, bits]], "csc")
    # The matrix is symmetric and positive definite, and these are SuperLU's settings for that.
    factors = splu(system, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    currents = []
    for rows in np.arange(SIZE).reshape(-1, 16):
        drive = np.zeros((2 * SIZE**2, len(rows)), order="F")
        drive[rows * SIZE, range(len(rows))] = 1 / (WIRES.word_line + WIRES.driver)
        currents.append(factors.solve(drive)[SIZE**2 : SIZE**2 + SIZE] / (WIRES.bit_line + WIRES.sense))
    return np.hstack(currents) * 1e6


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    cells = torch.rand(SIZE, SIZE, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 25
    before = peak_megabytes()
    ours, seconds = timed(effective_conductances, cells, WIRES)
    print(f"nomac: {seconds:.2f} s; the process peaks at {peak_megabytes():.0f} MB, from {before:.0f} MB before")
    exact, lu_seconds = timed(by_sparse_lu, cells.numpy())
    print(f"SciPy: {lu_seconds:.1f} s, which is {lu_seconds / seconds:.0f} times as long")
    print(f"Largest relative difference: {np.abs(ours.numpy() / exact - 1).max():.1e}")
