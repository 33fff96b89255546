"""One thread count, torch's, for torch and for the Numba kernels."""

import threading

import numba
import torch

_local = threading.local()


def threads() -> int:
    """Call before a parallel kernel. Numba's setting belongs to the calling thread, and is slow to change."""
    count = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_local, "count", None) != count:
        numba.set_num_threads(count)
        _local.count = count
    return count
