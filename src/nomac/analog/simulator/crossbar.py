"""One programmed tile: the weights that its devices really have, and the errors of its columns."""

import numpy as np
import torch
from torch import Tensor

from nomac.analog.hardware.config import Hardware
from nomac.analog.hardware.noise import Noise
from nomac.analog.simulator.programming import program, weights_from


class Crossbar:
    """`weights` are [columns, rows] in [-1, 1]. `key` picks the devices' luck."""

    def __init__(self, weights: Tensor, hardware: Hardware, key: int) -> None:
        self.hardware = hardware
        conductances = program(weights, hardware, key)
        self.weights = weights_from(conductances.aged, hardware)
        self.compensation = 1.0  # the digital factor that makes up for drift
        if hardware.cells.drift_compensation:
            # The wires take the same share before and after, so the costly circuit is left out of the ratio.
            bare = hardware.changed(wires={"model": "none"}) if hardware.wires.model == "kirchhoff" else hardware
            aged = self.weights if bare is hardware else weights_from(conductances.aged, bare)
            fresh, noise = weights_from(conductances.programmed, bare), Noise(key, "compensation").normal(weights)
            self.compensation = self._level(fresh, noise) / self._level(aged, noise)

        spread, (tile_gain, tile_offset, gain, offset) = hardware.variation, np.zeros((4, 1), np.float32)
        if spread.tile_gain or spread.tile_offset or spread.column_gain or spread.column_offset:
            luck = Noise(key, "variation").normal(torch.empty(2, 1 + len(weights))).numpy()
            (tile_gain, tile_offset), (gain, offset) = luck[:, :1], luck[:, 1:]
        self.gain = spread.gain + spread.tile_gain * tile_gain + spread.column_gain * gain
        self.offset = spread.offset + spread.tile_offset * tile_offset + spread.column_offset * offset

    def _level(self, weights: Tensor, noise: Tensor) -> float:
        """The mean magnitude of the tile's answers to all one-hot inputs."""
        adc, spread = self.hardware.adc, self.hardware.noise
        answers = weights.abs().mul_(spread.read**2).add_(spread.output**2).sqrt_().mul_(noise).add_(weights)
        step = adc.range / adc.levels
        answers = answers.div_(step).round_().clamp_(-adc.levels, adc.levels).mul_(step) if adc.enabled else answers
        return max(float(answers.abs_().mean()), 1e-4)
