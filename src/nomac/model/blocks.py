"""A model's repeated blocks, found with no knowledge of its architecture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn


def find_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the elements of each outermost ModuleList or Sequential."""
    children = [name for name, child in module.named_children() if next(child.buffers(), None) is not None
                or next(child.parameters(), None) is not None]  # fmt: skip
    for name in children:
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1:
            yield prefix + name
        else:
            yield from find_blocks(module.get_submodule(name), f"{prefix}{name}.")


@contextmanager
def standing_in(block: nn.Module, forward: Callable) -> Iterator[None]:
    """Give a block another forward for a while."""
    own, vars(block)["forward"] = vars(block).get("forward"), forward
    try:
        yield
    finally:
        del vars(block)["forward"]
        if own:
            vars(block)["forward"] = own
