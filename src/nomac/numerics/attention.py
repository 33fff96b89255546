"""Causal attention by bf16 products, for statistics. torch's CPU kernel runs bf16 no faster than fp32."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nomac.numerics.matmul import ROUGH

_QUERIES = 128  # at once


class RoughAttention(TorchFunctionMode):
    """Scores are rounded to bf16, as they are in transformers' eager attention."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # as in `QuickProducts`
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3 and kwargs.get("is_causal"):
            query, key, value = args
            quick = query.is_cpu and query.dtype == ROUGH == torch.bfloat16
            if quick and query.ndim == 4 and query.shape[2] == key.shape[2] > _QUERIES and not kwargs.get("dropout_p"):
                return _attend(query * (kwargs.get("scale") or query.shape[3] ** -0.5), key, value)
        return func(*args, **kwargs)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[batch, heads, tokens, size]. Heads that share their keys are stacked into one product."""
    batch, heads, length, size = query.shape
    out = query.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2)
    future = query.new_full((_QUERIES, _QUERIES), -torch.inf).triu_(1)
    for start in range(0, length, _QUERIES):
        end = min(length, start + _QUERIES)
        scores = query[:, :, start:end].reshape(batch, key.shape[1], -1, size) @ key[:, :, :end].contiguous().mT
        scores.view(batch, heads, -1, end)[..., start:] += future[: end - start, : end - start]
        out[:, :, start:end] = (scores.softmax(-1) @ value[:, :, :end].contiguous()).view(batch, heads, end - start, -1)
    return out
