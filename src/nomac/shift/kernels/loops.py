"""The two inner loops of the packed product, written once over `vector.py`. All arguments are i64 values.

Decoded weights and activations share one layout: lanes 0-15 of every micro-block, then, `half` bytes on,
lanes 16-31. So a vector of pairs decodes into one vector of each half.
"""

from llvmlite import ir
from numba.core import cgutils

from nomac.shift.format import BLOCK, GROUP, PAIRS
from nomac.shift.kernels.vector import Portable, Value, i8, i32, i64

ROWS = 4  # a tile's width
_PREFETCH = 4096


def decode_row(v: Portable, *arguments: Value) -> None:
    """Write one packed row out as bytes of c1 b1 + c2 b2.

    `levels` holds 16 bytes of scaled levels for each scale, so two look-ups stand for the shifts and the
    scale. `partners` holds 32 bytes of lane indices for each byte of two strides. `scale_step` is 2, or 0 if
    all groups have the same scales.
    """
    words, signs, strides, scales, scale_step, levels, partners, bits, out, half = arguments
    b, blocks = v.b, v.BYTES // PAIRS

    def at(base: Value, index: Value, size: int) -> Value:
        return b.add(base, b.mul(index, i64(size)))

    def byte(address: Value) -> Value:
        return b.zext(v.load(address, i8), i64)

    def scaled_levels(scale: Value) -> Value:
        return v.join([v.load(at(levels, byte(scale), 16), ir.VectorType(i8, 16))] * blocks)

    def partner_lanes(block: Value) -> Value:
        entry = at(at(partners, byte(b.add(strides, b.lshr(block, i64(1)))), 32), b.and_(block, i64(1)), 16)
        return v.load(entry, ir.VectorType(i8, min(v.BYTES, 32)))

    def decode(block: Value, primary: Value, secondary: Value) -> None:
        address = at(words, b.mul(block, bits), BLOCK // 8)
        v.call(
            "llvm.prefetch.p0",
            ir.VoidType(),
            v.pointer(b.add(address, i64(_PREFETCH)), i8),
            *map(i32, (0, 3, 1)),
        )
        first, second = (b.and_(code, v.bytes([15] * v.BYTES)) for code in v.codes(address, bits))
        mask = v.load(at(signs, block, PAIRS // 8), ir.IntType(v.BYTES))
        negative = b.bitcast(mask, ir.VectorType(ir.IntType(1), v.BYTES))

        def mixed(own: Value, other: Value, if_negative: str, otherwise: str) -> Value:
            terms = v.lookup(primary, own), v.lookup(secondary, other)
            return b.select(negative, getattr(b, if_negative)(*terms), getattr(b, otherwise)(*terms))

        lanes = v.join([partner_lanes(b.add(block, i64(k))) for k in range(0, blocks, 2)])
        v.store(at(out, block, PAIRS), mixed(first, second, "sub", "add"))
        v.store(at(b.add(out, half), block, PAIRS), v.lookup(mixed(second, first, "add", "sub"), lanes))

    def tables(scale: Value) -> tuple[Value, Value]:
        offset = v.bytes([-v.OFFSET] * v.BYTES)
        return b.add(scaled_levels(scale), offset), scaled_levels(b.add(scale, i64(1)))

    groups = b.udiv(half, i64(GROUP // 2))
    with b.if_else(b.icmp_unsigned("==", scale_step, i64(0))) as (uniform, grouped):
        with uniform:
            shared = tables(scales)
            with cgutils.for_range(b, b.udiv(half, i64(v.BYTES))) as loop:
                decode(b.mul(loop.index, i64(blocks)), *shared)
        with grouped, cgutils.for_range(b, groups) as loop:
            own = tables(at(scales, loop.index, 2))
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
