"""A layer's tiles with their weights on them, stacked so that one kernel can run them all."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nomac.analog.hardware.config import Hardware
from nomac.analog.hardware.noise import key_of
from nomac.analog.kernels import TILE, Work, cpu
from nomac.analog.simulator.crossbar import Crossbar
from nomac.analog.simulator.tiling import Tile
from nomac.numerics.matmul import ROUGH
from nomac.runtime.device import gpu_kernels

# Of a top conductance, to find its effect. A smaller one would drown in the jitter of the drift compensation.
_NUDGE = 0.9
# A share of the output with every input at full scale. Real inputs lose a fifth of that.
_SLIGHT_DROOP = 0.05


def kernels_for(x: Tensor) -> Any:
    return cpu if x.is_cpu else gpu_kernels("analog.kernels.gpu")


class Bank:
    """Always programmed on the CPU, so a seed is the same chip on any device.

    `weights_of` gives a tile's weights in [-1, 1] and its columns' scales, and `keys` decide each tile's luck.

    Where output noise dithers the ADC, a search replaces the rounding by noise of the same power. The metric is
    then smooth in the ranges. It also keeps the weights in the quicker type, whose error is far below that noise,
    and leaves out a slight IR drop, which costs two more products.
    """

    def __init__(
        self,
        tiles: list[Tile],
        weights_of: Callable[[Tile], tuple[Tensor, Tensor]],
        keys: list[int],
        hardware: Hardware,
        searching: bool = False,
        sensitive: bool = False,
    ) -> None:
        self.hardware, self._keys, self._across = hardware, keys, tiles[-1].column + 1
        self._smooth = searching and hardware.noise.output >= 0.01
        shape = (len(tiles), max(tile.shape[0] for tile in tiles), tiles[0].shape[1])
        self.weights = torch.zeros(shape, dtype=ROUGH if self._smooth else torch.float32)
        # How the devices' error grows with the log of a column's top conductance.
        self.sensitivity = torch.zeros(shape) if sensitive else None
        self.compensations: list[float] = []
        self._tiles, columns = np.zeros(len(tiles), TILE), np.zeros((len(tiles), 3, shape[1]), np.float32)
        for index, (tile, key) in enumerate(zip(tiles, keys, strict=True)):
            (weights, scale), (height, rows) = weights_of(tile), tile.shape
            crossbar = Crossbar(weights, hardware, key)
            self.weights[index, :height, :rows] = crossbar.weights
            self.compensations.append(crossbar.compensation)
            own = columns[index, :, :height]
            own[0], own[1], own[2] = crossbar.gain, crossbar.offset, scale.numpy() * crossbar.compensation
            self._describe(self._tiles[index], tile, crossbar)
            if self.sensitivity is not None:
                lower = Crossbar(weights * _NUDGE, hardware, key)  # the same devices with a lower top
                lowered = lower.weights * (lower.compensation / crossbar.compensation / _NUDGE)
                self.sensitivity[index, :height, :rows] = (crossbar.weights - lowered) / -math.log(_NUDGE)
        self._columns, self._transfer = torch.from_numpy(columns), torch.tensor(hardware.adc.transfer).float()
        self._set_adcs(self._tiles, hardware.adc.range if hardware.adc.enabled else math.inf)

    def move(self, device: torch.device) -> None:
        for name, value in vars(self).items() if device != self.weights.device else ():
            if isinstance(value, Tensor):
                vars(self)[name] = value.to(device)

    def effective(self, tile: Tile) -> Tensor:
        """The tile's matrix in the layer's units, without converters or the noise of a read."""
        (columns, rows), (gain, _, scale) = tile.shape, self._columns[tile.index]
        return (self.weights[tile.index] * (gain * scale)[:, None])[:columns, :rows].cpu()

    def work(
        self, alphas: Any, draw: int, adc_ranges: Any = None, lifts: Tensor | None = None, only: Tile | None = None
    ) -> Work:
        """One call of all tiles, or of `only` one, with the noise of `draw`.

        `lifts` [tiles, columns] are top conductances, as shares of those that the tiles were programmed with.
        """
        span = slice(None) if only is None else slice(only.index, only.index + 1)
        tiles, weights, columns = self._tiles[span].copy(), self.weights, self._columns
        keys = np.array([key_of(key, draw) for key in self._keys[span]])
        tiles["alpha"], tiles["key"], tiles["salt"] = alphas, keys, keys >> 24
        if adc_ranges is not None:
            self._set_adcs(tiles, adc_ranges[span])
        if lifts is not None:
            columns = columns * torch.stack([lifts, torch.ones_like(lifts), 1 / lifts], 1).to(columns.device)
        if only is None:
            return Work(tiles, self._across, weights, columns, self._transfer)
        return Work(tiles, 1, weights[span], columns[span], self._transfer)

    def _describe(self, row: Any, tile: Tile, crossbar: Crossbar) -> None:
        hardware, wires = self.hardware, self.hardware.wires
        row["group"], row["first_input"], row["first_output"] = tile.group, tile.inputs.start, tile.outputs.start
        row["columns"], row["rows"] = tile.shape
        row["levels"] = hardware.dac.levels if hardware.dac.enabled else 0
        row["output_variance"], row["read_variance"] = hardware.noise.output**2, hardware.noise.read**2
        if wires.model == "formula":
            droop = tile.shape[1] * wires.bit_line * wires.conductance * 1e-6
            slight = self._smooth and droop * crossbar.weights.abs().sum(1).mean() / 3 < _SLIGHT_DROOP
            row["droop"] = 0 if slight else droop

    def _set_adcs(self, tiles: Any, ranges: Any) -> None:
        tiles["bound"] = ranges
        if self.hardware.adc.enabled:
            step = tiles["bound"] / self.hardware.adc.levels
            dithered = self._smooth & (self.hardware.noise.output >= 0.3 * step)
            tiles["step"], tiles["rounding_variance"] = step * ~dithered, step**2 / 12 * dithered
