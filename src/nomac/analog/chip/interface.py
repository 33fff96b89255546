"""What nomac needs of a chip in order to calibrate on it, and the simulator as one such chip."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nomac.analog.hardware.config import HardwareLike, load_hardware
from nomac.analog.hardware.noise import key_of
from nomac.analog.kernels import cpu
from nomac.analog.simulator.bank import Bank
from nomac.analog.simulator.tiling import Tile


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
        self._tiles: dict[TileName, Bank] = {}
        self._ranges: dict[TileName, float] = {}

    def program(self, tile: TileName, weights: Tensor) -> None:
        whole, scale = Tile(0, 0, 0, 0, slice(0, weights.shape[1]), slice(0, len(weights))), torch.ones(len(weights))
        self._tiles[tile] = Bank([whole], lambda _: (weights, scale), [key_of(self.seed, *tile)], self.hardware)

    def set_range(self, tile: TileName, alpha: float) -> None:
        self._ranges[tile] = float(alpha)

    def multiply(self, tile: TileName, x: Tensor) -> Tensor:
        bank = self._tiles[tile]
        out = torch.zeros(len(x), bank.weights.shape[1])
        self.calls += 1
        cpu.multiply(x.float().contiguous()[None], bank.work(self._ranges[tile], self.calls), out)
        return out
