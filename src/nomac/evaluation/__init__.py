"""`nomac.evaluate`."""

import json
import os
import statistics
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import nn

from nomac.analog.chip.interface import Chip
from nomac.analog.convert import configured, hardware_of
from nomac.analog.hardware.config import HardwareLike
from nomac.analog.layer import AnalogLayer
from nomac.checkpoint import reference_mismatch
from nomac.data import readers
from nomac.data.batches import Batch, batches_of
from nomac.data.calibration import Data
from nomac.errors import NomacError
from nomac.evaluation import intervals
from nomac.evaluation.intervals import Sums
from nomac.evaluation.scoring import FIGURES, Findings, Scorer, uncompiled, why_not_causal
from nomac.fit.outputs import Kind
from nomac.model.paging import Pager
from nomac.model.pretrained import is_causal
from nomac.model.surgery import evaluating
from nomac.record import Record
from nomac.runtime.defaults import usual_defaults
from nomac.runtime.device import choose_device
from nomac.runtime.ranks import ALONE, Ranks, join

_MOST_SEEDS = 10_000


@dataclass
class Measurement:
    figures: dict[str, Any]  # what `evaluate` returns
    sums: dict[str, Sums]  # each figure's total and count for each sample, as the mean over chips

    def against(self, other: Measurement, name: str) -> dict[str, float]:
        """One figure's paired comparison with that of another model, which was measured on the same samples."""
        return intervals.compare(name, self.figures[name], self.sums[name], other.figures[name], other.sums[name])


@usual_defaults()
def evaluate(
    model: nn.Module,
    data: Data,
    reference: nn.Module | None = None,
    *,
    labels: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    output_kind: Kind | None = None,
    hardware: HardwareLike | None = None,
    age: float | str | None = None,
    seeds: int = 3,
    chip: Chip | None = None,
    device: str | torch.device = "auto",
    distributed: bool = False,
) -> dict[str, Any]:
    """Measure a model on batches or on a path, and leave it as it was.

    The result has `perplexity` for a language model, and `accuracy` for labelled data. With the float model as
    `reference` it has those of that model too, as `float_perplexity` and `float_accuracy`, and compares them as
    `perplexity_ratio` and `accuracy_gap`. It then also has the relative `l2` error and, if the output scores
    classes, `kl` and top-1 `agreement`. Each figure's 95 % interval over the samples ends at `<figure>_low` and
    `<figure>_high`. `notes` says why a figure is missing. `output_kind` overrules what the output is taken for.

    For an analog model each figure is the mean over `seeds` chips, from the model's own seed on. `spread` has
    their standard deviations, and `hardware` and `age` replace the model's own. With a `chip`, the model is
    programmed onto it and measured there, once. With `distributed`, the ranks share out the seeds of an analog
    model, and the batches of any other.
    """
    if not isinstance(model, nn.Module) or not isinstance(reference, nn.Module | None):
        raise NomacError("The model and the reference must be modules. nomac.load opens a checkpoint.")
    result = measure(
        model,
        data,
        reference,
        labels=labels,
        samples=samples,
        seq_len=seq_len,
        output_kind=output_kind,
        hardware=hardware,
        age=age,
        seeds=seeds,
        chip=chip,
        device=device,
        distributed=distributed,
    ).figures

    record = getattr(model, "nomac", None)
    if reference is not None and isinstance(record, Record) and record.origin:
        mismatch = reference_mismatch(uncompiled(model), uncompiled(reference))
        result["reference_is_original"] = mismatch is None
        if mismatch:
            note = f"The reference is not the float model that was converted: {mismatch}."
            result["notes"] = [note, *result.get("notes", [])]
    return result


def measure(
    model: nn.Module,
    data: Data,
    reference: nn.Module | None,
    *,
    labels: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    output_kind: Kind | None = None,
    hardware: HardwareLike | None = None,
    age: float | str | None = None,
    seeds: int = 3,
    chip: Chip | None = None,
    device: str | torch.device = "auto",
    distributed: bool = False,
) -> Measurement:
    """`evaluate`, for a caller that has already checked the reference. It keeps each sample's part in the figures."""
    _check_options(seeds, samples, seq_len, output_kind)
    analog = [module for module in model.modules() if isinstance(module, AnalogLayer)]
    if not analog and any(option is not None for option in (hardware, age, chip)):
        raise NomacError("hardware, age and chip are for analog models.")
    if distributed and chip is not None:
        raise NomacError("A chip serves one process. Drop distributed.")
    simulated = bool(analog) and chip is None
    repeats = simulated and seeds > 1
    pager = Pager(choose_device(device, distributed), rebuild=False)
    ranks = join(pager.device) if distributed else ALONE
    read = _reader(uncompiled(model), data, labels, samples, seq_len, repeats)
    scorer = Scorer(model, reference, pager, output_kind, repeats)

    with ExitStack() as modes, closing(pager), torch.no_grad():
        for each in (model, reference) if reference is not None else (model,):
            modes.enter_context(evaluating(each))
            pager.adopt(each)
        conditions = {}
        if simulated:
            with configured(model, hardware, age):
                used = hardware_of(model)
            conditions = {"seeds": seeds, "seed": analog[0].seed, "hardware": used.name, "age": used.age}
        if reason := _why_no_perplexity(model, reference, pager, bool(analog)):
            scorer.findings.dropped |= {"perplexity": reason, "float_perplexity": reason}

        def run(seed: int | None, batches: Iterable[Batch]) -> Sums:
            with configured(model, hardware, age, seed, chip) if analog else nullcontext():
                return scorer.score(batches)

        totals, sums = np.zeros((seeds if simulated else 1, len(FIGURES), 2)), np.zeros((0, len(FIGURES), 2))
        try:
            if simulated:
                for index in ranks.share(seeds):
                    found = run(analog[0].seed + index, read())
                    totals[index] = found.sum(0)
                    sums = sums + found / seeds if len(sums) else found / seeds
            else:
                sums = run(None, islice(read(), ranks.rank, None, ranks.count) if distributed else read())
                totals[0] = sums.sum(0)
        except NomacError as error:
            if ranks.count == 1:
                raise
            scorer.findings.error = str(error)  # The other ranks wait for this one, and must end as it does.

    dropped = _dropped_anywhere(scorer.findings, ranks)
    totals = ranks.sum(torch.from_numpy(totals)).numpy()
    measurement = _summarize(totals, _gather(sums, ranks, same_samples=simulated), dropped)
    if simulated:
        measurement.figures |= {"spread": _spread(totals, measurement.sums), **conditions}
    return measurement


