"""What each tile does on the calibration data, and how much of the end-to-end error is its doing.

The shares come from one backward pass, as `fit/sensitivity.py` describes. They are of KL for a language model,
and otherwise of the output's squared error.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nomac.analog.layer import AnalogLayer
from nomac.analog.ranges.search import set_noise
from nomac.analog.simulator.tiling import Tile
from nomac.data.batches import Batch
from nomac.errors import NomacError, first_line
from nomac.fit.gradients import backpropagate, try_out
from nomac.fit.job import Job
from nomac.fit.objectives import has_token_logits, is_text_classifier
from nomac.fit.sensitivity import harm, probe
from nomac.model.matrix import converted_layers
from nomac.numerics.matmul import product
from nomac.progress import track

QUANTILES = (0.001, 0.25, 0.5, 0.75, 0.999)
# Input histograms are of log2(|x| / range), with what lies beyond these edges in the end bins.
HISTOGRAM_EDGES = np.arange(-8, 4.5, 0.5)
_CAP = 3  # times the median length of a tile's errors
_VALUES = 4096  # kept of each call, for a tile's distributions


class _Tally:
    """One tile's running sums."""

    def __init__(self, searched: bool) -> None:
        self.searched = searched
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
            "harm": harm(_capped(error) if self.searched else error, gradient[keep, tile.outputs]),
        }.items():
            self.sums[key] += float(value)
        sizes = (_some(x) / alpha).abs().log2().clamp(HISTOGRAM_EDGES[0], HISTOGRAM_EDGES[-1])
        self.histogram += np.histogram(sizes.numpy(), HISTOGRAM_EDGES)[0]
        self.outputs.append(_some(levels).half())  # A large model has tens of thousands of tiles.

    def figures(self, layer: AnalogLayer, tile: Tile, whole_harm: float) -> dict[str, Any]:
        sums, outputs = self.sums, torch.cat(self.outputs).double().numpy()
        centred, spread = outputs - outputs.mean(), outputs.std() or 1.0
        step = layer.adc_range_of(tile) / layer.hardware.adc.levels
        odds = np.unique(np.round(outputs / step), return_counts=True)[1] / len(outputs)
        return {
            "clipped": sums["clipped"] / sums["inputs"],
            "saturated": sums["saturated"] / sums["outputs"],
            "snr": 10 * np.log10((sums["signal"] + 1e-30) / (sums["error"] + 1e-30)),
            "error_share": sums["harm"] / whole_harm if whole_harm else None,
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


def _capped(error: Tensor) -> Tensor:
    """The errors of [vectors, outputs], with no vector's more than a few times as long as the median.

    A search may clip a few huge activations hard, such as those of a transformer's separator tokens, and fit all later
    ranges to that. A linear estimate would blame the tile for several times the model's whole error, though keeping it
    digital gains nothing of the kind.
    """
    lengths = error.norm(dim=1, keepdim=True)
    cap = _CAP * lengths.median()
    return error * torch.where(lengths > cap, cap / lengths, 1) if cap > 0 else error


def _some(values: Tensor) -> Tensor:
    picks = torch.randint(values.numel(), (min(_VALUES, values.numel()),), generator=torch.Generator().manual_seed(0))
    return values.take(picks.to(values.device)).cpu()


def diagnose(job: Job, batches: list[Batch]) -> None:
    """Add each tile's figures, and each layer's share of the error, to the record.

    The conversion is finished by now, so whatever cannot be measured is left out, with a note.
    """
    try:
        _record(job, _tally(job, batches, gradients=True))
    except Exception as error:
        missing, cause = "Shares of the error", first_line(error)
    else:
        return
    try:
        _record(job, _tally(job, batches, gradients=False))
    except Exception as error:
        missing, cause = "The tiles' figures", first_line(error)
        _record(job, {})
    job.record.notes.append(f"{missing} could not be measured: {cause}")


def _tally(job: Job, batches: list[Batch], gradients: bool) -> dict[tuple[str, int], _Tally]:
    """The sums of each tile that the batches reach, by its layer's name and its index."""
    generator = torch.Generator().manual_seed(0)
    layers = converted_layers(job.model)
    tallies: dict[tuple[str, int], _Tally] = defaultdict(partial(_Tally, searched=bool(job.record.totals["history"])))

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

    def probed(batch: Batch, output: Any) -> Tensor:
        predicts_tokens = has_token_logits(output, batch) and not is_text_classifier(job.model, batch)
        return probe(output, batch, generator, predicts_tokens)

    overwrites = gradients and try_out(job.original, job.layers, batches[0]).overwrites
    for index, batch in enumerate(track(batches, "Measuring tiles")):
        set_noise(layers.values(), index)
        loss = partial(probed, batch) if gradients else None
        backpropagate(job.model, job.pager, layers, batch, loss, partial(watch, batch), overwrites)
    return tallies


def _record(job: Job, tallies: dict[tuple[str, int], _Tally]) -> None:
    whole_harm = sum(tally.sums["harm"] for tally in tallies.values())
    if not math.isfinite(whole_harm):
        raise NomacError("The converted model's output or its gradient has NaN or infinity.")
    for name, layer in converted_layers(job.model).items():
        tiles = []
        for tile in layer.tiles:
            tally = tallies.get((name, tile.index))
            figures = {
                "row": tile.row,
                "column": tile.column,
                "range": layer.ranges()[tile.row, tile.column].item(),
            }
            tiles.append(figures | (tally.figures(layer, tile, whole_harm) if tally else {}))
        share = sum(tile.get("error_share") or 0 for tile in tiles) if whole_harm else None
        job.record.layers.setdefault(name, {}).update(error_share=share, tiles=tiles)
