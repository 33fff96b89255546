"""`nomac.save` and `nomac.load`. `docs/checkpoint.md` describes the folder."""

import copy
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from nomac.analog.hardware.config import Hardware
from nomac.analog.layer import AnalogLayer
from nomac.errors import NomacError, validating
from nomac.files import check_folder, new_folder
from nomac.fit.journal import journal_of
from nomac.model import description, identity, pretrained
from nomac.model.differences import differences
from nomac.model.matrix import converted_layers, is_matrix
from nomac.model.pretrained import MANIFEST
from nomac.model.surgery import mark_converted, replace, working_copy
from nomac.record import Record, record_of
from nomac.runtime import mapped
from nomac.runtime.defaults import usual_defaults
from nomac.shift.layer import ShiftLayer

FORMAT = 1
# Not model.safetensors: from_pretrained must find no weights, or it would fill the converted layers at random.
_TENSORS, _SHARD = "nomac.safetensors", "nomac-{:05}.safetensors"
_SHARD_BYTES = 2**31
_NAME_THE_REFERENCE = "Pass --reference with the folder of the float model, which its save_pretrained writes."

type _Dtype = Literal["float16", "bfloat16", "float32", "float64"]
type _Scalar = bool | int | FiniteFloat | str | None
type _Attribute = _Scalar | list[_Scalar]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Parts(_Strict):
    scale: bool
    centre: bool
    hadamard: bool


class _ShiftLayout(_Strict):
    lattice: Literal["pot2", "pot3", "pot4", "wide2", "sum4"]
    bases: Literal[1, 2]
    grouped: bool
    preconditioner: _Parts
    act_bits: Literal[4, 6, 8, 16]
    static: bool
    clip: float = Field(gt=0, le=1)
    bias: bool


class _AnalogLayout(_Strict):
    preconditioner: _Parts | None
    adc_range: bool
    column_top: bool


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: int
    files: list[str]  # all that was written, and so may be replaced
    tensors: dict[str, str]  # each safetensors file's SHA-256
    aliases: dict[str, str]  # tied tensors: a name, and the name that it is stored under
    architecture: str | None  # a class of transformers
    needs_model: str | None = None  # why that class does not build this model from its config
    attributes: dict[str, dict[str, _Attribute]] = {}  # by module, those that it builds with another value
    dtype: _Dtype  # of the first layer's input
    layer_dtypes: dict[str, _Dtype] = {}  # of the layers that have another
    hardware: Hardware | None
    seed: int
    layers: dict[str, _ShiftLayout] | dict[str, _AnalogLayout] = Field(min_length=1)
    record: Record


