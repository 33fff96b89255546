"""A chip on the test bench: how often to repeat a measurement, how many calls to spend, where to keep results."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from nomac.analog.chip import Chip, TileName
from nomac.analog.layer import AnalogLayer
from nomac.analog.tiling import Tile
from nomac.errors import NomacError
from nomac.files import new_file

_OUT_OF_CALLS = "The budget of chip calls ran out. The tiles that were not reached keep their first ranges."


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
        self._job = ""

    def open(self, layers: Mapping[str, AnalogLayer], method: str) -> None:
        """Read the journal, which must be of the same weights, tiles and method."""
        digest = hashlib.blake2b(method.encode(), digest_size=16)
        for name, layer in layers.items():
            digest.update(repr((name, layer.tiles, layer.layout()["preconditioner"])).encode())
            digest.update(layer.matrix.float().contiguous().numpy().data)
        self._job, self._finished, self._programmed = digest.hexdigest(), {}, set()
        if self.journal and self.journal.exists():
            try:
                saved = json.loads(self.journal.read_bytes())
                job, self._finished = (
                    saved["job"],
                    {tile: float(alpha) for tile, alpha in saved["ranges"].items()},
                )
            except ValueError, KeyError, TypeError, AttributeError:
                raise NomacError(f"{self.journal} is not a nomac journal. Name another file.") from None
            if job != self._job:
                raise NomacError(f"{self.journal} is the journal of another model or method. Name another file.")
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

    def _write(self) -> None:
        if self.journal:
            with new_file(self.journal) as draft:
                draft.write_text(json.dumps({"job": self._job, "ranges": self._finished}, indent=1))


def _entry(layer: AnalogLayer, tile: Tile) -> str:
    return f"{layer.name}[{tile.row},{tile.column}]"
