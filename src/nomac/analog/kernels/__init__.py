"""A bank of tiles at work: y = alpha scale ADC(gain (w DAC(x / alpha) - IR drop) + offset + noise).

The order of the steps is that of Rasch et al. 2023, Eqs. 1, 2, 14, 16-18 and 21. `cpu` and `gpu` have the same two
functions, `multiply` and `gradients`, on the same `Work`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# One tile's part in one call. Every field has four bytes, and the GPU reads them by their order.
TILE = np.dtype(
    [
        ("group", "i4"),
        ("first_input", "i4"),
        ("rows", "i4"),
        ("first_output", "i4"),
        ("columns", "i4"),
        ("key", "u4"),  # these two decide the noise
        ("salt", "u4"),
        ("levels", "f4"),  # of the DAC; 0 for none
        ("alpha", "f4"),  # its range, in the layer's units. The rest is in output units.
        ("bound", "f4"),  # the ADC's range
        ("step", "f4"),  # 0 for no rounding
        ("rounding_variance", "f4"),  # stands in for the ADC's rounding while ranges are searched
        ("output_variance", "f4"),
        ("read_variance", "f4"),  # for each unit of sum |w| u^2
        ("droop", "f4"),  # the IR drop's a for each unit of sum |w||u|
    ]
)


class Work(NamedTuple):
    """Tiles in a grid, row by row. Tensors are padded with zeros to the largest tile."""

    tiles: NDArray  # of TILE
    across: int  # tiles in a row of the grid
    weights: Tensor  # [tiles, columns, rows]
    columns: Tensor  # [tiles, 3, columns]: each column's gain, offset and scale
    transfer: Tensor  # the ADC's table, or empty


class Gradients(NamedTuple):
    x: Tensor
    slopes: Tensor  # [tiles, kinds, columns]: the sum over tokens of gradient x slope
    dacs: Tensor  # [tiles]: what the DACs' clipping and rounding add to the gradient of log alpha
    devices: Tensor | None  # [tiles, columns]: the gradient along a given change of the weights
