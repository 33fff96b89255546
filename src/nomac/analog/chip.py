"""What nomac needs of a chip in order to calibrate on it, and the simulator as one such chip."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nomac.analog.crossbar import Crossbar, Setting
from nomac.analog.hardware import HardwareLike, load_hardware
from nomac.analog.noise import key_of
from nomac.network.threads import threads


class TileName(NamedTuple):
    layer: str
    row: int
    column: int


class Chip(Protocol):
    def program(self, tile: TileName, weights: Tensor) -> None:
        """Put fp32 `weights` [columns, rows] in [-1, 1] on a tile. Called before the other two."""

    def set_range(self, tile: TileName, alpha: float) -> None:
        """Make the tile's DACs span -alpha to alpha."""

    def multiply(self, tile: TileName, x: Tensor) -> Tensor:
        """[vectors, rows] to [vectors, columns]: the ADC's reading times alpha, so ideally x weights^T."""


class SimulatedChip:
    """As on silicon, each call meets new noise."""

    def __init__(self, hardware: HardwareLike = "standard", seed: int = 0) -> None:
        self.hardware, self.seed, self.calls = load_hardware(hardware), seed, 0
        self._tiles: dict[TileName, Crossbar] = {}
        self._ranges: dict[TileName, float] = {}

    def program(self, tile: TileName, weights: Tensor) -> None:
        self._tiles[tile] = Crossbar(weights, self.hardware, key_of(self.seed, *tile))

    def set_range(self, tile: TileName, alpha: float) -> None:
        self._ranges[tile] = float(alpha)

    def multiply(self, tile: TileName, x: Tensor) -> Tensor:
        crossbar = self._tiles[tile]
        out = torch.zeros(len(x), len(crossbar.weights))
        setting = Setting(self._ranges[tile], self.hardware.adc.range, np.ones(out.shape[1], np.float32))
        self.calls += 1
        threads()
        crossbar.multiply(x.float().contiguous().numpy(), 0, setting, self.calls, out.numpy(), 0)
        return out
