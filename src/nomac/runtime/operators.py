"""Watching the basic operators that torch runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """Within this context, a subclass's `__torch_dispatch__` is given each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports torch's compiler, which takes over a second.
