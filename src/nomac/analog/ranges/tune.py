"""`tune`: all log-ranges at once, by the gradient of the end-to-end metric through the simulator.

No weight changes, and no label is needed. Some data is held back, and the ranges that score best on it win;
the starting ranges are among those scored, so the result is never worse.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import torch
from torch import Tensor

from nomac.analog.hardware.config import Hardware
from nomac.analog.layer import AnalogLayer
from nomac.analog.ranges.judge import Judge
from nomac.analog.ranges.search import searching, set_noise
from nomac.data.batches import Batch, hold_back, regroup
from nomac.errors import NomacError
from nomac.fit.gradients import keeping_activations
from nomac.fit.job import Job
from nomac.model.matrix import converted_layers
from nomac.progress import track
from nomac.settings import AnalogSettings

_RATE = 0.12
_COLUMN_RATE = 0.03  # a column's gradient is far noisier than its tile's
_BATCH_TOKENS = 512
_CHECK_EVERY, _PATIENCE, _LEAST_GAIN = 10, 2, 0.02


@dataclass(frozen=True)
class _Knob:
    """One of a layer's range buffers, as the logarithms that are tuned."""

    layer: AnalogLayer
    name: str
    log: Tensor

    def set(self, log: Tensor) -> None:
        setattr(self.layer, self.name, log.exp())


def judge_for_tune(job: Job, settings: AnalogSettings) -> Judge:
    return Judge(job, _divided(job)[1], settings.metric, gradients=True)


def _divided(job: Job) -> tuple[list[Batch], list[Batch]]:
    """The batches to take steps on, and those that are held back."""
    training, held = hold_back(regroup(job.batches, _BATCH_TOKENS))
    # A step takes a batch from each rank.
    return regroup(training, _BATCH_TOKENS // job.ranks.count), held


def tune(job: Job, judge: Judge, settings: AnalogSettings) -> list[float]:
    """Returns the score on the held-back data at the start and at each check."""
    layers = list(converted_layers(job.model).values())
    hardware = layers[0].hardware
    chips = [hardware.changed(age=age) for age in settings.ages] or [hardware]
    training, held = _divided(job)
    first = {layer: layer.state_dict() for layer in layers}
    knobs = [knob for layer in layers for knob in _knobs(layer, hardware)]
    rates = [_COLUMN_RATE if knob.name == "column_top" else _RATE for knob in knobs]
    optimizer = torch.optim.Adam([{"params": [knob.log]} for knob in knobs], betas=(0.8, 0.95), eps=1e-12)

    def use(chip: Hardware, batch: int) -> None:
        for layer in layers:
            layer.hardware = chip
        set_noise(layers, batch)

    def outputs(chip: Hardware) -> Iterator[object]:
        for index in judge.own:
            use(chip, index)
            yield held[index].run(job.model)

    def check() -> float:
        for layer in layers if hardware.cells.adjustable else ():
            layer.reprogram()
        return sum(judge(outputs(chip)) for chip in chips) / len(chips)

    with (
        searching(layers, settings.seed),
        judge.reading(job.model),
        judge.reading(job.original),
        keeping_activations(job.model, job.pager, judge.overwrites),
    ):
        history, best = [check()], None
        batches = islice(_shuffled(training, settings.seed), job.ranks.rank, None, job.ranks.count)
        for step in track(range(1, settings.steps + 1), "Tuning ranges"):
            use(chips[step % len(chips)], len(held) + step * job.ranks.count + job.ranks.rank)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (1 + math.cos(math.pi * (step - 1) / settings.steps)) / 2
            _descend(job, judge, next(batches), optimizer, knobs)
            if step % _CHECK_EVERY == 0 or step == settings.steps:
                history.append(check())
                if history[-1] < min(history[:-1]):
                    best = [knob.log.detach().clone() for knob in knobs]
                earlier = min(history[:-_PATIENCE], default=math.inf)
                if min(history[-_PATIENCE:]) > earlier - _LEAST_GAIN * min(abs(earlier), abs(history[0])):
                    break
        use(hardware, 0)

    for index, knob in enumerate(knobs):
        setattr(knob.layer, knob.name, best[index].exp() if best else first[knob.layer].get(knob.name))
    return history


def _knobs(layer: AnalogLayer, hardware: Hardware) -> Iterator[_Knob]:
    values = {"input_range": layer.input_range}
    if hardware.adc.enabled and hardware.adc.adjustable:
        usual = torch.full_like(layer.input_range, hardware.adc.range)
        values["adc_range"] = usual if layer.adc_range is None else layer.adc_range
    if hardware.cells.adjustable:
        values["column_top"] = torch.ones(len(layer.input_range), layer.geometry.outputs)
    for name, value in values.items():
        setattr(layer, name, value)
        yield _Knob(layer, name, value.log().requires_grad_())


def _descend(job: Job, judge: Judge, batch: Batch, optimizer: torch.optim.Optimizer, knobs: list[_Knob]) -> None:
    with torch.no_grad():
        reference = batch.run(job.original)
    with torch.enable_grad():
        for knob in knobs:
            knob.set(knob.log)
        loss = judge.score(batch.run(job.model), reference, batch)
    optimizer.zero_grad()
    try:
        # A batch may take a path through the model that has no converted layer on it.
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()
    except NotImplementedError as error:
        raise NomacError(f"The model passes no gradient ({error}), which tune needs. Use the method greedy.") from error
    # Each step gets the same say. Otherwise one hard batch would silence Adam for many steps.
    job.ranks.sum_gradients(knob.log for knob in knobs)
    gradients = [knob.log.grad for knob in knobs if knob.log.grad is not None]
    if 0 < (size := math.hypot(*(gradient.norm() for gradient in gradients))) < math.inf:
        for gradient in gradients:
            gradient.div_(size)
        optimizer.step()
    for knob in knobs:
        if knob.name == "column_top":
            knob.log.data.clamp_(max=0)
        knob.set(knob.log.detach())


def _shuffled(batches: list[Batch], seed: int) -> Iterator[Batch]:
    generator = random.Random(seed)
    for _ in count():
        yield from generator.sample(batches, len(batches))
