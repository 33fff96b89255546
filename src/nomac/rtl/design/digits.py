"""How a lane writes its weight: as a sum of digits, each zero or a signed power of two.

Every lane, of a shift engine or a multiplier, is one selector a digit and one row of the compressor tree a
digit. Only the digits differ:

    one basis, pot3       {-8, -4, -2, -1, 2, 4, 8}
    4 bits, radix 4       {-1, 1, 2} + {-4, 4, 8}
    4 bits, AND array     {1} + {2} + {4} + {8}
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement, count, product

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nomac.shift.format import shift_terms

# Weights, each written out along the last axis as its digits' values.
Terms = NDArray[np.int32]


@dataclass(frozen=True)
class Digit:
    """The values that one selector offers, besides zero."""

    values: tuple[int, ...]

    @property
    def magnitudes(self) -> tuple[int, ...]:
        return tuple(sorted({abs(value) for value in self.values}))

    @property
    def has_sign(self) -> bool:
        """Whether to invert first and then select a magnitude. An XOR is as large as two selector inputs."""
        return len(self.magnitudes) + 2 <= len(self.values)

    @property
    def choices(self) -> tuple[int, ...]:
        """What each one-hot select line stands for."""
        return self.magnitudes if self.has_sign else self.values

    @property
    def control_bits(self) -> int:
        return len(self.choices) + self.has_sign

    def control(self, value: int) -> int:
        """The select lines for `value`, then the sign if there is one. Zero raises no line."""
        if value == 0:
            return 0
        if self.has_sign:
            return 1 << self.choices.index(abs(value)) | (value < 0) << len(self.choices)
        return 1 << self.choices.index(value)


@dataclass(frozen=True)
class Recoding:
    """The digits of one lane."""

    digits: tuple[Digit, ...]

    @property
    def control_bits(self) -> int:
        return sum(digit.control_bits for digit in self.digits)

    @property
    def reach(self) -> int:
        """The largest sum of the digits' magnitudes."""
        return sum(digit.magnitudes[-1] for digit in self.digits)

    def split(self, weights: ArrayLike) -> Terms:
        """Each weight's digits, on a new last axis. As many as can be are zero, since a zero idles."""
        options = product(*((0, *digit.values) for digit in self.digits))
        table = np.zeros((2 * self.reach + 1, len(self.digits)), np.int32)
        for terms in sorted(options, key=lambda terms: terms.count(0)):
            table[sum(terms)] = terms
        return table[np.asarray(weights)]

    def offers(self, terms: Terms) -> NDArray[np.bool_]:
        """Where the digits can take these values."""
        return np.all([np.isin(terms[..., k], (0, *digit.values)) for k, digit in enumerate(self.digits)], 0)

    def control(self, terms: Terms) -> NDArray[np.int64]:
        """Every digit's control bits in one word, the first digit's lowest."""
        words = np.zeros(terms.shape[:-1], np.int64)
        for k, digit in reversed(list(enumerate(self.digits))):
            words = words << digit.control_bits | np.vectorize(digit.control)(terms[..., k])
        return words


@cache
def positional(bits: int, radix: int) -> Recoding:
    """A multiplier's digits, for 2^bits consecutive weights. Radix 2 is an AND array.

    Radix 4 uses {-1, 0, 1, 2}, which needs one selector input fewer than Booth's {-2, -1, 0, 1, 2}.
    """
    step = radix.bit_length() - 1
    values = [(1,) if min(step, bits - shift) == 1 else (-1, 1, 2) for shift in range(bits)]
    return Recoding(tuple(Digit(tuple(v << shift for v in values[shift])) for shift in range(0, bits, step)))


@cache
def cheapest(weights: frozenset[int]) -> Recoding:
    """The fewest digits that reach every one of `weights`, each over as short a run of shifts as will do."""
    shifts = range(max(map(abs, weights)).bit_length() + 1)
    runs = [shifts[low : high + 1] for low, high in combinations_with_replacement(shifts, 2)]
    for size in count(max(len(shift_terms(weight)) for weight in weights)):
        candidates = combinations_with_replacement(runs, size)
        for candidate in sorted(candidates, key=lambda runs: sum(map(len, runs))):
            digits = [{sign << shift for shift in run for sign in (-1, 1)} for run in candidate]
            if weights <= _sums(digits):
                return _pruned(digits, weights)
    raise AssertionError


def _sums(digits: Iterable[set[int]]) -> set[int]:
    sums = {0}
    for digit in digits:
        sums |= {total + value for total in sums for value in digit}
    return sums


def _pruned(digits: list[set[int]], weights: frozenset[int]) -> Recoding:
    """Drop each value that no weight needs."""
    for digit in digits:
        for value in sorted(digit, key=lambda value: (-abs(value), value)):
            digit.remove(value)
            if not weights <= _sums(digits):
                digit.add(value)
    return Recoding(tuple(Digit(tuple(sorted(digit))) for digit in digits))
