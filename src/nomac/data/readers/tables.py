"""Tables as streams of records: CSV, TSV, JSON, JSON Lines, Parquet and spreadsheets."""

import csv
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nomac.data.readers.jsonfiles import json_values, records_in
from nomac.data.readers.labels import NamedIndex
from nomac.data.readers.text import open_bytes, open_text, read_lines, suffix_of
from nomac.errors import NomacError

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# The header is looked for in so many lines, as titles may stand above it.
_TITLE_LINES = 20
_LONGEST_CELL = 2**25

# Each record comes with the number of its line or row. Its keys are in lower case.
type Records = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Columns:
    """What a reader looks for in a table."""

    choices: tuple[tuple[str, ...], ...]  # sets of columns, any one of which will do
    optional: tuple[str, ...]
    lack: str  # what to say of a table that has none of the choices

    def are_among(self, header: Iterable[Any]) -> bool:
        names = set(map(_name, header))
        return any(names.issuperset(choice) for choice in self.choices)

    def include(self, name: str) -> bool:
        return name in self.optional or any(name in choice for choice in self.choices)

    def missing(self, where: Path | str, header: Iterable[Any]) -> NomacError:
        shown = [str(name)[:40] for name in islice(header, 12)]
        return NomacError(f"{where} has the columns {shown}, and {self.lack}.")


def is_table(path: Path) -> bool:
    return suffix_of(path) in _DELIMITED + _JSON + _PARQUET + _SPREADSHEETS


def place(path: Path, number: int) -> str:
    """Where a record is, to begin a message."""
    return f"{path}, {'row' if suffix_of(path) in _PARQUET + _SPREADSHEETS else 'line'} {number},"


def read_records(path: Path, columns: Columns) -> Records:
    """A file with no table's suffix is read as CSV."""
    suffix = suffix_of(path)
    if suffix in _JSON:
        return _json(path, columns)
    if suffix in _PARQUET:
        return _parquet(path, columns)
    records = _spreadsheet(path, columns) if suffix in _SPREADSHEETS else _delimited(path, columns)
    return _refusing_totals(path, records)


def _refusing_totals(path: Path, records: Records) -> Records:
    """A last row that has "Total" and some sums would otherwise pass for data."""
    last: tuple[int, dict[str, Any]] = (0, {})
    for number, record in records:
        if any(record.values()):
            last = number, record
        yield number, record
    cells = [name for name in map(_name, last[1].values()) if name]
    if len(cells) > 1 and cells[0] in ("total", "totals", "grand total"):
        raise NomacError(f"{place(path, last[0])} is a row of totals. Remove it.")


def _name(key: Any) -> str:
    return str(key).strip().casefold()


def _names(path: Path, header: Collection[Any], columns: Columns) -> list[str]:
    names = list(map(_name, header))
    for name in names:
        if columns.include(name) and names.count(name) > 1:
            raise NomacError(f"{path} has two columns named {name!r}.")
    return names


def _json(path: Path, columns: Columns) -> Records:
    is_document = suffix_of(path) == ".json"
    values = json_values(path, may_be_array=is_document)
    first = list(islice(values, 2))
    is_alone = len(first) == 1
    for line, value in chain(first, values):
        for record in records_in(value, columns.are_among, is_alone, is_document):
            if not isinstance(record, dict):
                raise NomacError(f"{place(path, line)} has {str(record)[:40]} where a JSON object or a text belongs.")
            yield line, {_name(key): cell for key, cell in record.items()}


