"""A layer that runs on crossbar tiles."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nomac.analog.chip import Chip, TileName
from nomac.analog.crossbar import Crossbar, Setting
from nomac.analog.hardware import Hardware
from nomac.analog.noise import key_of
from nomac.analog.registers import rounded
from nomac.analog.tiling import Tile, lay_out
from nomac.errors import NomacError
from nomac.network.matrix import MatrixLayer, bias_of, weight_of
from nomac.network.precondition import Floats, Preconditioner
from nomac.network.threads import threads

# Of a top conductance, to find its effect. A smaller one would drown in the jitter of the drift compensation.
_NUDGE = 0.9


class AnalogLayer(MatrixLayer):
    """Stores the float weights and the ranges. Conductances follow from the hardware and `seed` when needed.

    Noise is a function of the seed, the tile and `draw`, which counts the layer's calls.
    """

    matrix: Tensor  # [outputs, width], as in the source
    bias: Tensor | None
    input_range: Tensor  # [row of tiles, column of tiles]
    adc_range: Tensor | None  # the same shape, where it was set
    column_top: Tensor | None  # [row of tiles, outputs]: top conductances as shares of g_max, where they were set

    def __init__(
        self, source: nn.Module, name: str, hardware: Hardware, preconditioner: Preconditioner | None = None
    ) -> None:
        super().__init__(source)
        self.name, self.hardware, self.preconditioner = name, hardware, preconditioner
        self.seed = self.draw = 0
        self.searching = False
        self.chip: Chip | None = None  # runs the tiles in the simulator's place
        self.tiles = self._lay_out()
        self.register_buffer("matrix", weight_of(source))
        self.register_buffer("bias", bias_of(source))
        self.register_buffer("input_range", torch.ones(self.tiles[-1].row + 1, self.tiles[-1].column + 1))
        self.register_buffer("adc_range", None)
        self.register_buffer("column_top", None)
        self._programmed: dict[tuple[float, int], _Programmed] = {}
        self._offset: Tensor | None = None

    @classmethod
    def empty(cls, source: nn.Module, name: str, hardware: Hardware, layout: dict[str, Any]) -> "AnalogLayer":
        """A layer of the right shapes, for a state dict to fill."""
        parts = layout["preconditioner"]
        self = cls(source, name, hardware, parts and preconditioner_for(weight_of(source).shape[1], **parts))
        if layout["adc_range"]:
            self.adc_range = torch.empty_like(self.input_range)
        if layout["column_top"]:
            self.column_top = torch.empty(len(self.input_range), self.geometry.outputs)
        return self

    def layout(self) -> dict[str, Any]:
        return {
            "preconditioner": self.preconditioner.parts if self.preconditioner else None,
            "adc_range": self.adc_range is not None,
            "column_top": self.column_top is not None,
        }

    def effective(self) -> tuple[Tensor, Tensor]:
        """With the devices' errors at this seed and age, but without converters or the noise of a read."""
        weight = torch.empty(self.geometry.outputs, self.tiles[-1].inputs.stop)
        for tile in self.tiles:
            state = self._state(tile)
            weight[tile.outputs, tile.inputs] = state.crossbar.effective() * torch.from_numpy(state.scale)[:, None]
        if not self.preconditioner:
            return weight, self.offset()
        weight = self.preconditioner.original_weights(weight)
        return weight, self.offset() - weight @ self.preconditioner.terms()[0]

    def extra_repr(self) -> str:
        return f"{self.geometry.width} -> {self.geometry.outputs}, tiles={len(self.tiles)}"

    def configure(self, hardware: Hardware, seed: int) -> None:
        """Move to another chip. A tile of a new size takes the widest range of those that it overlaps."""
        if (hardware, seed) != (self.hardware, self.seed):
            self.reprogram()
        old, self.hardware, self.seed, self.draw = self.tiles, hardware, seed, 0
        self.tiles = self._lay_out()
        if self.tiles != old:
            cells = torch.empty(self.geometry.outputs, old[-1].inputs.stop)
            for tile in old:
                cells[tile.outputs, tile.inputs] = self.input_range[tile.row, tile.column]
            widest = torch.stack([cells[tile.outputs, tile.inputs].max() for tile in self.tiles])
            self.input_range = widest.view(self.tiles[-1].row + 1, -1)
            self.adc_range = self.column_top = None

    def reprogram(self) -> None:
        self._programmed, self._offset = {}, None

    def conditioned(self, vectors: Tensor) -> Tensor:
        """What the DACs are given."""
        return self.preconditioner(vectors) if self.preconditioner else vectors

    def tile_weights(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """The tile's weights in [-1, 1], and each column's scale back to the layer's units."""
        if self.preconditioner:
            weights = self.preconditioner.weights(self.matrix[tile.outputs].float())[:, tile.inputs]
        else:
            weights = self.matrix[tile.outputs, tile.inputs].float()
        largest = weights.abs().amax(1)
        if self.hardware.cells.scale == "tile":
            largest = torch.where(largest > 0, largest.max(), 0)
        # A column of zeros gets a scale of 0, so its noise never reaches the output.
        scale = rounded(largest / self._top(tile), self.hardware.register_bits)
        return (weights / torch.where(scale > 0, scale, 1)[:, None]).contiguous(), scale

    def offset(self) -> Tensor:
        """What is added digitally: the bias, and W m if the inputs are centred."""
        if self._offset is None:
            self._offset = torch.zeros(len(self.matrix)) if self.bias is None else self.bias
            if self.preconditioner and self.preconditioner.mean is not None:
                self._offset = self._offset + self.matrix.float() @ self.preconditioner.mean.float()
        return self._offset

    def ranges(self) -> Tensor:
        """`input_range` as the chip's registers hold it."""
        return rounded(self.input_range, self.hardware.register_bits)

    def adc_range_of(self, tile: Tile) -> float:
        if self.adc_range is None or not self.hardware.adc.adjustable:
            return self.hardware.adc.range
        return rounded(self.adc_range[tile.row, tile.column], self.hardware.register_bits).item()

    def key(self, tile: Tile) -> int:
        """Decides all of a tile's noise."""
        return key_of(self.seed, self.name, tile.row, tile.column)

    def compensation(self, tile: Tile) -> float:
        """The digital factor that makes up for the tile's drift."""
        return self._state(tile).crossbar.compensation

    def multiply(self, vectors: Tensor) -> Tensor:
        x = self.conditioned(vectors)
        ranges = (self.input_range, self.adc_range, self.column_top)
        self.draw += 1
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *ranges)):
            return _Tiles.apply(self, x, *ranges)
        out = self.offset().repeat(x.shape[1], 1)
        inputs, outputs = x.detach().numpy(), out.numpy()
        for tile, alpha in zip(self.tiles, self.ranges().flatten().tolist(), strict=True):
            self.run_tile(tile, inputs[tile.group], alpha, outputs)
        return out

    def run_tile(self, tile: Tile, x: Floats, alpha: float, out: Floats, slopes: int = 0) -> Tensor | None:
        """Add one tile's share of the product to `out`. `x` is [tokens, width], conditioned."""
        if not len(x):
            return None
        state = self._state(tile)
        if self.chip is not None:
            name = TileName(self.name, tile.row, tile.column)
            if state.alpha != alpha:
                self.chip.set_range(name, alpha)
                state.alpha = alpha
            answer = torch.as_tensor(self.chip.multiply(name, torch.tensor(x[:, tile.inputs]))).detach().cpu()
            if answer.shape != (len(x), len(state.scale)) or not answer.isfinite().all():
                raise NomacError(f"The chip must answer {name} with {len(x)} x {len(state.scale)} finite numbers.")
            out[:, tile.outputs] += answer.numpy() * state.scale
            return None
        threads()
        where = (tile.inputs.start, self._setting(tile, alpha), self.draw, out, tile.outputs.start)
        return state.crossbar.multiply(x, *where, self.searching, slopes)

    def _lay_out(self) -> list[Tile]:
        width = self.preconditioner.width if self.preconditioner else self.geometry.width
        return lay_out(self.geometry.outputs, width, self.geometry.groups, self.hardware.tile)

    def _top(self, tile: Tile) -> Tensor | float:
        if self.column_top is None or not self.hardware.cells.adjustable:
            return 1.0
        return self.column_top.detach()[tile.row, tile.outputs]

    def _state(self, tile: Tile) -> "_Programmed":
        # Keyed by age, as tuning for several ages goes back and forth between them.
        if (state := self._programmed.get((self.hardware.age, tile.index))) is None:
            state = self._programmed[self.hardware.age, tile.index] = _Programmed(self, tile)
        return state

    def _setting(self, tile: Tile, alpha: float) -> Setting:
        state = self._state(tile)
        change = self._top(tile) / state.top
        lift = change.numpy() if isinstance(change, Tensor) else change
        return Setting(alpha, self.adc_range_of(tile), state.scale / lift, lift)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.reprogram()
        super()._load_from_state_dict(*args, **kwargs)


