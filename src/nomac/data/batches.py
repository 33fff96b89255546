"""Users' batches in one form."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset

from nomac.errors import NomacError
from nomac.model.paging import Pager
from nomac.numerics.matmul import QuickProducts
from nomac.runtime.defaults import callers_dtype, uncompiled
from nomac.runtime.trees import tensors_in

# An iterable with no length may never end, so a sample is drawn from this many of its batches.
LONGEST_STREAM = 4096
_BRIEF_TOKENS = 16


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model, and the right answers if they are known."""

    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Any = None  # a tensor, if they are numbers
    opening: bool = False  # made by `Job.with_openings`, and not the user's
    pager: Pager | None = None
    divisible: bool = True  # whether the first axis counts samples, so that `take` may cut it

    def __len__(self) -> int:
        first = self.tensors[0]
        return len(first) if first.ndim > 1 or not first.numel() else 1

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def is_aligned(self) -> bool:
        """Whether all its tensors have the same first axis."""
        return all(tensor.shape[:1] == (len(self),) for tensor in self.tensors if tensor.ndim)

    def run(self, model: Callable) -> Any:
        """The model gets copies, as it may change its inputs in place."""
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (self.args, self.kwargs))
        with callers_dtype(), uncompiled(), self.pager or QuickProducts():
            return model(*args, **kwargs)

    def on(self, pager: Pager) -> Batch:
        """On the pager's device, to run the models that it has adopted."""
        return replace(self._changed(lambda tensor: tensor.to(pager.device)), pager=pager)

    def take(self, samples: slice | Tensor) -> Batch:
        """Some of the samples of a divisible batch."""
        count = len(self)
        return self._changed(lambda tensor: tensor[samples] if tensor.shape[:1] == (count,) else tensor)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> Batch:
        args, kwargs, labels = tree_map_only(Tensor, change, (self.args, self.kwargs, self.labels))
        return replace(self, args=args, kwargs=kwargs, labels=labels)

    def brief(self, causal: bool) -> Batch:
        """A cheap batch that takes the same path through the model: one sample, and for a causal model its start."""
        one = self.take(slice(1)) if self.divisible else self
        text = {key: value for key, value in one.kwargs.items() if isinstance(value, Tensor)}
        plain = not one.args and set(text) <= {"input_ids", "attention_mask", "token_type_ids"}
        if not (causal and plain and all(value.ndim == 2 for value in text.values())):
            return one
        short = {key: value[:, :_BRIEF_TOKENS] for key, value in text.items()}
        if "attention_mask" in short:
            short["attention_mask"] = torch.ones_like(short["attention_mask"])
        return replace(one, kwargs=one.kwargs | short, labels=None)

    @property
    def source_mask(self) -> Tensor | None:
        """Which tokens of the input are real, as [samples, tokens]."""
        mask = self.kwargs.get("attention_mask")
        return mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None

    @property
    def target_mask(self) -> Tensor | None:
        """The same for the decoder of an encoder-decoder model. None for any other model."""
        mask, labels = self.kwargs.get("decoder_attention_mask"), self.kwargs.get("labels")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return mask.bool()
        if isinstance(labels, Tensor) and labels.ndim == 2:
            return (labels != -100).flip(1).cumsum(1).flip(1) > 0  # What follows the last label is padding.
        for key in ("decoder_input_ids", "decoder_inputs_embeds"):
            if isinstance(target := self.kwargs.get(key), Tensor):
                return torch.ones(target.shape[:2], dtype=torch.bool, device=target.device)
        return None

    def unpadded(self, shape: tuple[int, ...]) -> Tensor | None:
        """Which positions of a [*shape, features] tensor are real, flattened. None if all are.

        Where a source and its target are equally long, the tensor is taken to be the decoder's, as an output is.
        """
        for mask in (self.target_mask, self.source_mask):
            if mask is not None and shape in (mask.shape, (mask.numel(),)):
                return None if mask.all() else mask.flatten()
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


def batches_of(data: Iterable[Any], model: nn.Module, samples: int | None = None) -> Iterator[Batch]:
    """Read each item once, as a tensor, a tuple of arguments or a dict of keywords.

    With `samples`, give only so many, from batches that are spread evenly over all the data.
    """
    if samples is None:
        return _all_batches(data, model)
    return iter(with_samples(even_sample(data, model, samples), samples, lambda batch: batch.is_aligned))


def _all_batches(data: Iterable[Any], model: nn.Module) -> Iterator[Batch]:
    if isinstance(data, Tensor | Mapping):
        data = [data]
    if not isinstance(data, Iterable):
        raise NomacError(f"Data must be a path or an iterable of batches, not {type(data).__name__}.")
    empty = True
    for item in data:
        batch = item if isinstance(item, Batch) else _as_batch(item, model, copy=not isinstance(data, list | tuple))
        if len(batch):
            empty = False
            yield batch
    if empty:
        raise NomacError("The data is empty.")


