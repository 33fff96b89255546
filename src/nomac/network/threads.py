"""One thread count, torch's, for torch and for the Numba kernels."""

import threading

import numba
import torch

_local = threading.local()


def threads() -> int:
    """Call before a parallel kernel. Numba's setting belongs to the calling thread, and is slow to change."""
    wanted = torch.get_num_threads()
    count = min(wanted, numba.config.NUMBA_NUM_THREADS)
    if getattr(_local, "count", None) != count:
        numba.set_num_threads(count)
        _local.count = count
        # Numba's first call resets the OpenMP thread count, which torch reads as its own.
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)
    return count