def check_output(path: str | os.PathLike[str]) -> None:
    """Refuse, before long work, a folder that `save` would refuse."""
    check_folder(Path(path), _owned)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a converted model to a folder that is new, empty, or holds only an earlier checkpoint."""
    record, layers = record_of(model), converted_layers(model)
    first = next(iter(layers.values()))
    tensors, aliases, stored = {}, {}, dict[tuple, str]()
    for name, tensor in (_unsaved_buffers(model) | model.state_dict()).items():
        if not isinstance(tensor, Tensor):
            raise NomacError(f"The model's state {name!r} is no tensor, so it cannot be saved without pickle.")
        place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if tensor.numel() and place in stored:
            aliases[name] = stored[place]
        else:
            stored[place], tensors[name] = name, tensor

    with new_folder(Path(path), _owned) as folder:
        digests = _write_tensors(tensors, folder)
        architecture = None
        if pretrained.is_pretrained(model):
            description.save_config(model, folder)
            description.save_processors(model, folder)
            architecture = type(model).__name__ if type(model).__module__.startswith("transformers.") else None
        dtypes: dict[str, Any] = {name: str(own.weight.dtype).removeprefix("torch.") for name, own in layers.items()}
        dtype = next(iter(dtypes.values()))
        manifest = Manifest(
            format=FORMAT,
            files=sorted([MANIFEST, *(file.name for file in folder.iterdir())]),
            tensors=digests,
            aliases=aliases,
            architecture=architecture,
            dtype=dtype,
            layer_dtypes={name: own for name, own in dtypes.items() if own != dtype},
            hardware=getattr(first, "hardware", None),
            seed=getattr(first, "seed", 0),
            layers={name: layer.layout() for name, layer in layers.items()},
            record=record,
        )
        if architecture:
            manifest.needs_model, manifest.attributes = _beyond_the_config(model, folder, manifest)
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        if journal := journal_of(model):
            journal.source.check()


def _beyond_the_config(model: nn.Module, folder: Path, manifest: Manifest) -> tuple[str | None, dict[str, Any]]:
    """Build the model as `load` will. Returns why that cannot give this one, and the attributes that it must set."""
    try:
        built = _with_empty_layers(_skeleton(folder, manifest), manifest, "it")
    except NomacError:
        return "its config builds a model with other layers", {}
    attributes: dict[str, Any] = {}
    for difference in differences(model, built):
        if difference.kind != "attribute":
            return str(difference), {}
        value = getattr(model.get_submodule(difference.module), difference.what)
        try:
            plain = TypeAdapter(_Attribute).validate_python(list(value) if type(value) is tuple else value, strict=True)
        except ValidationError:
            return str(difference), {}
        attributes.setdefault(difference.module, {})[difference.what] = plain

    own, wanted = model.state_dict(), built.state_dict()
    for name in sorted(own.keys() | wanted.keys()):
        if name not in own or name not in wanted or (own[name].shape != wanted[name].shape):
            return f"its config gives no tensor {name!r} of that shape", {}
    tables = dict(built.named_buffers())
    for name, buffer in model.named_buffers():
        unsaved = name not in own and not buffer.is_floating_point()
        if unsaved and name in tables and buffer.shape == tables[name].shape and not buffer.cpu().equal(tables[name]):
            return f"its buffer {name!r} was changed", {}
    return None, attributes


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    file = Path(path) / MANIFEST
    if not file.is_file():
        raise NomacError(
            f"{path} is not a nomac checkpoint: "
            + (f"it has no {MANIFEST}." if file.parent.exists() else "there is no such folder.")
        )
    try:
        fields = json.loads(file.read_bytes())
        newer = fields["format"] > FORMAT
    except ValueError, KeyError, TypeError:
        raise NomacError(f"{file} is damaged or truncated.") from None
    if newer:
        raise NomacError(f"{path} has format {fields['format']}, newer than this nomac's {FORMAT}. Upgrade nomac.")
    with validating(f"checkpoint {path}"):
        return Manifest.model_validate(fields)


@torch.inference_mode(False)  # Tensors made in that mode keep no count of their changes.
@usual_defaults()
def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """The converted model in a folder, in eval mode.

    A checkpoint holds no code. So for anything but a class of transformers, pass a `model` built as the
    original was. Its weights do not matter, and it is not changed.
    """
    folder, manifest = Path(path), read_manifest(path)
    if model is None and manifest.architecture is None:
        raise NomacError(f"{path} is not of a Hugging Face model. In Python, call nomac.load(path, model=YourModel()).")
    if model is None and manifest.needs_model:
        raise NomacError(
            f"{path} is of a {manifest.architecture} that was changed in Python: {manifest.needs_model}. "
            "Build the float model in the same way, and call nomac.load(path, model=that_model)."
        )
    tensors = _read_tensors(folder, manifest)
    model = _with_empty_layers(_skeleton(folder, manifest) if model is None else model, manifest, path)
    _set_attributes(model, manifest)
    _fill(model, tensors, path)
    _check_mixing(model, path)
    if pretrained.is_pretrained(model) and (folder / "config.json").exists():
        model.name_or_path = str(folder.resolve())  # type: ignore[assignment]
    return mark_converted(model, manifest.record)


def _skeleton(folder: Path, manifest: Manifest) -> nn.Module:
    return description.skeleton(folder, str(manifest.architecture), getattr(torch, manifest.dtype))


def _with_empty_layers(model: nn.Module, manifest: Manifest, path: str | os.PathLike[str]) -> nn.Module:
    """A copy of a float model, with converted layers for the checkpoint's tensors to fill."""
    model = working_copy(model, manifest.record)
    modules, swaps = dict(model.named_modules()), dict[nn.Module, nn.Module]()
    for name, layout in manifest.layers.items():
        if name not in modules or not is_matrix(source := modules[name]):
            raise NomacError(f"{path} does not fit the model, which has no matrix layer {name!r}.")
        dtype = getattr(torch, manifest.layer_dtypes.get(name, manifest.dtype))
        if isinstance(layout, _ShiftLayout):
            swaps[source] = ShiftLayer.empty(source, layout.model_dump()).to(dtype)
        elif manifest.hardware:
            swaps[source] = layer = AnalogLayer.empty(source, name, manifest.hardware, layout.model_dump())
            layer.to(dtype).configure(manifest.hardware, manifest.seed)
    return replace(model, swaps)


def _set_attributes(model: nn.Module, manifest: Manifest) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, attributes in manifest.attributes.items():
        for key, value in attributes.items():
            module = modules.get(name)
            if module is not None and hasattr(module, key) and not callable(built := getattr(module, key)):
                setattr(module, key, tuple(value) if isinstance(built, tuple) and isinstance(value, list) else value)


