"""The start and the end that both conversions share."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from nomac.data import calibration, readers
from nomac.data.batches import Batch, batches_of, regroup
from nomac.data.calibration import Data
from nomac.errors import NomacError, first_line
from nomac.files import check_file
from nomac.fit import metrics
from nomac.fit.journal import Journal, fingerprint
from nomac.fit.proof import Prover
from nomac.fit.replay import Replay
from nomac.fit.selection import check_weights, outcome, select, without_proof
from nomac.model import surgery
from nomac.model.copying import computes_weight, fix_weight
from nomac.model.identity import SourceFiles, origin_of
from nomac.model.matrix import MatrixLayer, converted_layers, weight_count
from nomac.model.paging import Pager
from nomac.model.pretrained import context_length, generates, is_causal, is_pretrained, load_pretrained, source_of
from nomac.record import Record
from nomac.runtime import mapped
from nomac.runtime.device import choose_device
from nomac.runtime.ranks import ALONE, Ranks, join
from nomac.settings import Settings

Model = nn.Module | str | os.PathLike[str]

_OPENING_EVERY = 16  # tokens of the text
_TOKENS_AT_ONCE, _EXAMPLE_TOKENS = 512, 128
_RUNS_WHOLE = (
    "The model's blocks could not be run one at a time, so all layers were measured at once. "
    "Memory then grows with the model, and an interrupted run starts again."
)


@dataclass
class Job:
    source: nn.Module  # the user's model, which is never run or changed
    original: nn.Module  # a working copy, which stays in float
    model: nn.Module  # the copy to convert
    batches: list[Batch]
    held_back: list[Batch]  # for `measure_fit` alone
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

    def replay(self, batches: list[Batch]) -> Replay:
        """The float model on these batches, a block at a time if it allows that."""
        replay = Replay(self.original, batches, self.layers, ranks=self.ranks, rough=True)
        if replay.runs_whole and _RUNS_WHOLE not in self.record.notes:
            self.record.notes.append(_RUNS_WHOLE)
        return replay

    @torch.no_grad()
    def measure_fit(self, watching: Callable[[Batch], AbstractContextManager] = nullcontext) -> None:
        """The error on the held-back samples. The converted model runs on the first of them within `watching`."""
        sums, logits = torch.zeros(4, dtype=torch.float64), generates(self.original)
        try:
            for index, batch in enumerate(self.held_back):
                with watching(batch) if index == 0 else nullcontext():
                    output = batch.run(self.model)
                sums += metrics.error_sums(output, batch.run(self.original), batch, logits)
            if not self.held_back and self.example is not None:
                with watching(batch := regroup([self.example], _TOKENS_AT_ONCE)[0]):
                    batch.run(self.model)
        except Exception as error:  # The conversion is done, and must not be lost for the sake of one figure.
            self.record.notes.append(f"The closing measurement failed: {first_line(error)}")
            return
        if figures := metrics.error_figures(sums):
            self.record.totals |= {"fit": figures, "held_back": sum(map(len, self.held_back))}

    def finish(self) -> nn.Module:
        """The converted layers in a new copy, as a model that has run may hold state, or even the data itself."""
        if streaming := self.journal.folder is not None:
            self.pager.clear()  # Saving needs the room.
        self.pager.close()
        layers, self.model = converted_layers(self.model), surgery.working_copy(self.source, self.record)
        for layer in layers.values():
            surgery.drop_hooks(layer)  # The new copy has them too.
        self.model = surgery.replace(self.model, {self.model.get_submodule(name): layers[name] for name in layers})
        surgery.return_weights(self.model, keep_mapped=streaming)
        weights = weight_count(layers.values())
        others = sum(parameter.numel() for parameter in self.model.parameters())
        self.record.totals |= {"weights": weights, "share": weights / (weights + others)}
        self.record.totals["causal"] = is_causal(self.original)
        self.journal.close(self.model)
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
    check_weights(model)
    source_files = SourceFiles(model)

    writes_text = is_causal(model) and settings.samples != 0 and need != "none"
    if (data is None or settings.samples == 0) and need == "required" and not writes_text:
        raise NomacError(
            "This needs calibration data. Pass --data with a text file, a table or a folder of images; "
            "from Python, pass batches of the model's inputs."
        )
    adapted = surgery.working_copy(model)
    selection = select(adapted, settings.include, settings.exclude, settings.include_head)
    given = calibration.read(data, model, settings, labelled)

    if (example := _example(model, given.batches)) is None:
        source, plan = model, without_proof(selection)
    else:
        example = example.on(pager)
        prover = Prover(model, example, pager.device)
        source, plan = prover.model, prover.prove(adapted, selection.layers, selection.parameters)
    origin, options = origin_of(model), settings.model_dump(mode="json")
    record = Record(
        target=target,
        source=source_of(model),
        origin=origin,
        settings=options | {"device": pager.device.type},
        samples=0,
        left_in_float={},
        splits=plan.splits,
        attributes=plan.attributes,
        set_by_running=plan.set_by_running,
    )
    original = surgery.working_copy(source, record)
    layers, record.left_in_float = outcome(original, selection, plan)
    for layer in filter(computes_weight, map(original.get_submodule, layers)):
        fix_weight(layer)
    copy = surgery.working_copy(original)
    pager.adopt(original)

    mark = ""
    if settings.work_dir or ranks.count > 1:
        mark = fingerprint(model, origin, given.batches, (options | {"device": None}, hardware), ranks)
    if not given.batches and writes_text:
        given = calibration.sampled(original, settings, pager)
    if given.batches:
        calibration.prepare(given, original, layers, settings.samples, pager)
        example = given.batches[0]
    record.samples, record.notes = sum(map(len, given.batches)), given.notes + plan.notes

    journal = Journal(settings.work_dir, mark, ranks, record.layers, source_files)
    return Job(source, original, copy, given.batches, given.held_back, example, layers, record, pager, ranks, journal)


def _example(model: nn.Module, batches: list[Batch]) -> Batch | None:
    """The batch to prove the surgery on: the first, or as many of its texts as are quick to run."""
    if batches:
        cuttable = is_pretrained(model) and batches[0].is_aligned
        return regroup([replace(batches[0], divisible=cuttable)], _TOKENS_AT_ONCE)[0]
    if is_causal(model):
        return next(batches_of(torch.zeros(1, context_length(model, None, _EXAMPLE_TOKENS), dtype=torch.long), model))
    return None
