"""A layer that runs on crossbar tiles."""

from typing import Any

import torch
from torch import Tensor, nn

from nomac.analog.chip.interface import Chip, TileName
from nomac.analog.hardware.config import Hardware
from nomac.analog.hardware.noise import key_of
from nomac.analog.kernels import Work
from nomac.analog.simulator.bank import Bank, kernels_for
from nomac.analog.simulator.registers import rounded
from nomac.analog.simulator.tiling import Tile, lay_out, widest_overlapped
from nomac.errors import NomacError
from nomac.model.matrix import MatrixLayer, bias_of, weight_of
from nomac.numerics.matmul import ROUGH
from nomac.numerics.precondition import Preconditioner

_CPU = torch.device("cpu")


class AnalogLayer(MatrixLayer):
    """Stores the float weights and the ranges. Conductances follow from the hardware and `seed` when needed.

    Noise is a function of the seed, the tile and `draw`, which counts the layer's calls.
    """

    BORROWED = frozenset({"matrix"})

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
        self.seed = 0
        self.searching = False
        self.chip: Chip | None = None  # runs the tiles in the simulator's place
        self.tiles = self._lay_out()
        self.register_buffer("matrix", weight_of(source))
        self.register_buffer("bias", bias_of(source))
        self.register_buffer("input_range", torch.ones(self.tiles[-1].row + 1, self.tiles[-1].column + 1))
        self.register_buffer("adc_range", None)
        self.register_buffer("column_top", None)
        self.reprogram()

    @classmethod
    def empty(cls, source: nn.Module, name: str, hardware: Hardware, layout: dict[str, Any]) -> AnalogLayer:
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
        self.follow_changes()
        weight = torch.empty(self.geometry.outputs, self.tiles[-1].inputs.stop)
        for tile in self.tiles:
            weight[tile.outputs, tile.inputs] = self._bank().effective(tile)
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
        resized = hardware.tile != self.hardware.tile
        self.hardware, self.seed, self.draw = hardware, seed, 0
        if resized and (tiles := self._lay_out()) != self.tiles:
            self.input_range = widest_overlapped(self.input_range, self.tiles, tiles)
            self.tiles, self.adc_range, self.column_top = tiles, None, None

    def reprogram(self) -> None:
        # Keyed by age, as tuning for several ages goes back and forth. Each has the tops that it was programmed with.
        self._banks: dict[float, tuple[Bank, Tensor | None]] = {}
        self._on_chip: dict[int, tuple[Tensor, float | None]] = {}  # each tile's scales, and the range it was given
        self._offsets: dict[torch.device, Tensor] = {}

    def forget(self) -> None:
        if not self.searching:  # A search moves the columns' tops, and says when to program them.
            self.reprogram()

    def watched(self) -> list[tuple[nn.Module, str]]:
        """The ranges are read anew for each call."""
        return [(module, name) for module, name in super().watched() if name not in ("input_range", "adc_range")]

    def working_bytes(self) -> int:
        return 4 * self.matrix.numel()

    def rest(self, rebuild: bool) -> None:
        if rebuild and not self.searching:
            self._banks = {}
        for bank, _ in self._banks.values():
            bank.move(_CPU)
        self._offsets = {}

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

    def offset(self, device: torch.device = _CPU) -> Tensor:
        """What is added digitally: the bias, and W m if the inputs are centred."""
        if device not in self._offsets:
            offset = torch.zeros(len(self.matrix)) if self.bias is None else self.bias
            if self.preconditioner and self.preconditioner.mean is not None:
                # Not a matrix product, whose rounding would depend on where the matrix lies in memory.
                offset = offset + (self.matrix.float().contiguous() * self.preconditioner.mean).sum(1)
            self._offsets[device] = offset.to(device)
        return self._offsets[device]

    def ranges(self) -> Tensor:
        """`input_range` as the chip's registers hold it."""
        return rounded(self.input_range, self.hardware.register_bits)

    def adc_range_of(self, tile: Tile) -> float:
        ranges = self._adc_ranges()
        return self.hardware.adc.range if ranges is None else float(ranges[tile.index])

    def key(self, tile: Tile) -> int:
        """Decides all of a tile's noise."""
        return key_of(self.seed, self.name, tile.row, tile.column)

    def compensation(self, tile: Tile) -> float:
        """The digital factor that makes up for the tile's drift."""
        return self._bank().compensations[tile.index]

    def multiply(self, vectors: Tensor) -> Tensor:
        x = self.conditioned(vectors)
        vars(self)["draw"] += 1  # Module's own setattr takes as long as a small tile.
        if torch.is_grad_enabled() and x.shape[1] and self.chip is None:
            ranges = (self.input_range, self.adc_range, self.column_top)
            if any(t is not None and t.requires_grad for t in (x, *ranges)):
                return _Tiles.apply(self, x, *ranges)
        return self.run(x.detach())

    def run(self, x: Tensor, slopes: Tensor | None = None) -> Tensor:
        """All tiles on conditioned vectors, with the noise of the present `draw`."""
        out = self.offset(x.device).expand(x.shape[1], -1).clone(memory_format=torch.contiguous_format)
        if x.shape[1] and self.chip is None:
            kernels_for(x).multiply(x, self._work(x.device, self.draw), out, slopes)
        elif x.shape[1]:
            for tile, alpha in zip(self.tiles, self.ranges().flatten().tolist(), strict=True):
                out[:, tile.outputs] += self.answer(tile, x, alpha)
        return out

    def answer(self, tile: Tile, x: Tensor, alpha: float) -> Tensor:
        """One tile's share of `run`, as [tokens, columns], at the range `alpha`."""
        if self.chip is not None:
            return self._ask(self.chip, tile, x[tile.group, :, tile.inputs], alpha)
        work, out = self._work(x.device, self.draw, tile, alpha), x.new_zeros(x.shape[1], tile.shape[0])
        work.tiles["first_output"] = 0
        kernels_for(x).multiply(x, work, out)
        return out

    def _ask(self, chip: Chip, tile: Tile, x: Tensor, alpha: float) -> Tensor:
        name = TileName(self.name, tile.row, tile.column)
        if tile.index not in self._on_chip:
            weights, scale = self.tile_weights(tile)
            chip.program(name, weights)
            self._on_chip[tile.index] = (scale, None)
        scale, given = self._on_chip[tile.index]
        if given != alpha:
            chip.set_range(name, alpha)
            self._on_chip[tile.index] = (scale, alpha)
        answer = torch.as_tensor(chip.multiply(name, x.to(_CPU, copy=True).contiguous())).detach().cpu()
        if answer.shape != (len(x), len(scale)) or not answer.isfinite().all():
            raise NomacError(f"The chip must answer {name} with {len(x)} x {len(scale)} finite numbers.")
        return (answer * scale).to(x)

    def _lay_out(self) -> list[Tile]:
        width = self.preconditioner.width if self.preconditioner else self.geometry.width
        return lay_out(self.geometry.outputs, width, self.geometry.groups, self.hardware.tile)

    def _top(self, tile: Tile) -> Tensor | float:
        if self.column_top is None or not self.hardware.cells.adjustable:
            return 1.0
        return self.column_top.detach()[tile.row, tile.outputs]

    def _tops(self) -> Tensor | None:
        """[tiles, columns], padded with ones."""
        if self.column_top is None or not self.hardware.cells.adjustable:
            return None
        return nn.utils.rnn.pad_sequence([self._top(tile) for tile in self.tiles], True, 1)  # type: ignore[misc]

    def _adc_ranges(self) -> Any:
        if self.adc_range is None or not self.hardware.adc.adjustable:
            return None
        ranges, bits = self.adc_range.detach().flatten(), self.hardware.register_bits
        # Each ADC's register has a shift of its own, where a layer's DAC ranges share one.
        return (torch.stack([rounded(value, bits) for value in ranges]) if bits else ranges).numpy()

    def _bank(self) -> Bank:
        if self.before_use:
            self.before_use(self)
        if (age := self.hardware.age) not in self._banks:
            keys, sensitive = list(map(self.key, self.tiles)), self.searching and self.column_top is not None
            bank = Bank(self.tiles, self.tile_weights, keys, self.hardware, self.searching, sensitive)
            self._banks[age] = (bank, self._tops())
        return self._banks[age][0]

    def _work(self, device: torch.device, draw: int, only: Tile | None = None, alpha: float = 0.0) -> Work:
        (bank := self._bank()).move(device)
        before = self._banks[self.hardware.age][1]
        lifts = None if before is None or (now := self._tops()) is None else now / before
        alphas = self.ranges().detach().numpy().ravel() if only is None else alpha
        return bank.work(alphas, draw, self._adc_ranges(), lifts, only)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.reprogram()
        super()._load_from_state_dict(*args, **kwargs)