def even_sample(
    data: Iterable[Any],
    model: nn.Module,
    wanted: int,
    size: Callable[[Batch], int] = len,
    notes: list[str] | None = None,
) -> list[Batch]:
    """The fewest evenly spaced batches whose sizes add up to `wanted`, or all of them.

    Data is often sorted, so its start is no fair sample. At most about twice the result is held at once.
    """
    batches = _all_batches(_thinned_loader(data, wanted), model)
    kept: list[Batch] = []
    stride = 1
    for index, batch in enumerate(batches if _has_length(data) else islice(batches, LONGEST_STREAM)):
        if index % stride == 0:
            kept.append(batch)
            if len(kept) % 2 == 0 and sum(map(size, kept[::2])) > wanted:
                kept, stride = kept[::2], 2 * stride
    if notes is not None and next(batches, None) is not None:
        notes.append(f"The data has no length, so it was sampled from its first {LONGEST_STREAM} batches only.")

    total = sum(map(size, kept))
    for count in range(max(1, len(kept) * wanted // total), len(kept)):
        chosen = [kept[index * len(kept) // count] for index in range(count)]
        if sum(map(size, chosen)) >= wanted:
            return chosen
    return kept


def with_samples(batches: list[Batch], samples: int, can_cut: Callable[[Batch], bool]) -> list[Batch]:
    """The first so many samples. A batch that cannot be cut is kept whole."""
    kept = []
    for batch in batches:
        if samples > 0:
            kept.append(batch.take(slice(samples)) if len(batch) > samples and can_cut(batch) else batch)
            samples -= len(batch)
    return kept


def _has_length(data: Any) -> bool:
    return _has_length(data.dataset) if isinstance(data, DataLoader) else isinstance(data, Sized)


def _thinned_loader(data: Any, batches: int) -> Any:
    """A loader over a whole training set need not load the batches that will be passed over."""
    if type(data) is not DataLoader or isinstance(data.dataset, IterableDataset) or data.batch_sampler is None:
        return data
    indices = list(data.batch_sampler)
    count = min(batches, len(indices))
    return DataLoader(
        data.dataset,
        batch_sampler=[indices[index * len(indices) // count] for index in range(count)],
        num_workers=data.num_workers,
        collate_fn=data.collate_fn,
        worker_init_fn=data.worker_init_fn,
        multiprocessing_context=data.multiprocessing_context,
    )


def _as_batch(item: Any, model: nn.Module, copy: bool) -> Batch:
    """`copy` is for a generator, which may fill the same tensor again."""
    item = dict(item) if isinstance(item, Mapping) else item
    item = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=copy), item)
    if not tensors_in(item):
        raise NomacError(
            f"A batch must be a tensor, a tuple of arguments or a dict of keywords, not {type(item).__name__} "
            "with no tensor in it."
        )
    config = getattr(model, "config", None)
    if isinstance(item, dict):
        if "labels" in item:
            item["labels"] = _as_labels(item["labels"])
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


def _as_labels(labels: Any) -> Any:
    """Numbers in a list or an array become a tensor. Anything else, such as a detector's boxes, stays as it is."""
    if isinstance(labels, list | tuple | np.ndarray):
        try:
            return torch.tensor(np.asarray(labels))
        except TypeError, ValueError:
            return labels
    return labels


def regroup(batches: list[Batch], tokens: int) -> list[Batch]:
    """Cut batches of text into pieces of about `tokens` positions, and leave others whole."""
    pieces = []
    for batch in batches:
        ids = batch.kwargs.get("input_ids")
        if not (isinstance(ids, Tensor) and batch.divisible):
            pieces.append(batch)
            continue
        size = max(1, tokens // ids.shape[-1])
        pieces += [batch.take(slice(start, start + size)) for start in range(0, len(batch), size)]
    return pieces


def spread(batches: list[Batch], positions: int) -> list[Batch]:
    """Evenly spaced batches with about so many tokens in all. A sample that is not text counts as 128 tokens."""
    total = sum(b.kwargs["input_ids"].numel() if "input_ids" in b.kwargs else 128 * len(b) for b in batches)
    count = min(len(batches), max(1, round(len(batches) * positions / total)))
    return [batches[index] for index in midpoints(len(batches), count)]


def hold_back(batches: list[Batch], most: int = 4) -> tuple[list[Batch], list[Batch]]:
    """Batches to fit on, and up to `most` evenly spaced ones to check the fit on. A lone sample serves both."""
    if len(batches) == 1 and not batches[0].divisible:
        return batches, batches
    if len(batches) == 1:
        split = max(1, len(batches[0]) * 3 // 4)
        held = batches[0].take(slice(split, None)) if split < len(batches[0]) else batches[0]
        return [batches[0].take(slice(split))], [held]
    count = min(most, max(1, len(batches) // 6))
    chosen = midpoints(len(batches), count)
    return [batch for index, batch in enumerate(batches) if index not in chosen], [batches[i] for i in chosen]


def midpoints(length: int, count: int) -> list[int]:
    """The middle index of each of `count` equal parts."""
    return [(2 * part + 1) * length // (2 * count) for part in range(count)]
