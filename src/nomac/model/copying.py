"""Copies of a user's model that share its weights, and can never change them."""

import copy
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from nomac.errors import NomacError, first_line
from nomac.model.paging import Pager
from nomac.runtime.operators import OperatorMode
from nomac.runtime.trees import tensors_in

# Forward pre-hooks that compute a layer's weight from other tensors.
WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def borrowing_copy(model: nn.Module) -> nn.Module:
    """A deep copy in eval mode on the CPU, whose parameters lie in the original's memory."""
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach().cpu(), requires_grad=False) for p in model.parameters()}
    for module in model.modules():
        for value in vars(module).values():
            # torch copies no computed tensor, such as a pruned weight.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().cpu()
    try:
        copied = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise NomacError(f"The model cannot be copied with copy.deepcopy: {first_line(error)}") from error

    originals = set(map(id, model.modules()))
    for module in copied.modules():
        tables: list[dict] = [vars(module), module._forward_pre_hooks, module._forward_hooks]
        for functions in tables:
            for key, value in list(functions.items()):
                functions[key] = _rebound(value, originals, memo)
        _compute_weights(module)
    return copied.cpu().eval()


def _rebound(value: Any, originals: set[int], memo: dict[int, Any]) -> Any:
    """`value`, referring to the copy's modules where it referred to the original's.

    deepcopy shares functions. So a patch such as `layer.forward = lambda x: 2 * forward(x)` would go on running the
    original's float layer.
    """
    if id(value) in originals:
        return memo[id(value)]
    if isinstance(value, MethodType):
        return MethodType(_rebound(value.__func__, originals, memo), _rebound(value.__self__, originals, memo))
    if not isinstance(value, FunctionType):
        return value
    if id(value) in memo:
        return memo[id(value)]
    memo[id(value)] = value  # for a function that refers to itself

    def changed(item: Any) -> bool:
        owner = item.__self__ if isinstance(item, MethodType) else item
        return id(owner) in originals

    def follow(item: Any) -> Any:
        return _rebound(item, originals, memo) if changed(item) or isinstance(item, FunctionType) else item

    cells = [_rebound_cell(cell, follow) for cell in value.__closure__ or ()]
    defaults = tuple(map(follow, value.__defaults__ or ()))
    names = [name for name in value.__code__.co_names if changed(value.__globals__.get(name))]
    before = (*(value.__closure__ or ()), *(value.__defaults__ or ()))
    if names or any(old is not new for old, new in zip(before, (*cells, *defaults), strict=True)):
        scope = value.__globals__ | {name: follow(value.__globals__[name]) for name in names}
        function = FunctionType(value.__code__, scope, value.__name__, defaults, tuple(cells), value.__kwdefaults__)
        vars(function).update(vars(value))
        memo[id(value)] = function
    return memo[id(value)]


def _rebound_cell(cell: CellType, follow: Callable[[Any], Any]) -> CellType:
    if cell == CellType():  # Its variable has no value.
        return cell
    contents = follow(cell.cell_contents)
    return cell if contents is cell.cell_contents else CellType(contents)


def _compute_weights(module: nn.Module) -> None:
    """A pruned or normalised weight is only as new as the layer's last call."""
    module.training = False  # In training, spectral normalisation would also take a step.
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WEIGHT_HOOKS):
            hook(module, ())


def computes_weight(layer: nn.Module) -> bool:
    hooks = layer._forward_pre_hooks.values()
    return parametrize.is_parametrized(layer) or any(isinstance(hook, WEIGHT_HOOKS) for hook in hooks)


def fix_weight(layer: Any) -> None:
    """Make plain parameters of a copied layer's computed weight and bias.

    torch's own `remove_parametrizations` changes the layer's class, which the copy shares with the original.
    """
    tensors = {"weight": layer.weight, "bias": layer.bias}
    layer.source_kind = type(layer).__name__  # Other tools go by the class that the user's layer has.
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    for key, hook in list(layer._forward_pre_hooks.items()):
        if isinstance(hook, WEIGHT_HOOKS):
            del layer._forward_pre_hooks[key]
    for table in (layer._modules, layer._parameters, layer._buffers, layer._state_dict_hooks):
        table.clear()
    layer._load_state_dict_pre_hooks.clear()
    for name, tensor in tensors.items():
        vars(layer).pop(name, None)
        layer.register_parameter(name, None if tensor is None else nn.Parameter(tensor.detach(), requires_grad=False))


class CopyOnWrite(OperatorMode):
    """Within this context, a borrowed weight that the model writes to first gets memory of its own."""

    def __init__(self, model: nn.Module, pager: Pager) -> None:
        super().__init__()
        self.wrote = False
        self._pager = pager
        self._borrowed: dict[torch.UntypedStorage, list[Tensor]] = {}
        for parameter in model.parameters():
            self._borrowed.setdefault(parameter.untyped_storage(), []).append(parameter)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            with torch._C.DisableTorchFunction():
                for target in _written(func._schema, args, kwargs):
                    self._make_own(target)
        return func(*args, **kwargs)

    def _make_own(self, target: Tensor) -> None:
        if self._pager.holds(target):
            raise NomacError(
                "The model changes its own weights as it runs, which a GPU's copy would lose. Use the CPU."
            )
        storage = target.untyped_storage()
        if storage in self._borrowed:
            self.wrote, own = True, storage.clone()
            for tensor in (*self._borrowed.pop(storage), target):
                tensor.set_(own, tensor.storage_offset(), tensor.shape, tensor.stride())


def _written(schema: Any, args: tuple, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for index, argument in enumerate(schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from (tensor for tensor in tensors_in(value) if tensor.layout == torch.strided)