def preconditioner_for(inputs: int, scale: bool, centre: bool, hadamard: bool) -> Preconditioner:
    return Preconditioner(inputs, inputs + inputs % 2 * hadamard, scale, centre, hadamard)


class _Tiles(torch.autograd.Function):
    """All of a layer's tiles, with straight-through gradients for the inputs and the ranges."""

    @staticmethod
    def forward(ctx: Any, layer: AnalogLayer, x: Tensor, *ranges: Tensor | None) -> Tensor:
        kinds, columns = 3 if any(ctx.needs_input_grad[3:]) else 1, max(tile.shape[0] for tile in layer.tiles)
        slopes = x.new_empty(len(layer.tiles), kinds * x.shape[1], columns, dtype=ROUGH)
        ctx.layer, ctx.ranges = layer, ranges
        ctx.save_for_backward(x.clone() if x.is_inference() else x, slopes)
        return layer.run(x.detach(), slopes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x, slopes), (alphas, bounds, tops) = ctx.layer, ctx.saved_tensors, ctx.ranges
        work = layer._work(x.device, 0)
        change = layer._bank().sensitivity if ctx.needs_input_grad[4] else None
        found = kernels_for(x).gradients(x.detach(), work, slopes, gradient.contiguous(), change)
        by_alphas, by_bounds, by_tops = (found.slopes[:, 0].sum(1) + found.dacs).view_as(alphas) / alphas, None, None
        if ctx.needs_input_grad[3]:
            by_bounds = found.slopes[:, 1].sum(1).view_as(bounds) / bounds
        if found.devices is not None:
            # In the layer's units, a higher top shrinks the fixed noise by as much, and read noise by its root.
            lifts = found.devices - found.slopes[:, 0] - found.slopes[:, 2] / 2
            by_tops = torch.cat([lifts[tile.index, : tile.shape[0]] for tile in layer.tiles]).view_as(tops) / tops
        return None, found.x, by_alphas, by_bounds, by_tops
