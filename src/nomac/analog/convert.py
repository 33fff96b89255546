"""`nomac.calibrate` and `nomac.configure`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from nomac.analog.chip.bench import Bench
from nomac.analog.chip.interface import Chip
from nomac.analog.hardware.config import Hardware, HardwareLike, load_hardware
from nomac.analog.layer import AnalogLayer
from nomac.analog.moving import hardware_totals, move
from nomac.analog.ranges.conditioning import InputSample, choose
from nomac.analog.ranges.diagnostics import diagnose
from nomac.analog.ranges.greedy import greedy, judge_for_greedy
from nomac.analog.ranges.rules import RangeRule
from nomac.analog.ranges.tune import judge_for_tune, tune
from nomac.analog.simulator.tiling import check_tile_count
from nomac.data.batches import regroup, spread
from nomac.data.calibration import Data
from nomac.errors import NomacError, validating
from nomac.fit.job import Job, Model, start
from nomac.fit.replay import Replay
from nomac.fit.statistics import observing
from nomac.model.matrix import converted_layers, geometry_of
from nomac.progress import track
from nomac.record import record_of
from nomac.runtime.defaults import usual_defaults
from nomac.settings import AnalogSettings
from nomac.summary import some_of

_DIAGNOSED_VECTORS = 1024


@torch.inference_mode(False)  # The searches take gradients, whatever mode the caller is in.
@usual_defaults()
def calibrate(
    model: Model,
    data: Data = None,
    hardware: HardwareLike = "standard",
    chip: Chip | None = None,
    **options: Any,
) -> nn.Module:
    """A copy of `model` whose matrix layers run on crossbar tiles, each with its range chosen.

    `model` is a module, or a Hugging Face name or folder. `data` is an iterable of batches, or a path.
    `hardware` is a preset, a TOML file or a `Hardware`. With a `chip`, or a `Bench` that holds one, `snr` and
    `greedy` measure on it. `options` are the fields of `AnalogSettings`.
    """
    with validating("option"):
        settings = AnalogSettings(**options)
    hardware = _checked(load_hardware(hardware), settings, chip)
    bench = chip if chip is None or isinstance(chip, Bench) else Bench(chip)
    job = start("analog", model, data, settings, "required", settings.metric == "accuracy", hardware)
    check_tile_count((geometry_of(job.original.get_submodule(name)) for name in job.layers), hardware.tile)
    searches = [method for method in (settings.start, settings.method) if method in ("tune", "greedy")]
    tune_judge = judge_for_tune(job, settings) if "tune" in searches else None
    greedy_judge = judge_for_greedy(job, settings, bench) if "greedy" in searches else None

    rule = next((m for m in (settings.start, settings.method) if m and m not in searches), "quantile")
    with torch.no_grad():
        _first_ranges(job, hardware, settings, rule, bench)
    layers, history = converted_layers(job.model).values(), {}
    with job.pager.repeating():
        if tune_judge:
            history["tune"] = tune(job, tune_judge, settings)
        if greedy_judge:
            resample = settings.resample and "tune" not in searches
            history["greedy"] = greedy(job, greedy_judge, settings, rule if resample else None, bench)
    del tune_judge, greedy_judge  # They hold the float model's outputs.
    if bench:
        bench.load_ranges(layers)
    job.measure_fit()
    job.record.totals |= hardware_totals(converted_layers(job.model), hardware) | {"history": history}
    diagnose(job, spread(regroup(job.batches, 512), _DIAGNOSED_VECTORS))
    if bench:
        job.record.totals["chip_calls"] = bench.calls
    for layer in layers:
        layer.configure(hardware, settings.seed)
    return job.finish()


@usual_defaults()
def configure(
    model: nn.Module,
    hardware: HardwareLike | None = None,
    age: float | str | None = None,
    seed: int | None = None,
) -> nn.Module:
    """Put a calibrated model on other hardware, at another age or on another seed's chip, and restart its noise.

    What is not given stays as it is. Tiles of another size take the widest of the calibrated ranges that they
    overlap, and those ranges come back with their size. Returns the model, which is changed in place.
    """
    if record_of(model).target != "analog":
        raise NomacError("Hardware, ages and seeds are for analog models, and this is a shift model.")
    chosen = hardware_of(model) if hardware is None else load_hardware(hardware)
    chosen = chosen if age is None else chosen.changed(age=age)
    move(model, chosen, seed)
    return model


@contextmanager
def configured(
    model: nn.Module,
    hardware: HardwareLike | None,
    age: float | str | None,
    seed: int | None = None,
    chip: Chip | None = None,
) -> Iterator[None]:
    """`configure` for a while. With a `chip`, the layers run on that."""
    layers = converted_layers(model).values()
    before = [vars(layer) | {"_buffers": layer._buffers.copy()} for layer in layers]
    record = record_of(model)
    totals = record.totals
    try:
        configure(model, hardware, age, seed)
        for layer in layers if chip is not None else ():
            layer.chip = chip
            layer.reprogram()
        yield
    finally:
        record.totals = totals
        for layer, state in zip(layers, before, strict=True):
            vars(layer).update(state)


def hardware_of(model: nn.Module) -> Hardware:
    return next(iter(converted_layers(model).values())).hardware


def _checked(hardware: Hardware, settings: AnalogSettings, chip: Chip | None) -> Hardware:
    for age in settings.ages:
        hardware.changed(age=age)
    if chip is not None and settings.method not in ("snr", "greedy"):
        raise NomacError(f"Only snr and greedy run on a chip, not {settings.method}. Try greedy with start='tune'.")
    if chip is not None and (settings.distributed or settings.work_dir):
        raise NomacError(
            "A chip serves one process, and resumes by its Bench's journal. Drop distributed and work_dir."
        )
    if chip is not None and (settings.fit_adc or hardware.adc.adjustable):
        raise NomacError("A chip is given only DAC ranges, so its hardware must not have an adjustable ADC.")
    if settings.fit_adc and not hardware.adc.enabled:
        raise NomacError(f"The hardware {hardware.name} has no ADC to fit.")
    if "snr" in (settings.method, settings.start) and not (chip or hardware.noise.output or hardware.adc.enabled):
        raise NomacError(f"The hardware {hardware.name} has no output noise and no ADC, so snr has no target.")
    return hardware.changed(adc={"adjustable": True}) if settings.fit_adc else hardware


def _first_ranges(job: Job, hardware: Hardware, settings: AnalogSettings, rule: str, bench: Bench | None) -> None:
    """Watch the float model block by block, and put an analog layer in each chosen layer's place."""
    batches = job.with_openings() if settings.precondition else job.batches
    replay, source = job.replay(batches), job.original.get_submodule
    waiting: list[RangeRule] = []  # A chip's journal is of the whole model, so its rules wait for all layers.

    def measure(stage: list[list[str]]) -> dict[str, AnalogLayer]:
        preconditioners = _preconditioners(job, replay, stage, hardware, settings) if settings.precondition else {}
        rules = {}
        for name in (name for names in stage for name in names):
            layer = AnalogLayer(source(name), name, hardware, preconditioners.get(name))
            rules[name] = RangeRule(layer, rule, settings, job.ranks)
        with observing(replay, rules, openings=False):
            replay.advance()
        for each in rules.values():
            each.merge()
            if not each.reached:
                each.layer.input_range.zero_()
            waiting.append(each) if bench else _apply(job, each, None)
        return {name: each.layer for name, each in rules.items()}

    def empty(name: str, layout: dict[str, Any]) -> AnalogLayer:
        return AnalogLayer.empty(source(name), name, hardware, layout)

    layers: dict[str, AnalogLayer] = {}
    for index, stage in enumerate(track(replay, "Measuring inputs", len(replay))):
        layers |= job.journal.layers(f"ranges-{index}", partial(measure, stage), empty)
        job.pager.clear()
    if bench:
        bench.open(job, layers, settings)
        for each in waiting:
            with bench.running([each.layer], job.record.notes) if rule == "snr" else nullcontext():
                _apply(job, each, bench)
    if unreached := [name for name, layer in layers.items() if not layer.input_range.any()]:
        reached = [layer.input_range.flatten() for layer in layers.values() if layer.input_range.any()]
        for name in unreached:
            layers[name].input_range.fill_(torch.cat(reached).median() if reached else 1)
        job.record.notes.append(f"No sample reached {some_of(unreached)}; each has the model's median range.")
    for layer in layers.values():
        layer.configure(hardware, settings.seed)
    job.install(layers)


