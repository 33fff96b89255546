"""Hugging Face models and their tokenizers or image processors. transformers is imported only when needed."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nomac.errors import NomacError, first_line
from nomac.model import hub

MANIFEST = "nomac.json"

_FROM_PYTHON = "build the model in Python and pass it to nomac.quantize or nomac.calibrate"
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".onnx", ".gguf")
# Constants that earlier releases of transformers stored with the weights.
_OLD_BUFFERS = (
    ".inv_freq",
    ".position_ids",
    ".masked_bias",
    ".causal_mask",
    ".attn.bias",
    ".attention.bias",
    ".crossattention.bias",
    ".relative_position_index",
    ".attn_mask",
    ".num_batches_tracked",
    "._float_tensor",
    "._extra_state",
)


def is_pretrained(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def generates(model: Any) -> bool:
    return is_pretrained(model) and model.can_generate()


def is_causal(model: Any) -> bool:
    """Whether the model predicts each next token of its own input."""
    return (
        is_pretrained(model)
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
    )


def source_of(model: Any) -> str | None:
    """Where the model can be loaded from again, whatever the working folder. It does not spell the user's home."""
    name = model.name_or_path if is_pretrained(model) else None
    if not name or not Path(name).is_dir():
        return name or None
    folder, home = Path(name).resolve(), Path(_expanded("~")).resolve()
    return str("~" / folder.relative_to(home) if folder.is_relative_to(home) and home.name else folder)


def processor_source(model: Any) -> str | None:
    """Where the model's tokenizer and processors are: in its checkpoint if it was loaded from one, or in its source."""
    if not is_pretrained(model):
        return None
    name, record = model.name_or_path, vars(model).get("nomac")
    if record and not (Path(name).is_absolute() and Path(name).is_dir()):
        name = record.source
    return _expanded(name) if name else None


def _expanded(name: str | Path) -> str:
    """Not through a Path, which would tidy "./model" into a name on the hub."""
    return os.path.expanduser(name)  # noqa: PTH111


def model_class(name: str) -> Any:
    import transformers

    with hub.no_kernels():
        kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise NomacError(f"transformers {transformers.__version__} has no model class {name!r}.")
    return kind


