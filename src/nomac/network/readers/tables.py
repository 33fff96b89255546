"""Tables of texts and labels: CSV, TSV, JSON Lines and Parquet. A plain text file is a row a line."""

import csv
import io
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nomac.errors import NomacError
from nomac.network.readers.labels import class_indices, is_classifier
from nomac.network.readers.text import LARGEST_FILE, read_text

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")

# Sets of columns, any one of which will do.
Wanted = Sequence[tuple[str, ...]]

_TEXT_COLUMNS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    *((name,) for name in ("text", "sentence", "content", "review", "prompt")),
)
_LABEL_COLUMNS = ("label", "labels", "class", "target", "sentiment")
_BATCH_ROWS, _BATCH_TOKENS = 32, 4096


@dataclass(frozen=True)
class Table:
    texts: list[tuple[str, ...]]  # one text a row, or a pair
    labels: list[str] | None


def read_table(path: Path) -> Table:
    if path.suffix.lower() not in SUFFIXES:
        return Table([(line.strip(),) for line in read_text(path).split("\n") if line.strip()], None)
    header, rows = _cells(path, _TEXT_COLUMNS)
    names = _names(header)
    if (columns := _first_present(_TEXT_COLUMNS, names)) is None:
        raise NomacError(f"{path} has no text column. Its columns are {header}; name one 'text'.")
    label = next((name for name in _LABEL_COLUMNS if name in names), None)
    for name in (*columns, label):
        if name and names.count(name) > 1:
            raise NomacError(f"{path} has two columns named {name!r}.")
    cells = [dict(zip(names, ("" if c is None else str(c).strip() for c in row), strict=False)) for row in rows]
    cells = [row for row in cells if all(row.get(name) for name in columns)]
    if not cells:
        raise NomacError(f"{path} has no rows with text.")
    texts = [tuple(row[name] for name in columns) for row in cells]
    labels = [row.get(label, "") for row in cells] if label else []
    if any(labels) and not all(labels):
        raise NomacError(f"{path} has labels, but none for the text {texts[labels.index('')][0][:60]!r}.")
    return Table(texts, labels if any(labels) else None)


def row_batches(
    table: Table,
    model: Any,
    tokenizer: Any,
    rows: list[int],
    length: int,
    labelled: bool,
    names: Path | None,
) -> Iterator[dict[str, Any]]:
    columns = map(list, zip(*(table.texts[row] for row in rows), strict=True))
    encoded = dict(tokenizer(*columns, truncation=True, max_length=length))
    labels = None
    if labelled and table.labels and is_classifier(model):
        labels = torch.tensor(class_indices([table.labels[row] for row in rows], model, names))

    # Rows of like length go together, so that little is padding.
    order = sorted(range(len(rows)), key=lambda row: -len(encoded["input_ids"][row]))
    can_pad = tokenizer.pad_token is not None and getattr(model.config, "pad_token_id", None) is not None
    while order:
        size = min(_BATCH_ROWS, max(1, _BATCH_TOKENS // len(encoded["input_ids"][order[0]]))) if can_pad else 1
        chosen, order = order[:size], order[size:]
        fields = {key: [values[row] for row in chosen] for key, values in encoded.items()}
        batch = dict(tokenizer.pad(fields, padding=can_pad, return_tensors="pt"))
        yield batch if labels is None else batch | {"labels": labels[chosen]}


def read_numbers(path: Path, columns: tuple[str, ...]) -> list[list[float]]:
    """The named columns of a table of numbers. A decimal comma counts as a point."""
    if not path.is_file():
        raise NomacError(f"There is no file at {path}.")
    header, rows = _cells(path, [columns])
    if not set(columns) <= set(names := _names(header)):
        raise NomacError(f"{path} needs the columns {' and '.join(columns)}, but has {header}.")
    cells = [
        [str(row[names.index(name)] if len(row) == len(names) else "") for name in columns] for row in rows if any(row)
    ]
    try:
        numbers = [[float(cell.replace(",", ".")) for cell in column] for column in zip(*cells, strict=True)]
    except ValueError as error:
        raise NomacError(f"{path} has a cell that is no number: {str(error).rpartition(': ')[2]}.") from None
    if not numbers or not all(math.isfinite(number) for column in numbers for number in column):
        raise NomacError(f"{path} needs rows of finite numbers.")
    return numbers


def _names(header: list[str]) -> list[str]:
    return [name.strip().casefold() for name in header]


def _first_present(wanted: Wanted, names: list[str]) -> tuple[str, ...] | None:
    return next((columns for columns in wanted if set(columns) <= set(names)), None)


def _cells(path: Path, wanted: Wanted) -> tuple[list[str], list[list[Any]]]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _delimited(path, wanted)
    records = _parquet(path) if suffix == ".parquet" else _json_lines(path)
    records = [{key.strip().casefold(): value for key, value in record.items()} for record in records]
    header = list(dict.fromkeys(key for record in records for key in record))
    return header, [[record.get(key) for key in header] for record in records]


def _parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    if path.stat().st_size > LARGEST_FILE:
        raise NomacError(f"{path} is over 1 GiB. Pass a part of it: a few thousand rows are enough.")
    try:
        return pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise NomacError(f"{path} is not a Parquet file: {error}") from None


def _json_lines(path: Path) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                records.append(json.loads(line))
            except json.JSONDecodeError as error:
                raise NomacError(f"{path}, line {number}, is not JSON: {error.msg}.") from None
            if not isinstance(records[-1], dict):
                raise NomacError(f"{path}, line {number}, is not a JSON object.")
    return records


def _delimited(path: Path, wanted: Wanted) -> tuple[list[str], list[list[str]]]:
    """The header is the first line that has some wanted columns; titles may stand above it."""
    lines = read_text(path).split("\n")
    own = "\t" if path.suffix.lower() == ".tsv" else ","
    for start, line in enumerate(lines[:20]):
        for delimiter in (own, *",;\t|"):
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if _first_present(wanted, _names(header)):
                return header, list(_rows(path, lines, start + 1, delimiter, len(header)))
    return next(csv.reader([lines[0][:200]], delimiter=own), []), []


def _rows(path: Path, lines: list[str], start: int, delimiter: str, width: int) -> Iterator[list[str]]:
    body = lines[start:]
    # A TSV whose lines all have the header's width is a row a line, so a stray quote joins none.
    if delimiter == "\t" and all(line.count("\t") == width - 1 for line in body if line.strip()):
        yield from ([_unquoted(cell) for cell in line.split("\t")] for line in body)
        return
    csv.field_size_limit(LARGEST_FILE)
    reader = csv.reader(io.StringIO("\n".join(body)), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for row in reader:
            if any(cell.strip() for cell in row[width:]):
                raise csv.Error(f"{len(row)} fields under a header of {width}; quote text with {delimiter!r} in it")
            yield row
    except csv.Error as error:
        raise NomacError(f"{path}, line {start + reader.line_num}: {error}.") from None


def _unquoted(cell: str) -> str:
    inner = cell[1:-1]
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if quoted else cell
