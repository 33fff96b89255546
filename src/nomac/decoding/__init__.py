"""Quick generation. A small model spends most of each token in Python, which torch.compile removes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nomac.decoding.fusion import FuseLayers
from nomac.errors import NomacError
from nomac.model.pretrained import is_causal
from nomac.runtime.threads import parallel

_ATTENTION = "nomac_sdpa"  # transformers gives a name with "sdpa" in it the checks of that implementation
_INDUCTOR = {"size_asserts": False, "alignment_asserts": False, "pre_grad_custom_pass": FuseLayers()}


def compile_decoding(model: Any) -> None:
    """From now on, `model.generate` uses a static cache and runs each step after the prompt as compiled code."""
    from transformers import AttentionInterface, AttentionMaskInterface

    if not (is_causal(model) and model._can_compile_fullgraph):
        raise NomacError(f"transformers cannot compile the decoding of a {type(model).__name__}.")
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_ATTENTION, functools.partial(_attend, AttentionInterface()["sdpa"]))
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        model.config._attn_implementation = _ATTENTION
    model.generation_config.update(cache_implementation="static", disable_compile=True)
    # A deep copy of a partial calls the copy of the model.
    forward = functools.partial(_forward, model, torch.compile(_plain, options=_INDUCTOR))  # type: ignore[arg-type]
    model.forward = functools.update_wrapper(forward, model.forward)


def _forward(model: Any, compiled: Callable, /, *args: Any, **kwargs: Any) -> Any:
    tokens = kwargs.get("input_ids")
    decoding = kwargs.get("use_cache") and tokens is not None and tokens.shape[1] == 1
    if not decoding:
        return _plain(model, *args, **kwargs)
    with parallel():  # Compiled code calls the kernels directly.
        return compiled(model, *args, **kwargs)


def _plain(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(model).forward(model, *args, **kwargs)


def _attend(
    sdpa: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Any:
    """For one query, as sums that the compiler fuses. torch's CPU kernel takes 100 us a call to set itself up."""
    batch, heads, length, size = query.shape
    plain = mask is not None and mask.dtype == torch.bool and mask.shape[1] == 1
    plain &= options.get("position_bias") is None and options.get("softcap") is None
    if not (plain and length == 1 and query.is_cpu and torch.compiler.is_compiling()):
        return sdpa(module, query, key, value, mask, **options)
    assert mask is not None
    # as_strided makes the compiler store the query. Otherwise it works out the rotation again for each key.
    query32 = query.float().reshape(batch, key.shape[1], -1, 1, size).contiguous()
    scores = (query32.as_strided(query32.shape, query32.stride()) * key.float()[:, :, None]).sum(-1)
    scores = (scores * (options.get("scaling") or size**-0.5)).masked_fill(~mask, -torch.inf)
    odds = (scores - scores.amax(-1, keepdim=True)).exp()
    mixed = (odds[..., None] * value.float()[:, :, None]).sum(-2) / odds.sum(-1, keepdim=True)
    return mixed.view(batch, 1, heads, -1).to(query.dtype), None
