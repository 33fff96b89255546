"""Modules that keep their matrices in bare parameters, rewritten to call a Linear for each.

Each new Linear's weight is a view of the parameter that it came from, so nothing is copied.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Projection(nn.Linear):
    """A matrix that the source model did not hold as a layer."""


def _linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = Projection(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), weight.requires_grad)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach(), bias.requires_grad)
    return layer.eval()


class Attention(nn.Module):
    """`nn.MultiheadAttention` in eval mode, with its four projections as layers."""

    # TransformerEncoderLayer reads these two, and so keeps off its fused path, which skips the layers.
    in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = source.embed_dim, source.num_heads
        self.batch_first, self.add_zero_attn = source.batch_first, source.add_zero_attn
        self.bias_k, self.bias_v = source.bias_k, source.bias_v
        weights: tuple[Tensor, ...] = (source.q_proj_weight, source.k_proj_weight, source.v_proj_weight)
        if source._qkv_same_embed_dim:
            weights = source.in_proj_weight.chunk(3)
        biases = (None,) * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(_linear, weights, biases, strict=True)
        self.out_proj = _linear(source.out_proj.weight, source.out_proj.bias)
        self.eval()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        swap = self.batch_first and query.ndim == 3
        if swap:
            q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        # Identity projections leave torch to handle every form of mask, exactly as it did before.
        same = torch.eye(self.embed_dim, dtype=q.dtype, device=q.device)
        mixed, weights = F.multi_head_attention_forward(
            *(q, k, v, self.embed_dim, self.num_heads, None, None, self.bias_k, self.bias_v),
            *(self.add_zero_attn, 0.0, same, None, False, key_padding_mask, need_weights, attn_mask),
            use_separate_proj_weight=True,
            q_proj_weight=same,
            k_proj_weight=same,
            v_proj_weight=same,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return self.out_proj(mixed.transpose(0, 1) if swap else mixed), weights


@dataclass(frozen=True)
class _ExpertWeight:
    """Turns `F.linear(x, stack[i])` and `x @ stack[i]` into a call of expert i's layer."""

    layer: nn.Module

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func not in (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__) or kwargs:
            return NotImplemented
        x, weight, *bias = args
        return weight.layer(x) if not bias or bias[0] is None else weight.layer(x) + bias[0]


class ExpertStack(nn.Module):
    """Takes the place of a mixture of experts' [experts, outputs, inputs] parameter."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        for index, weight in enumerate(weights):
            self.add_module(str(index), _linear(weight))
        self.eval()

    def __getitem__(self, index: int | Tensor) -> _ExpertWeight:
        return _ExpertWeight(self.get_submodule(str(int(index))))


def adapt(module: nn.Module) -> nn.Module:
    """The module itself, changed in place if need be, or the one to put in its place."""
    if type(module) is nn.MultiheadAttention:
        return Attention(module)
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
    # transformers' experts interface sets this attribute. Its eager form indexes one expert at a time.
    if isinstance(transposed := getattr(module, "is_transposed", None), bool):
        for name, weights in list(module.named_parameters(recurse=False)):
            if weights.ndim == 3:
                delattr(module, name)
                module.add_module(name, ExpertStack(weights.mT if transposed else weights))
        config: Any = module.config
        config._experts_implementation = "eager"
    return module
