"""Numba's decorators, with a cache on disk that follows all the source that a kernel can depend on.

Compiled code holds the helpers, constants and intrinsics that it took from other files, but Numba checks only the
file that defines the function. So the names of our cache files carry a digest of that module and of every module of
nomac that it imports, directly or not. A module with kernels should therefore import little.
"""

import hashlib
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.ccallback import CFunc
from numba.core.sigutils import normalize_signature
from numba.misc.appdirs import user_cache_dir

_PACKAGE = resources.files("nomac")
# Parsing the files instead would delay every start.
_IMPORT = re.compile(r"^ *(?:from (nomac[\w.]*) import (\([^)]*\)|.*)|import (nomac[\w.]*))", re.MULTILINE)


def kernel(**options: Any) -> Callable[[Callable], Any]:
    """`numba.njit`, cached. Python must call a kernel that uses threads within `threads.parallel`."""

    def decorate(function: Callable) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


def callback(signature: str) -> Callable[[Callable], Any]:
    """`numba.cfunc`, cached."""

    def decorate(function: Callable) -> Any:
        compiled: Any = CFunc(function, normalize_signature(signature), locals={}, options={})
        compiled._cache = _Cache(function)
        compiled.compile()
        return compiled

    return decorate


@cache
def source_digest(module: str) -> str:
    """A digest of the text of a module of nomac, and of all those that it imports, directly or not."""
    reached, waiting = set(), {module}
    while waiting:
        name = waiting.pop()
        reached.add(name)
        waiting |= imports_of(name) - reached
    texts = (f"{name}\0{_source(name)}\0" for name in sorted(reached))
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


@cache
def imports_of(module: str) -> frozenset[str]:
    """The modules of nomac that this one's import statements name."""
    names = set()
    for package, members, whole in _IMPORT.findall(_source(module) or ""):
        names.add(package or whole)
        names.update(f"{package}.{member}" for member in re.findall(r"\w+", members))
    return frozenset(name for name in names if _source(name) is not None)


@cache
def _source(module: str) -> str | None:
    """None if there is no such module. Each is read once, so a later upgrade cannot pass for the code that runs."""
    path = module.partition(".")[2].replace(".", "/")
    for file in (_PACKAGE / f"{path}.py", _PACKAGE / path / "__init__.py"):
        if file.is_file():
            return file.read_text(encoding="utf-8")
    return None


class _BesideSource(caching.InTreeCacheLocator):
    def get_source_stamp(self) -> None:
        """The digest in the files' names stands in for Numba's, which cannot be taken of a file in an archive."""


class _PrivateFolder(_BesideSource):
    """A folder in the user's cache. It holds code to run, so nobody else may be able to write there."""

    def get_cache_path(self) -> str:
        return str(Path(user_cache_dir("nomac", appauthor=False), self.get_suitable_cache_subpath(self._py_file)))

    def ensure_cache_path(self) -> None:
        folder = Path(self.get_cache_path())
        if not folder.is_absolute():
            raise PermissionError("The user has no home.")
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        if os.name == "posix" and not _is_private(folder.resolve()):
            raise PermissionError(f"Other users can write to {folder}.")
        super().ensure_cache_path()


def _is_private(folder: Path) -> bool:
    """Whether only this user can write in the folder, and no other can move it away and put their own there."""
    own = folder.stat()
    if own.st_uid != os.geteuid() or own.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    for above in map(Path.stat, folder.parents):
        # Many systems give each user a group of their own, and let it write.
        others = stat.S_IWOTH if above.st_gid == os.geteuid() else stat.S_IWOTH | stat.S_IWGRP
        if above.st_uid not in (0, os.geteuid()) or (above.st_mode & others and not above.st_mode & stat.S_ISVTX):
            return False
    return True


class _ReadOnlyFolder(_BesideSource):
    """The last resort: whatever was compiled beside the source while that could be written, as in an image's build."""

    @classmethod
    def from_function(cls, function: Callable, file: str) -> _ReadOnlyFolder:
        return cls(function, file)


class _Files(caching.CompileResultCacheImpl):
    _locator_classes = (caching.UserProvidedCacheLocator, _BesideSource, _PrivateFolder, _ReadOnlyFolder)

    def __init__(self, function: Callable) -> None:
        self._digest = source_digest(function.__module__)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self._digest}"


class _Cache(caching.FunctionCache):
    """A folder that cannot be read or written, or a full disk, costs only the time to compile."""

    _impl_class = _Files

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except OSError:
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)
            _remove_stale(Path(self.cache_path), self._py_func.__module__.rpartition(".")[0])


@cache
def _remove_stale(folder: Path, package: str) -> None:
    """A folder serves one package, and a file's name starts with that of its module."""
    for file in folder.glob("*.nb[ic]"):
        module, *rest = file.name.split(".")
        if source_digest(f"{package}.{module}") not in rest:
            file.unlink(missing_ok=True)