def _apply(job: Job, rule: RangeRule, bench: Bench | None) -> None:
    if rule.reached:
        rule.apply(bench)
        rule.layer.reprogram()
    if rule.distribution:
        job.record.layers.setdefault(rule.layer.name, {})["distribution"] = rule.distribution


def _preconditioners(
    job: Job, replay: Replay, stage: list[list[str]], hardware: Hardware, settings: AnalogSettings
) -> dict[str, Any]:
    shapes = {names[0]: geometry_of(job.original.get_submodule(names[0])) for names in stage}
    samples = {name: InputSample(shape, settings.seed, job.pager.device, job.ranks) for name, shape in shapes.items()}
    firsts = {name: sample.openings for name, sample in samples.items()}
    with observing(replay, samples, openings=False), observing(replay, firsts, openings=True):
        replay.rehearse()
    chosen: dict[str, Any] = {}
    for names in stage:
        samples[names[0]].merge(job.ranks)
        for name in names if samples[names[0]].moments.count else ():
            chosen[name], gain = choose(job.original.get_submodule(name), samples[names[0]], hardware, settings)
            parts = [part for part, used in (chosen[name].parts if chosen[name] else {}).items() if used]
            job.record.layers[name] = {"preconditioner": parts, "preconditioned_error": gain}
    return chosen
