"""What each tile does on the calibration data, and how much of the end-to-end error is its doing.

Near the float model the metric is about quadratic in the tiles' errors e. So with g the metric's gradient at a
tile's output, the sum of g . e over tiles is twice the metric, and each term is that tile's share. One backward
pass gives them all. A share is an estimate, and small ones can come out negative.
"""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nomac.analog.layer import AnalogLayer
from nomac.analog.search import set_noise
from nomac.analog.tiling import Tile
from nomac.network.batches import Batch
from nomac.network.job import Job
from nomac.network.matmul import product
from nomac.network.matrix import converted_layers
from nomac.network.metrics import choose_metric
from nomac.progress import track

QUANTILES = (0.001, 0.25, 0.5, 0.75, 0.999)
# Input histograms are of log2(|x| / range), with what lies beyond these edges in the end bins.
HISTOGRAM_EDGES = np.arange(-8, 4.5, 0.5)
_VALUES = 4096  # kept of each call, for a tile's distributions


class _Tally:
    """One tile's running sums."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def add(self, layer: AnalogLayer, tile: Tile, x: Tensor, real: Tensor | None, gradient: Tensor | None) -> None:
        alpha, (weights, scale) = layer.ranges()[tile.row, tile.column].item(), layer.tile_weights(tile)
        out = torch.zeros(len(x), layer.geometry.outputs)
        layer.run_tile(tile, x.numpy(), alpha, out.numpy())
        keep = slice(None) if real is None else real
        x, got = x[keep, tile.inputs], out[keep, tile.outputs]
        exact = product(x, weights).mul_(scale)
        error = got - exact
        levels = got.div_(torch.where(scale > 0, scale, 1) * alpha * layer.compensation(tile))
        limit = layer.adc_range_of(tile) * (1 - 1e-4) if layer.hardware.adc.enabled else torch.inf
        for key, value in {
            "inputs": x.numel(),
            "clipped": torch.count_nonzero(x.abs() > alpha) * layer.hardware.dac.enabled,
            "outputs": got.numel(),
            "saturated": torch.count_nonzero(levels.abs() >= limit),
            "signal": exact.norm() ** 2,
            "error": error.norm() ** 2,
            "blame": 0 if gradient is None else error.mul_(gradient[keep, tile.outputs]).sum(),
        }.items():
            self.sums[key] += float(value)
        self.inputs.append(_some(x) / alpha)
        self.outputs.append(_some(levels))

    def figures(self, layer: AnalogLayer, tile: Tile, blame: float) -> dict[str, Any]:
        sums, outputs = self.sums, torch.cat(self.outputs).double().numpy()
        centred, spread = outputs - outputs.mean(), outputs.std() or 1.0
        step = layer.adc_range_of(tile) / layer.hardware.adc.levels
        odds = np.unique(np.round(outputs / step), return_counts=True)[1] / len(outputs)
        sizes = torch.cat(self.inputs).abs().log2().clamp(HISTOGRAM_EDGES[0], HISTOGRAM_EDGES[-1])
        return {
            "clipped": sums["clipped"] / sums["inputs"],
            "saturated": sums["saturated"] / sums["outputs"],
            "snr": 10 * np.log10((sums["signal"] + 1e-30) / (sums["error"] + 1e-30)),
            "error_share": sums["blame"] / blame if blame > 0 else None,
            "output": {
                "mean": outputs.mean(),
                "std": outputs.std(),
                "skew": np.mean(centred * centred * centred) / spread**3,
                "kurtosis": np.mean(np.square(centred * centred)) / spread**4,
                "quantiles": np.quantile(outputs, QUANTILES).tolist(),
                "entropy": -(odds * np.log2(odds)).sum(),
            },
            "input_histogram": np.histogram(sizes.numpy(), HISTOGRAM_EDGES)[0].tolist(),
        }


def _some(values: Tensor) -> Tensor:
    picks = torch.randint(values.numel(), (min(_VALUES, values.numel()),), generator=torch.Generator().manual_seed(0))
    return values.take(picks)


def diagnose(job: Job, batches: list[Batch]) -> None:
    """Add each tile's figures, and each layer's share of the error, to the record."""
    layers = converted_layers(job.model)
    tallies: dict[tuple[str, int], _Tally] = defaultdict(_Tally)
    for index, batch in enumerate(track(batches, "Measuring tiles")):
        set_noise(layers.values(), index)
        for layer, draw, x, gradient in _calls(job, layers, batch):
            vectors, shape = layer.geometry.unfold(x)
            vectors, layer.draw = layer.conditioned(vectors.float().contiguous()), draw
            if gradient is not None:
                gradient = layer.geometry.unfold_output(gradient).float()
            real = batch.unpadded(shape)
            for tile in layer.tiles:
                tallies[layer.name, tile.index].add(layer, tile, vectors[tile.group], real, gradient)

    blame = sum(tally.sums["blame"] for tally in tallies.values())
    for name, layer in layers.items():
        tiles = []
        for tile in layer.tiles:
            tally = tallies.get((name, tile.index))
            figures = {
                "row": tile.row,
                "column": tile.column,
                "range": layer.ranges()[tile.row, tile.column].item(),
            }
            tiles.append(figures | (tally.figures(layer, tile, blame) if tally else {}))
        share = sum(tile.get("error_share") or 0 for tile in tiles) if blame > 0 else None
        job.record.layers.setdefault(name, {}).update(error_share=share, tiles=tiles)


def _calls(
    job: Job, layers: dict[str, AnalogLayer], batch: Batch
) -> list[tuple[AnalogLayer, int, Tensor, Tensor | None]]:
    """Each call of a layer: its noise, its input, and the metric's gradient at its output."""
    calls, probes = [], []

    def note(layer: AnalogLayer, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        if output.numel():
            calls.append((layer, layer.draw, (*args, *kwargs.values())[0].detach().clone()))
            probes.append(output.new_zeros(()).expand_as(output).requires_grad_())
            output = output + probes[-1]
        return output

    with torch.no_grad():
        reference = batch.run(job.original)
    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        loss = choose_metric(None, reference, batch)(batch.run(job.model), reference, batch)
    gradients = torch.autograd.grad(loss, probes, allow_unused=True) if loss.requires_grad else [None] * len(calls)
    return [(*call, gradient) for call, gradient in zip(calls, gradients, strict=True)]
