"""The export to transformers: a float model that computes what the converted one does, or else a refusal."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nomac.errors import NomacError, first_line
from nomac.model import description, hub
from nomac.model.differences import Difference, differences, nearly_equal
from nomac.model.matrix import MatrixLayer, converted_layers, geometry_of, is_matrix, weight_of
from nomac.model.pretrained import is_pretrained
from nomac.model.surgery import evaluating, working_copy
from nomac.record import record_of

_RESCALED = "layers_are_rescaled"


def export_transformers(model: Any, folder: Path) -> None:
    """Write the model into an empty folder, then read it back as its users will, and compare."""
    architecture = type(model).__name__
    description.save_config(model, folder)
    plain = description.skeleton(folder, architecture, model.dtype)
    _make_room(plain, model)
    views = _with_layers(plain, model)
    with evaluating(model):
        _Filler(model, plain, _layers_to_merge(model, views)).fill("", views)
    _undo_rescaling(plain, model)
    _tie(plain, folder)

    # save_pretrained refuses generation settings that many published models have.
    settings = getattr(plain, "generation_config", None)
    if settings is not None:
        plain.generation_config = type(settings)()
    plain.save_pretrained(folder)
    plain.generation_config = settings
    description.save_config(plain, folder)
    description.save_processors(model, folder)
    _read_back(model, plain, folder)


def _refuse(reason: object) -> NoReturn:
    raise NomacError(
        f"An export to transformers would compute something else, as {reason}. It can hold only weights and a config. "
        "Undo that change, or keep the model with nomac.save."
    )


def _with_layers(plain: nn.Module, model: nn.Module) -> nn.Module:
    """A working copy with the converted model's module names. Its parameters are views of `plain`'s."""
    return working_copy(plain, record_of(model).model_copy(update={"attributes": {}}))


def _make_room(plain: nn.Module, model: nn.Module) -> None:
    """Give each parameter memory of its own, in the type that it has in `model`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in plain.named_modules():
        own = modules.get(name)
        for key, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            like = getattr(own, "weight" if isinstance(own, MatrixLayer) else key, None)
            dtype = getattr(like, "dtype", parameter.dtype)
            module._parameters[key] = nn.Parameter(torch.empty(parameter.shape, dtype=dtype), requires_grad=False)


def _layers_to_merge(model: nn.Module, views: nn.Module) -> dict[str, Difference]:
    """The linear layers that `model` has wrapped or hooked. Any other difference that matters is refused."""
    merged = {}
    for difference in differences(model, views):
        module = views.get_submodule(difference.module)
        if difference.kind == "weight" or (difference.kind == "attribute" and _is_inert(module, difference.what)):
            continue
        if f"{difference.module}.{difference.what}".lstrip(".") in record_of(model).set_by_running:
            continue  # The export's own forward will set it too.
        if type(module).forward is not nn.Linear.forward and not (is_matrix(module) and hasattr(module, "nf")):
            _refuse(difference)
        merged[difference.module] = difference
    return merged


def _is_inert(module: nn.Module, key: str) -> bool:
    """Whether an attribute matters only to training, repeats the size of a tensor, or is undone."""
    if key == "padding_idx":  # RoBERTa and its kin count positions from it.
        return isinstance(module, nn.Embedding) or is_pretrained(module)
    return key in ("vocab_size", "num_labels", _RESCALED) or "dropout" in key or isinstance(module, nn.Dropout)


class _Filler:
    """Writes a converted model's weights into a plain one, through that one's working copy."""

    def __init__(self, model: nn.Module, plain: nn.Module, merged: dict[str, Difference]) -> None:
        self._model, self._plain, self._merged = model, plain, merged
        self._memory = {tensor.untyped_storage().data_ptr() for tensor in (*plain.parameters(), *plain.buffers())}
        self._written: set[int] = set()

    def fill(self, name: str, view: Any) -> None:
        own: Any = self._model.get_submodule(name)
        if name in self._merged:
            self._fill_layer(name, view, *_affine_map(own, view, self._merged[name]))
            return
        if isinstance(own, MatrixLayer):
            self._fill_layer(name, view, *_effective(own))
            return
        for key, parameter in view.named_parameters(recurse=False, remove_duplicate=False):
            self._write(f"{name}.{key}", parameter, getattr(own, key, None))
        for key, _ in view.named_buffers(recurse=False, remove_duplicate=False):
            if key not in view._non_persistent_buffers_set:  # A working copy's buffers are not views.
                self._write(f"{name}.{key}", self._plain.get_submodule(name).get_buffer(key), getattr(own, key, None))
        for key, child in view._modules.items():
            if key == "parametrizations" and not parametrize.is_parametrized(own):
                for computed in child:
                    self._write_computed(name, computed, getattr(own, computed))
            elif child is not None:
                self.fill(f"{name}.{key}" if name else key, child)

    def _fill_layer(self, name: str, view: Any, weight: Tensor, bias: Tensor) -> None:
        if parametrize.is_parametrized(view, "weight"):
            self._write_computed(name, "weight", weight.reshape(view.weight.shape))
        else:
            self._write(f"{name}.weight", weight_of(view), weight)
        if view.bias is not None:
            self._write(f"{name}.bias", view.bias, bias)
        elif bias.any():
            _refuse(f"layer {name!r} gains a bias, for which the model's class has no place")

    def _write(self, name: str, target: Tensor, value: Tensor | None) -> None:
        if value is None or value.shape != target.shape:
            _refuse(f"{name} has not the shape that the config gives it")
        if not target.numel():
            return
        if target.untyped_storage().data_ptr() not in self._memory:
            _refuse(f"{name} has no place among the weights that the class saves")
        if target.data_ptr() in self._written and not target.equal(value.to(target)):
            _refuse(f"{name} differs from a tensor that the class makes it share")
        self._written.add(target.data_ptr())
        target.copy_(value)

    def _write_computed(self, name: str, key: str, value: Tensor) -> None:
        """For a weight that the class itself normalises. On assignment, torch works out its factors."""
        module = self._plain.get_submodule(name)
        value = value.to(getattr(module, key))
        setattr(module, key, value.clone())
        if not _agree(getattr(module, key), value):
            _refuse(f"the class computes {name}.{key} in a way that cannot give its value")


