"""First ranges, from a layer's inputs alone: `absmax`, `quantile`, `ema` and `snr`."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nomac.analog.chip.bench import Bench
from nomac.analog.layer import AnalogLayer
from nomac.analog.ranges.distributions import draw_fitted
from nomac.analog.simulator.tiling import Tile
from nomac.errors import NomacError
from nomac.fit.statistics import Magnitudes, Reservoir
from nomac.runtime.ranks import Ranks
from nomac.settings import AnalogSettings

_EMA_DECAY = 0.9
_SAMPLED_TOKENS = 512
_DRAWN_BATCHES = 8
_SNR_ROUNDS, _SNR_TOLERANCE = 12, 0.02


class RangeRule:
    """Watches a layer's input vectors, then sets its ranges by one of the rules."""

    def __init__(self, layer: AnalogLayer, rule: str, settings: AnalogSettings, ranks: Ranks) -> None:
        self.layer, self.rule, self.settings, self.ranks = layer, rule, settings, ranks
        self.distribution: str | None = None
        self.reached = False
        # Tiles side by side read the same inputs.
        self._inputs = {(tile.group, tile.row): tile.inputs for tile in layer.tiles}
        self._magnitudes: dict[tuple[int, int], Magnitudes] = defaultdict(Magnitudes)
        self._peaks: dict[tuple[int, int], list[float]] = defaultdict(list)  # of each batch
        needs_sample = rule == "snr" or settings.fit_adc or settings.inputs == "fitted"
        shape = replace(layer.geometry, width=layer.tiles[-1].inputs.stop)
        self._sample = Reservoir(_SAMPLED_TOKENS, shape, settings.seed + ranks.rank) if needs_sample else None

    def __call__(self, vectors: Tensor) -> None:
        self.reached = True
        x = self.layer.conditioned(vectors)
        if self._sample:
            self._sample(x)
        if self.settings.inputs == "data":
            self._count(x)

    def merge(self) -> None:
        """Join what the ranks saw. Call it before `apply`."""
        self.reached = self.ranks.any(self.reached)
        if self._sample:
            self._sample.merge(self.ranks)
        for key in self._inputs if self.ranks.count > 1 else ():
            self._peaks[key] = self.ranks.concat(torch.tensor(self._peaks[key])).tolist()
            self._magnitudes[key].merge(self.ranks)

    def apply(self, bench: Bench | None = None) -> None:
        """With a `bench`, tiles in its journal are skipped, and `snr` adds the others to it."""
        sample = self._sample.vectors if self._sample else torch.empty(0)
        if self.settings.inputs == "fitted":
            drawn, self.distribution = draw_fitted(sample, _DRAWN_BATCHES * _SAMPLED_TOKENS, self.settings.seed)
            for sample in drawn.split(_SAMPLED_TOKENS, 1):
                self._count(sample)
            sample = sample.contiguous()

        layer = self.layer
        ranges = {key: self._statistic(key) for key in self._inputs}
        # A tile that saw only zeros may meet more later.
        usual = max(ranges.values()) or 1.0
        for tile in layer.tiles:
            layer.input_range[tile.row, tile.column] = ranges[tile.group, tile.row] or usual
        for tile in layer.tiles if self.rule == "snr" else ():
            if not (bench and bench.restore(layer, tile)):
                alpha = range_for_snr(layer, tile, sample, self.settings.snr)
                layer.input_range[tile.row, tile.column] = alpha
                if bench and self.settings.method == "snr":
                    bench.finish(layer, tile)
        if self.settings.fit_adc:
            bounds = [_adc_range(layer, tile, sample[tile.group], self.settings.quantile) for tile in layer.tiles]
            layer.adc_range = torch.tensor(bounds).view_as(layer.input_range)
        self._magnitudes.clear()
        self._sample = None

    def _count(self, x: Tensor) -> None:
        for key, inputs in self._inputs.items():
            part = x[key[0], :, inputs]
            if self.rule == "ema":
                self._peaks[key].append(part.abs().max().item())
            else:
                self._magnitudes[key](part)

    def _statistic(self, key: tuple[int, int]) -> float:
        if self.rule == "ema":
            return reduce(lambda average, peak: _EMA_DECAY * average + (1 - _EMA_DECAY) * peak, self._peaks[key])
        magnitudes = self._magnitudes[key]
        if self.rule == "absmax":
            return magnitudes.largest
        return magnitudes.quantile(self.settings.quantile) or magnitudes.largest


def range_for_snr(layer: AnalogLayer, tile: Tile, x: Tensor, decibels: float) -> float:
    """The range at which the columns' mean SNR against output noise meets a target.

    It only multiplies, so it runs on a chip as on the simulator. The noise is the spread of the answers to
    zeros, and no less than the ADC's rounding. Where clipping keeps the target out of reach, the result is the
    range that came closest.
    """
    hardware, scale = layer.hardware, layer.tile_weights(tile)[1].numpy()
    live, alpha = scale > 0, layer.input_range[tile.row, tile.column].item()
    if not live.any() or not x[tile.group, :, tile.inputs].any():
        return alpha

    def respond(x: Tensor) -> NDArray:
        """In output units, under noise of its own."""
        layer.draw += 1
        return layer.answer(tile, x, alpha).numpy()[:, live] / (alpha * scale[live])

    silence = respond(torch.zeros(len(x), 256, x.shape[2]))
    rounding = (layer.adc_range_of(tile) / hardware.adc.levels) ** 2 / 12 * hardware.adc.enabled
    heard = float(silence.var(0, ddof=1).mean())
    if not (noise := max(heard, rounding)):
        raise NomacError(f"Layer {layer.name!r} shows no output noise, so snr has no target.")
    target, tried = 10 ** (decibels / 10), {}
    for _ in range(_SNR_ROUNDS):
        answers = respond(x) - silence.mean(0)
        ratio = max(float(np.square(answers).mean()) - heard, 1e-3 * noise) / noise / target
        tried[alpha] = abs(np.log(ratio))
        if tried[alpha] < _SNR_TOLERANCE:
            break
        alpha *= ratio**0.5
    closest = min(tried.values())
    return max(alpha for alpha, miss in tried.items() if miss <= closest + _SNR_TOLERANCE)


def _adc_range(layer: AnalogLayer, tile: Tile, x: Tensor, share: float) -> float:
    """A quantile of the tile's noiseless outputs, with room for the noise."""
    alpha = layer.input_range[tile.row, tile.column]
    outputs = Magnitudes()
    outputs((x[:, tile.inputs] / alpha).clamp(-1, 1) @ layer.tile_weights(tile)[0].T)
    return outputs.quantile(share) + 3 * layer.hardware.noise.output or layer.hardware.adc.range
