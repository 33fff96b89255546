"""Outputs that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nomac.errors import NomacError

# Lists the files of a folder that nomac wrote, and so may replace.
Owned = Callable[[Path], set[str]]


def check_folder(path: Path, owned: Owned | None = None) -> None:
    """Refuse a folder that `new_folder` could not write without losing something."""
    _check_writable(path)
    if path.exists() and not path.is_dir():
        raise NomacError(f"{path} is a file. Name a new or empty folder.")
    if path.is_dir():
        others = {entry.name for entry in path.iterdir()} - (owned(path) if owned else set())
        if others:
            raise NomacError(f"{path} holds other files, such as {min(others)}. Name a new or empty folder.")
        if path.resolve() == Path.cwd() or path.is_mount():
            raise NomacError(f"{path} is in use and cannot be replaced. Name a folder inside it.")


@contextmanager
def new_folder(path: Path, owned: Owned | None = None) -> Iterator[Path]:
    """A scratch folder that becomes `path` when the block ends without an error."""
    check_folder(path, owned)
    path = path.resolve()
    with _scratch(path) as scratch:
        draft, previous = scratch / "new", scratch / "previous"
        draft.mkdir()
        yield draft
        for file in draft.rglob("*"):
            _flush(file)
        check_folder(path, owned)
        if path.exists():
            path.rename(previous)
        try:
            draft.rename(path)
        except BaseException:
            if previous.exists():
                previous.rename(path)
            raise


def check_file(path: Path) -> None:
    _check_writable(path)
    if path.exists() and not path.is_file():
        raise NomacError(f"{path} is a folder or a device. Name a file.")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A scratch file that replaces `path` when the block ends without an error."""
    check_file(path)
    with _scratch(path.resolve()) as scratch:
        yield scratch / path.name
        _flush(scratch / path.name)
        (scratch / path.name).replace(path.resolve())


def _check_writable(path: Path) -> None:
    parent = next((folder for folder in path.resolve().parents if folder.exists()), path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise NomacError(f"Cannot write {path}: {parent} is not a writable folder.")


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """A folder beside `path`, so on its file system, where a rename is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(file: Path) -> None:
    if file.is_file():
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
