"""The figures that a report measures anew: quality against the float model, and against the chip's age."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from nomac import evaluation
from nomac.analog.hardware.config import Hardware
from nomac.checkpoint import load_with_original, read_manifest
from nomac.data import readers
from nomac.data.batches import Batch, batches_of
from nomac.data.sampling import sample_text
from nomac.errors import NomacError
from nomac.model.identity import tensor_digest
from nomac.model.paging import Pager
from nomac.model.pretrained import context_length
from nomac.record import Record
from nomac.report.privacy import folder_names
from nomac.runtime.device import choose_device

_AGES = (1, 3600, 86_400, 2 * 86_400, 30 * 86_400, 365 * 86_400)
_SEEDS = 2
# No calibration can have this seed, so the text is new to the converted model.
_TEXT_SEED = 2**31


@dataclass
class Entry:
    folder: Path
    name: str  # what the page calls the folder
    record: Record
    hardware: Hardware | None
    bytes: int  # of all its tensors on disk
    measured_on: str
    measurement: evaluation.Measurement | None = None
    inputs: str = ""  # a digest of the batches that it was measured on
    trouble: str | None = None  # why it could not be measured
    by_age: list[dict[str, Any]] = field(default_factory=list)
    against_first: dict[str, float] = field(default_factory=dict)

    @property
    def quality(self) -> dict[str, Any]:
        return self.measurement.figures if self.measurement else self.record.totals.get("fit", {})


def measure(
    folders: list[Path], data: Path | None, labels: Path | None, samples: int, device: str, references: list[str]
) -> list[Entry]:
    place = choose_device(device)
    if data:
        readers.check_path(data)
    if len(references) not in (0, 1, len(folders)):
        raise NomacError(f"Give --reference once for all folders, or once for each of the {len(folders)}.")
    manifests = [read_manifest(folder) for folder in folders]

    entries = []
    for index, (folder, name, manifest) in enumerate(zip(folders, folder_names(folders), manifests, strict=True)):
        size = sum((folder / Path(file).name).stat().st_size for file in manifest.tensors)
        entry = Entry(folder, name, manifest.record, manifest.hardware, size, _fit_measured_on(manifest.record))
        entries.append(entry)
        reference = references[index % len(references)] if references else None
        if data or (manifest.record.totals["causal"] and manifest.architecture):
            try:
                _measure(entry, reference, data, labels, samples, place)
            except NomacError as error:
                if data or reference:
                    raise
                entry.trouble = str(error)
    for entry in entries[1:]:
        entry.against_first = _paired(entry, entries[0])
    return entries


def _fit_measured_on(record: Record) -> str:
    if held_back := record.totals.get("held_back"):
        return f"{held_back} calibration samples that the fit never saw"
    return "some of the data that it was fitted on"  # Checkpoints of 0.2.1 held none back.


def _measure(
    entry: Entry, reference: str | None, data: Path | None, labels: Path | None, samples: int, device: torch.device
) -> None:
    model, original = load_with_original(entry.folder, reference)
    if data:
        batches = list(readers.read(data, model, samples, None, calibrating=False, labelled=True, labels=labels))
        origin = f"of {data.name or data.resolve().name}"
    else:
        batches = _new_text(original, min(samples, 16), device)
        origin = "of new text that the float model wrote"

    def at(age: float | None, seeds: int) -> evaluation.Measurement:
        return evaluation.measure(model, batches, original, age=age, seeds=seeds, device=device)

    hardware = entry.hardware
    tuned = [age for age in entry.record.settings.get("ages", []) if hardware and _covers(hardware, age)]
    # Of several ages that it was tuned for, the oldest is the hardest.
    entry.measurement = at(max(tuned, default=None), _SEEDS)
    entry.measured_on = f"{entry.quality['samples']} samples {origin}"
    entry.inputs = hashlib.sha256(b"".join(tensor_digest(t) for batch in batches for t in batch.tensors)).hexdigest()
    if hardware:
        ages = [age for age in _AGES if _covers(hardware, age)]
        # Two days is there for the one device that has no later age.
        ages = [age for age in ages if age != 2 * 86_400 or max(ages) == age]
        runs = [at(age, 1).figures for age in {*ages, *tuned} - {entry.quality["age"]}]
        entry.by_age = sorted([*runs, entry.quality], key=lambda run: run["age"])


def _new_text(original: nn.Module, samples: int, device: torch.device) -> list[Batch]:
    length, pager = context_length(original, None, 64), Pager(device).adopt(original)
    text = sample_text(original, samples, length, _TEXT_SEED, pager)
    pager.close()
    return list(batches_of(text.split(8), original))


def _paired(entry: Entry, first: Entry) -> dict[str, float]:
    """Compare the figures that two entries have from the same samples."""
    own, base = entry.measurement, first.measurement
    if own is None or base is None:
        return {}
    names = [name for name in own.sums if name in base.sums and not name.startswith("float_")]
    if entry.inputs != first.inputs:
        # Models that prepare a file's rows in different ways are still asked for the same labels.
        same_rows = "accuracy" in names and np.array_equal(own.sums["accuracy"][:, 1], base.sums["accuracy"][:, 1])
        names = ["accuracy"] if same_rows else []
    return {key: value for name in names for key, value in own.against(base, name).items()}


def _covers(hardware: Hardware, age: float) -> bool:
    try:
        hardware.device.check_age(age)
    except ValueError:
        return False
    return True