def _check_options(seeds: int, samples: int | None, seq_len: int | None, output_kind: str | None) -> None:
    if not isinstance(seeds, Integral) or not 1 <= seeds <= _MOST_SEEDS:
        raise NomacError(f"seeds counts the chips to average over, from 1 to {_MOST_SEEDS}, and is {seeds!r}.")
    for name, value, least in (("samples", samples, 1), ("seq_len", seq_len, 2)):
        if value is not None and (not isinstance(value, Integral) or value < least):
            raise NomacError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if output_kind not in (None, *get_args(Kind)):
        raise NomacError(f"output_kind must be one of {', '.join(get_args(Kind))}, not {output_kind!r}.")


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


def _why_no_perplexity(model: nn.Module, reference: nn.Module | None, pager: Pager, analog: bool) -> str | None:
    """Try whether a language model is really causal. The trial needs a model with no noise."""
    model = uncompiled(model)
    if not is_causal(model):
        return None
    if reference is not None and type(uncompiled(reference)) is type(model):
        return why_not_causal(uncompiled(reference), pager)
    with configured(model, "ideal", None) if analog else nullcontext():
        return why_not_causal(model, pager)


def _dropped_anywhere(findings: Findings, ranks: Ranks) -> dict[str, str]:
    """The figures that did not apply to some batch of some rank, and why. An error on one rank is raised on all."""
    line = bytearray(json.dumps(asdict(findings)) + "\n", "ascii")
    lines = ranks.concat(torch.frombuffer(line, dtype=torch.uint8)).numpy().tobytes().splitlines()
    dropped, kinds = dict[str, str](), set[str]()
    for each in (Findings(**json.loads(line)) for line in lines):
        if each.error:
            raise NomacError(each.error)
        dropped = each.dropped | dropped
        kinds.update(each.kinds)
    if len(kinds) > 1:
        reason = "Accuracy needs output_kind: some batches have one label for each sample, and others have several."
        dropped |= {"accuracy": reason, "float_accuracy": reason}
    return dropped


def _gather(sums: Sums, ranks: Ranks, same_samples: bool) -> Sums:
    """All ranks' sums. Ranks that ran other chips on the same samples add theirs up, and a rank may have run none."""
    gathered = ranks.concat(torch.from_numpy(sums)).numpy()
    if not same_samples:
        return gathered
    samples = int(ranks.max(torch.tensor(len(sums))))
    return gathered.reshape(-1, samples, *sums.shape[1:]).sum(0)


def _values(totals: Sums, name: str) -> list[float]:
    """A figure on each chip."""
    return [intervals.value_of(name, total, count) for total, count in totals[:, FIGURES.index(name)].tolist()]


def _summarize(totals: Sums, sums: Sums, dropped: dict[str, str]) -> Measurement:
    """`totals` is [chips, figures, 2], and `sums` is [samples, figures, 2]."""
    counted = [name for index, name in enumerate(FIGURES) if totals[:, index, 1].all()]
    by_name = {name: sums[:, FIGURES.index(name)] for name in counted if name not in dropped}
    notes = list(dict.fromkeys(reason for reason in dropped.values() if reason))
    if not by_name:
        advice = notes or ["Pass the float model as reference, or labelled data."]
        raise NomacError(" ".join(["There is nothing to measure.", *advice]))

    figures: dict[str, Any] = {}
    for name, own in by_name.items():
        values = _values(totals, name)
        value = values[0] if name.startswith("float_") else statistics.fmean(values)
        figures |= intervals.with_ends(name, value, intervals.interval(name, value, own))
    for name in ("perplexity", "accuracy"):
        if name in by_name and (base := f"float_{name}") in by_name:
            figures |= intervals.compare(name, figures[name], by_name[name], figures[base], by_name[base])
    figures["samples"] = len(sums)
    if notes:
        figures["notes"] = notes
    return Measurement(figures, by_name)


def _spread(totals: Sums, names: Iterable[str]) -> dict[str, float]:
    """Each figure's standard deviation over the chips."""
    if len(totals) == 1:
        return {}
    return {name: statistics.stdev(_values(totals, name)) for name in names if not name.startswith("float_")}
