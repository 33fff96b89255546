"""The weight-stationary core: lanes, a compressor tree and carry-save accumulators."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out
from numpy.typing import NDArray

from nomac.rtl.design.arithmetic import Columns, add_row, carry_save, compress, wire
from nomac.rtl.design.digits import Digit, Recoding, Terms


@dataclass(frozen=True)
class CoreShape:
    """`sums` dot products of the same `lanes` unsigned operands, for `tokens` tokens that take turns."""

    recoding: Recoding
    lanes: int
    operand_bits: int
    sum_bits: int
    sums: int = 1
    tokens: int = 1

    @property
    def operands(self) -> data.ArrayLayout:
        return data.ArrayLayout(self.operand_bits, self.lanes)

    @property
    def controls(self) -> data.ArrayLayout:
        return data.ArrayLayout(data.ArrayLayout(self.recoding.control_bits, self.lanes), self.sums)

    @property
    def totals(self) -> data.ArrayLayout:
        return data.ArrayLayout(data.ArrayLayout(self.sum_bits, 2), self.sums)

    @property
    def cut(self) -> int:
        """The height h at which registers cut a tree of r rows into two stages of equal depth.

        A level of full adders divides the height by 1.5, so 1.5^d r / h = (h + 2) / 2, where the selectors
        are d levels deep.
        """
        digits = self.recoding.digits
        depth = max(0.5 + 0.5 * math.log2(len(digit.choices)) + 0.5 * digit.has_sign for digit in digits)
        return round(math.sqrt(1 + 2 * self.lanes * len(digits) * 1.5**depth)) - 1

    def products(self, terms: Terms, operands: NDArray[np.int64] | int) -> NDArray[np.int64]:
        """What lanes add: weight * u, and a surplus, since a negative digit takes NOT u = -u + 2^n - 1."""
        surplus = -np.minimum(terms, 0).sum(-1, np.int64) * (2**self.operand_bits - 1)
        return terms.sum(-1, np.int64) * operands + surplus


class Core(wiring.Component):
    """Adds up `CoreShape.products` over lanes and over steps.

    Operands are unsigned and a negative digit only inverts them, so no row needs a sign extension or a
    carry in. What that adds depends on the weights alone, and one offset a row takes it away at the end.

    Operands enter on an edge with `advance`, and new weights with `load`. Two advances later they are
    accumulated, if `accumulate` is then high: into the oldest of the ring of `tokens` accumulators, or into
    zero without `keep`. `totals` is the newest accumulator, as two numbers to add.
    """

    def __init__(self, shape: CoreShape) -> None:
        self.shape = shape
        super().__init__(
            {
                "operands": In(shape.operands),
                "controls": In(shape.controls),
                "advance": In(1),
                "load": In(1),
                "accumulate": In(1),
                "keep": In(1),
                "totals": Out(shape.totals),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        operands = [register(m, operand, self.advance, "operand") for operand in self.operands]
        for controls, totals in zip(self.controls, self.totals, strict=True):
            columns: Columns = [[] for _ in range(self.shape.sum_bits)]
            for operand, control in zip(operands, controls, strict=True):
                self._lane(m, operand, register(m, control, self.load, "weight"), columns)
            columns = [
                list(register(m, Cat(column), self.advance, "partial")) if column else []
                for column in compress(m, columns, self.shape.cut)
            ]
            self._accumulator(m, columns, totals)
        return m

    def _lane(self, m: Module, operand: Value, control: Value, columns: Columns) -> None:
        for digit in self.shape.recoding.digits:
            lowest = digit.magnitudes[0].bit_length() - 1
            add_row(columns[lowest:], wire(m, _select(m, digit, operand, control)[lowest:], "term"))
            control = control[digit.control_bits :]

    def _accumulator(self, m: Module, columns: Columns, totals: data.View) -> None:
        width = self.shape.sum_bits
        oldest = Signal(2 * width)
        kept = wire(m, oldest & self.keep.replicate(2 * width), "kept")
        add_row(columns, kept[:width])
        add_row(columns, kept[width:])
        ring = [Cat(carry_save(m, columns))]
        for _ in range(self.shape.tokens):
            ring.append(register(m, ring[-1], self.accumulate, "accumulator"))
        m.d.comb += [totals.eq(ring[1]), oldest.eq(ring[-1])]


def register(m: Module, value: Value, enable: Value, name: str) -> Signal:
    """`value` as it was at the last edge with `enable`. Data needs no reset."""
    held = Signal(value.shape(), name=name, reset_less=True)
    with m.If(enable):
        m.d.sync += held.eq(value)
    return held


def _select(m: Module, digit: Digit, operand: Value, control: Value) -> Value:
    """The operand, or its inverse, shifted as `control` says. With no line raised the row stays at zero."""
    bits = len(operand)
    if digit.has_sign:
        operand = wire(m, operand ^ control[len(digit.choices)].replicate(bits), "signed")
    rows = (
        ((operand if choice > 0 else ~operand) & control[line].replicate(bits)).shift_left(abs(choice).bit_length() - 1)
        for line, choice in enumerate(digit.choices)
    )
    return reduce(or_, rows)
