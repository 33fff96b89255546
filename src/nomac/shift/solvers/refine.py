"""`refine`: a short end-to-end fit of the float numbers that a shift layer stores. No code changes.

Each row's step, each channel's gain and each stored bias move by the gradient of the distance from the float
model. Some data is held back, and the fit is kept only if it does better there.
"""

import itertools
import random

import torch
from torch import Tensor, nn

from nomac.data.batches import Batch, hold_back, regroup
from nomac.fit.gradients import keeping_activations, try_out
from nomac.fit.job import Job
from nomac.fit.objectives import choose_metric
from nomac.model.matrix import MatrixLayer, converted_layers
from nomac.model.surgery import replace
from nomac.numerics.matmul import ROUGH
from nomac.progress import track
from nomac.shift.layer import ShiftLayer

_STEPS = 96
_RATE = 2e-3


class _Surrogate(MatrixLayer):
    """A shift layer in floats, with a factor on each of the numbers to fit."""

    def __init__(self, source: nn.Module, layer: ShiftLayer, gains: Tensor) -> None:
        super().__init__(source)
        self.gains = gains
        self.dense = layer.effective()[0].to(gains.device, ROUGH).view(self.geometry.groups, -1, self.geometry.width)
        self.steps, self.shifts = (gains.new_zeros(self.geometry.outputs, requires_grad=True) for _ in range(2))
        self.centre = layer.preconditioner.terms()[0].to(gains.device)
        self.offset = None if layer.bias is None else layer.bias.to(gains.device)
        self.spread: Tensor | None = None  # of each output, which is the unit of its bias's change

    def multiply(self, vectors: Tensor) -> Tensor:
        x = ((vectors - self.centre) * self.gains.exp()).to(ROUGH)
        y = (x @ self.dense.mT).transpose(0, 1).flatten(1) * self.steps.exp()
        if self.offset is None:
            return y
        if self.spread is None and len(y) and not torch.is_grad_enabled():
            self.spread = y.abs().median(0).values
        return y + (self.offset + self.shifts * (0 if self.spread is None else self.spread))


def refine(job: Job, seed: int) -> list[float]:
    """Returns the score on the held-back data before and after."""
    training, held = hold_back(regroup(job.batches, 512))
    layers = converted_layers(job.model)
    transforms = dict.fromkeys(layer.preconditioner for layer in layers.values())
    gains = {
        each: torch.zeros(each.inputs, device=job.pager.device, requires_grad=each.parts["scale"])
        for each in transforms
    }
    swaps = {
        layer: _Surrogate(job.original.get_submodule(name), layer, gains[layer.preconditioner])
        for name, layer in layers.items()
    }

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        with torch.no_grad():
            reference = batch.run(job.original)
        return choose_metric(None, reference, batch)(batch.run(model), reference, batch)

    def score() -> float:
        own = sum(loss(job.model, held[index]).item() for index in job.ranks.share(len(held)))
        return job.ranks.sum(torch.tensor(own, dtype=torch.float64)).item() / len(held)

    before, overwrites = score(), try_out(job.original, layers, training[0]).overwrites
    model = replace(job.model, dict(swaps))
    fitted = [*gains.values(), *(t for s in swaps.values() for t in (s.steps, s.shifts))]
    optimizer = torch.optim.Adam(fitted, _RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    shuffled = random.Random(seed).sample(training, len(training))
    batches = itertools.islice(itertools.cycle(shuffled), job.ranks.rank, None, job.ranks.count)
    shuffled[0].run(model)  # All ranks take the outputs' spreads from the same batch.
    for _ in track(range(_STEPS), "Refining scales"):
        optimizer.zero_grad()
        with torch.enable_grad(), keeping_activations(model, job.pager, overwrites):
            loss(model, next(batches)).backward()
        job.ranks.sum_gradients(fitted)
        optimizer.step()
        schedule.step()
    replace(model, {surrogate: layer for layer, surrogate in swaps.items()})

    saved = [{key: t.clone() for key, t in layer.state_dict().items()} for layer in swaps]
    for transform, change in gains.items():
        if transform.gain is not None:
            transform.gain.copy_(transform.gain * change.exp().cpu())
    for layer, surrogate in swaps.items():
        layer.steps.copy_(layer.steps * surrogate.steps.exp().cpu())
        if surrogate.spread is not None:
            layer.bias += (surrogate.shifts * surrogate.spread).cpu()
        layer.rest()
    if not (after := score()) < before:
        for layer, state in zip(swaps, saved, strict=True):
            layer.load_state_dict(state)
        return [before, before]
    return [before, after]
