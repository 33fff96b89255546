"""Copying a model and swapping its layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nomac.errors import NomacError
from nomac.model.copying import WEIGHT_HOOKS, borrowing_copy
from nomac.model.matrix import converted_layers
from nomac.model.multihead import Attention
from nomac.model.stacks import stack_in
from nomac.record import Record, Split
from nomac.runtime import mapped


def working_copy(model: nn.Module, record: Record | None = None) -> nn.Module:
    """A model to convert, in eval mode, in which matrices are layers. It borrows the original's weights.

    With the `record` of a conversion, it has the layers that that conversion found.
    """
    model = with_eager_experts(borrowing_copy(model))
    swaps: dict[nn.Module, nn.Module] = {}
    for module in list(model.modules()):
        if type(module) is nn.MultiheadAttention and "forward" not in vars(module):
            swaps[module] = Attention(module)
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # Its fused path would skip the layers.
        elif _is_experts(module):
            for name, weights in list(module.named_parameters(recurse=False)):
                if weights.ndim == 3:
                    shape = weights.mT.shape[1:] if module.is_transposed else weights.shape[1:]
                    stack_in(module, name, Split(shape=tuple(shape), transposed=bool(module.is_transposed)))
    model = replace(model, swaps)
    if record:
        _follow(model, record)
    return model


def with_eager_experts(model: Any) -> nn.Module:
    """Of transformers' ways to run a mixture's experts, this one takes an expert's weights at a time."""
    for module in filter(_is_experts, model.modules()):
        module.config._experts_implementation = "eager"
    return model


def _is_experts(module: Any) -> bool:
    """transformers' experts interface sets these attributes."""
    return isinstance(getattr(module, "is_transposed", None), bool) and hasattr(module, "config")


def _follow(model: nn.Module, record: Record) -> None:
    try:
        for name, split in record.splits.items():
            stack_in(*holder_of(model, name), split)
        for name, value in record.attributes.items():
            setattr(*holder_of(model, name), value)
    except (AttributeError, RuntimeError) as error:
        raise NomacError(f"The model is not built as the converted one was: {error}") from error


def holder_of(model: nn.Module, name: str) -> tuple[Any, str]:
    """The module that has a dotted name's last part, and that part."""
    module, _, key = name.rpartition(".")
    return model.get_submodule(module), key


def return_weights(model: nn.Module, keep_mapped: bool) -> None:
    """Give a working copy weights of its own, so that training the original cannot change it."""
    borrowed = [layer.get_buffer(key) for layer in converted_layers(model).values() for key in layer.BORROWED]
    for tensor in mapped.trimming([*model.parameters(), *borrowed]):
        if not (keep_mapped and mapped.is_registered(tensor)):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def replace(model: nn.Module, swaps: dict[nn.Module, nn.Module]) -> nn.Module:
    """Swap modules everywhere they occur, so that one used twice stays one. Returns the root.

    Each module's hooks move to the one that takes its place.
    """
    for old, new in swaps.items():
        _move_hooks(old, new)
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in swaps:
                parent._modules[name] = swaps[child]
    return swaps.get(model, model)


def _move_hooks(old: nn.Module, new: nn.Module) -> None:
    for key, hook in old._forward_pre_hooks.items():
        if not isinstance(hook, WEIGHT_HOOKS):  # Their work is in the converted weight.
            new.register_forward_pre_hook(hook, with_kwargs=key in old._forward_pre_hooks_with_kwargs)
    for key, hook in old._forward_hooks.items():
        with_kwargs, always = key in old._forward_hooks_with_kwargs, key in old._forward_hooks_always_called
        new.register_forward_hook(hook, with_kwargs=with_kwargs, always_call=always)
    drop_hooks(old)


def drop_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()


def mark_converted(model: nn.Module, record: Record) -> nn.Module:
    vars(model)["nomac"] = record
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_save_pretrained
    for module in model.modules():
        if hasattr(module, "all_tied_weights_keys"):
            _keep_true_ties(module)
    return model


def _keep_true_ties(model: Any) -> None:
    """Leave transformers' `tie_weights` only the ties that still hold. A converted head has no weight to tie."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    ties = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if target in tensors and tensors[target] is tensors.get(source)
    }
    model._tied_weights_keys, model.all_tied_weights_keys = ties, dict(ties)


def _refuse_save_pretrained(*args: object, **kwargs: object) -> None:
    raise NomacError("from_pretrained would fill the converted layers at random. Use nomac.save(model, folder).")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while, for a model that is the user's."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
