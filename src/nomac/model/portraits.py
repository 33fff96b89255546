"""Any Python value as plain data that can be compared, and that is the same in every process."""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")

_TORCH_ATTRIBUTES = {*vars(nn.Module()), "_compiled_call_impl"}
# What transformers and nomac note on a model about loading, training and generating.
_BOOKKEEPING = {
    "_is_hf_initialized",
    "_tied_weights_keys",
    "_weight_conversions",
    "all_tied_weights_keys",
    "generation_config",
    "gradient_checkpointing",
    "name_or_path",
    "save_pretrained",
}
_LIBRARIES = ("torch.", "transformers.", "logging")  # Their code is told by their versions.
_DEEPEST = 10  # references to follow from one value


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside torch's own tables of children, parameters, buffers and hooks."""
    ignored = _TORCH_ATTRIBUTES | _BOOKKEEPING
    return {key: value for key, value in vars(module).items() if key not in ignored}


def is_config(value: object) -> bool:
    return any(kind.__name__ == "PreTrainedConfig" for kind in type(value).__mro__)


class Painter:
    """Makes portraits of values that belong to one model. `tensors` says what of a tensor's data goes into one."""

    def __init__(self, model: nn.Module, tensors: Callable[[Tensor], object]) -> None:
        self._tensors = tensors
        self._names = {id(module): name for name, module in model.named_modules()}
        self._known: dict[int, tuple[object, object]] = {}  # Each value is kept, so that its id stays its own.

    def module(self, module: nn.Module, depth: int = 0) -> object:
        """All that decides what one module computes, other than its children, parameters and buffers."""
        hooks = [list(getattr(module, table).values()) for table in HOOK_TABLES]
        return self.portrait([type(module), attributes_of(module), hooks], depth)

    def portrait(self, value: Any, depth: int = 0) -> object:
        if value is None or isinstance(value, bool | int | float | complex | str | bytes):
            return repr(value)
        if id(value) in self._names:
            return f"module {self._names[id(value)]}"
        if isinstance(value, list | tuple):
            return [self.portrait(item, depth) for item in value]
        if id(value) not in self._known:
            self._known[id(value)] = (value, type(value).__name__)  # for a value that leads back to itself
            if depth < _DEEPEST:
                painted = repr(self._paint(value, depth + 1))
                self._known[id(value)] = (value, hashlib.sha256(painted.encode()).hexdigest())
        return self._known[id(value)][1]

    def _paint(self, value: Any, depth: int) -> object:
        match value:
            case Tensor():
                return self._tensors(value)
            case np.ndarray():
                return self.portrait(value.tolist(), depth)
            case Mapping():
                return sorted(repr(self.portrait(item, depth)) for item in value.items())
            case set() | frozenset():
                return sorted(repr(self.portrait(item, depth)) for item in value)
            case nn.Module():
                return [self.module(value, depth), self.portrait([value._modules, value.state_dict()], depth)]
            case ModuleType():
                return value.__name__
            case type():
                return [value.__module__, value.__qualname__, self.portrait(_own_code(value), depth)]
            case MethodType():
                return self.portrait([value.__func__, value.__self__], depth)
            case functools.partial():
                return self.portrait([value.func, value.args, value.keywords], depth)
            case FunctionType():
                return [value.__module__, value.__qualname__, self.portrait(_ingredients(value), depth)]
            case CodeType():
                return self.portrait([value.co_code, value.co_consts, value.co_names], depth)
            case _ if is_config(value):
                return [value.to_json_string(), value._attn_implementation]
            case _ if getattr(value, "__dict__", None) and type(value).__module__ != "logging":
                return self.portrait([type(value), vars(value)], depth)
        return re.sub(r" at 0x\w+", "", repr(value))


def _own_code(kind: type) -> list[FunctionType]:
    """The methods of a class that is the user's, who may edit them between two runs."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(_LIBRARIES)]
    return [value for base in own for value in vars(base).values() if isinstance(value, FunctionType)]


def _ingredients(function: FunctionType) -> list[Any]:
    """A function's code, and the values that the code takes from around it."""
    captured = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    if (function.__module__ or "").startswith(_LIBRARIES):
        return captured
    scope = function.__globals__
    named = {name: scope[name] for name in function.__code__.co_names if name in scope}
    return [function.__code__, function.__defaults__, function.__kwdefaults__, captured, named]
