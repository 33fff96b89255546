"""The packed product and the joint search, for the CPU and for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from nomac.shift.format import activation_limit


class Inputs(NamedTuple):
    """How a layer turns vectors into integers: precondition, divide by a step, round and clip."""

    mean: Tensor
    gain: Tensor
    passes: int
    limit: int
    step: float  # 0 to give each token its own
    clip: float  # the share of a token's largest magnitude that its own step covers

    @classmethod
    def exact(cls, width: int, act_bits: int) -> Inputs:
        """For vectors that are integers already."""
        return cls(torch.zeros(width), torch.ones(width), 0, activation_limit(act_bits), 1.0, 1.0)
