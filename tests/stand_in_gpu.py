"""A device that takes a GPU's place where there is none.

Its tensors keep their numbers on the CPU, but it is as strict as CUDA: an operation that mixes devices fails, and so
does `.numpy()`. Triton's kernels run in its interpreter. It counts the bytes of its living tensors.
"""

import os
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "standin"
aten = torch.ops.aten
# CUDA lets these take CPU tensors: all of a copy's, and the indices of the others.
_COPIES = (aten.copy_, aten._to_copy)
_INDEXED = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Module(backend_registration._DummyBackendModule):
    def __init__(self):
        self.free, self.used, self.peak, self.storages = 2**40, 0, 0, weakref.WeakSet()

    def mem_get_info(self, device):
        return self.free, self.free

    def synchronize(self, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def memory_allocated(self):
        return self.used

    def max_memory_allocated(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = self.used

    def count(self, storage):
        if storage not in self.storages:
            self.storages.add(storage)
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self.release, storage.nbytes())

    def release(self, size):
        self.used -= size


module = Module()


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        with torch.inference_mode(False):
            self = cls._make_wrapper_subclass(cls, inner.shape, **layout, dtype=inner.dtype, device=f"{NAME}:0")
        self.inner = inner
        module.count(inner.untyped_storage())
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        """As on a GPU, the tensor lets go of its earlier memory."""
        torch.Tensor.data.__set__(self, other)
        self.inner = other.inner

    def tolist(self):
        return self.inner.tolist()

    def __repr__(self):
        return f"OnDevice({self.inner!r})"


def dispatch(func, args, kwargs):
    if func.overloadpacket is aten.to:  # In inference mode it arrives whole.
        with Factories():
            return func.decompose(*args, **kwargs)
    checked = (args[0], args[2:]) if func.overloadpacket in _INDEXED else (args, kwargs)
    tensors = [leaf for leaf in tree_leaves(checked) if isinstance(leaf, torch.Tensor)]
    touches = any(isinstance(leaf, OnDevice) for leaf in tree_leaves((args, kwargs)))
    target = kwargs.get("device")
    if not touches and (target is None or target.type != NAME):
        return func(*args, **kwargs)
    strangers = [t for t in tensors if not isinstance(t, OnDevice)]
    written = func._schema.is_mutable and any(t is args[0] for t in strangers)
    if touches and func.overloadpacket not in _COPIES and (written or any(t.ndim for t in strangers)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a generator of the device in {func}")

    given = {id(getattr(t, "inner", t)): t for t in tensors}
    args, kwargs = tree_map_only(OnDevice, lambda t: t.inner, (args, kwargs))
    result = func(*args, **kwargs | ({"device": torch.device("cpu")} if target else {}))
    if target is not None and target.type == "cpu":
        return result
    return tree_map_only(torch.Tensor, lambda t: given[id(t)] if id(t) in given else OnDevice(t), result)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def install():
    """Once in a process, before Triton is imported. Returns the device."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    from nomac.runtime import device

    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    # torch.tensor(..., device=) copies with all modes switched off.
    module.library = library = torch.library.Library("aten", "IMPL")
    library.impl(
        "empty_strided",
        lambda size, stride, dtype=None, **_: OnDevice(torch.empty_strided(size, stride, dtype=dtype)),
        "PrivateUse1",
    )
    library.impl("_copy_from", lambda source, target, _=False: (target.inner.copy_(source), target)[1], "PrivateUse1")
    run = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        assert all(isinstance(t, OnDevice) for t in args if isinstance(t, torch.Tensor)), "a kernel got a CPU tensor"
        with torch.utils._python_dispatch._disable_current_modes():
            return run(executor, *tree_map(lambda t: getattr(t, "inner", t), args), **kwargs)

    interpreter.GridExecutor.__call__ = launch
    # The interpreter copies each argument to the host and back, and a reference cycle then keeps the storages alive
    # until Python next collects garbage. A GPU's launch keeps nothing, and these tensors are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None
    device.GPU = NAME
    Factories().__enter__()
    return torch.device(NAME, 0)
