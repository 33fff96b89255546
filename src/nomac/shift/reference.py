"""The integer datapath, in plain shifts and additions. Every kernel and the RTL must match it bit for bit."""

import numpy as np
from numpy.typing import NDArray

from nomac.shift.format import GROUP, PackedMatrix, shift_terms


def _times(x: NDArray[np.int64], factors: NDArray[np.integer]) -> NDArray[np.int64]:
    """x * factors, with no multiplication."""
    product = np.zeros(np.broadcast_shapes(x.shape, factors.shape), np.int64)
    for factor in np.unique(factors).tolist():
        for sign, shift in shift_terms(factor):
            product += np.where(factors == factor, x << shift if sign > 0 else -(x << shift), 0)
    return product


def basis_sums(x: NDArray[np.integer], matrix: PackedMatrix) -> NDArray[np.int64]:
    """x . b1 and x . b2 over each group: [tokens, width] to [tokens, rows, groups, 2]."""
    lanes = x.astype(np.int64)[:, None]
    starts = np.arange(matrix.scales.shape[1]) * GROUP
    bases = matrix.pairs.bases(matrix.format)
    return np.stack([np.add.reduceat(_times(lanes, basis), starts, axis=-1) for basis in bases], -1)


def accumulate(x: NDArray[np.integer], matrix: PackedMatrix) -> NDArray[np.int64]:
    """The sum over groups of c1 (x . b1) + c2 (x . b2), as [tokens, rows].

    The layer's output is this, times the token's step and the row's, plus the bias.
    """
    return _times(basis_sums(x, matrix), matrix.scales).sum((-2, -1))
