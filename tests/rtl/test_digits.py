from itertools import product

import numpy as np
import pytest

from nomac.rtl.design.digits import positional
from nomac.rtl.design.weights import ShiftWeights
from nomac.shift.format import LATTICES, Format


@pytest.mark.parametrize("lattice", LATTICES)
def test_digits_reach_every_weight_of_two_bases(lattice):
    recoding, levels = ShiftWeights(Format(lattice)).recoding, LATTICES[lattice]
    weights = [2 * a + e * b for a in levels for b in levels for e in (1, -1)]
    terms = recoding.split(weights)
    assert terms.sum(-1).tolist() == weights
    assert np.bitwise_count(terms).max() == 1


def test_one_basis_takes_one_digit_and_two_take_two():
    assert [len(ShiftWeights(Format("pot3", bases)).recoding.digits) for bases in (1, 2)] == [1, 2]


def test_a_zero_weight_raises_no_select_line():
    recoding = ShiftWeights().recoding
    assert recoding.control(recoding.split([0])).tolist() == [0]


@pytest.mark.parametrize(("bits", "radix", "rows"), [(3, 4, 2), (4, 4, 2), (8, 4, 4), (4, 2, 4)])
def test_multipliers_reach_consecutive_weights(bits, radix, rows):
    recoding = positional(bits, radix)
    sums = sorted(map(sum, product(*((0, *digit.values) for digit in recoding.digits))))
    assert sums == list(range(sums[0], sums[0] + 2**bits))
    assert len(recoding.digits) == rows
