"""The files that describe a Hugging Face model beside its weights: its config, tokenizer and processors."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from nomac.errors import NomacError, first_line
from nomac.model import hub
from nomac.model.portraits import is_config
from nomac.model.pretrained import model_class, processor_source


def save_config(model: Any, folder: Path) -> None:
    """Write all that `skeleton` needs."""
    config = model.config
    config.save_pretrained(folder)
    file = folder / "config.json"
    # The configs of a model's parts remember the folder that they were loaded from.
    entries = json.loads(file.read_bytes(), object_hook=lambda part: {k: part[k] for k in part if k != "_name_or_path"})
    # transformers leaves this out, though only eager attention has all that some models do, such as capping scores.
    parts = {"": config} | {key: getattr(config, key) for key in config.sub_configs if is_config(vars(config).get(key))}
    eager = [key for key, part in parts.items() if part._attn_implementation == "eager"]
    if len(eager) == len(parts):
        entries["attn_implementation"] = "eager"
    elif eager:
        entries["attn_implementation"] = {key: "eager" if key in eager else None for key in parts}
    # BigBird swaps its attention modules when it meets a short text, and does not tell its config.
    if switched := next((module for module in model.modules() if hasattr(module, "set_attention_type")), None):
        entries["attention_type"] = switched.attention_type
    file.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    if model.can_generate():
        # save_pretrained refuses settings that many published models have, such as a temperature with no sampling.
        model.generation_config.to_json_file(folder / "generation_config.json")


def skeleton(folder: Path, architecture: str, dtype: torch.dtype) -> Any:
    """The model that a folder describes, with weights that are not yet written and so take no memory."""
    from transformers import GenerationConfig, initialization

    kind = model_class(architecture)
    try:
        config = kind.config_class.from_json_file(folder / "config.json")
        config.name_or_path = str(folder.resolve())
        # Some constructors draw random numbers, which the caller's next draw should not depend on.
        with hub.no_kernels(), initialization.no_init_weights(), torch.random.fork_rng(devices=[]):
            model = kind._from_config(config, dtype=dtype)
        if model.can_generate():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    except Exception as error:  # A damaged config can fail anywhere in the model's constructor.
        raise NomacError(f"The configuration in {folder} is missing or damaged: {first_line(error)}") from error
    return model


def save_processors(model: Any, folder: Path) -> None:
    """Write the tokenizer and the processors that the model's source has."""
    from transformers import AutoProcessor, AutoTokenizer

    if not (source := processor_source(model)):
        return
    try:
        hub.find_files(source, ["config.json"])
    except OSError:
        warnings.warn(f"{source} is out of reach, so no tokenizer or processor is saved with the model.", stacklevel=3)
        return
    for loader, names in ((AutoTokenizer, hub.TOKENIZER_FILES), (AutoProcessor, hub.PROCESSOR_FILES)):
        files = hub.find_files(source, names)
        if not files:
            continue
        try:
            processor = loader.from_pretrained(source, trust_remote_code=False)
        except Exception:  # It may need a library that is not installed here, and still be of use elsewhere.
            for name, file in files.items():
                shutil.copyfile(file, folder / name)
        else:
            processor.save_pretrained(folder)
