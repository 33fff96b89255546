"""Rows of text: what each record of a table, line of a file or file of a class folder says."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from nomac.data.readers.chats import Chat, as_chat, is_chat, written_out
from nomac.data.readers.folders import class_folder, files_under, media_type
from nomac.data.readers.tables import Columns, is_table, place, read_records
from nomac.data.readers.text import ends, read_lines, suffix_of, tidy
from nomac.errors import NomacError


@dataclass(frozen=True)
class _Layout:
    """Columns that make up a sample."""

    texts: tuple[str, ...]
    reply: str | None = None
    only_chats: bool = False  # whether a cell counts only if it lists messages

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.texts, self.reply) if self.reply else self.texts


_REPLIES = ("completion", "response", "output", "answer", "chosen")
_CHATS = ("messages", "conversations", "conversation")
_WORDS = ("tokens", "words")
# A record is read by the first layout for which it has all the cells.
_LAYOUTS = (
    _Layout(("sentence1", "sentence2")),
    _Layout(("premise", "hypothesis")),
    _Layout(("question1", "question2")),
    _Layout(("question", "sentence")),
    _Layout(("text", "text_pair")),
    *(_Layout((name,)) for name in ("text", "sentence", "content", "review")),
    *(_Layout((name,), only_chats=True) for name in _CHATS),
    *(_Layout(("prompt",), reply) for reply in _REPLIES),
    _Layout(("prompt",)),
    *(_Layout(("instruction", more), reply) for more in ("input", "context") for reply in _REPLIES),
    _Layout(("question", "context"), "answer"),
    _Layout(("question", "context")),
    _Layout(("question", "passage")),
    *(_Layout((name,), reply) for name in ("instruction", "question", "input") for reply in _REPLIES),
    _Layout(("source",), "target"),
    _Layout(("document",), "summary"),
    # These come last, as beside another text they often hold a count or an id.
    *(_Layout((name,)) for name in (*_CHATS, *_WORDS)),
)
_LABELS = ("label", "labels", "class", "target", "sentiment", "ner_tags", "pos_tags", "upos")
# Beside a text, `tags` are more often its topics than a label for each word.
_WORD_LABELS = (*_LABELS, "tags")
_COLUMNS = Columns(
    tuple(layout.names for layout in _LAYOUTS), (*_WORD_LABELS, "system"), "no text column. Name one 'text'"
)
_NOT_DATA = ("readme", "license", "licence")


@dataclass(slots=True)
class Row:
    texts: tuple[str, ...] = ()  # one text, or a pair
    reply: str | None = None  # what a model should answer to them
    chat: Chat | None = None  # a conversation, in place of both
    words: list[str] | None = None  # the text's words, if the file lists them
    label: Any = None  # as the file has it: one label, or a list with one for each word

    @property
    def parts(self) -> tuple[str, ...]:
        """All the row's texts, in order."""
        if self.chat:
            return tuple(message["content"] for message in self.chat)
        return (*self.texts, self.reply) if self.reply else self.texts

    def whole(self, tokenizer: Any) -> str:
        return written_out(self.chat, tokenizer) if self.chat else "\n".join(self.parts)


def text_files(path: Path) -> list[Path]:
    """The file itself, or those under a folder except pictures and notes about the data."""
    if not path.is_dir():
        return [path]
    files = [file for file in files_under(path) if media_type(file) != "image" and file.stem.lower() not in _NOT_DATA]
    if not files:
        raise NomacError(f"This model needs text files or tables, and {path} has none.")
    return files


def read_rows(path: Path, reach: int, class_folders: bool) -> Iterator[Row]:
    """The rows of a file or a folder, with each text shortened to `reach` characters at either end.

    With `class_folders`, a text file in a folder inside `path` is one row, which that folder's name labels.
    """
    for file in text_files(path):
        if is_table(file):
            yield from table_rows(file, reach)
        elif suffix_of(file) in (".conll", ".conllu", ".iob", ".iob2", ".bio"):
            raise NomacError(f"{file} has a word a line. Save it as JSON Lines, with the lists 'tokens' and 'labels'.")
        elif class_folders and file != path and (label := class_folder(path, file)):
            text = ""
            for line in read_lines(file, reach):
                text = ends(text + line, reach)
            if text.strip():
                yield Row((tidy(text.strip()),), label=label)
        else:
            yield from (Row((tidy(text),)) for line in read_lines(file, reach) if (text := line.strip()))


