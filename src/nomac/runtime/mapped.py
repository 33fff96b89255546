"""Keeps weights that are mapped from files from piling up in memory.

safetensors maps a file, and each page that is read then counts as the process's until the file is closed. `trim`
hands those pages back, and they are read again when they are next needed. Other systems than Linux do that by
themselves once memory runs short.
"""

import bisect
import ctypes
import mmap
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from weakref import WeakSet

from torch import Tensor, UntypedStorage

ALLOWANCE = 2**26  # bytes that are not worth handing back

_GLIBC = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "malloc_trim")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# A private mapping of a file in which nothing was written. Dropping a written page would lose it.
_UNWRITTEN = re.compile(
    rb"^(\w+)-(\w+) ...p \w+ \S+ [1-9].*\n(?:[A-Z].*\n)*?Anonymous: +0 kB\n(?:[A-Z].*\n)*?Swap: +0 kB", re.M
)
_storages: WeakSet[UntypedStorage] = WeakSet()
_floor = 0  # the mapped bytes that the last trim left


def register(tensors: Iterable[Tensor]) -> None:
    """Only tensors that nomac itself read are ever trimmed."""
    _storages.update(tensor.untyped_storage() for tensor in tensors)


def is_registered(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _storages


def trim(allowance: int = ALLOWANCE) -> None:
    """Quick, unless over `allowance` bytes were read since the last time."""
    global _floor
    if sys.platform != "linux" or not _storages:
        return
    _floor = min(_floor, resident := _resident())
    if resident - _floor <= allowance:
        return
    libc, alive = ctypes.CDLL(None), sorted(_storages, key=UntypedStorage.data_ptr)
    for match in _UNWRITTEN.finditer(Path("/proc/self/smaps").read_bytes()):
        start, end = (int(address, 16) for address in match.groups())
        first = bisect.bisect_left(alive, start, key=UntypedStorage.data_ptr)
        if first < len(alive) and alive[first].data_ptr() < end:
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    trim_heap()
    _floor = _resident()


def trim_heap() -> None:
    """glibc also sits on freed memory: 200 MB after tokenizing a book."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def keep_heap() -> None:
    """From now on, freed memory stays until a trim. Otherwise the kernel clears new pages for each large tensor."""
    for option, size in ((_M_TRIM_THRESHOLD, 2**28), (_M_MMAP_THRESHOLD, 2**25)) if _GLIBC else ():
        ctypes.CDLL(None).mallopt(option, size)


def trimming(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        yield tensor
        trim()


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[2]) * mmap.PAGESIZE
