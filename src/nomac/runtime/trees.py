"""Finding the tensors in nested arguments and outputs."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def output_tensors(output: Any) -> list[Tensor]:
    """As `tensors_in`, and also those that an object holds, such as a dataclass or a distribution."""
    tensors = []
    for leaf in tree_leaves(output):
        tensors += [leaf] if isinstance(leaf, Tensor) else tensors_in(getattr(leaf, "__dict__", ()))
    return tensors
