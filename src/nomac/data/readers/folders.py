"""The files under a folder, and the classes that their places give them."""

import mimetypes
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from nomac.errors import NomacError

# What archivers, file managers and open spreadsheets leave behind.
_LITTER = (".", "__macosx", "~$", "thumbs.db", "desktop.ini")


def files_under(folder: Path) -> list[Path]:
    """In order of their paths. Links are followed, as data sets are often put together from them."""
    try:
        return sorted(_walk(folder, frozenset()))
    except OSError as error:
        raise NomacError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    above |= {folder.resolve()}
    for entry in folder.iterdir():
        if entry.name.lower().startswith(_LITTER):
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield from _walk(entry, above)


def class_folder(folder: Path, file: Path) -> str | None:
    """The name of the folder directly inside `folder` that holds the file, if one does."""
    first, *rest = file.relative_to(folder).parts
    return first if rest else None


def media_type(file: Path) -> str | None:
    """Such as `image` or `text`, by the file's suffix."""
    kind, _ = _known_types().guess_file_type(file, strict=False)
    return kind.partition("/")[0] if kind else None


@cache
def _known_types() -> mimetypes.MimeTypes:
    """Python's own table, which is the same on every system."""
    return mimetypes.MimeTypes()