def table_rows(path: Path, reach: int) -> Iterator[Row]:
    """A record whose text is blank is left out. One whose text may be under an unknown key is refused."""
    for number, record in read_records(path, _COLUMNS):
        layouts = _layouts_among(tuple(record))
        if not layouts and any(_may_be_text(key, cell) for key, cell in record.items()):
            raise _COLUMNS.missing(place(path, number), record)
        try:
            row = next(filter(None, (_row(record, layout, reach) for layout in layouts)), None)
        except NomacError as error:
            raise NomacError(f"{place(path, number)} {error}") from None
        if row:
            yield row


@lru_cache(maxsize=256)
def _layouts_among(keys: tuple[str, ...]) -> list[_Layout]:
    return [layout for layout in _LAYOUTS if set(layout.names) <= set(keys)]


def _may_be_text(key: str, cell: Any) -> bool:
    return key not in _WORD_LABELS and isinstance(cell, str | list | dict) and bool(cell)


def _row(record: dict[str, Any], layout: _Layout, reach: int) -> Row | None:
    cells = [_content(name, record[name], reach) for name in layout.names]
    if not all(cells) or (layout.only_chats and not is_chat(cells[0])):
        return None
    label = _label(record, layout)
    if all(isinstance(cell, str) for cell in cells):
        if layout.reply:
            return Row(tuple(cells[:-1]), cells[-1], label=label)
        words = _listed_words(record, reach) if isinstance(label, list) else None
        return Row(tuple(cells), words=words, label=label)
    if len(cells) == 1 and not is_chat(cells[0]):
        return Row((" ".join(cells[0]),), words=cells[0], label=label)
    if not all(isinstance(cell, str) or is_chat(cell) for cell in cells):
        raise NomacError(f"has a list under one of {list(layout.names)}, where a text belongs.")
    return Row(chat=_conversation(record, layout, cells), label=label)


def _listed_words(record: dict[str, Any], reach: int) -> list[str] | None:
    """The words that the labels go with, where a record has them beside its text."""
    cells = (_content(name, record.get(name), reach) for name in _WORDS)
    return next((cell for cell in cells if isinstance(cell, list) and not is_chat(cell)), None)


def _conversation(record: dict[str, Any], layout: _Layout, cells: list[Any]) -> Chat:
    chat: Chat = []
    for name, cell in zip(layout.names, cells, strict=True):
        messages = as_chat(cell, "assistant" if name == layout.reply else "user")
        # In sets of preferences the chosen reply often repeats the prompt.
        repeats = [message["content"] for message in messages[: len(chat)]] == [message["content"] for message in chat]
        chat = messages if repeats else chat + messages
    if isinstance(system := record.get("system"), str) and system and chat[0]["role"] != "system":
        chat = as_chat(system, "system") + chat
    return [message | {"content": tidy(message["content"])} for message in chat]


def _content(name: str, cell: Any, reach: int) -> Any:
    """A text, a list of words or a list of messages. It is empty if the cell is blank."""
    if isinstance(cell, bytes):
        cell = cell.decode("utf-8", "replace")
    if isinstance(cell, str):
        listed = _list_in(cell)
        if not listed or not (name in _WORDS or is_chat(listed)):
            return tidy(ends(cell, reach).strip())
        cell = listed
    if _is_blank(cell):
        return ""
    if not isinstance(cell, list | dict):
        return str(cell)
    if is_chat(cell):
        return cell
    if isinstance(cell, list) and all(isinstance(word, str) for word in cell):
        return list(map(tidy, cell))
    raise NomacError(f"has {str(cell)[:40]} under {name!r}, which is no text, list of words or list of messages.")


def _label(record: dict[str, Any], layout: _Layout) -> Any:
    for name in _LABELS if record.keys().isdisjoint(_WORDS) else _WORD_LABELS:
        if name in record and name != layout.reply:
            cell = record[name]
            if isinstance(cell, str):
                cell = _list_in(cell) or cell.strip()
            return None if _is_blank(cell) else cell
    return None


def _is_blank(cell: Any) -> bool:
    """pandas writes a missing value as NaN, which alone is unequal to itself."""
    return cell is None or cell in ("", []) or cell != cell


def _list_in(cell: str) -> list[Any] | None:
    """The list that a cell of a CSV file spells in JSON or in Python's notation, if it does."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if cell.startswith(("['", '["', "[{")) and repr(listed := ast.literal_eval(cell)) == cell:
            return listed
    return None
