"""Where each part of a layer's matrix lies on the chip."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from nomac.analog.hardware.config import TileSize
from nomac.errors import NomacError
from nomac.model.matrix import Geometry

MOST_TILES = 1_000_000


@dataclass(frozen=True)
class Tile:
    """A tile's rows take some of the layer's inputs, and its columns give parts of some of its outputs."""

    index: int
    group: int  # of a grouped convolution
    row: int  # its place in the layer's grid of tiles
    column: int
    inputs: slice
    outputs: slice

    @property
    def shape(self) -> tuple[int, int]:
        """Its columns and rows."""
        return self.outputs.stop - self.outputs.start, self.inputs.stop - self.inputs.start


def split(count: int, limit: int) -> list[slice]:
    """The fewest near-equal runs of at most `limit`, longer ones first: 768 by 512 is 384 and 384."""
    runs = -(-count // limit)
    sizes = [count // runs + (run < count % runs) for run in range(runs)]
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def check_tile_count(shapes: Iterable[Geometry], size: TileSize) -> None:
    """Refuse tiles so small that simulating them all would take hours. They are counted, and not laid out."""
    count = 0
    for shape in shapes:
        rows = math.ceil(shape.width / size.rows)
        columns = math.ceil(shape.outputs // shape.groups / size.columns) * shape.groups
        count += rows * columns
    if count > MOST_TILES:
        raise NomacError(
            f"The model takes at least {count} tiles of {size.rows} x {size.columns}; the limit is {MOST_TILES}. "
            "Use larger tiles, or convert fewer layers."
        )


def lay_out(outputs: int, width: int, groups: int, size: TileSize) -> list[Tile]:
    """A layer's tiles, row by row. Each group of a convolution has columns of tiles to itself."""
    check_tile_count([Geometry(outputs, width, groups)], size)
    share = outputs // groups
    columns = [
        (group, slice(group * share + run.start, group * share + run.stop))
        for group in range(groups)
        for run in split(share, size.columns)
    ]
    return [
        Tile(row * len(columns) + column, group, row, column, inputs, run)
        for row, inputs in enumerate(split(width, size.rows))
        for column, (group, run) in enumerate(columns)
    ]


def widest_overlapped(ranges: Tensor, old: list[Tile], new: list[Tile]) -> Tensor:
    """From a range for each of the `old` tiles, as a grid, each `new` tile's: the widest of those that it overlaps."""

    def rows_of(tiles: list[Tile]) -> list[slice]:
        return [tile.inputs for tile in tiles if tile.column == 0]

    def columns_of(tiles: list[Tile]) -> list[slice]:
        return [tile.outputs for tile in tiles if tile.row == 0]

    by_new_row = _regrouped(ranges, rows_of(old), rows_of(new))
    return _regrouped(by_new_row.T, columns_of(old), columns_of(new)).T.contiguous()


def _regrouped(values: Tensor, old: list[slice], new: list[slice]) -> Tensor:
    """`values` has a row for each old run. Each new run gets the largest of the rows of those that it overlaps."""
    starts = [run.start for run in old]
    overlaps = (slice(bisect_right(starts, run.start) - 1, bisect_left(starts, run.stop)) for run in new)
    return torch.stack([values[overlap].amax(0) for overlap in overlaps])
