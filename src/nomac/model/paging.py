"""Running models on a device whose memory they may not fit, without moving or changing them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from nomac.model.blocks import find_blocks
from nomac.model.matrix import MatrixLayer
from nomac.model.views import WeightView
from nomac.numerics.matmul import QuickProducts
from nomac.runtime import mapped
from nomac.runtime.device import free_bytes

_GET_DEVICE = Tensor.device.__get__
_CPU_BUDGET = 2**30  # bytes of converted layers that are kept ready
_REPEATED_ALLOWANCE = 2**31  # bytes of mapped weights


class Pager(QuickProducts):
    """Within this context, each weight of an adopted model is brought to the device when an operation takes it.

    Copies, and what converted layers make ready, stay until the budget is full. Then the least recently used go.
    `rebuild` lets that include what takes long to make again.
    """

    def __init__(self, device: torch.device, rebuild: bool = True) -> None:
        super().__init__()
        self.device, self._rebuild = device, rebuild
        self._budget = _CPU_BUDGET if device.type == "cpu" else free_bytes(device) // 2
        self._allowance, self._spent = mapped.ALLOWANCE, 0
        self._beside = mapped.ALLOWANCE  # mapped bytes to allow beside a block
        self._read = 0  # bytes since the last look at the mapped memory
        self._weights: dict[int, Tensor] = {}
        self._held: OrderedDict[Any, tuple[Tensor | MatrixLayer, int]] = OrderedDict()
        self._undo = ExitStack()

    def adopt(self, model: nn.Module) -> Self:
        converted = set()
        for module in model.modules():
            if isinstance(module, MatrixLayer):
                converted |= set(module.modules())
                self._undo.callback(setattr, module, "before_use", module.before_use)
                module.before_use = self._use
            elif module not in converted:
                self._weights |= {id(t): t for t in (*module.parameters(recurse=False), *module.buffers(recurse=False))}
        # A block runs on every batch in turn, after the embeddings, so all of those should stay in memory whole.
        tables = sum(module.weight.nbytes for module in model.modules() if isinstance(module, nn.Embedding))
        self._beside = max(self._beside, tables + mapped.ALLOWANCE // 4)
        for name in find_blocks(model):
            size = sum(parameter.nbytes for parameter in model.get_submodule(name).parameters())
            self._allowance = max(self._allowance, size + self._beside)
        return self

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """For many passes through a whole model, which a small one should not be read again for."""
        usual, self._allowance = self._allowance, max(self._allowance, _REPEATED_ALLOWANCE)
        try:
            yield
        finally:
            self._allowance = usual

    def holds(self, tensor: Tensor) -> bool:
        """Whether a tensor is the device's copy of a weight."""
        return any(held is tensor for held, _ in self._held.values())

    def clear(self) -> None:
        """Let go of all that is held."""
        self._shrink(0)
        mapped.trim(self._beside)
        mapped.trim_heap()

    def close(self) -> None:
        """Leave the models as they were."""
        self._undo.close()
        if self.device.type != "cpu":
            self._shrink(0)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if types and func == _GET_DEVICE and isinstance(args[0], WeightView):
            return self.device  # as for the float weights
        kwargs = kwargs and {key: self._fetch(value) for key, value in kwargs.items()}
        return super().__torch_function__(func, types, tuple(map(self._fetch, args)), kwargs)

    def _fetch(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._fetch, value))
        if id(value) not in self._weights:
            return value
        if value.device == self.device:
            self._read += value.nbytes
            if self._read > mapped.ALLOWANCE:
                self._read = 0
                mapped.trim(self._allowance)
            return value
        # A working copy's weights are other objects on the same memory, and share the copy.
        key = (value.data_ptr(), value.dtype, value.shape, value.stride())
        return self._hold(key, value.nbytes, lambda: value.detach().to(self.device))

    def _use(self, layer: MatrixLayer) -> None:
        self._hold(layer, layer.working_bytes(), lambda: layer)

    def _hold(self, key: Any, size: int, make: Callable[[], Tensor | MatrixLayer]) -> Tensor | MatrixLayer:
        if key not in self._held:
            self._shrink(self._budget - size)
            self._held[key] = (make(), size)
            self._spent += size
            mapped.trim(self._allowance)
        self._held.move_to_end(key)
        return self._held[key][0]

    def _shrink(self, budget: int) -> None:
        while self._held and self._spent > budget:
            held, size = self._held.popitem(last=False)[1]
            self._spent -= size
            if isinstance(held, MatrixLayer):
                held.rest(self._rebuild)