def _effective(layer: Any) -> tuple[Tensor, Tensor]:
    """Centring gives a shift layer a bias that `effective` takes out again, but for rounding. That rest is dropped."""
    weight, bias = layer.effective()
    if layer.bias is not None and bias.norm() < 1e-4 * layer.bias.norm():
        bias = torch.zeros_like(bias)
    return weight, bias


def _affine_map(module: nn.Module, like: nn.Module, difference: Difference) -> tuple[Tensor, Tensor]:
    """The W and b of a module that takes a linear layer's place, such as one with a low-rank adapter beside it."""
    geometry, dtype = geometry_of(like), weight_of(like).dtype
    device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))

    def run(x: Tensor) -> Tensor:
        return module(x.to(device, dtype, copy=True)).float().cpu()

    generator = torch.Generator().manual_seed(0)
    large = 64 if dtype == torch.float16 else 4096
    try:
        with _effective_layers(module):
            bias = run(torch.zeros(1, 1, geometry.width))[0, 0]
            # Large inputs keep the rounding of the bias out of the weights.
            weight = (run(64 * torch.eye(geometry.width)[None])[0] - bias).T / 64
            # One token, as in decoding, and several of sizes at which a threshold or a clamp would show.
            for tokens, size in ((1, 1), (7, 1), (7, 1 / 64), (7, large)):
                x = (size * torch.randn(3, tokens, geometry.width, generator=generator)).to(dtype).float()
                if not _agree(run(x).to(dtype), x @ weight.T + bias):
                    _refuse(difference)
    except Exception:  # The user's code may fail in any way on inputs that it was not written for.
        _refuse(f"{difference}, and is then no longer linear")
    return weight, bias


@contextmanager
def _effective_layers(module: nn.Module) -> Iterator[None]:
    """For a while, the converted layers within a module multiply by their effective weights."""

    def compute(layer: MatrixLayer, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        vectors, shape = layer.geometry.unfold(x.float().cpu())
        products = vectors @ weight.unflatten(0, (layer.geometry.groups, -1)).mT
        return layer.geometry.fold(products.transpose(0, 1).flatten(1) + bias, shape).to(x)

    layers = converted_layers(module).values()
    try:
        for layer in layers:
            vars(layer)["compute"] = functools.partial(compute, layer, *_effective(layer))
        yield
    finally:
        for layer in layers:
            vars(layer).pop("compute", None)


def _agree(found: Tensor, wanted: Tensor) -> bool:
    """To within the rounding of `found`'s type."""
    tolerance = max(2 * torch.finfo(found.dtype).eps, 1e-5)
    distance = (found.double() - wanted.double()).norm()
    return found.shape == wanted.shape and bool(distance <= tolerance * wanted.double().norm())


def _undo_rescaling(plain: nn.Module, model: nn.Module) -> None:
    """RWKV divides some weights when it first runs, and the export will do so again. It undoes that to train."""
    for name, module in model.named_modules():
        if getattr(module, _RESCALED, False):
            twin: Any = plain.get_submodule(name)
            setattr(twin, _RESCALED, True)
            twin.train()._rescale_layers()


def _tie(plain: Any, folder: Path) -> None:
    """Store once the tensors that the config ties. If some of them differ, the config must no longer tie them."""

    def equal(target: str, source: str) -> bool:
        return plain.get_parameter_or_buffer(target).equal(plain.get_parameter_or_buffer(source))

    ties = plain.get_expanded_tied_weights_keys(all_submodels=True)
    if not all(equal(*tie) for tie in ties.items()):
        for module in filter(is_pretrained, plain.modules()):
            if getattr(module.config, "tie_word_embeddings", False):
                module.config.tie_word_embeddings = False
        description.save_config(plain, folder)
        # T5 ties whatever its config says, and then keeps apart the tensors that are stored with different values.
        untied = description.skeleton(folder, type(plain).__name__, plain.dtype)
        ties = untied.get_expanded_tied_weights_keys(all_submodels=True)
    for target, source in ties.items():
        if equal(target, source):
            plain.get_parameter_or_buffer(target).data = plain.get_parameter_or_buffer(source).data


def _read_back(model: nn.Module, plain: Any, folder: Path) -> None:
    try:
        with hub.no_kernels(), torch.random.fork_rng(devices=[]):
            written = type(plain).from_pretrained(folder)
    except Exception as error:
        _refuse(f"transformers cannot load it ({first_line(error)})")
    found = written.state_dict()
    for name, tensor in plain.state_dict().items():
        if name not in found or not torch.equal(found[name].nan_to_num(), tensor.to(found[name].dtype).nan_to_num()):
            _refuse(f"transformers does not read {name} back as it was written")
    _layers_to_merge(model, _with_layers(written, model))
    own = dict(model.named_buffers())
    for name, buffer in written.named_buffers():
        unsaved = name not in found and name in own and own[name].shape == buffer.shape
        if unsaved and not nearly_equal(own[name], buffer):
            _refuse(f"the buffer {name} was changed, and transformers does not save it")
