"""Calibration text that a causal language model writes itself."""

from typing import Any

import torch
from torch import Tensor

from nomac.errors import NomacError
from nomac.model.paging import Pager
from nomac.progress import track

# Decoding is bound by reading the weights, so wide batches are nearly free; these bound their cache.
_TOKENS_AT_ONCE, _CACHE_BYTES = 16_384, 2**31


def sample_text(model: Any, samples: int, length: int, seed: int, pager: Pager | None = None) -> Tensor:
    """[samples, length] tokens drawn from the model's own distribution, from its start-of-text token."""
    from transformers import GenerationConfig

    pager = pager or Pager(model.device)
    config = model.config.get_text_config()
    special = [getattr(config, key, None) for key in ("bos_token_id", "eos_token_id")]
    start = next((t for t in special if isinstance(t, int) and t < config.vocab_size), 0)
    generator = torch.Generator().manual_seed(seed)
    token_bytes = 2 * getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1) * model.dtype.itemsize
    at_once = min(_TOKENS_AT_ONCE, _CACHE_BYTES // token_bytes)
    sizes = [len(part) for part in torch.arange(samples).split(max(1, at_once // length))]
    ticks = track(range(len(sizes) * length), "Sampling text")

    def draw(tokens: Tensor, scores: Tensor) -> Tensor:
        # One uniform number a row; torch.multinomial would draw one for each word of the vocabulary.
        next(ticks)
        totals = scores.softmax(-1).cumsum_(-1)
        if not totals[:, -1].isfinite().all():
            raise NomacError("The model's output has NaN or infinity, so it cannot sample its own text.")
        luck = torch.rand(len(scores), 1, generator=generator).to(scores.device)
        chosen = torch.searchsorted(totals, luck * totals[:, -1:])
        return scores.scatter_(1, chosen, torch.inf)

    # The model's own settings, such as a repetition penalty or a stop token, would bias or cut the text.
    own, model.generation_config = model.generation_config, GenerationConfig(max_new_tokens=length)
    try:
        with pager.repeating(), pager:
            prompts = (torch.full((size, 1), start, device=pager.device) for size in sizes)
            texts = [model.generate(p, attention_mask=torch.ones_like(p), logits_processor=[draw]) for p in prompts]
    finally:
        model.generation_config = own
    next(ticks, None)
    # Some tokenizers put the start token in front of a prompt and some do not, so half the texts keep it.
    tokens = torch.cat(texts).cpu()
    return torch.where(torch.arange(samples)[:, None] % 2 == 0, tokens[:, 1:], tokens[:, :-1])
