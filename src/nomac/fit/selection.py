"""Which layers to convert, and why each of the others stays in float."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nomac.errors import NomacError
from nomac.fit.proof import Plan
from nomac.model.copying import computes_weight
from nomac.model.matrix import CONVOLUTIONS, is_matrix, is_transposed
from nomac.model.stacks import MatrixStack
from nomac.runtime import mapped

_WEIGHT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NO_PRODUCTS = (nn.RNNBase, nn.RNNCellBase, nn.Bilinear, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass
class Selection:
    """What the user asked to convert, before it is proven possible."""

    layers: list[str] = field(default_factory=list)  # those that compute W x + b and nothing else
    parameters: list[str] = field(default_factory=list)  # the matrices of all other modules
    left: dict[str, str] = field(default_factory=dict)  # modules that stay in float, and why


def check_weights(model: nn.Module) -> None:
    """Refuse a model whose weights are not plain numbers that are there to read."""
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
            raise NomacError(f"The model's {name!r} has no values yet. Load its weights, or run a lazy model once.")
    for name, module in model.named_modules():
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is None:
                continue
            fp8 = tensor.is_floating_point() and tensor.dtype not in _WEIGHT_TYPES
            weight = key == "weight" and is_matrix(module) and not tensor.is_complex()
            if fp8 or (weight and (type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_floating_point())):
                kind = tensor.dtype if type(tensor) in (Tensor, nn.Parameter) else type(tensor).__name__
                place = f"{name}.{key}".lstrip(".")
                raise NomacError(f"The model is already quantized: {place!r} is {kind}. Start from the float model.")


def select(model: nn.Module, include: Sequence[str], exclude: Sequence[str], head: bool) -> Selection:
    modules = {
        name: module
        for name, module in model.named_modules()
        if (is_matrix(module) or _matrices(module)) and "parametrizations" not in name.split(".")
    }
    for option, patterns in (("include", include), ("exclude", exclude)):
        for pattern in patterns:
            if not any(_matches(name, [pattern]) for name in modules):
                some = ", ".join(list(modules)[1:4])
                raise NomacError(f"The {option} pattern {pattern!r} matches no layer. Names look like: {some}")
    heads, embeddings = _heads(model), _embeddings(model)

    def reason(name: str, module: nn.Module) -> str | None:
        asked = _matches(name, include) or (head and module in heads)
        if _matches(name, exclude):
            return "excluded"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return "an embedding table"
        if isinstance(module, _NO_PRODUCTS):
            return f"{type(module).__name__} is not a plain linear layer or convolution"
        if type(module).__name__.endswith(("Router", "Gate", "Gating")):
            return "a mixture's router"
        if not asked and module in heads:
            return "the output head (--include-head converts it)"
        if not asked and module in embeddings:
            return "the input embedding (--include converts it)"
        if include and not asked:
            return "not included"
        if any(parameter.dtype not in _WEIGHT_TYPES for parameter in module.parameters(recurse=False)):
            return "its weights are not real numbers"
        return None

    selection = Selection()
    for name, module in modules.items():
        if why := reason(name, module):
            selection.left[name] = why
            continue
        _check_finite(name, module)
        if is_matrix(module) and _is_plain(module):
            selection.layers.append(name)
        elif matrices := _matrices(module):
            selection.parameters += [f"{name}.{key}".lstrip(".") for key in matrices]
        else:
            selection.left[name] = f"{type(module).__name__} is not a plain linear layer or convolution"
    return selection


def without_proof(selection: Selection) -> Plan:
    """With no data to run, only plain layers are converted."""
    why = "it is no plain layer, and only data can show how its weight is used"
    return Plan(selection.layers, refused=dict.fromkeys(selection.parameters, why))


def outcome(model: nn.Module, selection: Selection, plan: Plan) -> tuple[list[str], dict[str, str]]:
    """The layers to convert in a model that follows the plan, and the reason for each module that is left."""
    chosen = set(plan.layers)
    for name in plan.splits:
        stack = model.get_submodule(name)
        assert isinstance(stack, MatrixStack)
        chosen |= {f"{name}.{index}" for index, _ in stack.named_children()}
    left = selection.left | {name.rpartition(".")[0]: why for name, why in plan.refused.items()}
    if not chosen:
        found = "; ".join(sorted(set(left.values()))) or "it has no linear layer or convolution"
        raise NomacError(f"The model has no layer to convert: {found}.")
    names = [name for name, _ in model.named_modules()]
    return [name for name in names if name in chosen], {name: left[name] for name in names if name in left}


def _matrices(module: nn.Module) -> list[str]:
    """The names of a module's own parameters that could be matrices. A mixture's biases have two axes too."""
    return [
        name
        for name, parameter in module.named_parameters(recurse=False)
        if (name == "weight" and is_matrix(module)) or (parameter.squeeze().ndim > 1 and "bias" not in name)
    ]


def _check_finite(name: str, module: nn.Module) -> None:
    for parameter in mapped.trimming(module.parameters(recurse=is_matrix(module))):
        if parameter.numel() and not all(bound.isfinite() for bound in torch.aminmax(parameter)):
            raise NomacError(f"Layer {name!r} has NaN or infinity in its weights.")


def _is_plain(layer: Any) -> bool:
    """Whether a linear layer or a convolution holds only its weight and bias, and computes only W x + b."""
    held = {name for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if not layer.weight.numel() or not (held <= {"weight", "bias"} or computes_weight(layer)):
        return False
    kind = type(layer)
    if "forward" not in vars(layer):
        if is_transposed(layer) or kind.forward is nn.Linear.forward:
            return True
        if any(kind.forward is c.forward and kind._conv_forward is c._conv_forward for c in CONVOLUTIONS):
            return True
    return isinstance(layer, nn.Linear) and _acts_as_linear(layer)


@torch.no_grad()
def _acts_as_linear(layer: nn.Linear) -> bool:
    """For a layer with a forward of its own, as Falcon's has. It is tried on small, usual and very large inputs."""
    if len(inspect.signature(layer.forward).parameters) != 1:
        return False
    x = torch.randn(3, 2, layer.weight.shape[1], generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor([1e-2, 1, 1e3])[:, None, None]).to(layer.weight.dtype)
    wanted = F.linear(x, layer.weight, layer.bias)
    with suppress(Exception):
        found = layer.forward(x.clone())
        errors = (found - wanted).float().norm(dim=2) / wanted.float().norm(dim=2)
        same_kind = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        return same_kind and bool(errors.max() <= max(1e-5, 2 * torch.finfo(x.dtype).eps))
    return False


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
