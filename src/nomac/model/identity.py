"""Telling whether a float model is the one that was converted."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nomac.errors import NomacError
from nomac.model.pretrained import is_pretrained
from nomac.record import Origin
from nomac.runtime import mapped

_CHUNK = 2**22  # values that are hashed at once

# Entries of a config that say where it came from, how results are handed back, or what tokens and classes are called.
_INCIDENTAL = {
    "_name_or_path",
    "architectures",
    "attention_type",  # BigBird changes it to suit its input.
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "id2label",
    "label2id",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "problem_type",
    "return_dict",
    "transformers_version",
    "use_cache",
}


class SourceFiles:
    """The files that a model's weights may be mapped from. Whatever is written into one shows in the model."""

    def __init__(self, model: Any) -> None:
        name = model.name_or_path if is_pretrained(model) else None
        # The hub's cache never writes into a file that it has.
        folder = Path(name).resolve() if name and Path(name).is_dir() else None
        files = [*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")] if folder else []
        self._before = {file: file.stat() for file in files if file.is_file()}

    def check(self) -> None:
        """Refuse to go on if one was written to. A file that was deleted or renamed over stays mapped as it was."""
        for file, before in self._before.items():
            now = file.stat() if file.exists() else before
            if now.st_ino == before.st_ino and (now.st_mtime_ns, now.st_size) != (before.st_mtime_ns, before.st_size):
                raise NomacError(f"{file} was overwritten while its weights were in use. Convert the model again.")


def origin_of(model: nn.Module) -> Origin:
    """The digest of a model's state dict, with the types that its tensors have now."""
    tensors = _state(model)
    types = {name: _precision(tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
    usual: Any = Counter(types.values()).most_common(1)[0][0] if types else "float32"
    others = {name: dtype for name, dtype in types.items() if dtype != usual}
    return Origin(digest=_state_digest(tensors, usual, others), dtype=usual, other_dtypes=others)


def has_weights_of(model: nn.Module, origin: Origin) -> bool:
    """Whether the model's tensors, once cast to the types that were converted, are those that were converted."""
    return _state_digest(_state(model), origin.dtype, origin.other_dtypes) == origin.digest


def changed_setting(model: Any, other: Any) -> str | None:
    """An entry in which two Hugging Face models' configs differ, and which may change what they compute."""
    if not (is_pretrained(model) and is_pretrained(other)):
        return None
    return changed_entry(entries_of(model.config), entries_of(other.config))


def entries_of(config: Any) -> dict[str, Any]:
    """A config as it would be read back from a file, with lists for tuples and text for keys."""
    return json.loads(config.to_json_string(use_diff=False))


def tensor_digest(tensor: Tensor, dtype: torch.dtype | None = None) -> bytes:
    """The SHA-256 of a tensor's shape and values, cast to `dtype`. Mapped weights only pass through memory."""
    dtype = dtype or tensor.dtype
    digest = hashlib.sha256(repr((dtype, tuple(tensor.shape))).encode())
    values = tensor.detach().to_dense().contiguous().view(-1)
    for chunk in mapped.trimming(values.split(_CHUNK) if len(values) else ()):
        digest.update(chunk.to("cpu", dtype).as_strided(chunk.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.digest()


def _state(model: nn.Module) -> dict[str, Tensor]:
    return {name: value.to_dense() for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def _precision(tensor: Tensor) -> Any:
    """The name of the type to hash a float tensor in. A conversion reads no weight more finely than fp32."""
    return {torch.float16: "float16", torch.bfloat16: "bfloat16"}.get(tensor.dtype, "float32")


def _state_digest(tensors: dict[str, Tensor], usual: str, others: Mapping[str, str]) -> str:
    digest = hashlib.sha256()
    known: dict[tuple, bytes] = {}  # Tied tensors are read once.
    for name in sorted(tensors):
        tensor = tensors[name]
        dtype = getattr(torch, others.get(name, usual)) if tensor.is_floating_point() else tensor.dtype
        place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, dtype)
        if place not in known:
            known[place] = tensor_digest(tensor, dtype)
        digest.update(name.encode() + known[place])
    return digest.hexdigest()


def changed_entry(first: dict[str, Any], second: dict[str, Any], ignored: Set[str] = frozenset()) -> str | None:
    """`changed_setting` for two configs as dictionaries."""
    for key in sorted((first.keys() | second.keys()) - _INCIDENTAL - ignored, key=str):
        one, other = first.get(key), second.get(key)
        if isinstance(one, dict) and isinstance(other, dict):
            if inner := changed_entry(one, other, ignored):
                return f"{key}.{inner}"
        elif isinstance(one, list) and isinstance(other, list) and one and other:
            # LeViT's constructor appends to a list of its config, each time that it runs.
            if one[: len(other)] != other[: len(one)]:
                return str(key)
        elif one != other:
            return str(key)
    return None
