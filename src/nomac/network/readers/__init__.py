"""Text files, tables and image folders as batches for a Hugging Face model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nomac.errors import NomacError
from nomac.network.batches import Batch, Counted, batches_of
from nomac.network.pretrained import context_length, is_causal, require_processor
from nomac.network.readers.images import image_batches
from nomac.network.readers.tables import SUFFIXES, read_table, row_batches
from nomac.network.readers.text import read_text, window_batches, with_spare

# How many samples calibration takes unless told.
_WINDOW_TOKENS, _ROWS, _IMAGES = 16_384, 512, 32


def check_path(path: Path) -> None:
    if not path.exists():
        raise NomacError(f"There is no file or folder at {path}.")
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
    return _read(path, model, samples, seq_len, calibrating, labelled, labels)[0]


def read_calibration(
    path: Path, model: Any, samples: int | None, seq_len: int | None, labelled: bool
) -> tuple[list[Batch], list[Batch]]:
    """The batches to calibrate on, and a few other samples of the file to measure the error on, if it has any left."""
    chosen, spare = _read(path, model, samples, seq_len, True, labelled, None)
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
    check_path(path)
    processor = require_processor(model)
    takes = model.main_input_name
    if takes != ("pixel_values" if path.is_dir() else "input_ids"):
        wanted = {"pixel_values": "a folder of images", "input_ids": "a text file or a table"}
        raise NomacError(f"This model needs {wanted.get(takes, 'batches of tensors from Python')}, not {path}.")
    if path.is_dir():
        parts = image_batches(path, model, processor, samples or (_IMAGES if calibrating else None), labelled, labels)
        return [Counted(batches_of(part, model), len(part)) if part else [] for part in parts]

    length = context_length(model, seq_len, 512)
    table = read_table(path) if path.suffix.lower() in SUFFIXES else None
    if is_causal(model):
        text = "\n\n".join(map("\n".join, table.texts)) if table else read_text(path)
        samples = samples or (max(1, _WINDOW_TOKENS // length) if calibrating else None)
        groups = window_batches(path, text, processor, samples, length)
    else:
        table = table or read_table(path)
        chosen = with_spare(len(table.texts), samples or (_ROWS if calibrating else None), 32)
        groups = [
            list(row_batches(table, model, processor, rows, length, labelled, labels)) if rows else []
            for rows in chosen
        ]
    return [list(batches_of(group, model)) if group else [] for group in groups]
