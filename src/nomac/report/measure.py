"""The figures that a report measures anew: quality against the float model, and against the chip's age."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nomac.analog.hardware import Hardware
from nomac.checkpoint import load_with_original, read_manifest
from nomac.errors import NomacError
from nomac.evaluation import evaluate
from nomac.network import readers
from nomac.network.device import choose_device
from nomac.network.paging import Pager
from nomac.network.pretrained import context_length
from nomac.network.sampling import sample_text
from nomac.record import Record

_AGES = (1, 3600, 86_400, 2 * 86_400, 30 * 86_400, 365 * 86_400)
_SEEDS = 2
# No calibration can have this seed, so the text is new to the converted model.
_TEXT_SEED = 2**31


@dataclass
class Entry:
    name: str
    record: Record
    hardware: Hardware | None
    bytes: int  # of all its tensors on disk
    quality: dict[str, Any]
    measured_on: str
    by_age: list[dict[str, Any]]


def measure(folders: list[Path], data: Path | None, labels: Path | None, samples: int, device: str) -> list[Entry]:
    place = choose_device(device)
    if data:
        readers.check_path(data)
    manifests = [read_manifest(folder) for folder in folders]
    entries = []
    for folder, manifest in zip(folders, manifests, strict=True):
        size = sum((folder / Path(name).name).stat().st_size for name in manifest.tensors)
        record = manifest.record
        quality = record.totals.get("fit", {})
        entry = Entry(str(folder), record, manifest.hardware, size, quality, "some of the calibration data", [])
        if data or (record.totals["causal"] and manifest.architecture and record.source):
            _measure(entry, folder, data, labels, samples, place)
        entries.append(entry)
    return entries


def _measure(
    entry: Entry, folder: Path, data: Path | None, labels: Path | None, samples: int, device: torch.device
) -> None:
    try:
        model, original = load_with_original(folder)
    except NomacError as error:
        if data:
            raise
        entry.record.notes.append(f"Quality could not be measured anew. {error}")
        return
    batches: Any
    if data:
        batches = list(readers.read(data, model, samples, None, calibrating=False, labelled=True, labels=labels))
        entry.measured_on = f"{sum(map(len, batches))} samples of {data.name}"
    else:
        length, pager = context_length(original, None, 64), Pager(device).adopt(original)
        batches = sample_text(original, min(samples, 16), length, _TEXT_SEED, pager).split(8)
        pager.close()
        entry.measured_on = "new text that the float model wrote"
    entry.quality = evaluate(model, batches, original, seeds=_SEEDS, device=device)
    if hardware := entry.hardware:
        ages = [age for age in _AGES if age != hardware.age and _covers(hardware, age)]
        # Two days is there for the one device that has no later age.
        ages = [age for age in ages if age != 2 * 86_400 or max(ages) == age]
        runs = [evaluate(model, batches, original, age=age, seeds=1, device=device) for age in ages]
        entry.by_age = sorted([*runs, entry.quality], key=lambda run: run["age"])


def _covers(hardware: Hardware, age: float) -> bool:
    try:
        hardware.device.check_age(age)
    except ValueError:
        return False
    return True
