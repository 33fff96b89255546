"""What each tile does on the calibration data, and how much of the end-to-end error is its doing.

Near the float model the metric is about quadratic in the tiles' errors e. So with g the metric's gradient at a
tile's output, the sum of g . e over tiles is twice the metric, and each term is that tile's share. One backward
pass gives them all. A share is an estimate, and small ones can come out negative.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nomac.analog.layer import AnalogLayer
from nomac.analog.search import set_noise
from nomac.analog.tiling import Tile
from nomac.network.batches import Batch
from nomac.network.gradients import backpropagate
from nomac.network.job import Job
from nomac.network.matmul import product
from nomac.network.matrix import converted_layers
from nomac.network.objectives import choose_metric
from nomac.progress import track

QUANTILES = (0.001, 0.25, 0.5, 0.75, 0.999)
# Input histograms are of log2(|x| / range), with what lies beyond these edges in the end bins.
HISTOGRAM_EDGES = np.arange(-8, 4.5, 0.5)
_VALUES = 4096  # kept of each call, for a tile's distributions


class _Tally:
    """One tile's running sums."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.histogram = np.zeros(len(HISTOGRAM_EDGES) - 1, np.int64)
        self.outputs: list[Tensor] = []

    def add(self, layer: AnalogLayer, tile: Tile, x: Tensor, real: Tensor | None, gradient: Tensor) -> None:
        alpha = layer.ranges()[tile.row, tile.column].item()
        weights, scale = (tensor.to(x.device) for tensor in layer.tile_weights(tile))
        keep = slice(None) if real is None else real
        x, got = x[tile.group, keep, tile.inputs], layer.answer(tile, x, alpha)[keep]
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
            "blame": error.mul_(gradient[keep, tile.outputs]).sum(),
        }.items():
            self.sums[key] += float(value)
        sizes = (_some(x) / alpha).abs().log2().clamp(HISTOGRAM_EDGES[0], HISTOGRAM_EDGES[-1])
        self.histogram += np.histogram(sizes.numpy(), HISTOGRAM_EDGES)[0]
        self.outputs.append(_some(levels).half())  # A large model has tens of thousands of tiles.

    def figures(self, layer: AnalogLayer, tile: Tile, blame: float) -> dict[str, Any]:
        sums, outputs = self.sums, torch.cat(self.outputs).double().numpy()
        centred, spread = outputs - outputs.mean(), outputs.std() or 1.0
        step = layer.adc_range_of(tile) / layer.hardware.adc.levels
        odds = np.unique(np.round(outputs / step), return_counts=True)[1] / len(outputs)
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
            "input_histogram": self.histogram.tolist(),
        }


def _some(values: Tensor) -> Tensor:
    picks = torch.randint(values.numel(), (min(_VALUES, values.numel()),), generator=torch.Generator().manual_seed(0))
    return values.take(picks.to(values.device)).cpu()


def diagnose(job: Job, batches: list[Batch]) -> None:
    """Add each tile's figures, and each layer's share of the error, to the record."""
    layers = converted_layers(job.model)
    tallies: dict[tuple[str, int], _Tally] = defaultdict(_Tally)

    def count(batch: Batch, layer: AnalogLayer, draw: int, x: Tensor, gradient: Tensor) -> None:
        vectors, shape = layer.geometry.unfold(x)
        vectors, gradient = (
            layer.conditioned(vectors.float().contiguous()),
            layer.geometry.unfold_output(gradient).float(),
        )
        layer.draw, real = draw, batch.unpadded(shape)
        for tile in layer.tiles:
            tallies[layer.name, tile.index].add(layer, tile, vectors, real, gradient)

    def watch(batch: Batch, name: str, x: Tensor, output: Tensor) -> tuple[Tensor, Callable]:
        return x.clone(), partial(count, batch, layers[name], layers[name].draw)

    def loss(batch: Batch, output: Any) -> Tensor:
        with torch.no_grad():
            reference = batch.run(job.original)
        return choose_metric(None, reference, batch)(output, reference, batch)

    for index, batch in enumerate(track(batches, "Measuring tiles")):
        set_noise(layers.values(), index)
        backpropagate(job.model, job.pager, layers, batch, partial(loss, batch), partial(watch, batch))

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
