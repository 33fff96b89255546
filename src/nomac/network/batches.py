"""Users' batches in one form."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nomac.errors import NomacError
from nomac.network.matmul import QuickProducts
from nomac.network.paging import Pager


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model, and the right answers if they are known."""

    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Tensor | None = None
    opening: bool = False  # made by `Job.with_openings`, and not the user's
    pager: Pager | None = None

    def __len__(self) -> int:
        first = self.tensors[0]
        return len(first) if first.ndim > 1 or not first.numel() else 1

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def run(self, model: nn.Module) -> Any:
        with self.pager or QuickProducts():
            return model(*self.args, **self.kwargs)

    def on(self, pager: Pager) -> Batch:
        """On the pager's device, to run the models that it has adopted."""
        return replace(self._changed(lambda tensor: tensor.to(pager.device)), pager=pager)

    def take(self, samples: slice) -> Batch:
        """Some of the samples, for a batch whose tensors count them along their first axis."""
        count = len(self)
        return self._changed(lambda tensor: tensor[samples] if tensor.shape[:1] == (count,) else tensor)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> Batch:
        args, kwargs, labels = tree_map_only(Tensor, change, (self.args, self.kwargs, self.labels))
        return replace(self, args=args, kwargs=kwargs, labels=labels)

    def brief(self) -> Batch:
        """A cheap batch that takes the same path through the model."""
        text = {key: value for key, value in self.kwargs.items() if isinstance(value, Tensor)}
        if self.args or not set(text) <= {"input_ids", "attention_mask", "token_type_ids"}:
            return self
        if any(value.ndim != 2 for value in text.values()):
            return self
        short = {key: value[:1, :16] for key, value in text.items()}
        if "attention_mask" in short:
            short["attention_mask"] = torch.ones_like(short["attention_mask"])
        return Batch(kwargs=self.kwargs | short, pager=self.pager)

    def unpadded(self, shape: tuple[int, ...]) -> Tensor | None:
        """Which positions of a [*shape, features] tensor are real, flattened. None if all are."""
        for key in ("decoder_attention_mask", "attention_mask"):
            mask = self.kwargs.get(key)
            if isinstance(mask, Tensor) and mask.ndim == 2 and shape in (mask.shape, (mask.numel(),)):
                return None if mask.all() else mask.flatten().bool()
        return None


@dataclass(frozen=True)
class Counted:
    """Items that are made as they are read, with their number known ahead for a progress bar."""

    items: Iterator[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return self.items

    def __len__(self) -> int:
        return self.count


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def batches_of(data: Iterable[Any], model: nn.Module, samples: int | None = None) -> Iterator[Batch]:
    """Read each item once, as a tensor, a tuple of arguments or a dict of keywords. Stop after `samples`."""
    if isinstance(data, Tensor | Mapping):
        data = [data]
    if not isinstance(data, Iterable):
        raise NomacError(f"Data must be a path or an iterable of batches, not {type(data).__name__}.")
    count = 0
    for item in data:
        batch = item if isinstance(item, Batch) else _as_batch(item, model)
        if samples is not None and count + len(batch) > samples:
            batch = batch.take(slice(samples - count))
        if len(batch):
            count += len(batch)
            yield batch
        if count == samples:
            return
    if not count:
        raise NomacError("The data is empty.")


def _as_batch(item: Any, model: nn.Module) -> Batch:
    item = tree_map_only(Tensor, lambda t: t.detach().cpu(), dict(item) if isinstance(item, Mapping) else item)
    if not tensors_in(item):
        raise NomacError(
            f"A batch must be a tensor, a tuple of arguments or a dict of keywords, not {type(item).__name__} "
            "with no tensor in it."
        )
    config = getattr(model, "config", None)
    if isinstance(item, dict):
        batch = Batch(kwargs=item, labels=item.get("labels"))
        # An encoder-decoder model makes its decoder's input from the labels. Others would only add a loss.
        if not getattr(config, "is_encoder_decoder", False):
            item.pop("labels", None)
    elif isinstance(item, Tensor) and (keyword := getattr(model, "main_input_name", None)):
        batch = Batch(kwargs={keyword: item})
    else:
        batch = Batch(args=(item,) if isinstance(item, Tensor) else tuple(item))

    signature = inspect.signature(model.forward)
    try:
        signature.bind(*batch.args, **batch.kwargs)
    except TypeError as error:
        raise NomacError(
            f"The model cannot be called with this batch: {error}. A tuple holds the model's arguments "
            "only, so leave labels out of it."
        ) from None
    if config is not None and "use_cache" in signature.parameters:
        return replace(batch, kwargs=batch.kwargs | {"use_cache": False})
    return batch


def regroup(batches: list[Batch], tokens: int) -> list[Batch]:
    """Cut batches of text into pieces of about `tokens` positions, and leave others whole."""
    pieces = []
    for batch in batches:
        ids = batch.kwargs.get("input_ids")
        size = max(1, tokens // ids.shape[-1]) if isinstance(ids, torch.Tensor) else len(batch)
        pieces += [batch.take(slice(start, start + size)) for start in range(0, len(batch), size)]
    return pieces


def spread(batches: list[Batch], positions: int) -> list[Batch]:
    """Evenly spaced batches with about so many tokens in all. A sample that is not text counts as 128 tokens."""
    total = sum(b.kwargs["input_ids"].numel() if "input_ids" in b.kwargs else 128 * len(b) for b in batches)
    count = min(len(batches), max(1, round(len(batches) * positions / total)))
    return [batches[index] for index in _midpoints(len(batches), count)]


def hold_back(batches: list[Batch], most: int = 4) -> tuple[list[Batch], list[Batch]]:
    """Batches to fit on, and up to `most` evenly spaced ones to check the fit on. A lone sample serves both."""
    if len(batches) == 1:
        split = max(1, len(batches[0]) * 3 // 4)
        held = batches[0].take(slice(split, None)) if split < len(batches[0]) else batches[0]
        return [batches[0].take(slice(split))], [held]
    count = min(most, max(1, len(batches) // 6))
    chosen = _midpoints(len(batches), count)
    return [batch for index, batch in enumerate(batches) if index not in chosen], [batches[i] for i in chosen]


def _midpoints(length: int, count: int) -> list[int]:
    """The middle index of each of `count` equal parts."""
    return [(2 * part + 1) * length // (2 * count) for part in range(count)]