def load_pretrained(name: str | Path, kind: Any = None, dtype: torch.dtype | None = None, config: Any = None) -> Any:
    """A float model, as the class that saved it unless `kind` is given. No weight is left random, or unread.

    A caller that passes its own `config` must check the weights itself, as it may call for only some of them.
    """
    name, own_config = _expanded(name), config is not None
    _check_name(name)
    import transformers

    try:
        with hub.no_kernels():
            config = config or transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            _check_files(name, config)
            kind = kind or (model_class(config.architectures[0]) if config.architectures else transformers.AutoModel)
            model, report = kind.from_pretrained(
                name,
                config=config,
                dtype=dtype or "auto",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except ImportError as error:  # such as for a model of timm
        lack = first_line(error).partition(". ")[0]
        raise NomacError(f"Cannot load the model {name}: {lack}. Install it, or {_FROM_PYTHON}.") from error
    except Exception as error:  # A damaged config can fail anywhere in the model's constructor.
        raise NomacError(f"Cannot load the model {name}: {first_line(error)}") from error
    if report["missing_keys"]:
        raise NomacError(f"{name} has no weights for {min(report['missing_keys'])}.")
    unread = [key for key in report["unexpected_keys"] if _belongs_to_a_layer(model, key)]
    if unread and not own_config:
        raise NomacError(
            f"{name} stores {min(unread)}, which a {type(model).__name__} with its config would not read. If the model "
            f"is quantized, start from the float one. If that tensor is not needed: {_FROM_PYTHON}."
        )
    return model


def _check_name(name: str) -> None:
    path = Path(name)
    if (path / MANIFEST).exists():
        raise NomacError(f"{name} is already converted. Start from the float model.")
    if path.is_file():
        if path.with_name("config.json").is_file() and path.suffix in (".json", ".safetensors"):
            raise NomacError(f"{name} is one file of a model. Name its folder, {path.parent}.")
        raise NomacError(f"{name} is a file, and a model is a Hugging Face folder or name. Otherwise {_FROM_PYTHON}.")
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise NomacError(f"{name} has no config.json, so it is no Hugging Face model. Otherwise {_FROM_PYTHON}.")
    elif name.startswith((".", "/", "~")) or (path.name == name and path.suffix in _WEIGHT_SUFFIXES):
        raise NomacError(f"There is no model folder at {name}.")


def _check_files(name: str, config: Any) -> None:
    """Refuse what transformers would load wrongly, or only with outside help. The messages follow "Cannot load"."""
    from transformers.utils import is_peft_available

    beside = hub.find_files(name, ["hf_quant_config.json", "adapter_config.json"])
    if getattr(config, "quantization_config", None) or "hf_quant_config.json" in beside:
        raise NomacError("it is already quantized. Start from the float model.")
    if "adapter_config.json" in beside and not is_peft_available():
        raise NomacError("it has an adapter, which is only read where peft is installed. Merge it into the weights.")
    # Were there none, transformers would ask a public service to convert the repository, and load what that made.
    own_name = getattr(config, "transformers_weights", None)
    candidates = [own_name] if own_name else ["model.safetensors", "model.safetensors.index.json"]
    if not any(".safetensors" in file and hub.find_files(name, [file]) for file in candidates):
        raise NomacError(
            "it has no weights in safetensors, and nomac reads no pickle such as pytorch_model.bin. "
            "If you trust that file, load the model in Python and write it again with save_pretrained."
        )


def _belongs_to_a_layer(model: Any, key: str) -> bool:
    """Whether a stored tensor lies within a block or a matrix layer, as a scale does and another task's head not."""
    if key.endswith(_OLD_BUFFERS):
        return False
    *path, _ = key.split(".")
    if path[:1] == [model.base_model_prefix]:
        module, path = model.base_model, path[1:]
    else:
        module = model if path and path[0] in model._modules else model.base_model
    for part in path:
        if (module := module._modules.get(part)) is None:
            return False
        weight = module._parameters.get("weight")
        if isinstance(module, nn.ModuleList) or (weight is not None and weight.ndim > 1):
            return True
    return False


def load_processor(model: Any) -> Any:
    """The model's tokenizer, image processor or feature extractor, or None if its source has none."""
    if not (source := processor_source(model)):
        return None
    import transformers

    loader = {
        "input_ids": transformers.AutoTokenizer,
        "pixel_values": transformers.AutoImageProcessor,
    }.get(model.main_input_name, transformers.AutoProcessor)
    tokenizes = loader is transformers.AutoTokenizer
    try:
        processor = loader.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # Each class of tokenizer fails in its own way, even where there are no files.
        _explain_failure(source, hub.TOKENIZER_FILES if tokenizes else hub.PROCESSOR_FILES, error)
        return None
    # With no tokenizer files, transformers makes one that knows only the special tokens.
    if tokenizes and len(processor) <= len(processor.all_special_ids) + 1:
        return None
    return processor


def _explain_failure(source: str, names: Iterable[str], error: Exception) -> None:
    """Raise an error if the source has a processor's files, which then could not be read."""
    try:
        files = hub.find_files(source, names)
    except OSError:
        return
    for name, file in files.items():
        try:
            if name.endswith(".json"):
                json.loads(file.read_bytes())
        except ValueError:
            raise NomacError(f"{name} in {source} is damaged or truncated. Save or download it again.") from error
    if files:
        raise NomacError(f"Cannot load the tokenizer or processor of {source}: {first_line(error)}") from error


def require_processor(model: Any) -> Any:
    if (processor := load_processor(model)) is None:
        raise NomacError(
            f"{source_of(model) or 'The model'} has no tokenizer or image processor, so it cannot read files. "
            "Save one in its folder, or pass batches of tensors from Python."
        )
    return processor


def context_length(model: Any, wanted: int | None, default: int) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if wanted and limit and wanted > limit:
        raise NomacError(f"seq_len is {wanted}, but the model has only {limit} positions.")
    return wanted or min(default, limit or default)
