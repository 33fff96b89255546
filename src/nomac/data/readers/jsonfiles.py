"""JSON files, read a value at a time, and the ways in which programs lay out a table in them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from nomac.data.readers.chats import is_chat
from nomac.data.readers.text import open_text
from nomac.errors import NomacError

_BLOCK = 2**20
_SPACE = re.compile(r"\s*")
# People leave tabs and line breaks in their texts unescaped.
_DECODER = json.JSONDecoder(strict=False)


class _Stream:
    """The unread part of a file's text, fetched in blocks for the standard library's decoder."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.position, self.line = file, "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the file's end."""
        while True:
            if space := _SPACE.match(self.text, self.position):
                self._advance(space.end())
            if self.position < len(self.text) or not self._fetch():
                return self.text[self.position : self.position + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self.position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                if self._fetch():
                    continue
                self._advance(error.pos)
                raise
            self._advance(end)
            return value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _fetch(self) -> bool:
        """At least double the unread text, so that a long value is parsed only a few times."""
        more = self.file.read(max(_BLOCK, len(self.text) - self.position))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)


def json_values(path: Path, may_be_array: bool) -> Iterator[tuple[int, Any]]:
    """The values that follow one another in a file, with their lines. Those of an array come one by one too."""
    with open_text(path) as file:
        stream = _Stream(file)
        try:
            while stream.peek():
                if may_be_array and stream.skip("["):
                    while not stream.skip("]"):
                        yield stream.line, stream.value()
                        stream.skip(",")
                else:
                    yield stream.line, stream.value()
        except json.JSONDecodeError as error:
            raise NomacError(f"{path}, line {stream.line}, is not JSON: {error.msg.removesuffix(' at')}.") from None
        except RecursionError:
            raise NomacError(f"{path}, line {stream.line}, is nested too deeply.") from None


def records_in(value: Any, is_header: Callable[[Iterable[Any]], bool], is_alone: bool, is_document: bool) -> list[Any]:
    """The records in a JSON value. Most often it is one, but a value that is alone in its file may be a whole table."""
    if is_alone and isinstance(value, list) and not is_chat(value):
        items = value
    elif is_alone and is_document and isinstance(value, dict):
        items = _table_in(value, is_header)
    else:
        items = [value]
    return [{"text": item} if isinstance(item, str) or is_chat(item) else item for item in items]


def _table_in(document: dict[str, Any], is_header: Callable[[Iterable[Any]], bool]) -> list[Any]:
    parts = list(document.values())
    lists = [part for part in parts if isinstance(part, list)]
    is_keyed = all(isinstance(part, dict) for part in parts)
    if is_header(document):
        if is_keyed:  # {"text": {"0": "good"}, "label": {"0": 1}}, as pandas writes it
            return [{name: column.get(key) for name, column in document.items()} for key in parts[0]]
        is_one_record = any(map(is_chat, lists)) or not is_header(document.keys() - {"tokens", "words"})
        if lists == parts and len(set(map(len, lists))) == 1 and not is_one_record:  # {"text": ["good"], "label": [1]}
            return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
        return [document]
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(names, row, strict=False)) for row in rows]
    if len(lists) == 1:  # {"version": 2, "data": [{"text": "good"}]}
        return lists[0] if len(parts) == 1 or all(isinstance(item, dict) for item in lists[0]) else [document]
    return parts if is_keyed else [document]  # {"0": {"text": "good"}}
