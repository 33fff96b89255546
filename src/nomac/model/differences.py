"""How a converted model differs from the one that its class builds from its config.

Two models compute the same if their modules have the same classes, attributes, hooks and tensors. So comparing those
needs no data, and covers inputs of any length and every step of decoding.
"""

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nomac.model.identity import changed_entry, entries_of
from nomac.model.matrix import MatrixLayer, geometry_of, is_matrix
from nomac.model.portraits import HOOK_TABLES, Painter, attributes_of, is_config
from nomac.runtime.trees import tensors_in

# Their hooks and patches record outputs, move tensors or compile, and leave the result as it is.
_HARMLESS_CODE = ("transformers.", "accelerate.", "nomac.decoding")
_WEIGHT_CODE = "torch.nn.utils."  # Its hooks prune or normalise a weight.
# Entries of a config that may lag behind the modules and tensors, which are compared themselves.
_SHOWN_BY_MODULES = {"tie_word_embeddings", "vocab_size"}
_EXACT_ATTENTION = ("sdpa", "nomac_sdpa", "flash_attention", "flex_attention", "paged|")


@dataclass(frozen=True)
class Difference:
    module: str
    kind: Literal["code", "weight", "attribute"]  # A weight is one that is computed from other tensors.
    what: str  # an attribute's name, or else some words

    def __str__(self) -> str:
        subject = f"module {self.module!r}" if self.module else "the model"
        return f"{subject} has another {self.what}" if self.kind == "attribute" else f"{subject} has {self.what}"


def differences(model: nn.Module, built: nn.Module) -> Iterator[Difference]:
    """All but the values of the state dict. A converted layer counts as the same as a matrix layer of its shape."""
    return _Comparison(model, built).modules("", model, built)


def nearly_equal(own: Tensor, built: Tensor) -> bool:
    """Whether two tables differ by no more than casting a model does to them."""
    if own.is_meta or built.is_meta:  # from_pretrained leaves some classes' tables with no values.
        return own.is_meta == built.is_meta
    own, built = own.cpu(), built.cpu()
    if not (own.is_floating_point() and built.is_floating_point()):
        return own.equal(built)
    pairs = ((own.to(dtype).double(), built.to(dtype).double()) for dtype in (own.dtype, built.dtype))
    if any(torch.allclose(a, b, rtol=1e-5, equal_nan=True) for a, b in pairs):
        return True
    return any(own.equal(built.to(dtype).to(own.dtype)) for dtype in (torch.bfloat16, torch.float16))


