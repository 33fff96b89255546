"""`panels.run` as a torch operator that enters no Python, registered through libtorch's stable C interface.

`nomac::packed` runs `count` layers on one input, from record `first` of `plans`. It checks nothing, and its
caller must be within `threads.parallel`.
"""

import ctypes
from pathlib import Path

import llvmlite.binding
import numba
import numpy as np
import torch
from numpy.typing import NDArray

from nomac.runtime.jit import callback
from nomac.runtime.threads import threads
from nomac.shift.kernels.panels import RECORD, pointer, run

_LIBRARY = str(min((Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")))
llvmlite.binding.load_library_permanently(_LIBRARY)
_data = numba.types.ExternalFunction("aoti_torch_get_data_ptr", numba.int32(numba.int64, numba.types.voidptr))
_release = numba.types.ExternalFunction("aoti_torch_delete_tensor_object", numba.int32(numba.int64))
threads()  # Cached code cannot be loaded before Numba's threads are.


@callback("void(CPointer(int64), uint64, uint64)")
def _boxed(stack: NDArray[np.int64], arguments: int, results: int) -> None:
    """The stack holds the operator's arguments. Its tensors are handles, which we must release."""
    addresses = np.empty(3, np.int64)
    for k in range(3):
        _data(stack[k], addresses[k:].ctypes)
    (x_at, out_at, plans_at), (first, count, tokens, size, parts) = addresses, numba.carray(stack, 8)[3:]
    plans = numba.carray(pointer(plans_at), first + count, RECORD)[first:]
    run(plans, x_at, out_at, np.int64(1), tokens, size == 2, parts)
    for k in range(3):
        _release(stack[k])


_OPERATORS = torch.library.Library("nomac", "FRAGMENT")
_OPERATORS.define(
    "packed(Tensor x, Tensor(a!) out, Tensor plans, int first, int count, SymInt tokens, int size, int parts) -> ()"
)
torch.library.register_fake("nomac::packed", lambda *arguments: None, lib=_OPERATORS)
_torch, _kernels = ctypes.CDLL(_LIBRARY), ctypes.c_void_p()
_torch.aoti_torch_library_init_impl(b"nomac", b"CPU", b"operator.py", 0, ctypes.byref(_kernels))
_torch.aoti_torch_library_impl(_kernels, b"packed", _boxed.ctypes)
