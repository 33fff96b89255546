"""Normal noise that is a pure function of a key and a position.

So two candidate ranges meet the same noise, and a run repeats exactly on any number of threads.
"""

import hashlib

import numba
import numpy as np
import torch
from torch import Tensor

from nomac.numerics.simd import LANES, Floats, Lanes, bits_of, counting, from_bits, sqrt, store, to_float, where
from nomac.runtime.jit import kernel
from nomac.runtime.threads import parallel


def key_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class Noise:
    """A stream of independent draws. The same key gives the same stream."""

    def __init__(self, *key: object) -> None:
        self._key, self._draws = key, 0

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal numbers in the shape of `like`."""
        self._draws += 1
        out = torch.empty(like.shape)
        with parallel():
            _fill(out.view(1, -1).numpy(), key_of(*self._key, self._draws))
        return out

    def uniform(self, like: Tensor) -> Tensor:
        return torch.special.ndtr(self.normal(like))


@kernel(parallel=True)
def _fill(out: Floats, key: int) -> None:
    for block in numba.prange((out.shape[1] + LANES - 1) // LANES):
        store(out, 0, block * LANES, normal(key, key >> 24, block * LANES))


@kernel(inline="always")
def normal(key: int, salt: int, position: int) -> Lanes:
    """The numbers at `position` and the LANES - 1 after it, by the inverse of the normal distribution.

    Of `key` and `salt`, the low 32 bits count.
    """
    word = _scramble(_scramble(counting(position) ^ key) + salt)
    tail = (to_float(word >> 1) + 0.5) * 2.0**-32
    # ln p from the float's exponent, and a polynomial in its mantissa that is within 2e-5 of ln(1 + m).
    exponent, m = to_float(bits_of(tail) >> 23) - 127, from_bits(bits_of(tail) & 0x7FFFFF | 0x3F800000) - 1
    log = 0.69314718 * exponent + m * (
        0.99949556 + m * (-0.49190896 + m * (0.28947478 + m * (-0.13606275 + m * 0.03215845)))
    )
    # Abramowitz and Stegun 26.2.23, which is within 4.5e-4.
    t = sqrt(-2 * log)
    size = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return where(to_float(word & 1) > 0, size, 0 - size)


@kernel(inline="always")
def _scramble(word: Lanes) -> Lanes:
    """MurmurHash3's finaliser."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
