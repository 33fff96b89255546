"""Where each part of a layer's matrix lies on the chip."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from nomac.analog.hardware import TileSize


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


def lay_out(outputs: int, width: int, groups: int, size: TileSize) -> list[Tile]:
    """A layer's tiles, row by row. Each group of a convolution has columns of tiles to itself."""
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