def preconditioner_for(inputs: int, scale: bool, centre: bool, hadamard: bool) -> Preconditioner:
    return Preconditioner(inputs, inputs + inputs % 2 * hadamard, scale, centre, hadamard)


class _Programmed:
    """A tile with its weights on it."""

    def __init__(self, layer: AnalogLayer, tile: Tile) -> None:
        weights, scale = layer.tile_weights(tile)
        self.scale, self.top = scale.numpy(), layer._top(tile) * 1
        self.alpha: float | None = None  # the range that a chip was last given
        self.sensitivity: Tensor | None = None
        if layer.chip is not None:
            layer.chip.program(TileName(layer.name, tile.row, tile.column), weights)
            return
        key = layer.key(tile)
        self.crossbar = Crossbar(weights, layer.hardware, key)
        if layer.searching and layer.column_top is not None:
            # The same devices with a lower top: the difference is what the top does to their error.
            lower = Crossbar(weights * _NUDGE, layer.hardware, key)
            lowered = lower.weights * (lower.compensation / self.crossbar.compensation / _NUDGE)
            self.sensitivity = (self.crossbar.weights - lowered) / -math.log(_NUDGE)


class _Tiles(torch.autograd.Function):
    """All of a layer's tiles, with straight-through gradients for the inputs and the ranges."""

    @staticmethod
    def forward(ctx: Any, layer: AnalogLayer, x: Tensor, *ranges: Tensor | None) -> Tensor:
        out = layer.offset().repeat(x.shape[1], 1)
        ctx.x, ctx.ranges, ctx.tiles = x.detach().numpy(), ranges, []
        count = 3 if any(ctx.needs_input_grad[3:]) else 1
        for tile, alpha in zip(layer.tiles, layer.ranges().flatten().tolist(), strict=True):
            slopes = layer.run_tile(tile, ctx.x[tile.group], alpha, out.numpy(), count)
            if slopes is not None:
                ctx.tiles.append((tile, layer._state(tile), layer._setting(tile, alpha), slopes))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_gradient, upstream = torch.zeros(ctx.x.shape), gradient.contiguous().numpy()
        alphas, bounds, tops = (torch.zeros(() if t is None else t.shape) for t in ctx.ranges)
        threads()
        while ctx.tiles:
            tile, state, setting, slopes = ctx.tiles.pop()
            alpha, bound, top = state.crossbar.gradients(
                *(ctx.x[tile.group], tile.inputs.start, setting, slopes, upstream, tile.outputs.start),
                x_gradient[tile.group].numpy(),
                state.sensitivity if ctx.needs_input_grad[4] else None,
            )
            alphas[tile.row, tile.column] = alpha
            if bounds.ndim:
                bounds[tile.row, tile.column] = bound
            if top is not None:
                tops[tile.row, tile.outputs] = top
        by_logs = zip((alphas, bounds, tops), ctx.ranges, strict=True)
        return None, x_gradient, *(None if value is None else by_log / value for by_log, value in by_logs)
