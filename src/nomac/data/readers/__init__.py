"""Text files, tables and image folders as batches for a Hugging Face model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nomac.data.batches import Batch, Counted, batches_of
from nomac.data.readers.images import image_batches
from nomac.data.readers.sentences import row_batches
from nomac.data.readers.windows import window_batches
from nomac.errors import NomacError
from nomac.model.pretrained import context_length, is_causal, require_processor

# How many samples calibration takes unless told.
_WINDOW_TOKENS, _ROWS, _IMAGES = 16_384, 512, 32
_LENGTH = 512


def check_path(path: Path) -> None:
    if not path.exists():
        raise NomacError(f"There is no file or folder at {path}.")
    if not path.is_file() and not path.is_dir():
        raise NomacError(f"{path} is a pipe or a device, which cannot be read twice. Save the data in a file.")
    if path.is_file() and not path.stat().st_size:
        raise NomacError(f"{path} is empty.")


def read(
    path: Path,
    model: Any,
    samples: int | None,
    seq_len: int | None,
    *,
    calibrating: bool,
    labelled: bool,
    labels: Path | None = None,
) -> Iterable[Batch]:
    """Batches of evenly spaced samples. With `samples` unset, evaluation gets them all.

    `labelled` asks for the data's labels where it has some, and `labels` names a file of class names.
    """
    chosen, _ = _read(path, model, samples, seq_len, calibrating, labelled, labels)
    return chosen


def read_calibration(
    path: Path, model: Any, samples: int | None, seq_len: int | None, labelled: bool
) -> tuple[list[Batch], list[Batch]]:
    """The batches to calibrate on, and a few other samples of the file to measure the error on, if it has any left."""
    chosen, spare = _read(path, model, samples, seq_len, calibrating=True, labelled=labelled, labels=None)
    return list(chosen), list(spare)


def _read(
    path: Path,
    model: Any,
    samples: int | None,
    seq_len: int | None,
    calibrating: bool,
    labelled: bool,
    labels: Path | None,
) -> list[Iterable[Batch]]:
    """The chosen samples, and the spare ones."""
    check_path(path)
    processor = require_processor(model)
    takes = model.main_input_name
    if takes == "pixel_values" and path.is_dir():
        samples = samples or (_IMAGES if calibrating else None)
        images = image_batches(path, model, processor, samples, calibrating, labelled, labels)
        return [Counted(batches_of(group, model), len(group)) if group else [] for group in images]
    if takes != "input_ids":
        wanted = "a folder of images" if takes == "pixel_values" else "batches of tensors from Python"
        raise NomacError(f"This model needs {wanted}, not {path}.")

    length = _length(model, seq_len)
    if is_causal(model):
        samples = samples or (max(1, _WINDOW_TOKENS // length) if calibrating else None)
        texts = window_batches(path, processor, samples, length, calibrating)
    else:
        samples = samples or (_ROWS if calibrating else None)
        texts = row_batches(path, model, processor, samples, length, calibrating, labelled, labels)
    return [list(batches_of(group, model)) if group else [] for group in texts]


def _length(model: Any, seq_len: int | None) -> int:
    """The most tokens in a sample. RoBERTa and its kin count positions from after the pad id, and so have fewer."""
    length = context_length(model, seq_len, _LENGTH)
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limit = len(table.weight) - table.padding_idx - 1
            if seq_len and seq_len > limit:
                raise NomacError(f"seq_len is {seq_len}, but the model has only {limit} positions.")
            length = min(length, limit)
    return length
