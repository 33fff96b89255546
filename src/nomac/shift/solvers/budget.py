"""`target_bits`: each layer's code width, from how much its error matters and what it costs to store."""

import heapq
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nomac.data.batches import Batch, regroup, spread
from nomac.errors import NomacError
from nomac.fit import sensitivity
from nomac.fit.gradients import backpropagate, try_out
from nomac.fit.job import Job
from nomac.fit.metrics import has_logits
from nomac.model.matrix import weight_count
from nomac.progress import track
from nomac.settings import ShiftSettings
from nomac.shift.costs import stored_bytes
from nomac.shift.layer import ShiftLayer
from nomac.shift.solvers.fitting import format_for, is_coarse

_TOKENS = 4096
# `joint`'s signal-to-error ratio on Gaussian weights, in dB, by lattice: with one basis, and with two.
DECIBELS = {
    "pot2": (8.2, 12.1),
    "wide2": (9.1, 12.7),
    "pot3": (13.5, 17.8),
    "pot4": (14.1, 18.9),
    "sum4": (20.0, 24.5),
}


def check_target(job: Job, settings: ShiftSettings) -> None:
    """Refuse a size that even 2-bit codes would exceed, once all else that a layer stores is counted."""
    centred = bool(job.batches) and is_coarse(settings)
    parts = {"scale": True, "centre": centred, "hadamard": settings.hadamard}
    smallest = format_for(2, settings)
    readers = [[name] for name in job.layers]
    if job.batches:
        readers = [names for stage in job.replay(job.batches[:1]).stages for names in stage]
    size = weights = 0
    for names in readers:
        layers = []
        for source in map(job.original.get_submodule, names):
            layout = {"lattice": smallest.lattice, "bases": smallest.bases, "grouped": not settings.hadamard}
            layout |= {"preconditioner": parts, "act_bits": settings.act_bits, "clip": 1.0}
            layout |= {"static": settings.act_scale == "static", "bias": centred or source.bias is not None}
            layers.append(ShiftLayer.empty(source, layout))
            layers[-1].preconditioner = layers[0].preconditioner
        size += stored_bytes(layers).total()
        weights += weight_count(layers)
    least = math.ceil(800 * size / weights) / 100
    if settings.target_bits and settings.target_bits < 8 * size / weights:
        remedy = "Raise it, or pass --bases 1" if settings.bases == 2 else "Raise it"
        raise NomacError(
            f"target_bits is too low: it must be at least {least:.2f} for this model, which is its size with 2-bit "
            f"codes throughout. {remedy}."
        )


def allocate(job: Job, layers: dict[str, ShiftLayer], settings: ShiftSettings) -> dict[str, int]:
    """From `layers` converted at one width, the widths with the least expected error within the budget."""
    harm = _harm(job, layers, settings.seed) if job.batches else dict.fromkeys(layers, 1.0)

    def size(name: str, bits: int) -> int:
        layer = layers[name]
        return len(layer.packed) * sum(format_for(bits, settings).sections(layer.preconditioner.width))

    def error(name: str, bits: int) -> float:
        own, other = (DECIBELS[f.lattice][f.bases - 1] for f in (layers[name].format, format_for(bits, settings)))
        return harm[name] * 10 ** ((own - other) / 10)

    def upgrade(name: str, bits: int) -> tuple[float, str, int]:
        return (
            (error(name, bits) - error(name, bits - 1)) / (size(name, bits) - size(name, bits - 1)),
            name,
            bits,
        )

    weights, widths = weight_count(layers.values()), dict.fromkeys(layers, 2)
    spent = stored_bytes(layers.values()).total() + sum(size(name, 2) - layers[name].packed.numel() for name in layers)
    assert settings.target_bits
    budget = round(settings.target_bits * weights / 8, 3)  # A size that is met exactly must not miss by rounding.
    queue = sorted(upgrade(name, 3) for name in layers)
    while queue:
        _, name, bits = heapq.heappop(queue)
        if spent + (extra := size(name, bits) - size(name, bits - 1)) <= budget:
            widths[name], spent = bits, spent + extra
            if bits < 4:
                heapq.heappush(queue, upgrade(name, bits + 1))
    return widths


def _harm(job: Job, layers: dict[str, ShiftLayer], seed: int) -> dict[str, float]:
    """Each layer's part of the end-to-end error, from its error on the float model's inputs."""
    harm, indices = torch.zeros(len(layers), dtype=torch.float64), {name: k for k, name in enumerate(layers)}
    generator = torch.Generator().manual_seed(seed + job.ranks.rank)
    job.pager.adopt(nn.ModuleList(layers.values()))

    def add(name: str, error: Tensor, gradient: Tensor) -> None:
        unfold = layers[name].geometry.unfold_output
        harm[indices[name]] += sensitivity.harm(unfold(error), unfold(gradient))

    def watch(name: str, x: Tensor, output: Tensor) -> tuple[Tensor, Callable]:
        return layers[name](x) - output, partial(add, name)

    def probed(batch: Batch, output: Any) -> Tensor:
        return sensitivity.probe(output, batch, generator, has_logits(output))

    batches = spread(regroup(job.batches, 512), _TOKENS)
    overwrites = try_out(job.original, layers, batches[0]).overwrites
    for batch in track([batches[index] for index in job.ranks.share(len(batches))], "Measuring sensitivity"):
        backpropagate(job.original, job.pager, layers, batch, partial(probed, batch), watch, overwrites)
    return dict(zip(layers, job.ranks.sum(harm).tolist(), strict=True))
