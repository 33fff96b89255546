"""nomac computes under torch's usual defaults, whatever the caller has set."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar

import torch

_CALLERS_DTYPE: ContextVar[torch.dtype | None] = ContextVar("callers_dtype", default=None)


def are_usual() -> bool:
    """A quick check, for code that runs for every token."""
    return torch.get_default_dtype() is torch.float32 and not torch._C._is_any_autocast_enabled()


@contextmanager
def usual_defaults() -> Iterator[None]:
    """New tensors are fp32, and autocast is off. The kernels read memory as fp32."""
    with ExitStack() as undo:
        if (dtype := torch.get_default_dtype()) is not torch.float32:
            undo.callback(_CALLERS_DTYPE.reset, _CALLERS_DTYPE.set(dtype))
            undo.enter_context(_default_dtype(torch.float32))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                undo.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def callers_dtype() -> Iterator[None]:
    """The caller's default type again, for the tensors that the caller's model makes."""
    with _default_dtype(_CALLERS_DTYPE.get() or torch.get_default_dtype()):
        yield


def uncompiled() -> AbstractContextManager:
    """Code that was given to `torch.compile` runs as plain Python, where nomac can watch it."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    if dtype is before:  # The setting is the whole process's, so other threads must not see it change needlessly.
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
