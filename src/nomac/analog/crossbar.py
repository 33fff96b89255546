"""One programmed tile: y = alpha scale ADC(gain (w DAC(x / alpha) - IR drop) + offset + noise).

The order of the steps is that of Rasch et al. 2023, Eqs. 1, 2, 14, 16-18 and 21.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nomac.analog import converters
from nomac.analog.hardware import Hardware
from nomac.analog.noise import Noise, key_of
from nomac.analog.programming import program, weights_from
from nomac.network.matmul import ROUGH, product
from nomac.network.precondition import Floats
from nomac.network.simd import as_array

_NOTHING = torch.empty(0, 0, dtype=ROUGH)


@dataclass(frozen=True)
class Setting:
    """What can be set on a tile without programming it again."""

    alpha: float  # the DAC's range, in the layer's units
    adc_range: float  # in output units
    scale: Floats  # each column's, from output units of a unit range to the layer's units
    lift: Floats | float = 1.0  # each column's top conductance, as a share of the one it was programmed with


class Crossbar:
    """`weights` are [columns, rows] in [-1, 1]. `key` picks the devices' luck and the noise of each read."""

    def __init__(self, weights: Tensor, hardware: Hardware, key: int) -> None:
        self.hardware, self.key = hardware, key
        conductances = program(weights, hardware, key)
        self.weights = weights_from(conductances.aged, hardware)
        self.compensation = 1.0
        if hardware.cells.drift_compensation:
            # The wires take the same share before and after, so the costly circuit is left out of the ratio.
            bare = hardware.changed(wires={"model": "none"}) if hardware.wires.model == "kirchhoff" else hardware
            aged = self.weights if bare is hardware else weights_from(conductances.aged, bare)
            noise = Noise(key, "compensation").normal(weights)
            self.compensation = self._level(weights_from(conductances.programmed, bare), noise) / self._level(
                aged, noise
            )

        columns, rows = weights.shape
        spread, (tile_gain, tile_offset, gain, offset) = hardware.variation, np.zeros((4, 1), np.float32)
        if spread.tile_gain or spread.tile_offset or spread.column_gain or spread.column_offset:
            luck = Noise(key, "variation").normal(torch.empty(2, 1 + columns)).numpy()
            (tile_gain, tile_offset), (gain, offset) = luck[:, :1], luck[:, 1:]
        self._gain = spread.gain + spread.tile_gain * tile_gain + spread.column_gain * gain
        self._offset = spread.offset + spread.tile_offset * tile_offset + spread.column_offset * offset
        wires = hardware.wires
        self._droop = rows * wires.bit_line * wires.conductance * 1e-6 if wires.model == "formula" else 0.0
        self._distance = (1 - (1 - np.arange(rows, dtype=np.float32) / rows) ** 2)[None]
        self._levels = hardware.dac.levels if hardware.dac.enabled else 0
        self._transfer = np.array(hardware.adc.transfer, np.float32)

    def _level(self, weights: Tensor, noise: Tensor) -> float:
        """The mean magnitude of the tile's answers to all one-hot inputs."""
        adc, spread = self.hardware.adc, self.hardware.noise
        answers = weights.abs().mul_(spread.read**2).add_(spread.output**2).sqrt_().mul_(noise).add_(weights)
        step = adc.range / adc.levels
        answers = answers.div_(step).round_().clamp_(-adc.levels, adc.levels).mul_(step) if adc.enabled else answers
        return max(float(answers.abs_().mean()), 1e-4)

    def effective(self) -> Tensor:
        return self.weights * torch.from_numpy(self._gain * self.compensation)[:, None]

    # The second-order terms need few digits, so they take the quicker type.
    @cached_property
    def _rough(self) -> Tensor:
        return self.weights.to(ROUGH)

    @cached_property
    def _magnitudes(self) -> Tensor:
        return self._rough.abs()

    @cached_property
    def _slight_droop(self) -> bool:
        """Whether IR drop takes under 5 % even with every input at full scale. Real inputs lose a fifth of that."""
        return self._droop * self.weights.abs().sum(1).mean().item() / 3 < 0.05

    def multiply(
        self, x: Floats, first_input: int, setting: Setting, draw: int, out: Floats, first_output: int,
        searching: bool = False, slopes: int = 0,
    ) -> Tensor:  # fmt: skip
        """Add the tile's answers for its part of `x` to its part of `out`. `draw` picks the noise.

        Where output noise dithers the ADC, a search replaces the rounding by noise of the same power. The
        metric is then smooth in the ranges. It also takes the main product in the quicker type, whose error is
        far below that noise, and leaves out a slight IR drop, which costs two more products.

        Returns as many `slopes` as asked, for `gradients`.
        """
        hardware, tokens, (columns, rows) = self.hardware, len(x), self.weights.shape
        step = setting.adc_range / hardware.adc.levels if hardware.adc.enabled else 0.0
        smooth = searching and hardware.noise.output >= max(0.3 * step, 0.01)
        weights = self._rough if smooth else self.weights
        droop = 0.0 if smooth and self._slight_droop else self._droop
        u = torch.empty(tokens, rows, dtype=weights.dtype)
        extra = torch.empty(tokens * (3 if droop else bool(hardware.noise.read)), rows, dtype=ROUGH)
        converters.drive(x, first_input, setting.alpha, self._levels, self._distance, as_array(u), as_array(extra))

        sums = product(u, weights)
        loads = product(extra[: 2 * tokens], self._magnitudes) if len(extra) else _NOTHING
        far = product(extra[2 * tokens :], self._rough) if droop else _NOTHING
        kept = torch.empty(slopes * tokens, columns, dtype=ROUGH) if slopes else _NOTHING
        constants = converters.Readout(
            output_variance=hardware.noise.output**2,
            rounding_variance=step**2 / 12 if smooth else 0.0,
            bound=self._bound(setting),
            step=0.0 if smooth else step,
            read_variance=hardware.noise.read**2,
            droop=droop,
            key=key_of(self.key, draw),
        )
        products = map(as_array, (sums, loads, far))
        converters.read(*products, constants, self._columns(setting), self._transfer, out, first_output, as_array(kept))
        return kept

    def gradients(
        self, x: Floats, first_input: int, setting: Setting, slopes: Tensor, gradient: Floats, first_output: int,
        x_gradient: Floats, sensitivity: Tensor | None,
    ) -> tuple[float, float, Tensor | None]:  # fmt: skip
        """Add to `x_gradient`, and return the gradients of the logs of alpha, the ADC range and each lift.

        `sensitivity` is how the devices' error grows with the log of the lift. Without it, lifts get none.
        """
        columns, rows = self.weights.shape
        own = torch.empty(len(x), columns, dtype=ROUGH)
        arguments = (self._columns(setting), self._bound(setting), as_array(slopes), as_array(own))
        totals = converters.read_gradient(gradient, first_output, *arguments)
        totals = totals.reshape(-1, len(slopes) // len(x), columns).sum(0)
        back = as_array(product(own, self._rough.T))
        terms = converters.drive_gradient(x, first_input, setting.alpha, self._levels, back, x_gradient)
        lifts = None
        if sensitivity is not None:
            u = torch.empty(len(x), rows, dtype=ROUGH)
            converters.drive(
                x, first_input, setting.alpha, self._levels, self._distance, as_array(u), as_array(_NOTHING)
            )
            # In the layer's units, a higher top shrinks the fixed noise by as much, and read noise by its root.
            lifts = (product(own.T, u.T) * sensitivity).sum(1) - torch.from_numpy(totals[0] + totals[2] / 2)
        return float(totals[0].sum() + terms.sum()), float(totals[1].sum()) if len(totals) > 1 else 0.0, lifts

    def _bound(self, setting: Setting) -> float:
        return setting.adc_range if self.hardware.adc.enabled else math.inf

    def _columns(self, setting: Setting) -> Floats:
        columns = np.empty((3, len(self.weights)), np.float32)
        columns[0], columns[1] = self._gain * setting.lift, self._offset
        columns[2] = setting.scale * (setting.alpha * self.compensation)
        return columns
