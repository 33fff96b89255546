"""Several processes on one job, through torch.distributed. Alone, every operation here changes nothing."""

import atexit
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nomac.errors import NomacError


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order, and gets the same results."""

    rank: int = 0
    count: int = 1
    leads_machine: bool = True  # whether it is the first rank on its machine
    group: Any = None

    def share(self, size: int) -> range:
        """This rank's run of so many items. It may be empty."""
        return range(size * self.rank // self.count, size * (self.rank + 1) // self.count)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        """In place."""
        return self._reduce(tensor, dist.ReduceOp.MAX)

    def any(self, flag: bool) -> bool:
        """Also a barrier."""
        return bool(self.max(torch.tensor(int(flag))))

    def concat(self, tensor: Tensor) -> Tensor:
        """All ranks' tensors along the first axis, in the ranks' order. Their lengths may differ."""
        if self.count == 1:
            return tensor
        lengths = self.sum(F.one_hot(torch.tensor(self.rank), self.count) * len(tensor)).tolist()
        padded = torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])])
        parts = [torch.empty_like(padded) for _ in lengths]
        with _together():
            dist.all_gather(parts, padded, self.group)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def sum_gradients(self, tensors: Iterable[Tensor]) -> None:
        """In one exchange. A tensor that no rank has a gradient for still has none."""
        if self.count > 1:
            tensors = list(tensors)
            own = [torch.zeros_like(t) if t.grad is None else t.grad for t in tensors]
            totals = self.sum(torch.cat([gradient.flatten() for gradient in own])).split([t.numel() for t in tensors])
            for tensor, total in zip(tensors, totals, strict=True):
                tensor.grad = total.view_as(tensor) if total.any() else None

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.count > 1:
            with _together():
                dist.all_reduce(tensor, operation, self.group)
        return tensor


ALONE = Ranks()


def join(device: torch.device) -> Ranks:
    """The ranks of the process group that the program started, or else of torchrun's environment."""
    atexit.unregister(_linger)
    atexit.register(_linger)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with _together():
        if not dist.is_initialized():
            if "WORLD_SIZE" not in os.environ:
                raise NomacError("distributed needs torchrun, or a process group that the program has started.")
            dist.init_process_group(backend)
            atexit.register(_leave)
        # NCCL alone cannot exchange the tensors that stay on the CPU.
        group = None if "gloo" in dist.get_backend_config() else dist.new_group(backend=backend)
    return Ranks(dist.get_rank(), dist.get_world_size(), os.environ.get("LOCAL_RANK", "0") == "0", group)


def _linger() -> None:
    """gloo's threads need the GIL to let go of their last tensors, and abort an interpreter that is shutting down."""
    time.sleep(0.5)


def _leave() -> None:
    """gloo's threads abort a process that ends while they run."""
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise NomacError(f"Another rank has stopped or cannot be reached: {str(error).splitlines()[0]}") from error
