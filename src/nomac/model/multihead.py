"""`nn.MultiheadAttention`, rewritten to call a layer for each of its four projections."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nomac.model.matrix import Unreadable
from nomac.model.stacks import Projection
from nomac.model.views import WeightView


class Attention(nn.Module):
    """It is called as its source was, and is always in eval mode."""

    # TransformerEncoderLayer reads these two, and so keeps off its fused path, which skips the layers.
    in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.kdim, self.vdim = source.embed_dim, source.kdim, source.vdim
        self.num_heads, self.head_dim, self.dropout = source.num_heads, source.head_dim, source.dropout
        self.batch_first, self.add_zero_attn = source.batch_first, source.add_zero_attn
        self.bias_k, self.bias_v = source.bias_k, source.bias_v
        weights: tuple[Tensor, ...] = (source.q_proj_weight, source.k_proj_weight, source.v_proj_weight)
        if source._qkv_same_embed_dim:
            weights = source.in_proj_weight.chunk(3)
        biases = (None,) * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(Projection, weights, biases, strict=True)
        self.out_proj = Projection(source.out_proj.weight, source.out_proj.bias)
        self.eval()

    @property
    def in_proj_weight(self) -> Tensor:
        weights = [self.q_proj.weight, self.k_proj.weight, self.v_proj.weight]
        if any(isinstance(weight, WeightView) for weight in weights):
            shape = (3 * self.embed_dim, self.embed_dim)
            return WeightView.whole(Unreadable(), shape, weights[0].dtype, weights[0].device)
        return torch.cat(weights)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # only a hint that `attn_mask` is causal
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, which must be given too.")
        batched = query.ndim == 3
        queries = self._heads(self.q_proj(query))
        keys, values = self._heads(self.k_proj(key)), self._heads(self.v_proj(value))
        mask = self._mask(attn_mask, key_padding_mask, queries)

        if self.bias_k is not None and self.bias_v is not None:
            keys, values, mask = _with_token(keys, values, mask, self.bias_k, self.bias_v)
        if self.add_zero_attn:
            zeros = keys.new_zeros(self.embed_dim)
            keys, values, mask = _with_token(keys, values, mask, zeros, zeros)

        weights = None
        if need_weights:
            scores = (queries * self.head_dim**-0.5) @ keys.mT
            weights = (scores if mask is None else scores + mask).softmax(-1)
            mixed = weights @ values
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask)

        mixed = mixed.transpose(1, 2).flatten(2)
        if not batched:
            mixed = mixed[0]
        elif not self.batch_first:
            mixed = mixed.transpose(0, 1)
        return self.out_proj(mixed), weights

    def _heads(self, x: Tensor) -> Tensor:
        """From the caller's layout to [batch, heads, tokens, head size]."""
        if x.ndim == 2:
            x = x[None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _mask(self, attention: Tensor | None, padding: Tensor | None, queries: Tensor) -> Tensor | None:
        """Both masks as one term to add to the scores. In a boolean mask, true means that a key is hidden."""
        masks = []
        if attention is not None:
            masks.append(attention.unflatten(0, (-1, self.num_heads)) if attention.ndim == 3 else attention)
        if padding is not None:
            masks.append(padding.reshape(len(queries), 1, 1, -1))
        total = None
        for mask in masks:
            if mask.dtype == torch.bool:
                mask = queries.new_zeros(mask.shape).masked_fill_(mask, -torch.inf)
            total = mask if total is None else total + mask
        return total


def _with_token(
    keys: Tensor, values: Tensor, mask: Tensor | None, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Append one more key and value, which every query may attend to."""
    batch, heads, _, size = keys.shape
    keys = torch.cat([keys, key.view(1, heads, 1, size).expand(batch, -1, -1, -1)], 2)
    values = torch.cat([values, value.view(1, heads, 1, size).expand(batch, -1, -1, -1)], 2)
    return keys, values, None if mask is None else F.pad(mask, (0, 1))
