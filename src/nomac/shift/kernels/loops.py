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
_PREFETCHES = ((16384, 2), (2048, 3))  # bytes ahead and locality: into the second-level cache, then the first
_ADDRESSES = 4  # A `Row`'s first fields, which alone differ between rows.


class Row(NamedTuple):
    """Where a packed row lies, and how to read it."""

    words: Value
    signs: Value
    strides: Value
    scales: Value
    scale_step: Value  # 2, or 0 if all groups have the same scales
    tables: Value  # Look-ups stand for the shifts and the scales. Each `Decoder` has its own.
    bits: Value
    half: Value


# Given a group's scales, the function from a vector's codes and signs to both weights of its pairs.
Decoder = Callable[[Portable, Row], Callable[[Value], Callable[[Value, Value, Value], list[Value]]]]


def by_codes(v: Portable, row: Row) -> Callable:
    """The tables are 16 scaled levels for each value of a scale."""
    b = v.b

    def table(scale: Value) -> Value:
        entry = b.add(row.tables, b.mul(b.zext(v.load(scale, i8), i64), i64(16)))
        return v.join([v.load(entry, ir.VectorType(i8, 16))] * (v.BYTES // PAIRS))

    def for_group(scales: Value) -> Callable:
        primary, secondary = b.add(table(scales), v.bytes([-v.OFFSET] * v.BYTES)), table(b.add(scales, i64(1)))

        def weights(first: Value, second: Value, negative: Value) -> list[Value]:
            first, second = (b.and_(code, v.bytes([15] * v.BYTES)) for code in (first, second))
            low = v.lookup(primary, first), v.lookup(secondary, second)
            high = v.lookup(primary, second), v.lookup(secondary, first)
            return [b.select(negative, b.sub(*low), b.add(*low)), b.select(negative, b.add(*high), b.sub(*high))]

        return weights

    return for_group


def by_words(v: Portable, row: Row) -> Callable:
    """For shared scales, with half the work. The tables give each lane's weight by the pair word, for each sign."""
    tables = [v.load(v.b.add(row.tables, i64(k * v.BYTES)), v.bytes) for k in range(4)]
    tables = [v.b.add(table, v.bytes([-v.OFFSET] * v.BYTES)) for table in tables]

    def weights(words: Value, _: Value, negative: Value) -> list[Value]:
        found = [v.word_lookup(table, words) for table in tables]
        return [v.b.select(negative, found[lane + 1], found[lane]) for lane in (0, 2)]

    return lambda scales: weights


def decode_row(v: Portable, decoder: Decoder, *arguments: Value) -> None:
    """Write a `Row` out, at the address that follows it, as bytes of c1 b1 + c2 b2."""
    row, out = Row(*arguments[:-1]), arguments[-1]
    _decode(v, decoder(v, row), row, lambda half, offset, weights: v.store(v.b.add(out, offset), weights))


def multiply_rows(v: Portable, decoder: Decoder, *arguments: Value) -> None:
    """`decode_row` and `multiply_tile` in one, for one token: the weights never leave the registers.

    It takes the first two `Row`s of `count` that are evenly spaced.
    """
    (*both, count, x, x_sum, out), b = arguments, v.b
    first, second = Row(*both[: len(both) // 2]), Row(*both[len(both) // 2 :])
    for_group, excess = decoder(v, first), b.mul(v.load(x_sum, i32), i32(v.OFFSET))
    cells = [cgutils.alloca_once(b, v.sums) for _ in range(2)]

    def add(half: int, offset: Value, weights: Value) -> None:
        b.store(v.dot(b.load(cells[half]), weights, v.load(b.add(x, offset), v.bytes)), cells[half])

    with cgutils.for_range(b, count) as loop:
        for cell in cells:
            b.store(v.sums(None), cell)
        places = (b.add(first[k], b.mul(b.sub(second[k], first[k]), loop.index)) for k in range(_ADDRESSES))
        row = Row(*places, *first[_ADDRESSES:])
        _decode(v, for_group, row, add)
        total = v.call(f"llvm.vector.reduce.add.v{v.sums.count}i32", i32, b.add(*map(b.load, cells)))
        v.store(b.add(out, b.mul(loop.index, i64(4))), b.sub(total, excess))


def _decode(v: Portable, for_group: Callable, row: Row, use: Callable[[int, Value, Value], None]) -> None:
    """Give `use` each vector of weights, with its half and its offset in the layout."""
    b = v.b

    def at(base: Value, index: Value, size: int) -> Value:
        return b.add(base, b.mul(index, i64(size)))

    with cgutils.for_range(b, b.udiv(row.half, i64(GROUP // 2))) as loop:
        weights = for_group(b.add(row.scales, b.mul(loop.index, row.scale_step)))
        for distance, locality in _PREFETCHES:
            ahead = v.pointer(at(b.add(row.words, i64(distance)), loop.index, 64), i8)
            v.call("llvm.prefetch.p0", ir.VoidType(), ahead, *map(i32, (0, locality, 1)))
        for offset in range(0, GROUP // BLOCK, v.BYTES // PAIRS):
            block = at(i64(offset), loop.index, GROUP // BLOCK)
            codes = v.codes(at(row.words, b.mul(block, row.bits), BLOCK // 8), row.bits)
            mask = v.load(at(row.signs, block, PAIRS // 8), ir.IntType(v.BYTES))
            low, high = weights(*codes, b.bitcast(mask, ir.VectorType(ir.IntType(1), v.BYTES)))
            use(0, at(i64(0), block, PAIRS), low)
            use(1, at(row.half, block, PAIRS), v.lookup(high, v.partners(row.strides, block)))


def multiply_tile(v: Portable, tokens: int, *arguments: Value) -> None:
    """Write the products of `tokens` rows of x with ROWS decoded rows, as int32 rows `out_step` bytes apart.

    Only the lanes from `start` to `end` count, and a later span adds to what the first wrote. `x_sums` holds the sum
    of each whole row of x, to take the weights' offset out again.
    """
    weights, x, x_sums, width, start, end, out, out_step = arguments
    b = v.b
    cells = [cgutils.alloca_once_value(b, v.sums(None)) for _ in range(tokens * ROWS)]
    with cgutils.for_range_slice(b, start, end, i64(v.BYTES)) as (lane, _):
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
        target = b.add(out, b.mul(out_step, i64(token)))
        before = b.select(
            b.icmp_signed("==", start, i64(0)), v.splat(b.neg(excess), row.type), v.load(target, row.type)
        )
        v.store(target, b.add(before, row))
