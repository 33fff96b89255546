"""Hugging Face models and their tokenizers or image processors. transformers is imported only when needed."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from nomac.errors import NomacError

MANIFEST = "nomac.json"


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
    """Where the model can be loaded from again, whatever the working folder."""
    name = model.name_or_path if is_pretrained(model) else None
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name or None


def model_class(name: str) -> Any:
    import transformers

    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise NomacError(f"transformers {transformers.__version__} has no model class {name!r}.")
    return kind


def load_pretrained(name: str | Path, kind: Any = None, dtype: torch.dtype | None = None, config: Any = None) -> Any:
    """A float model, as the class that saved it unless `kind` is given. No weight is left random."""
    if (Path(name) / MANIFEST).exists():
        raise NomacError(f"{name} is already converted. Start from the float model.")
    if Path(name).is_file() or (str(name).startswith((".", "/", "~")) and not Path(name).is_dir()):
        raise NomacError(f"There is no model folder at {name}.")
    import transformers

    try:
        config = config or transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise NomacError("it is already quantized. Start from the float model.")
        kind = kind or (model_class(config.architectures[0]) if config.architectures else transformers.AutoModel)
        model, report = kind.from_pretrained(
            name,
            config=config,
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise NomacError(f"Cannot load the model {name}: {str(error).strip().splitlines()[0]}") from error
    if report["missing_keys"]:
        raise NomacError(f"{name} has no weights for {min(report['missing_keys'])}.")
    return model


def save_description(model: Any, folder: Path) -> str | None:
    """Write all that `skeleton` and `load_processor` need. Returns the class's name if transformers has it."""
    if not is_pretrained(model):
        return None
    model.config.save_pretrained(folder)
    if model.can_generate():
        # save_pretrained refuses settings that many published models have, such as a temperature with no sampling.
        model.generation_config.to_json_file(folder / "generation_config.json")
    if (processor := load_processor(model)) is not None:
        processor.save_pretrained(folder)
    return type(model).__name__ if type(model).__module__.startswith("transformers.") else None


def skeleton(folder: Path, architecture: str, dtype: torch.dtype) -> Any:
    """The model that a folder describes, with weights that are not yet written and so take no memory."""
    from transformers import GenerationConfig, initialization

    kind = model_class(architecture)
    try:
        config = kind.config_class.from_json_file(folder / "config.json")
        config.name_or_path = str(folder.resolve())
        with initialization.no_init_weights():
            model = kind._from_config(config, dtype=dtype)
        if model.can_generate():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    except Exception as error:  # A damaged config can fail anywhere in the model's constructor.
        raise NomacError(f"The configuration in {folder} is missing or damaged: {error}") from error
    return model


def load_processor(model: Any) -> Any:
    """The model's tokenizer, image processor or feature extractor, or None if its source has none."""
    if not source_of(model):
        return None
    import transformers

    loader = {
        "input_ids": transformers.AutoTokenizer,
        "pixel_values": transformers.AutoImageProcessor,
    }.get(model.main_input_name, transformers.AutoProcessor)
    try:
        processor = loader.from_pretrained(model.name_or_path, trust_remote_code=False)
    except OSError, ValueError, ImportError:
        return None
    # With no tokenizer files, transformers makes one that knows only the special tokens.
    if loader is transformers.AutoTokenizer and len(processor) <= len(processor.all_special_ids) + 1:
        return None
    return processor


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
