"""Running text for a causal language model, cut into windows."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nomac.data.readers.rows import Row, table_rows, text_files
from nomac.data.readers.spacing import evenly, others, pick
from nomac.data.readers.tables import is_table
from nomac.data.readers.text import open_text, tidy
from nomac.errors import NomacError

_BATCH_TOKENS, _SPARE_TOKENS = 1024, 512
# Tokenizing a text whole takes a hundred times its size in memory, so long ones go in pieces of so many characters.
_PIECE = 2**21
_BETWEEN_TEXTS = "\n\n"


def window_batches(
    path: Path, tokenizer: Any, samples: int | None, length: int, calibrating: bool
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Evenly spaced windows of `length` tokens, and spare ones when calibrating.

    A text shorter than that is one window. An evaluation that takes every window takes the shorter last one too.
    """
    start = _start_tokens(tokenizer)
    if length <= len(start):
        raise NomacError(f"seq_len must be over {len(start)}, as the tokenizer starts each text with so many tokens.")
    # Enough pieces to fill the windows even if a token has 16 characters.
    most_pieces = max(4, samples * length * 16 // _PIECE) if samples else None
    tokens = _tokens(path, tokenizer, most_pieces)
    if tokens[: len(start)].equal(start):  # A chat template writes them itself.
        tokens = tokens[len(start) :]
    size = min(length - len(start), len(tokens))
    if not size or size + len(start) < 2:
        raise NomacError(f"{path} has fewer than two tokens.")
    count = len(tokens) // size
    windows, rest = tokens[: count * size].view(count, size), tokens[count * size :]

    def batches(rows: Tensor) -> list[dict[str, Any]]:
        rows = torch.cat([start.expand(len(rows), -1), rows], 1)
        return [{"input_ids": batch} for batch in rows.split(max(1, _BATCH_TOKENS // length)) if len(batch)]

    chosen = evenly(count, samples)
    taken = batches(windows[list(chosen)])
    if calibrating:
        return taken, batches(windows[others(count, chosen, max(1, _SPARE_TOKENS // length))])
    # A window's first token is never predicted, so one token alone has nothing to score.
    if (samples is None or samples > count) and len(rest) and len(start) + len(rest) > 1:
        taken += batches(rest[None])
    return taken, []


def _start_tokens(tokenizer: Any) -> Tensor:
    """What the tokenizer puts in front of every text. A model trained with those tokens misbehaves without them."""
    full, bare = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
    offsets = (offset for offset in range(len(full)) if full[offset : offset + len(bare)] == bare)
    return torch.tensor(full[: next(offsets, 0)], dtype=torch.long)


def _tokens(path: Path, tokenizer: Any, most_pieces: int | None) -> Tensor:
    """The tokens of the whole text, or of evenly spaced pieces of it."""
    text = _running_text(path, tokenizer, most_pieces)
    pieces: Iterable[str] = _pieces(text())
    if most_pieces:
        total = sum(1 for _ in pieces)
        pieces = pick(_pieces(text()), evenly(total, most_pieces)).values()
    parts = [
        torch.tensor(tokenizer(tidy(piece), add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.long)
        for piece in pieces
        if not piece.isspace()
    ]
    if not parts:
        raise NomacError(f"{path} is empty, or has no rows with text.")
    return torch.cat(parts)


def _running_text(path: Path, tokenizer: Any, most_pieces: int | None) -> Callable[[], Iterator[str]]:
    """A function that streams the text of all the files, anew at each call."""
    files = text_files(path)
    tables = _table_texts([file for file in files if is_table(file)], tokenizer, most_pieces)

    def stream() -> Iterator[str]:
        documents = [_blocks(file) for file in files if not is_table(file)]
        for index, document in enumerate([*documents, iter(tables)] if tables else documents):
            if index:
                yield _BETWEEN_TEXTS
            yield from document

    return stream


def _blocks(file: Path) -> Iterator[str]:
    with open_text(file) as text:
        yield from iter(lambda: text.read(_PIECE), "")


def _table_texts(files: list[Path], tokenizer: Any, most_pieces: int | None) -> list[str]:
    """The texts of the tables' rows, and what goes between them. Large tables give evenly spaced rows."""

    def rows() -> Iterator[Row]:
        return (row for file in files for row in table_rows(file, sys.maxsize))

    taken: Iterable[Row] = rows()
    if most_pieces:
        count = characters = 0
        for row in taken:
            count += 1
            characters += sum(map(len, row.parts)) + len(_BETWEEN_TEXTS)
        wanted = max(most_pieces, count * most_pieces * _PIECE // max(1, characters))
        taken = pick(rows(), evenly(count, wanted)).values()
    return [text for row in taken for text in (_BETWEEN_TEXTS, row.whole(tokenizer))][1:]


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    """The same characters, in pieces of one size."""
    held: list[str] = []
    room = _PIECE
    for text in texts:
        position = 0
        while len(text) - position >= room:
            yield "".join([*held, text[position : position + room]])
            held, position, room = [], position + room, _PIECE
        held.append(text[position:])
        room -= len(text) - position
    if room < _PIECE:
        yield "".join(held)