def _check_mixing(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """For 0.2.1's checkpoints, whose tensors do not spell their layout. Gains have random signs only before mixing."""
    for name, layer in converted_layers(model).items():
        if layer.preconditioner is not None and (gain := layer.preconditioner.gain) is not None:
            signed, mixes = bool((gain < 0).any()), layer.preconditioner.parts["hadamard"]
            if signed != mixes and (signed or gain.count_nonzero() >= 32):
                raise NomacError(f"{path} is damaged: the tensors of layer {name!r} were made with another hadamard.")


def load_with_original(path: Path, source: str | None = None) -> tuple[nn.Module, nn.Module]:
    """A converted model and its float model, both in fp32, to measure one against the other.

    `source` names the float model, if it is no longer where it was.
    """
    model = load(path).float()
    record = record_of(model)
    if not (source := source or record.source):
        raise NomacError(f"{path} does not name its float model. {_NAME_THE_REFERENCE}")
    # Once the digest has proved the weights, the checkpoint's own config makes them the model that was converted.
    config = copy.deepcopy(model.config) if record.origin else None
    try:
        original = pretrained.load_pretrained(source, type(model), torch.float32, config)
    except NomacError as error:
        raise NomacError(f"{error} {_NAME_THE_REFERENCE}") from None
    if reason := reference_mismatch(model, original):
        raise NomacError(
            f"{source} is not the float model that {path} was converted from: {reason}. It may have been trained, "
            f"saved again, or loaded from a subfolder or another revision. {_NAME_THE_REFERENCE}"
        )
    return model, original


def check_reference(model: nn.Module, reference: nn.Module) -> None:
    """Refuse a float model that is not the one that `model` was converted from. It reads all of its weights."""
    if reason := reference_mismatch(model, reference):
        raise NomacError(
            f"The reference is not the float model that was converted: {reason}. "
            "Pass the model that quantize or calibrate was given, as it was then."
        )


def reference_mismatch(model: nn.Module, reference: nn.Module) -> str | None:
    """Why `reference` is not the float model of `model`. None if it is, or if the record has no digest to tell by."""
    origin = record_of(model).origin
    if origin is None:
        return None
    if setting := identity.changed_setting(model, reference):
        return f"its config has another {setting}"
    return None if identity.has_weights_of(reference, origin) else "its weights differ"


def _write_tensors(tensors: dict[str, Tensor], folder: Path) -> dict[str, str]:
    """A shard at a time, so that mapped weights pass through memory. Returns each file's digest."""

    def standing_alone(tensor: Tensor) -> Tensor:
        whole = tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return tensor if whole else tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    shards, size = [list[str]()], 0
    for name, tensor in tensors.items():
        if (size := size + tensor.nbytes) > _SHARD_BYTES and shards[-1]:
            shards, size = [*shards, []], tensor.nbytes
        shards[-1].append(name)
    files = [_SHARD.format(index + 1) if len(shards) > 1 else _TENSORS for index in range(len(shards))]
    for file, names in zip(files, shards, strict=True):
        mapped.trim()
        save_file({name: standing_alone(tensors[name]) for name in names}, folder / file)
    return {file: _digest(folder / file) for file in files}


def _read_tensors(folder: Path, manifest: Manifest) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, digest in manifest.tensors.items():
        file = folder / Path(name).name
        if not file.is_file() or _digest(file) != digest:
            raise NomacError(f"{file} is missing, truncated or damaged.")
        # Copies are aligned in memory, as the saved model's were, and some products round differently if not.
        tensors |= {key: tensor.clone() for key, tensor in load_file(file).items()}
    return tensors | {alias: tensors[name] for alias, name in manifest.aliases.items() if name in tensors}


def _fill(model: nn.Module, tensors: dict[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Strictly. The kernels trust the shapes and types of a converted layer's tensors."""
    for name, own in _unsaved_buffers(model).items():
        if name in tensors and (saved := tensors.pop(name)).shape == own.shape:
            own.data = saved
    wanted = model.state_dict(keep_vars=True)
    # A layer checks its own layout. 0.2.1 saved none.
    layouts = {f"{name}.layout" if name else "layout" for name in converted_layers(model)}
    tensors = {key: wanted[key] for key in layouts} | tensors
    if strays := wanted.keys() ^ tensors.keys():
        which = "the checkpoint" if min(strays) in tensors else "the model"
        raise NomacError(f"{path} does not fit the model: only {which} has {min(strays)!r}.")
    parameters: dict[int, nn.Parameter] = {}
    for name, own in wanted.items():
        saved = tensors[name]
        if name in layouts:
            continue
        if saved.shape != own.shape or not (
            saved.dtype == own.dtype or (saved.is_floating_point() and own.is_floating_point())
        ):
            raise NomacError(
                f"{path} does not fit the model: {name!r} is {tuple(saved.shape)}, not {tuple(own.shape)}."
            )
        if isinstance(own, nn.Parameter):
            tensors[name] = parameters.setdefault(id(saved), nn.Parameter(saved, requires_grad=False))
    model.load_state_dict(tensors, assign=True)


def _unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Tables that a state dict omits, such as rotary frequencies. Casting a model rounds them, so they are kept."""
    saved = model.state_dict().keys()
    return {name: t for name, t in model.named_buffers() if name not in saved and t.is_floating_point()}


def _digest(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def _owned(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return set(json.loads((folder / MANIFEST).read_bytes())["files"])
    return set()
