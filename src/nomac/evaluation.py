"""`nomac.evaluate`."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nomac.analog.chip import Chip
from nomac.analog.convert import configured, hardware_of
from nomac.analog.hardware import HardwareLike
from nomac.analog.layer import AnalogLayer
from nomac.errors import NomacError
from nomac.network import metrics, readers
from nomac.network.batches import Batch, batches_of
from nomac.network.job import Data
from nomac.network.pretrained import is_causal
from nomac.network.surgery import evaluating
from nomac.progress import track

# The float model's outputs are kept for the next seed, up to this many bytes.
_KEPT_BYTES = 2**30


def evaluate(
    model: nn.Module,
    data: Data,
    reference: nn.Module | None = None,
    *,
    labels: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    hardware: HardwareLike | None = None,
    age: float | str | None = None,
    seeds: int = 3,
    chip: Chip | None = None,
) -> dict[str, Any]:
    """Measure a model on batches or on a path, and leave it as it was.

    The result has `perplexity` for a causal language model, and `accuracy` for labelled data. With the float
    model as `reference` it has those of that model too, as `float_perplexity` and `float_accuracy`, and `kl`,
    top-1 `agreement` and relative `l2` error against it. For an analog model each figure is the mean over `seeds`
    chips, `spread` has their standard deviations, and `hardware` and `age` replace the model's own. With a
    `chip`, the model is programmed onto it and measured there, once.
    """
    if seeds < 1 or (samples is not None and samples < 1) or (seq_len is not None and seq_len < 2):
        raise NomacError("seeds and samples must be at least 1, and seq_len at least 2.")
    analog = any(isinstance(module, AnalogLayer) for module in model.modules())
    if not analog and any(option is not None for option in (hardware, age, chip)):
        raise NomacError("hardware, age and chip are for analog models.")
    read = _reader(model, data, labels, samples, seq_len, again=analog and seeds > 1 and chip is None)
    with ExitStack() as modes, torch.no_grad():
        for each in (model, reference) if reference is not None else (model,):
            modes.enter_context(evaluating(each))
        if not analog:
            return _measure(model, reference, read(), None)
        if chip is not None:
            with configured(model, hardware, age, chip=chip):
                return _measure(model, reference, read(), None)
        runs, kept = [], list[Tensor]()
        for seed in range(seeds):
            with configured(model, hardware, age, seed):
                runs.append(_measure(model, reference, read(), kept))
                used = hardware_of(model)
    varying = [key for key in runs[0] if key != "samples" and not key.startswith("float_")]
    means = {key: statistics.fmean(run[key] for run in runs) for key in varying}
    spread = {key: torch.tensor([run[key] for run in runs]).std().item() for key in varying} if seeds > 1 else {}
    return runs[0] | means | {"spread": spread, "seeds": seeds, "hardware": used.name, "age": used.age}


def _reader(
    model: nn.Module, data: Data, labels: Any, samples: int | None, seq_len: int | None, again: bool
) -> Callable[[], Iterable[Batch]]:
    if data is None:
        raise NomacError("Evaluation needs data: a path, or batches of the model's inputs.")
    if isinstance(data, str | os.PathLike):
        path, names = Path(data), Path(labels) if labels else None
        if names:
            readers.check_path(names)
        return lambda: readers.read(path, model, samples, seq_len, calibrating=False, labelled=True, labels=names)
    if labels is not None:
        raise NomacError("labels names a file of class names for a path. In batches, give each dict its 'labels'.")
    batches: Iterable[Batch] = batches_of(data, model, samples)
    batches = list(batches) if again else batches
    return lambda: batches


def _measure(
    model: nn.Module, reference: nn.Module | None, batches: Iterable[Batch], kept: list[Tensor] | None
) -> dict[str, Any]:
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    samples, causal = 0, is_causal(model)
    for index, batch in enumerate(track(batches, "Evaluating")):
        samples += len(batch)
        output, wanted = metrics.main_output(batch.run(model)), None
        if kept and index < len(kept):
            wanted = kept[index]
        elif reference is not None:
            wanted = metrics.main_output(batch.run(reference))
            if kept is not None and index == len(kept) and (index + 1) * wanted.nbytes <= _KEPT_BYTES:
                kept.append(wanted)
        for key, total, count in _figures(output, wanted, batch, causal):
            totals[key] += float(total)
            counts[key] += float(count)
    if not counts:
        raise NomacError("There is nothing to measure. Pass the float model as reference, or labelled data.")
    means = {key: totals[key] / counts[key] for key in totals if counts[key]}
    finish = {"perplexity": lambda mean: math.exp(min(mean, 700)), "l2": math.sqrt}
    return {key: finish.get(key.removeprefix("float_"), float)(mean) for key, mean in means.items()} | {
        "samples": samples
    }


def _figures(output: Tensor, wanted: Tensor | None, batch: Batch, causal: bool) -> Iterator[tuple[str, Any, Any]]:
    """Each figure's name, sum and count on one batch."""
    for prefix, each in (("", output), ("float_", wanted)):
        if each is not None and (causal or batch.labels is not None):
            values = metrics.surprises(each, batch) if causal else metrics.hits(each, batch)
            yield prefix + ("perplexity" if causal else "accuracy"), values.sum(), len(values)
    if wanted is None:
        return
    if wanted.shape != output.shape:
        raise NomacError(f"The reference's output is {tuple(wanted.shape)}, and the model's {tuple(output.shape)}.")
    own, exact = metrics.positions(output, batch), metrics.positions(wanted, batch)
    if own.shape[1] > 1:
        yield "kl", metrics.kl(output, wanted, batch) * len(own), len(own)
        yield "agreement", (own.numpy().argmax(1) == exact.numpy().argmax(1)).sum(), len(own)
    yield "l2", (own - exact).norm(dim=1).square().sum(), exact.norm(dim=1).square().sum()
