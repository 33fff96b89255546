"""`nomac.quantize`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from nomac.data.calibration import Data
from nomac.errors import NomacError, validating
from nomac.fit.job import Job, Model, start
from nomac.fit.statistics import Moments, observing
from nomac.model.matrix import geometry_of
from nomac.progress import track
from nomac.runtime.defaults import usual_defaults
from nomac.settings import ShiftSettings
from nomac.shift import costs, multiplications
from nomac.shift.format import LARGEST_WIDTH
from nomac.shift.layer import ShiftLayer
from nomac.shift.solvers.budget import allocate, check_target
from nomac.shift.solvers.fitting import Fitting, format_for
from nomac.shift.solvers.refine import refine
from nomac.summary import some_of

Fittings = Iterator[tuple[list[str], Fitting]]

_RUN = 8  # layers that count as a block where there is no data to replay


@torch.inference_mode(False)  # Some options take gradients, whatever mode the caller is in.
@usual_defaults()
def quantize(model: Model, data: Data = None, **options: Any) -> nn.Module:
    """A copy of `model` whose matrix layers hold packed power-of-two weights and run on integers.

    `model` is a module, or a Hugging Face name or folder. `data` is an iterable of batches, or a path.
    `options` are the fields of `ShiftSettings`.
    """
    with validating("option"):
        settings = ShiftSettings(**options)
    need: Literal["none", "helps", "required"] = "none" if settings.method == "geo" else "helps"
    if settings.method == "ref" or settings.act_scale == "static" or settings.refine:
        need = "required"
    job = start("shift", model, data, settings, need)
    _check_sizes(job, settings)

    with torch.no_grad():
        layers = _convert(
            job, settings, dict.fromkeys(job.layers, 3 if settings.target_bits else settings.bits), "layers"
        )
        if settings.target_bits:
            layers = _convert(job, settings, allocate(job, layers, settings), "mixed")
        job.install(layers)
        if settings.refine:
            with job.pager.repeating():
                job.record.totals["refined"] = refine(job, settings.seed)
    job.record.totals["multiplications"] = multiplications.of_one_vector(job.model)
    job.measure_fit(partial(multiplications.counting, job.model, totals=job.record.totals))
    _note_thin_data(job, settings)
    job.record.totals |= {
        "bits": costs.bits_per_weight(layers.values()),
        "bytes": dict(costs.stored_bytes(layers.values())),
    }
    return job.finish()


def _check_sizes(job: Job, settings: ShiftSettings) -> None:
    shapes = {name: geometry_of(job.original.get_submodule(name)) for name in job.layers}
    for name, shape in shapes.items():
        if shape.width > LARGEST_WIDTH:
            raise NomacError(f"Layer {name!r} has {shape.width} inputs, and the limit is {LARGEST_WIDTH}. Exclude it.")
    if settings.target_bits:
        check_target(job, settings)


def _convert(job: Job, settings: ShiftSettings, bits: dict[str, int], label: str) -> dict[str, ShiftLayer]:
    def make(fit: Callable[[], Fittings]) -> dict[str, ShiftLayer]:
        made = {}
        for names, fitting in fit():
            found = fitting.layers([format_for(bits[name], settings) for name in names])
            for name, weight, layer in zip(names, fitting.weights, found, strict=True):
                made[name], count = layer, fitting.moments.count if fitting.moments else 0
                job.record.layers[name] = {"bits": bits[name], "vectors": count} | _angles(weight, layer)
        return made

    def empty(name: str, layout: dict[str, Any]) -> ShiftLayer:
        return ShiftLayer.empty(job.original.get_submodule(name), layout)

    layers: dict[str, ShiftLayer] = {}
    for index, (stage, fit) in enumerate(stages(job, settings)):
        layers |= job.journal.layers(f"{label}-{index}", partial(make, fit), empty)
        for first, *others in stage:
            for name in others:  # The journal gives each layer a copy.
                layers[name].preconditioner = layers[first].preconditioner
        job.pager.clear()
    return {name: layers[name] for name in job.layers}


def stages(job: Job, settings: ShiftSettings) -> Iterator[tuple[list[list[str]], Callable[[], Fittings]]]:
    """Each block's sets of layers that read the same tensor, and a function that measures their float inputs."""
    static, gram = settings.act_scale == "static", bool(job.batches) and settings.method != "geo"
    batches = job.with_openings() if settings.method == "joint" else job.batches
    replay = job.replay(batches) if batches else None

    def fit(stage: list[list[str]]) -> Fittings:
        widths = {names[0]: geometry_of(job.original.get_submodule(names[0])).width for names in stage}
        statistics = {name: Moments(width, gram, job.pager.device) for name, width in widths.items()}
        if replay is not None:
            with observing(replay, statistics):
                replay.rehearse() if static else replay.advance()
        for moments in statistics.values():
            moments.merge(job.ranks)
        fittings = {names[0]: Fitting(job, names, statistics.pop(names[0]), settings) for names in stage}
        if replay is not None and static:
            with observing(replay, fittings):
                replay.advance()
        return ((names, fittings.pop(names[0])) for names in stage)

    runs = [[[name] for name in job.layers[start : start + _RUN]] for start in range(0, len(job.layers), _RUN)]
    plan = runs if replay is None else replay
    return ((stage, partial(fit, stage)) for stage in track(plan, "Quantizing", len(plan)))


def _angles(weight: torch.Tensor, layer: ShiftLayer) -> dict[str, Any]:
    """Relative error and mean angle in degrees of some preconditioned rows: with b1 alone, then with both bases."""
    every = max(1, len(weight) // 32)
    wanted, matrix = layer.preconditioner.weights(weight[::every].float()), layer.matrix.take(slice(None, None, every))
    wanted, errors, angles = wanted.double(), [], []
    for bases in (1, 2):
        rounded = torch.from_numpy(matrix.dequantize(bases)).double()
        norms = wanted.norm(dim=1) * rounded.norm(dim=1)
        cosines = (wanted * rounded).sum(1)[norms > 0] / norms[norms > 0]
        errors.append(float((wanted - rounded).norm() / (wanted.norm() or 1)))
        angles.append(math.degrees(cosines.clamp(-1, 1).arccos().mean()) if len(cosines) else 0.0)
    return {"error": errors, "angle": angles}


def _note_thin_data(job: Job, settings: ShiftSettings) -> None:
    counts = {name: job.record.layers[name]["vectors"] for name in job.layers}
    if not job.batches:
        if settings.method == "joint":
            job.record.notes.append("Quantized with no data. Pass --data for much less error.")
        return
    if unreached := [name for name, count in counts.items() if not count]:
        job.record.notes.append(f"No sample reached {some_of(unreached)}; quantized with no data.")
    widths = {name: geometry_of(job.original.get_submodule(name)).width for name in job.layers}
    if thin := [name for name, count in counts.items() if 0 < count < widths[name] and settings.method != "geo"]:
        job.record.notes.append(
            f"The data is thin: {len(thin)} layers saw fewer vectors than they have inputs, such as {thin[0]} "
            f"({counts[thin[0]]} for {widths[thin[0]]}). More data will lower the error."
        )