class _Comparison:
    def __init__(self, model: nn.Module, built: nn.Module) -> None:
        self._own, self._built = Painter(model, _no_data), Painter(built, _no_data)
        self._configs: set[tuple[int, int]] = set()  # those already compared

    def modules(self, name: str, own: nn.Module, built: nn.Module) -> Iterator[Difference]:
        converted = isinstance(own, MatrixLayer)
        if converted:
            if not (is_matrix(built) or isinstance(built, MatrixLayer)) or geometry_of(own) != geometry_of(built):
                yield Difference(name, "code", "another shape or kind")
        elif _class_of(own) is not _class_of(built):
            yield Difference(name, "code", f"the class {type(own).__name__}, not {type(built).__name__}")
            return
        yield from self._hooks(name, own, built)
        if converted:
            return
        if parametrize.is_parametrized(own) != parametrize.is_parametrized(built):
            yield Difference(name, "weight", "a weight that is computed in another way")
        yield from self._attributes(name, own, built)

        own_children, built_children = _children(own), _children(built)
        for key in own_children | built_children:
            if key in own_children and key in built_children:
                yield from self.modules(f"{name}.{key}" if name else key, own_children[key], built_children[key])
            else:
                yield Difference(name, "code", f"{'an added' if key in own_children else 'no'} module {key!r}")
        if isinstance(own, nn.Sequential) and list(own_children) != list(built_children):
            yield Difference(name, "code", "its modules in another order")

    def _hooks(self, name: str, own: nn.Module, built: nn.Module) -> Iterator[Difference]:
        own_hooks, built_hooks = hooks_of(own), hooks_of(built)
        if self._own.portrait(own_hooks) != self._built.portrait(built_hooks):
            if all(_home(hook).startswith(_WEIGHT_CODE) for hook in own_hooks + built_hooks):
                yield Difference(name, "weight", "a pruned or normalised weight")
            else:
                yield Difference(name, "code", "a hook")

    def _attributes(self, name: str, own: nn.Module, built: nn.Module) -> Iterator[Difference]:
        own_values, built_values = attributes_of(own), attributes_of(built)
        caching = _has_filled_a_cache(own, built)
        for key, value in own_values.items():
            if _is_usual_method(own, key, value):
                continue
            if key not in built_values and not hasattr(type(built), key):
                continue  # The class's code never made it, and so does not need it.
            if isinstance(getattr(type(built), key, None), functools.cached_property):
                continue  # It follows from the other attributes.
            other = built_values[key] if key in built_values else getattr(type(built), key)
            if is_config(value) and is_config(other):
                yield from self._config(name, value, other)
            elif isinstance(value, Tensor):
                if not caching and not (isinstance(other, Tensor) and nearly_equal(value, other)):
                    yield Difference(name, "attribute", key)
            elif self._own.portrait(value) != self._built.portrait(other):
                if callable(value):
                    yield Difference(name, "code", f"its own {key}")
                elif not caching or isinstance(value, float):
                    yield Difference(name, "attribute", key)

        for key, value in own._parameters.items():
            if value is not None and key in built._parameters and built._parameters[key] is None:
                yield Difference(name, "code", f"an added {key}")

    def _config(self, name: str, own: Any, built: Any) -> Iterator[Difference]:
        if (id(own), id(built)) in self._configs:
            return
        self._configs.add((id(own), id(built)))
        if _attention(own) != _attention(built):
            yield Difference(name, "code", f"the attention function {own._attn_implementation!r}")
        own_entries, built_entries = entries_of(own), entries_of(built)
        # Parts of a model have copies of its config, which miss the entries that were added later.
        unshared = own_entries.keys() ^ built_entries.keys()
        if entry := changed_entry(own_entries, built_entries, _SHOWN_BY_MODULES | unshared):
            yield Difference(name, "code", f"another {entry} in its config")


def _no_data(tensor: Tensor) -> str:
    return "a tensor"


def _class_of(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {key: child for key, child in module._modules.items() if child is not None and key != "parametrizations"}


def _home(function: Any) -> str:
    """The Python module that defines a function or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isfunction(function) or inspect.ismethod(function):
        # Not __module__, which functools.wraps copies from the function that a patch wraps.
        return getattr(function, "__globals__", {}).get("__name__", "")
    return type(function).__module__


def hooks_of(module: nn.Module) -> list[Any]:
    """Those of a module's hooks that may change its output."""
    hooks = [hook for table in HOOK_TABLES for hook in getattr(module, table).values()]
    if isinstance(module, MatrixLayer) and not _is_usual_method(module, "forward", module.forward):
        hooks.append(module.forward)  # A converted layer's other attributes are nomac's own.
    return [hook for hook in hooks if not _home(hook).startswith(_HARMLESS_CODE)]


def _is_usual_method(module: nn.Module, key: str, value: Any) -> bool:
    """Whether a method that is set on an instance does what the class's does."""
    if key != "forward":
        return False
    value = getattr(value, "_torchdynamo_orig_callable", value)
    if inspect.ismethod(value):
        return value.__self__ is module and value.__func__ is type(module).forward
    return _home(value).startswith(_HARMLESS_CODE)


def _has_filled_a_cache(own: nn.Module, built: nn.Module) -> bool:
    """Whether running has given a module a table, or a larger one. Its attributes then hold that table's size."""
    unsaved = {key: own._buffers.get(key) for key in own._non_persistent_buffers_set}
    for key, value in (attributes_of(own) | unsaved).items():
        shapes = [tensor.shape for tensor in tensors_in(value)]
        if shapes and hasattr(built, key) and shapes != [tensor.shape for tensor in tensors_in(getattr(built, key))]:
            return True
    return False


def _attention(config: Any) -> str:
    name = config._attn_implementation or "eager"
    return "sdpa" if name.startswith(_EXACT_ATTENTION) else name
