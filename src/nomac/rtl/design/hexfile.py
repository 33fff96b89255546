"""Arrays as the text that Verilog's `$readmemh` reads."""

from typing import Any

import numpy as np
from amaranth.hdl import Shape
from amaranth.lib import data
from numpy.typing import NDArray


def hex_lines(shape: Shape | data.Layout, values: Any) -> str:
    """One word of `shape` a line. `values` is an array in order, or for a struct a dict of them."""
    bits = _bits(shape, values)
    words = np.packbits(bits, axis=1, bitorder="little")[:, ::-1]
    digits = -(-bits.shape[1] // 4)
    return "".join(word.tobytes().hex()[-digits:] + "\n" for word in words)


def _bits(shape: Shape | data.Layout, values: Any) -> NDArray[np.uint8]:
    """[words, bits], lowest bit first."""
    if isinstance(shape, data.StructLayout):
        return np.concatenate([_bits(member, values[name]) for name, member in shape.members.items()], 1)
    if isinstance(shape, data.ArrayLayout):
        return _bits(shape.elem_shape, values).reshape(-1, shape.size)
    places = np.arange(Shape.cast(shape).width, dtype=np.uint8)
    return (np.reshape(values, (-1, 1)) >> places & 1).astype(np.uint8)
