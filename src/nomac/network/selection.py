"""Which layers to convert, and why each of the others stays in float."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nomac.errors import NomacError
from nomac.network import mapped
from nomac.network.batches import Batch, tensors_in
from nomac.network.matrix import is_matrix


def select(
    model: nn.Module, example: Batch | None, include: Sequence[str], exclude: Sequence[str], head: bool
) -> tuple[list[str], dict[str, str]]:
    """The names of the layers to convert, and the reason for each matrix that is left."""
    layers = {name: module for name, module in model.named_modules() if _holds_matrix(module)}
    for option, patterns in (("include", include), ("exclude", exclude)):
        for pattern in patterns:
            if not any(_matches(name, [pattern]) for name in layers):
                some = ", ".join(list(layers)[1:4])
                raise NomacError(f"The {option} pattern {pattern!r} matches no layer. Names look like: {some}")
    heads, embeddings = _heads(model), _embeddings(model)
    read_directly = _read_directly(model, example) if example else set()

    def reason(name: str, module: nn.Module) -> str | None:
        asked = _matches(name, include) or (head and module in heads)
        if _matches(name, exclude):
            return "excluded"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return "an embedding table"
        if not is_matrix(module):
            return f"{type(module).__name__} is not a plain linear layer or convolution"
        if module in read_directly:
            return "its parent computes with its weight instead of calling it"
        if not asked and module in heads:
            return "the output head (--include-head converts it)"
        if not asked and module in embeddings:
            return "the input embedding (--include converts it)"
        return "not included" if include and not asked else None

    reasons = {name: reason(name, module) for name, module in layers.items()}
    chosen = [name for name, why in reasons.items() if why is None]
    if not chosen:
        found = "; ".join(sorted(set(map(str, reasons.values())))) or "it has no linear layer or convolution"
        raise NomacError(f"The model has no layer to convert: {found}.")
    for name in chosen:
        for parameter in mapped.trimming(layers[name].parameters()):
            if parameter.numel() and not all(bound.isfinite() for bound in torch.aminmax(parameter)):
                raise NomacError(f"Layer {name!r} has NaN or infinity in its weights.")
    return chosen, {name: why for name, why in reasons.items() if why}


def _holds_matrix(module: nn.Module) -> bool:
    return is_matrix(module) or any(p.squeeze().ndim > 1 for p in module.parameters(recurse=False))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern names a layer, or a module that holds it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def _heads(model: Any) -> set[nn.Module]:
    """All that a Hugging Face model adds to its base model. A plain module has no head."""
    if not hasattr(model, "base_model_prefix"):
        return set()
    return set(model.modules()) - set(model.base_model.modules()) | {model.get_output_embeddings()}


def _embeddings(model: Any) -> set[nn.Module]:
    with suppress(AttributeError, NotImplementedError):
        return set(model.get_input_embeddings().modules())
    return set()


def _read_directly(model: nn.Module, example: Batch) -> set[nn.Module]:
    """Modules whose parameters enter a computation outside the forward of any module that owns them."""
    owners = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].add(module)
    running: list[nn.Module] = []
    found: set[nn.Module] = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor):
                for tensor in tensors_in((args, kwargs)):
                    if (modules := owners.get(id(tensor))) and modules.isdisjoint(running):
                        found.update(modules)
            return result

    def leave(*_: Any) -> None:
        running.pop()

    brief = example.brief()
    with ExitStack() as hooks, torch.no_grad(), brief.pager or nullcontext(), Watch():
        for module in set().union(*owners.values()):
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: running.append(module)))
            hooks.enter_context(module.register_forward_hook(leave))
        try:
            model(*brief.args, **brief.kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise NomacError(f"The model fails on the first batch of the data: {error}") from error
    return found
