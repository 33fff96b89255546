"""The start and the end that both conversions share."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from nomac.errors import NomacError
from nomac.files import check_file
from nomac.network import mapped, metrics, readers, surgery
from nomac.network.batches import Batch, batches_of, regroup, spread
from nomac.network.device import choose_device
from nomac.network.identity import origin_of
from nomac.network.journal import Journal, fingerprint
from nomac.network.matrix import MatrixLayer, converted_layers, weight_count
from nomac.network.paging import Pager
from nomac.network.pretrained import context_length, is_causal, load_pretrained, source_of
from nomac.network.ranks import ALONE, Ranks, join
from nomac.network.sampling import sample_text
from nomac.network.selection import select
from nomac.record import Record
from nomac.settings import Settings

Model = nn.Module | str | os.PathLike[str]
Data = Iterable[Any] | str | os.PathLike[str] | None

# With `samples` unset, a loader over a whole training set is read only this far.
MOST_BATCHES = 256
_OPENING_EVERY = 16  # tokens of the text
_WIDENED = 2**21  # outputs to take to fp32 at once: all of a batch's logits would outweigh a small model
_SAMPLED_TEXTS, _SAMPLED_LENGTH = 128, 128


@dataclass
class Job:
    original: nn.Module  # in eval mode, and never changed
    model: nn.Module  # the copy to convert
    batches: list[Batch]
    example: Batch | None  # the first batch, or a stand-in
    layers: list[str]
    record: Record
    pager: Pager  # The batches are on its device, and the models run through it.
    ranks: Ranks
    journal: Journal

    def install(self, layers: Mapping[str, MatrixLayer]) -> None:
        """Put converted layers in their places in `model`."""
        self.model = surgery.replace(self.model, {self.model.get_submodule(name): layers[name] for name in layers})
        self.pager.adopt(self.model)

    def with_openings(self) -> list[Batch]:
        """The batches, with an equal part of the openings at the end of each rank's share."""
        openings, ranks = self._openings(), [replace(self.ranks, rank=rank) for rank in range(self.ranks.count)]
        return [each[k] for rank in ranks for each in (self.batches, openings) for k in rank.share(len(each))]

    def _openings(self) -> list[Batch]:
        """Texts of one token, for a causal model: half the data's own first tokens, and half any of its tokens.

        Every later token attends to the first, so an error there costs up to hundreds of times as much. Yet long
        windows hold few first tokens.
        """
        texts = [batch.kwargs for batch in self.batches if "input_ids" in batch.kwargs]
        if not texts or not is_causal(self.original):
            return []
        rows = []
        for text in texts:
            real = text.get("attention_mask", torch.ones_like(text["input_ids"])).bool()
            rows += [ids[mask] for ids, mask in zip(text["input_ids"], real, strict=True)]
        anywhere, firsts = torch.cat(rows)[:: 2 * _OPENING_EVERY], torch.cat([row[:1] for row in rows])
        tokens = torch.cat([anywhere, firsts[torch.arange(len(anywhere)) % len(firsts)]])
        batches = batches_of(tokens[:, None].split(max(1, 1024 // self.ranks.count)), self.original)
        return [replace(batch.on(self.pager), opening=True) for batch in batches]

    @torch.no_grad()
    def measure_fit(self, watching: Callable[[Batch | None], AbstractContextManager] = nullcontext) -> None:
        """A first look at the error, which costs one small batch. The converted model runs within `watching`."""
        batch = spread(regroup(self.batches, 512), 1)[0] if self.batches else self.example
        with watching(batch):
            output = None if batch is None else batch.run(self.model)
        if batch is None or not self.batches:
            return
        reference = batch.run(self.original)
        own, exact = (metrics.positions(each, batch, None) for each in (output, reference))
        sums, rows = own.new_zeros(3, dtype=torch.float32), max(1, _WIDENED // own.shape[1])
        for a, b in zip(own.split(rows), exact.split(rows), strict=True):
            a, b = a.float(), b.float()
            sums += torch.stack([(a - b).square().sum(), b.square().sum(), metrics.kl(a, b, Batch()) * len(a)])
        figures = {"l2": (sums[0] / sums[1]).sqrt()}
        if metrics.has_logits(reference):
            figures["kl"] = sums[2] / len(own)
        self.record.totals["fit"] = {key: value.item() for key, value in figures.items() if value.isfinite()}

    def finish(self) -> nn.Module:
        if streaming := self.journal.folder is not None:
            self.pager.clear()  # Saving needs the room.
        self.pager.close()
        surgery.return_weights(self.model, keep_mapped=streaming)
        weights = weight_count(converted_layers(self.model).values())
        others = sum(parameter.numel() for parameter in self.model.parameters())
        self.record.totals |= {"weights": weights, "share": weights / (weights + others)}
        self.record.totals["causal"] = is_causal(self.original)
        return surgery.mark_converted(self.model, self.record)


def start(
    target: Literal["shift", "analog"],
    model: Model,
    data: Data,
    settings: Settings,
    need: Literal["none", "helps", "required"],
    labelled: bool = False,
    hardware: object = None,
) -> Job:
    """Load and check everything, cheapest first. `need` says what to do about missing data."""
    pager = Pager(choose_device(settings.device, settings.distributed))
    ranks = join(pager.device) if settings.distributed else ALONE
    if settings.work_dir:
        check_file(settings.work_dir / "block")
    if isinstance(data, str | os.PathLike):
        readers.check_path(Path(data))
    if isinstance(model, str | os.PathLike):
        model = load_pretrained(os.fspath(model))
        mapped.register(model.parameters())
    if not isinstance(model, nn.Module):
        raise NomacError(f"The model must be an nn.Module, a name or a folder, not {type(model).__name__}.")
    if converted_layers(model):
        raise NomacError("The model is already converted. Start from the float model.")
    original, causal = surgery.working_copy(model), is_causal(model)

    if settings.samples == 0:
        data, causal = None, False
    if data is None and need == "required" and not causal:
        raise NomacError(
            "This needs calibration data. Pass --data with a text file, a table or a folder of images; "
            "from Python, pass batches of the model's inputs."
        )
    if isinstance(data, str | os.PathLike):
        data = readers.read(Path(data), model, settings.samples, settings.seq_len, calibrating=True, labelled=labelled)
    batches = []
    if data is not None:
        batches = list(islice(batches_of(data, original, settings.samples), None if settings.samples else MOST_BATCHES))
    pager.adopt(original)
    batches = [batch.on(pager) for batch in batches]

    example = batches[0] if batches else None
    if not batches and is_causal(model):
        example = next(
            batches_of(torch.zeros(1, context_length(model, None, _SAMPLED_LENGTH), dtype=torch.long), original)
        ).on(pager)
    layers, left = select(original, example, settings.include, settings.exclude, settings.include_head)

    origin = origin_of(model)
    options, mark = settings.model_dump(mode="json"), ""
    if settings.work_dir or ranks.count > 1:
        mark = fingerprint(model, origin, batches, (options | {"device": None}, hardware), ranks)

    notes = []
    if not batches and causal and need != "none":
        length = context_length(model, settings.seq_len, _SAMPLED_LENGTH)
        text = sample_text(original, settings.samples or _SAMPLED_TEXTS, length, settings.seed, pager)
        batches = regroup([batch.on(pager) for batch in batches_of(text, original)], 1024)
        notes.append("Calibrated on text that the model sampled itself. Pass --data to use your own.")
    record = Record(
        target=target,
        source=source_of(model),
        origin=origin,
        settings=options | {"device": pager.device.type},
        samples=sum(map(len, batches)),
        left_in_float=left,
        notes=notes,
    )
    journal, example = Journal(settings.work_dir, mark, ranks, record.layers), next(iter(batches), example)
    return Job(original, surgery.working_copy(original), batches, example, layers, record, pager, ranks, journal)
