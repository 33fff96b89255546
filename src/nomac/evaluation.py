"""`nomac.evaluate`."""

import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from itertools import islice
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
from nomac.network.device import choose_device
from nomac.network.job import Data
from nomac.network.paging import Pager
from nomac.network.pretrained import is_causal
from nomac.network.ranks import ALONE, join
from nomac.network.surgery import evaluating
from nomac.progress import track

# The float model's outputs are kept for the next seed, up to this many bytes.
_KEPT_BYTES = 2**30
_FIGURES = ("perplexity", "accuracy", "float_perplexity", "float_accuracy", "kl", "agreement", "l2", "samples")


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
    device: str | torch.device = "auto",
    distributed: bool = False,
) -> dict[str, Any]:
    """Measure a model on batches or on a path, and leave it as it was.

    The result has `perplexity` for a causal language model, and `accuracy` for labelled data. With the float
    model as `reference` it has those of that model too, as `float_perplexity` and `float_accuracy`, and `kl`,
    top-1 `agreement` and relative `l2` error against it. For an analog model each figure is the mean over `seeds`
    chips, `spread` has their standard deviations, and `hardware` and `age` replace the model's own. With a
    `chip`, the model is programmed onto it and measured there, once. With `distributed`, the ranks share out
    the seeds of an analog model, and the batches of any other.
    """
    if seeds < 1 or (samples is not None and samples < 1) or (seq_len is not None and seq_len < 2):
        raise NomacError("seeds and samples must be at least 1, and seq_len at least 2.")
    analog = any(isinstance(module, AnalogLayer) for module in model.modules())
    if not analog and any(option is not None for option in (hardware, age, chip)):
        raise NomacError("hardware, age and chip are for analog models.")
    if distributed and chip is not None:
        raise NomacError("A chip serves one process. Drop distributed.")
    pager = Pager(choose_device(device, distributed), rebuild=False)
    ranks = join(pager.device) if distributed else ALONE
    read = _reader(model, data, labels, samples, seq_len, again=analog and seeds > 1 and chip is None)
    with ExitStack() as modes, closing(pager), torch.no_grad():
        for each in (model, reference) if reference is not None else (model,):
            modes.enter_context(evaluating(each))
            pager.adopt(each)
        if not analog or chip is not None:
            with configured(model, hardware, age, chip=chip) if analog else nullcontext():
                own = islice(read(), ranks.rank, None, ranks.count) if distributed else read()
                return _means(ranks.sum(_measure(model, reference, own, pager, None)))
        sums, kept = torch.zeros(seeds, len(_FIGURES), 2, dtype=torch.float64), list[Tensor]()
        for seed in ranks.share(seeds):
            with configured(model, hardware, age, seed):
                sums[seed] = _measure(model, reference, read(), pager, kept)
        with configured(model, hardware, age):
            used = hardware_of(model)
    runs = list(map(_means, ranks.sum(sums)))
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
    model: nn.Module, reference: nn.Module | None, batches: Iterable[Batch], pager: Pager, kept: list[Tensor] | None
) -> Tensor:
    """The sum and the count of each of `_FIGURES`."""
    sums, causal = torch.zeros(len(_FIGURES), 2, dtype=torch.float64), is_causal(model)
    for index, batch in enumerate(track(batches, "Evaluating")):
        batch = batch.on(pager)
        output, wanted = metrics.main_output(batch.run(model)), None
        if kept and index < len(kept):
            wanted = kept[index]
        elif reference is not None:
            wanted = metrics.main_output(batch.run(reference))
            if kept is not None and index == len(kept) and (index + 1) * wanted.nbytes <= _KEPT_BYTES:
                kept.append(wanted)
        for key, total, count in _figures(output, wanted, batch, causal):
            sums[_FIGURES.index(key)] += sums.new_tensor([float(total), float(count)])
    return sums


def _means(sums: Tensor) -> dict[str, Any]:
    means = {key: total / count for key, (total, count) in zip(_FIGURES, sums.tolist(), strict=True) if count}
    if means.keys() <= {"samples"}:
        raise NomacError("There is nothing to measure. Pass the float model as reference, or labelled data.")
    finish = {"perplexity": lambda mean: math.exp(min(mean, 700)), "l2": math.sqrt}
    figures = {key: finish.get(key.removeprefix("float_"), float)(mean) for key, mean in means.items()}
    return figures | {"samples": int(sums[-1, 0])}


def _figures(output: Tensor, wanted: Tensor | None, batch: Batch, causal: bool) -> Iterator[tuple[str, Any, Any]]:
    """Each figure's name, sum and count on one batch."""
    yield "samples", len(batch), 1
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
        yield "agreement", (_choices(own) == _choices(exact)).sum(), len(own)
    yield "l2", (own - exact).norm(dim=1).square().sum(), exact.norm(dim=1).square().sum()


def _choices(logits: Tensor) -> Any:
    return (logits.numpy() if logits.is_cpu else logits).argmax(1)  # NumPy's is many times faster on a CPU.