def _parquet(path: Path, columns: Columns) -> Records:
    import pyarrow.parquet

    with open_bytes(path) as stored:
        try:
            file = pyarrow.parquet.ParquetFile(stored, buffer_size=2**20, pre_buffer=False)
            schema = file.schema_arrow
            if not columns.are_among(schema.names):
                raise columns.missing(path, schema.names)
            used = [key for key in schema.names if columns.include(_name(key))]
            names, classes = _names(path, used, columns), _schema_classes(schema.metadata)
            batches = file.iter_batches(256, columns=used, use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                cells = (_named(row[key], classes[key]) if key in classes else row[key] for key in used)
                yield number, dict(zip(names, cells, strict=True))
        except (pyarrow.ArrowException, json.JSONDecodeError) as error:
            raise NomacError(f"{path} is not a Parquet file: {error}") from None


def _schema_classes(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """The class names that Hugging Face's `datasets` stores for a column of indices, or of lists of them."""
    features = json.loads((metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    classes = {}
    for column, feature in features.items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            classes[column] = item["names"]
    return classes


def _named(cell: Any, classes: list[str]) -> Any:
    if isinstance(cell, list):
        return [_named(item, classes) for item in cell]
    if isinstance(cell, int) and cell < len(classes):
        return NamedIndex(cell, classes[cell] if cell >= 0 else None)
    return cell


def _spreadsheet(path: Path, columns: Columns) -> Records:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    with open_bytes(path) as file:
        try:
            book = CalamineWorkbook.from_filelike(file)
            sheets = {
                sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False)
                for sheet in book.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            }
        except CalamineError as error:
            raise NomacError(f"{path} is not a spreadsheet that can be read: {error}.") from None
    tables = [name for name, rows in sheets.items() if any(map(columns.are_among, rows[:_TITLE_LINES]))]
    if not tables:
        raise columns.missing(path, next(filter(any, chain(*sheets.values())), []))
    if len(tables) > 1:
        raise NomacError(f"{path} has tables on the sheets {tables[0]!r} and {tables[1]!r}. Save the one to use alone.")
    rows = enumerate(sheets[tables[0]], 1)
    names = _names(path, next(row for _, row in rows if columns.are_among(row)), columns)
    for number, row in rows:
        # A spreadsheet stores 12 as 12.0.
        cells = (int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row)
        yield number, dict(zip(names, cells, strict=True))


def _delimited(path: Path, columns: Columns) -> Records:
    start, delimiter, header = _header(path, columns)
    names, width = _names(path, header, columns), len(header)
    with open_text(path) as file:
        # A TSV whose lines all have the header's width is a row a line, so a stray quote joins none.
        body = islice(file, start, None)
        row_a_line = delimiter == "\t" and all(line.count("\t") == width - 1 for line in body if line.strip())
        file.seek(0)
        body = islice(file, start, None)
        if row_a_line:
            for number, line in enumerate(body, start + 1):
                yield number, dict(zip(names, map(_unquoted, line.rstrip("\n").split("\t")), strict=False))
            return
        csv.field_size_limit(_LONGEST_CELL)
        reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            for row in reader:
                if len(row) > width and any(cell.strip() for cell in row[width:]):
                    raise csv.Error(f"{len(row)} fields under a header of {width}; quote text with {delimiter!r} in it")
                if row:
                    yield start + reader.line_num, dict(zip(names, row, strict=False))
        except csv.Error as error:
            raise NomacError(f"{path}, line {start + reader.line_num}: {error}.") from None


def _header(path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    """The number, the delimiter and the cells of the first line that has the wanted columns."""
    lines = list(islice(read_lines(path, 10_000), _TITLE_LINES))
    usual = "," if suffix_of(path) == ".csv" else "\t"
    for number, line in enumerate(lines, 1):
        for delimiter in (usual, *",;\t|"):
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if columns.are_among(header):
                return number, delimiter, header
    raise columns.missing(path, next(csv.reader(lines[:1], delimiter=usual)))


def _unquoted(cell: str) -> str:
    inner = cell[1:-1]
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if quoted else cell


def read_numbers(path: Path, names: tuple[str, ...]) -> list[list[float]]:
    """The named columns of a table of numbers, which has either decimal points or decimal commas."""
    if not path.is_file():
        raise NomacError(f"There is no file at {path}.")
    columns = Columns((names,), (), f"needs the columns {' and '.join(names)}")
    cells = [
        (number, str(record.get(name, "")).strip())
        for number, record in read_records(path, columns)
        if any(str(cell).strip() for cell in record.values())
        for name in names
    ]
    if not cells:
        raise NomacError(f"{path} needs rows of finite numbers.")
    numbers = [_number(path, number, cell) for number, cell in cells]
    if commas := [(number, cell) for number, cell in cells if "," in cell]:
        may_be_thousands = all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", cell) for _, cell in commas)
        if may_be_thousands or any("." in cell for _, cell in cells):
            number, cell = commas[0]
            raise NomacError(
                f"{place(path, number)} has {cell!r}, whose comma may mark decimals or thousands. "
                "Write all numbers with decimal points, and no marks for thousands."
            )
    return [numbers[column :: len(names)] for column in range(len(names))]


def _number(path: Path, line: int, cell: str) -> float:
    try:
        number = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise NomacError(f"{place(path, line)} has a cell that is no number: {cell[:40]!r}.") from None
    if not math.isfinite(number):
        raise NomacError(f"{place(path, line)} has {cell!r}, but needs finite numbers.")
    return number
