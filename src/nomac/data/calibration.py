"""The batches that a conversion fits on, and those that it holds back to measure its error."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nomac.data import readers
from nomac.data.batches import Batch, batches_of, even_sample, midpoints, regroup, with_samples
from nomac.data.sampling import sample_text
from nomac.model.paging import Pager
from nomac.model.pretrained import context_length, is_pretrained
from nomac.runtime.trees import output_tensors
from nomac.settings import Settings

Data = Iterable[Any] | str | os.PathLike[str] | None

# With `samples` unset, this many batches are taken from a loader over a whole training set.
MOST_BATCHES = 256
# One sample in so many is held back, from data that has at least half as many.
_HELD_EVERY = 16
_HELD_TOKENS, _HELD_BATCHES = 512, 8
_SAMPLED_TEXTS, _SAMPLED_LENGTH, _SAMPLED_AT_ONCE = 128, 128, 1024


@dataclass
class Calibration:
    batches: list[Batch] = field(default_factory=list)
    held_back: list[Batch] = field(default_factory=list)  # No fit may see these.
    notes: list[str] = field(default_factory=list)


def read(data: Data, model: nn.Module, settings: Settings, labelled: bool) -> Calibration:
    """A file's spare samples are held back at once. Other data waits for `prepare`."""
    if data is None or settings.samples == 0:
        return Calibration()
    if isinstance(data, str | os.PathLike):
        return Calibration(*readers.read_calibration(Path(data), model, settings.samples, settings.seq_len, labelled))
    notes: list[str] = []
    if settings.samples:
        batches = even_sample(data, model, settings.samples + _spare(settings.samples), notes=notes)
    else:
        batches = even_sample(data, model, MOST_BATCHES, lambda batch: 1, notes)
    return Calibration(batches, notes=notes)


def sampled(model: Any, settings: Settings, pager: Pager) -> Calibration:
    """Text that a causal model writes itself."""
    length, count = context_length(model, settings.seq_len, _SAMPLED_LENGTH), settings.samples or _SAMPLED_TEXTS
    spare = min(_spare(count), max(1, _HELD_TOKENS // length))
    text = sample_text(model, count + spare, length, settings.seed, pager)
    batches, held_back = (
        regroup(list(batches_of(part, model)), _SAMPLED_AT_ONCE) for part in text.split([count, spare])
    )
    return Calibration(
        batches, held_back, ["Calibrated on text that the model sampled itself. Pass --data to use your own."]
    )


@torch.no_grad()
def prepare(data: Calibration, model: nn.Module, layers: list[str], samples: int | None, pager: Pager) -> None:
    """Put the batches on the device, hold some samples back, and take out padding that no mask could hide."""
    first = data.batches[0].on(pager)
    divisible = (is_pretrained(model) and first.is_aligned) or _is_divisible(first, model)
    data.batches = [replace(batch.on(pager), divisible=divisible) for batch in data.batches]
    data.held_back = [batch.on(pager) for batch in data.held_back]
    _hold_some_back(data, samples)
    if is_pretrained(model):
        # An expert gets its tokens gathered from all over the batch.
        routes_tokens = any("expert" in name or "_moe." in name for name in layers)
        pieces = []
        for batch in data.batches:
            pieces += _without_padding(batch) if routes_tokens or _confuses_masks(batch) else [batch]
        data.batches = pieces


def _spare(samples: int) -> int:
    return max(1, samples // _HELD_EVERY)


def _is_divisible(batch: Batch, model: nn.Module) -> bool:
    """Whether the first axis counts samples: the last few alone must give what they give in the whole batch.

    It may count time, as in `nn.Transformer`, or the nodes of a graph.
    """
    count = len(batch)
    tail = slice(count - max(1, count // 4), None)
    try:
        whole, part = (output_tensors(each.run(model))[0] for each in (batch, batch.take(tail)))
        rows = whole.unflatten(0, (count, -1))[tail].flatten(0, 1).float()
        rounding = 8 * torch.finfo(whole.dtype).eps
        return rows.shape == part.shape and bool((rows - part).norm() <= max(1e-3, rounding) * rows.norm())
    except Exception:  # Whatever fails on a part of the batch, the batch is then kept whole.
        return False


def _hold_some_back(data: Calibration, samples: int | None) -> None:
    """Take a few evenly spaced samples out of the batches, unless some are held already, and keep to `samples`."""
    total = sum(map(len, data.batches))
    has_spares = samples is not None and total > samples
    # A user who asks for exactly as many samples as there are gets them all.
    can_spare = has_spares or (2 * total >= _HELD_EVERY and samples != total)
    if can_spare and not data.held_back:
        count = min(_spare(total), _most_held(data.batches[0]))
        if samples is not None and has_spares:
            count = min(count, total - samples)
        data.batches, data.held_back = _without_some(data.batches, count)
    if samples is not None:
        data.batches = with_samples(data.batches, samples, lambda batch: batch.divisible)


def _most_held(batch: Batch) -> int:
    """Measuring should cost about one small batch."""
    tokens = batch.kwargs.get("input_ids")
    if isinstance(tokens, Tensor):
        return max(1, _HELD_TOKENS // tokens.shape[-1])
    return max(len(batch), _HELD_BATCHES)


def _without_some(batches: list[Batch], count: int) -> tuple[list[Batch], list[Batch]]:
    if not batches[0].divisible:
        count = min(_HELD_BATCHES, _spare(len(batches)), count) if 2 * len(batches) >= _HELD_EVERY else 0
    kept, held = list(batches), []
    places = midpoints(len(batches), min(count, len(batches), _HELD_BATCHES))
    for index in reversed(places):
        batch, share = batches[index], count // len(places)
        if batch.divisible and len(batch) > share:
            kept[index] = batch.take(slice(-share))
            held.append(batch.take(slice(-share, None)))
        else:
            held.append(kept.pop(index))
    return kept, regroup(held, _HELD_TOKENS)


def _without_padding(batch: Batch) -> list[Batch]:
    """A divisible batch as batches of samples of equal length, for layers whose inputs no mask lines up with."""
    source, target = batch.source_mask, batch.target_mask
    masks = [mask for mask in (source, target) if mask is not None]
    if not batch.divisible or batch.args or all(mask.all() for mask in masks):
        return [batch]

    patterns, groups = torch.cat(masks, 1).cpu().unique(dim=0, return_inverse=True)
    pieces = []
    for group in range(len(patterns)):
        piece = batch.take((groups == group).nonzero()[:, 0])
        kwargs = {}
        for key, value in piece.kwargs.items():
            mask = piece.target_mask if key == "labels" or key.startswith("decoder_") else piece.source_mask
            kwargs[key] = _real_tokens(value, mask)
        labels = kwargs["labels"] if "labels" in kwargs else _real_tokens(piece.labels, piece.source_mask)
        pieces.append(replace(piece, kwargs=kwargs, labels=labels))
    return pieces


def _real_tokens(value: Any, mask: Tensor | None) -> Any:
    if mask is None or not isinstance(value, Tensor) or value.shape[:2] != mask.shape:
        return value
    return value[:, mask[0]]


def _confuses_masks(batch: Batch) -> bool:
    """Where a source and its target are equally long, a layer's input could be either's."""
    source, target = batch.source_mask, batch.target_mask
    return source is not None and target is not None and source.shape == target.shape
