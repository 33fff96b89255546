"""Running text, cut into windows."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from charset_normalizer import from_path

from nomac.errors import NomacError

LARGEST_FILE = 2**30
_BATCH_TOKENS = 1024
# Tokenizing a text whole takes a hundred times its size in memory, so long ones go in pieces.
_PIECE = 2**21


def read_text(path: Path) -> str:
    if path.stat().st_size > LARGEST_FILE:
        raise NomacError(f"{path} is over 1 GiB. Pass a part of it: a few megabytes are enough.")
    match = from_path(path, cp_isolation=["ascii", "utf_8", "utf_16", "utf_32"], threshold=1.0).best()
    if match is None or "\0" in (text := str(match)) or (match.encoding.startswith("utf_16") and not match.bom):
        raise NomacError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.")
    if not text.strip():
        raise NomacError(f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def evenly[T](items: Sequence[T], count: int | None) -> list[T]:
    count = min(count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def with_spare(total: int, count: int | None, spare: int) -> tuple[list[int], list[int]]:
    """`count` evenly spaced indices below `total`, and up to `spare` of the others."""
    chosen = evenly(range(total), count)
    others = sorted(set(range(total)) - set(chosen))
    spare = min(spare, len(others))
    return chosen, [others[(2 * part + 1) * len(others) // (2 * spare)] for part in range(spare)]


def window_batches(
    path: Path, text: str, tokenizer: Any, samples: int | None, length: int
) -> list[list[dict[str, Any]]]:
    """Evenly spaced windows of `length` tokens. A text shorter than that is one window."""
    pieces = [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]
    if samples:
        pieces = evenly(pieces, max(4, samples * length * 16 // _PIECE))
    parts = [tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"] for piece in pieces]
    # A model trained with a start token in front of every text misbehaves without one.
    start = [tokenizer.bos_token_id] if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else []
    tokens = torch.from_numpy(np.fromiter(chain(*parts), np.int64))
    size = min(length - len(start), len(tokens))
    if size + len(start) < 2:
        raise NomacError(f"{path} has fewer than two tokens.")
    windows = tokens[: len(tokens) // size * size].view(-1, size)
    windows = torch.cat([torch.tensor(start, dtype=torch.long).expand(len(windows), -1), windows], 1)
    return [
        [{"input_ids": batch} for batch in windows[part].split(max(1, _BATCH_TOKENS // length)) if len(batch)]
        for part in with_spare(len(windows), samples, max(1, 512 // length))
    ]
