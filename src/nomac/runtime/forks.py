"""Lets a forked process use threads, as a DataLoader's worker or a pool's may.

GNU OpenMP keeps its threads between tasks, and a fork copies none of them. The child would wait for them forever, in
torch's operations as in our kernels. Numba foresees that, and kills the child instead. So those threads are stopped
before a fork, and each process starts its own when it next needs them.
"""

import os
import sys

_NUMBA_POOL = "numba.np.ufunc.omppool"
_OMP_PAUSE_SOFT = 1  # Settings such as the number of threads are kept.


def prepare() -> None:
    """The OpenMP runtimes of other systems cope with a fork by themselves."""
    if sys.platform == "linux":
        os.register_at_fork(before=_stop_threads, after_in_child=_tell_numba)


def _stop_threads() -> None:
    # torch brings its own copy of the runtime, and Numba's pool may use the system's.
    for name in ("torch._C", _NUMBA_POOL):
        if name in sys.modules:
            import ctypes

            library = ctypes.CDLL(sys.modules[name].__file__)
            if hasattr(library, "omp_pause_resource_all"):
                library.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _tell_numba() -> None:
    """Launching no threads changes only which process the pool takes for its owner."""
    if _NUMBA_POOL in sys.modules:
        import ctypes

        launch_threads = ctypes.CFUNCTYPE(None, ctypes.c_int)(sys.modules[_NUMBA_POOL].launch_threads)
        launch_threads(0)
