"""Copying a model and swapping its layers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from nomac.errors import NomacError
from nomac.network import mapped
from nomac.network.adapters import adapt
from nomac.network.matrix import converted_layers
from nomac.record import Record


def working_copy(model: nn.Module) -> nn.Module:
    """A model to convert, in eval mode. It borrows the original's weights, and leaves its modules alone."""
    borrowed = {id(p): nn.Parameter(p.detach().cpu(), requires_grad=False) for p in model.parameters()}
    model = copy.deepcopy(model, borrowed).cpu().eval()
    return replace(model, {module: adapt(module) for module in list(model.modules())})


def return_weights(model: nn.Module, keep_mapped: bool) -> None:
    """Give a working copy weights of its own, so that training the original cannot change it."""
    borrowed = [layer.get_buffer(key) for layer in converted_layers(model).values() for key in layer.BORROWED]
    for tensor in mapped.trimming([*model.parameters(), *borrowed]):
        if not (keep_mapped and mapped.is_registered(tensor)):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def replace(model: nn.Module, swaps: dict[nn.Module, nn.Module]) -> nn.Module:
    """Swap modules everywhere they occur, so that one used twice stays one. Returns the root."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in swaps:
                parent._modules[name] = swaps[child]
    return swaps.get(model, model)


def mark_converted(model: nn.Module, record: Record) -> nn.Module:
    vars(model)["nomac"] = record
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_save_pretrained
    return model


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
