"""The fixed-point format of a chip's registers: value = word / 2^shift, with unsigned words."""

import math

import torch
from torch import Tensor


def to_fixed(values: Tensor, bits: int) -> tuple[Tensor, int]:
    """Words for values that share a shift, the largest at which they all fit.

    They round up, so a range never clips more than it was meant to, and no weight outgrows its scale.
    """
    largest = values.max().item()
    shift = math.floor(math.log2((2**bits - 1) / largest)) if largest else 0
    return (values.detach().double() * 2.0**shift).ceil().long(), shift


def rounded(values: Tensor, bits: int) -> Tensor:
    """What registers of so many bits hold of the values. With 0 bits they are floats."""
    if not bits:
        return values
    words, shift = to_fixed(values, bits)
    return (words.double() * 2.0**-shift).to(torch.float32)
