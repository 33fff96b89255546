import pytest

from nomac.rtl.digits import positional
from nomac.rtl.weights import ShiftWeights
from nomac.shift.format import LATTICES, Format


@pytest.mark.parametrize("lattice", LATTICES)
def test_digits_reach_every_weight_of_two_bases(lattice):
    terms = ShiftWeights(Format(lattice)).recoding.terms
    levels = LATTICES[lattice]
    for weight in {2 * a + e * b for a in levels for b in levels for e in (1, -1)}:
        assert sum(terms[weight]) == weight
        assert all(abs(term).bit_count() <= 1 for term in terms[weight])


def test_one_basis_takes_one_digit_and_two_take_two():
    assert [len(ShiftWeights(Format("pot3", bases)).recoding.digits) for bases in (1, 2)] == [1, 2]


def test_a_zero_weight_raises_no_select_line():
    assert ShiftWeights().recoding.control(0) == 0


@pytest.mark.parametrize(("bits", "radix", "rows"), [(3, 4, 2), (4, 4, 2), (8, 4, 4), (4, 2, 4)])
def test_multipliers_reach_consecutive_weights(bits, radix, rows):
    recoding = positional(bits, radix)
    least = min(recoding.terms)
    assert sorted(recoding.terms) == list(range(least, least + 2**bits))
    assert len(recoding.digits) == rows
