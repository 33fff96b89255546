"""Float matrix products by the quickest route that torch has for the processor."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nomac.runtime.defaults import usual_defaults

# torch sends fp32 to MKL, which on AMD processors has under half the speed of oneDNN.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")
# Below this many multiply-adds, setting oneDNN up costs more than it saves.
_WORTH_ONEDNN = 1 << 22

# For terms that need only two or three digits. Emulated bf16 is slower than fp32.
ROUGH = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x W^T, outside autograd."""
    if x.is_cpu and x.dtype in (torch.float16, torch.bfloat16) and x.dtype != ROUGH:
        return product(x.float(), weight.float()).to(x.dtype)  # Emulated, these are up to a hundred times slower.
    if _ONEDNN and x.dtype == torch.float32 and x.is_cpu and x.numel() * len(weight) >= _WORTH_ONEDNN:
        # oneDNN has fast code only for dense weights, as they are or transposed.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.detach(), dense.detach(), None, "none", [], "")
    return F.linear(x.detach(), weight.detach())


class _Product(torch.autograd.Function):
    """`product`, with a gradient for x alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        with usual_defaults():  # The model may have turned autocast on.
            return product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient.contiguous(), ctx.weight.T), None


class QuickProducts(TorchFunctionMode):
    """Within this context, the linear layers of a model whose weights are not being trained use `product`."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        unusual = any(kind not in (Tensor, torch.nn.Parameter) for kind in types)
        if unusual and torch._C._is_torch_function_enabled():
            return NotImplemented  # So a weight's stand-in calls its layer with this context still in force.
        if unusual or kwargs or not (func is F.linear or func is torch.addmm):
            return func(*args, **(kwargs or {}))
        if func is F.linear:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        else:
            bias, x, weight = args[0], args[1], args[2].T
        plain = isinstance(weight, Tensor) and weight.ndim == 2 and x.ndim >= 2 and x.is_cpu
        if not plain or x.dtype != weight.dtype or x.shape[-1] != weight.shape[1]:
            return func(*args)
        if x.dtype == ROUGH != torch.float32 or (weight.requires_grad and torch.is_grad_enabled()):
            return func(*args)
        y = _Product.apply(x, weight)
        return y if bias is None else y + bias if y.requires_grad else y.add_(bias)
