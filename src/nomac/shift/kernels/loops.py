"""The inner loops of the packed product, written once over `vector.py`. All arguments are i64 values.

Decoded weights and activations share one layout: lanes 0-15 of every micro-block, then, `half` bytes on,
lanes 16-31. So a vector of pairs decodes into one vector of each half.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from nomac.shift.format import BLOCK, GROUP, PAIRS
from nomac.shift.kernels.vector import Portable, Value, i8, i32, i64

ROWS = 4  # a tile's width
_PREFETCH = 4096


class Row(NamedTuple):
    """Where a packed row lies, and how to read it."""

    words: Value
    signs: Value
    strides: Value
    scales: Value
    scale_step: Value  # 2, or 0 if all groups have the same scales
    levels: Value  # 16 bytes of scaled levels for each scale: two look-ups stand for the shifts and the scale
    partners: Value  # 32 bytes of lane indices for each byte of two strides
    bits: Value
    half: Value


def decode_row(v: Portable, *arguments: Value) -> None:
    """Write a `Row` out, at the address that follows it, as bytes of c1 b1 + c2 b2."""
    *row, out = arguments
    _decode(v, Row(*row), lambda half, offset, weights: v.store(v.b.add(out, offset), weights))


def multiply_row(v: Portable, *arguments: Value) -> None:
    """`decode_row` and `multiply_tile` in one, for one token: the weights never leave the registers."""
    *row, x, x_sum, out = arguments
    b, cells = v.b, [cgutils.alloca_once_value(v.b, v.sums(None)) for _ in range(2)]

    def add(half: int, offset: Value, weights: Value) -> None:
        b.store(v.dot(b.load(cells[half]), weights, v.load(b.add(x, offset), v.bytes)), cells[half])

    _decode(v, Row(*row), add)
    total = v.call(f"llvm.vector.reduce.add.v{v.sums.count}i32", i32, b.add(*map(b.load, cells)))
    v.store(out, b.sub(total, b.mul(v.load(x_sum, i32), i32(v.OFFSET))))


def _decode(v: Portable, row: Row, use: Callable[[int, Value, Value], None]) -> None:
    """Give `use` each vector of weights, with its half and its offset in the layout."""
    b, blocks = v.b, v.BYTES // PAIRS

    def at(base: Value, index: Value, size: int) -> Value:
        return b.add(base, b.mul(index, i64(size)))

    def byte(address: Value) -> Value:
        return b.zext(v.load(address, i8), i64)

    def tables(scales: Value) -> tuple[Value, Value]:
        entries = (at(row.levels, byte(b.add(scales, i64(k))), 16) for k in range(2))
        primary, secondary = (v.join([v.load(entry, ir.VectorType(i8, 16))] * blocks) for entry in entries)
        return b.add(primary, v.bytes([-v.OFFSET] * v.BYTES)), secondary

    def partner_lanes(block: Value) -> Value:
        entry = at(row.partners, byte(b.add(row.strides, b.lshr(block, i64(1)))), 32)
        return v.load(at(entry, b.and_(block, i64(1)), 16), ir.VectorType(i8, min(v.BYTES, 32)))

    def decode(block: Value, primary: Value, secondary: Value) -> None:
        address = at(row.words, b.mul(block, row.bits), BLOCK // 8)
        ahead = v.pointer(at(b.add(row.words, i64(_PREFETCH)), block, 16), i8)
        v.call("llvm.prefetch.p0", ir.VoidType(), ahead, *map(i32, (0, 3, 1)))
        first, second = (b.and_(code, v.bytes([15] * v.BYTES)) for code in v.codes(address, row.bits))
        mask = v.load(at(row.signs, block, PAIRS // 8), ir.IntType(v.BYTES))
        negative = b.bitcast(mask, ir.VectorType(ir.IntType(1), v.BYTES))

        def mixed(own: Value, other: Value, if_negative: Callable, otherwise: Callable) -> Value:
            terms = v.lookup(primary, own), v.lookup(secondary, other)
            return b.select(negative, if_negative(*terms), otherwise(*terms))

        lanes = v.join([partner_lanes(b.add(block, i64(k))) for k in range(0, blocks, 2)])
        use(0, at(i64(0), block, PAIRS), mixed(first, second, b.sub, b.add))
        use(1, at(row.half, block, PAIRS), v.lookup(mixed(second, first, b.add, b.sub), lanes))

    # One loop serves shared scales too. With a second loop for them, LLVM 22 dropped the branch between the two
    # when Numba optimised the code again for its cache.
    with cgutils.for_range(b, b.udiv(row.half, i64(GROUP // 2))) as loop:
        own = tables(b.add(row.scales, b.mul(loop.index, row.scale_step)))
        for block in range(0, GROUP // BLOCK, blocks):
            decode(at(i64(block), loop.index, GROUP // BLOCK), *own)


def multiply_tile(v: Portable, tokens: int, *arguments: Value) -> None:
    """Write the products of `tokens` rows of x with ROWS decoded rows, as int32 rows `out_step` bytes apart.

    `x_sums` holds the sum of each row of x, to take the weights' offset out again.
    """
    weights, x, x_sums, width, out, out_step = arguments
    b = v.b
    cells = [cgutils.alloca_once_value(b, v.sums(None)) for _ in range(tokens * ROWS)]
    with cgutils.for_range_slice(b, i64(0), width, i64(v.BYTES)) as (lane, _):
        rows, inputs = (
            [v.load(b.add(b.add(base, lane), b.mul(width, i64(k))), v.bytes) for k in range(count)]
            for base, count in ((weights, ROWS), (x, tokens))
        )
        for index, cell in enumerate(cells):
            b.store(v.dot(b.load(cell), rows[index % ROWS], inputs[index // ROWS]), cell)

    # Adding neighbouring lanes over and over leaves one lane a cell, in order.
    totals = v.join([b.load(cell) for cell in cells])
    while (lanes := totals.type.count) > len(cells):
        totals = b.add(v.pick(totals, range(0, lanes, 2)), v.pick(totals, range(1, lanes, 2)))
    for token in range(tokens):
        excess = b.mul(v.load(b.add(x_sums, i64(4 * token)), i32), i32(v.OFFSET))
        row = v.pick(totals, range(token * ROWS, (token + 1) * ROWS))
        v.store(b.add(out, b.mul(out_step, i64(token))), b.sub(row, v.splat(excess, row.type)))
