"""One thread count, torch's, for torch and for the Numba kernels."""

import os
import threading
from contextlib import nullcontext

import numba
import torch
from numba.np.ufunc import parallel as numba_parallel

# Numba would start its threads under a lock from `multiprocessing`, which it forgoes where processes are spawned.
# Making that lock fixes the program's start method, and launches a process that warns of a leak if we are killed.
numba_parallel._backend_init_process_lock = nullcontext()

_local = threading.local()
_workqueue = threading.RLock()
if hasattr(os, "register_at_fork"):
    # Otherwise a child could inherit the lock from a thread that it does not have.
    os.register_at_fork(
        before=_workqueue.acquire, after_in_parent=_workqueue.release, after_in_child=_workqueue.release
    )


class parallel:
    """The context in which to call a threaded kernel. It gives the number of threads.

    Without OpenMP or TBB, Numba falls back on its `workqueue` layer. That aborts the process if two threads use it at
    once, so there they take turns.
    """

    def __enter__(self) -> int:
        count = threads()
        if _local.takes_turns:
            _workqueue.acquire()
        return count

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if _local.takes_turns:
            _workqueue.release()


def threads() -> int:
    """Give Numba torch's count, and return it. Numba's setting belongs to the calling thread, and is slow to change."""
    wanted = torch.get_num_threads()
    count = min(wanted, numba.config.NUMBA_NUM_THREADS)
    if getattr(_local, "count", None) != count:
        numba.set_num_threads(count)
        _local.count = count
        _local.takes_turns = numba.threading_layer() == "workqueue"
        # Numba's first call resets the OpenMP thread count, which torch reads as its own.
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)
    return count
