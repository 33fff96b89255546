"""A chip on the test bench: how often to repeat a measurement, how many calls to spend, where to keep results."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, PositiveFloat, ValidationError
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nomac.analog.chip.interface import Chip, TileName
from nomac.analog.layer import AnalogLayer
from nomac.analog.simulator.tiling import Tile
from nomac.errors import NomacError
from nomac.files import new_file
from nomac.fit.job import Job
from nomac.fit.journal import fingerprint
from nomac.model.identity import tensor_digest
from nomac.settings import AnalogSettings

_OUT_OF_CALLS = "The budget of chip calls ran out. The tiles that were not reached keep their first ranges."
_OTHER = {
    "model": "another model or release",
    "data": "other data",
    "settings": "other settings",
    "tiles": "other tiles or converters",
}


class _Journal(BaseModel, allow_inf_nan=False):
    run: dict[str, str]
    ranges: dict[str, PositiveFloat]  # of the finished tiles


class _BudgetSpent(Exception):
    """Ends a search early, with what it has."""


class Bench:
    """Pass one to `nomac.calibrate` as `chip`, with the method `snr` or `greedy`.

    A chip's noise cannot be replayed, so `greedy` scores each range `repeats` times. `budget` caps the calls of
    `multiply`. Each finished tile goes to the `journal` file at once, and a run that finds it there skips it.
    """

    def __init__(
        self,
        chip: Chip,
        repeats: int = 4,
        budget: int | None = None,
        journal: str | os.PathLike[str] | None = None,
    ) -> None:
        if missing := [name for name in ("program", "set_range", "multiply") if not hasattr(chip, name)]:
            raise NomacError(f"A chip needs the methods program, set_range and multiply; this lacks {missing[0]}.")
        if repeats < 2:
            raise NomacError("repeats must be at least 2, or a gain cannot be told from the chip's noise.")
        if budget is not None and budget < 0:
            raise NomacError("budget must not be negative.")
        self.chip, self.repeats, self.budget, self.calls = chip, repeats, budget, 0
        self.journal = Path(journal) if journal else None
        self._finished: dict[str, float] = {}
        self._programmed: set[TileName] = set()
        self._run: dict[str, str] = {}

    def open(self, job: Job, layers: Mapping[str, AnalogLayer], settings: AnalogSettings) -> None:
        """Begin a run. A journal that is there already must be of the same model, data, settings and tiles."""
        self._finished, self._programmed = {}, set()
        if self.journal is None:
            return
        self._run = _describe_run(job, layers, settings, self.repeats)
        if self.journal.exists():
            self._finished = self._read(self.journal)
        self._write()

    @contextmanager
    def running(self, layers: Collection[AnalogLayer], notes: list[str]) -> Iterator[None]:
        """Run the layers on the chip, until the block ends or the budget does."""
        for layer in layers:
            layer.chip = self
            layer.reprogram()
            for tile in layer.tiles:
                self.restore(layer, tile)
        try:
            yield
        except _BudgetSpent:
            if _OUT_OF_CALLS not in notes:
                notes.append(_OUT_OF_CALLS)
        finally:
            for layer in layers:
                layer.chip = None
                layer.reprogram()

    def load_ranges(self, layers: Collection[AnalogLayer]) -> None:
        """Leave the chip with the final ranges, not the last ones tried."""
        for layer in layers:
            for tile in layer.tiles:
                if (name := TileName(layer.name, tile.row, tile.column)) in self._programmed:
                    self.set_range(name, layer.ranges()[tile.row, tile.column].item())

    def restore(self, layer: AnalogLayer, tile: Tile) -> bool:
        """Give a finished tile its range, and say whether it is one."""
        if (alpha := self._finished.get(_entry(layer, tile))) is not None:
            layer.input_range[tile.row, tile.column] = alpha
        return alpha is not None

    def finish(self, layer: AnalogLayer, tile: Tile) -> None:
        self._finished[_entry(layer, tile)] = layer.input_range[tile.row, tile.column].item()
        self._write()

    def program(self, tile: TileName, weights: Tensor) -> None:
        if tile not in self._programmed:
            self.chip.program(tile, weights)
            self._programmed.add(tile)

    def set_range(self, tile: TileName, alpha: float) -> None:
        self.chip.set_range(tile, alpha)

    def multiply(self, tile: TileName, x: Tensor) -> Tensor:
        if self.calls == self.budget:
            raise _BudgetSpent
        self.calls += 1
        return self.chip.multiply(tile, x)

    def _read(self, journal: Path) -> dict[str, float]:
        try:
            saved = _Journal.model_validate_json(journal.read_bytes())
        except ValidationError:
            raise NomacError(f"{journal} is not a nomac journal of this release. Name another file.") from None
        for part, digest in self._run.items():
            if saved.run.get(part) != digest:
                raise NomacError(f"{journal} is the journal of a run with {_OTHER[part]}. Name another file.")
        return saved.ranges

    def _write(self) -> None:
        if self.journal:
            with new_file(self.journal) as draft:
                draft.write_text(_Journal(run=self._run, ranges=self._finished).model_dump_json(indent=1))


def _describe_run(
    job: Job, layers: Mapping[str, AnalogLayer], settings: AnalogSettings, repeats: int
) -> dict[str, str]:
    """A digest of each thing that decides which range a tile ends with.

    The hardware's noise is left out. The chip has its own, and `match_hardware` finds it a little different each time.
    """
    assert job.record.origin
    hardware = next(iter(layers.values())).hardware
    converters = (hardware.dac, hardware.adc, hardware.cells.scale, hardware.register_bits)
    data = [(batch.args, batch.kwargs, batch.labels) for batch in job.batches]
    parts = {
        "model": fingerprint(job.original, job.record.origin, [], None, job.ranks),
        "data": tree_map_only(Tensor, tensor_digest, data),
        "settings": (settings.model_dump(mode="json", exclude={"device"}), repeats),
        "tiles": (converters, [(name, layer.tiles, layer.layout()) for name, layer in layers.items()]),
    }
    return {part: hashlib.sha256(repr(value).encode()).hexdigest() for part, value in parts.items()}


def _entry(layer: AnalogLayer, tile: Tile) -> str:
    return f"{layer.name}[{tile.row},{tile.column}]"
