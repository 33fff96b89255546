"""The compressor tree and the adder that every design shares."""

import heapq
from collections.abc import Sequence
from itertools import count, pairwise

from amaranth.hdl import Cat, Const, Module, Signal, Value

# Bits to be added up. Those of column k are each worth 2^k.
Columns = list[list[Value]]


def wire(m: Module, value: Value, name: str) -> Signal:
    """`value` on a net of its own, so that using it twice does not build it twice."""
    signal = Signal(value.shape(), name=name)
    m.d.comb += signal.eq(value)
    return signal


def add_row(columns: Columns, row: Value) -> None:
    """Add an unsigned number to `columns`, dropping the bits that lie beyond them."""
    for k, column in enumerate(columns[: len(row)]):
        column.append(row[k])


def compress(m: Module, columns: Columns, height: int) -> Columns:
    """The same sum, modulo 2^len(columns), with at most `height` bits a column.

    Each adder takes the bits that arrive first, and the last of them on its fast input: the
    three-dimensional method of Oklobdzija, Villeger and Liu. Time is counted in XOR gates, and a carry
    takes two: with less, the tree grows long chains of carries that real cells make slow.
    """
    order = count()  # breaks ties, as values cannot be compared
    heaps = [[(0, next(order), bit) for bit in column] for column in [*columns, []]]
    for heap, above in pairwise(heaps):
        while len(heap) > height:
            (_, _, a), (time, _, b) = heapq.heappop(heap), heapq.heappop(heap)
            total, carry = wire(m, a ^ b, "half"), a & b
            total_time = carry_time = time + 1
            # A full adder removes two bits, so an odd excess takes one half adder first.
            if (len(heap) - height) % 2 == 0:
                late, _, c = heapq.heappop(heap)
                total, carry = wire(m, total ^ c, "sum"), carry | total & c
                total_time, carry_time = max(time + 1, late) + 1, late + 2
            heapq.heappush(heap, (total_time, next(order), total))
            heapq.heappush(above, (carry_time, next(order), wire(m, carry, "carry")))
    return [[bit for _, _, bit in sorted(heap)] for heap in heaps[:-1]]


def carry_save(m: Module, columns: Columns) -> tuple[Value, Value]:
    """Two numbers whose sum is that of `columns`."""
    padded = [[*column, Const(0), Const(0)] for column in compress(m, columns, 2)]
    return Cat(column[0] for column in padded), Cat(column[1] for column in padded)


def add(m: Module, rows: Sequence[Value], width: int) -> Value:
    """The sum of `rows` modulo 2^width, with a Sklansky parallel-prefix adder for the carries."""
    columns: Columns = [[] for _ in range(width)]
    for row in rows:
        add_row(columns, row)
    a, b = carry_save(m, columns)
    half = wire(m, a ^ b, "half")
    generate, propagate = wire(m, a & b, "generate"), half
    for level in range((width - 1).bit_length()):
        # The upper half of each span of 2^(level + 1) bits looks at the top bit of the lower half.
        below = [(k >> level << level) - 1 if k >> level & 1 else None for k in range(width)]
        carried = Cat(Const(0) if k is None else generate[k] for k in below)
        passed = Cat(Const(1) if k is None else propagate[k] for k in below)
        generate = wire(m, generate | propagate & carried, "generate")
        propagate = wire(m, propagate & passed, "propagate")
    return half ^ Cat(Const(0), generate[:-1])


def lookup(m: Module, table: Sequence[int], index: Value, width: int) -> Value:
    """table[index], as logic: each bit of the result is one bit picked from a constant."""
    columns = (sum((entry >> bit & 1) << k for k, entry in enumerate(table)) for bit in range(width))
    index = wire(m, index, "index")
    return Cat(Const(column, len(table)).bit_select(index, 1) for column in columns)
