"""Outputs that appear whole or not at all, and never in the place of anything but an earlier one of their kind."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nomac.errors import NomacError

# Lists the files of a folder that nomac wrote, and so may replace.
Owned = Callable[[Path], set[str]]

_HEAD_BYTES = 4096  # how much of a file is read to tell its kind
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    with _scratch(path) as draft:
        path, previous = path.resolve(), draft.with_name("previous")
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                _finish(file, path / file.relative_to(draft))
        check_folder(path, owned)
        if path.exists():
            _copy_access(path, draft)
            path.rename(previous)
        try:
            draft.rename(path)
        except BaseException:
            if previous.exists():
                previous.rename(path)
            raise


def check_file(path: Path, opening: bytes | None = None) -> None:
    """Refuse a file that `new_file` could not write without losing something.

    `opening` is a regular expression for the start of this kind of output. A file that starts otherwise may be
    weights or data, and is never replaced. Leave it out only for a file that the caller knows to be its own.
    """
    _check_writable(path)
    if path.exists() and not path.is_file():
        raise NomacError(f"{path} is a folder or a device. Name a file.")
    if opening is None:
        return
    if path.exists():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not re.match(opening, head, re.DOTALL):
            raise NomacError(f"{path} exists, and is no earlier output of this kind. Name another file, or delete it.")
    elif path.name == "model.safetensors" and path.with_name("config.json").exists():
        raise NomacError(f"{path} would be taken for the weights of the model in that folder. Name another file.")


@contextmanager
def new_file(path: Path, opening: bytes | None = None) -> Iterator[Path]:
    """A scratch file that replaces `path` when the block ends without an error. `check_file` explains `opening`."""
    check_file(path, opening)
    with _scratch(path) as folder:
        draft = folder / path.name
        yield draft
        _finish(draft, path)
        draft.replace(path.resolve())


def _check_writable(path: Path) -> None:
    parent = next((folder for folder in path.resolve().parents if folder.exists()), path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise NomacError(f"Cannot write {path}: {parent} is not a writable folder.")


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """An empty folder within a private one beside `path`, so on its file system, where a rename is atomic."""
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=f".{target.name}.", dir=target.parent, ignore_cleanup_errors=True
        ) as private:
            (folder := Path(private) / "new").mkdir()
            yield folder
    except Exception as error:
        # safetensors and tokenizers raise errors of their own, which only quote the system's.
        for reason in map(os.strerror, _NO_ROOM):
            if reason in str(error):
                raise NomacError(f"Cannot write {path}: {reason}. Free some space, or name another place.") from error
        raise


def _finish(draft: Path, target: Path) -> None:
    """Put a file on the disk, open to whom the one that it replaces was open, or else to whom the umask says."""
    with draft.open("rb+") as handle:
        os.fsync(handle.fileno())
    if target.exists():
        _copy_access(target, draft)
    else:
        # safetensors makes its files private. The scratch folder is new, so its mode shows the umask.
        with suppress(PermissionError):  # Some file systems have no modes.
            draft.chmod(draft.parent.stat().st_mode & 0o666)


def _copy_access(old: Path, new: Path) -> None:
    if os.name == "posix":
        with suppress(OSError):  # Only a member may give a file to a group.
            os.chown(new, -1, old.stat().st_gid)
    with suppress(PermissionError):
        shutil.copystat(old, new)  # the mode and access lists, but also the times
        os.utime(new)
