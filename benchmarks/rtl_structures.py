"""Ways to make two bases cheaper: what each saves in a core, and what it costs in accuracy.

    python benchmarks/rtl_structures.py CELLS.lib

Accuracy is the signal to error ratio of the best codes, signs and strides for Gaussian weights. Structures
that the generator does not offer are only synthesized, never simulated.
"""

from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from amaranth.hdl import Array, Cat, Module
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out
from common import Results, parser
from scipy.optimize import minimize_scalar
from scipy.spatial import KDTree

from nomac.rtl.design.config import Design
from nomac.rtl.design.core import Core, register
from nomac.rtl.design.digits import cheapest
from nomac.rtl.design.engine import Decoder
from nomac.rtl.design.weights import IntegerWeights, ShiftWeights
from nomac.rtl.flow.cost import best_mapping
from nomac.rtl.flow.liberty import Library
from nomac.shift.format import BLOCK, LATTICES, PAIRS, Format

ONE, TWO = ShiftWeights(Format("pot3", 1)), ShiftWeights()
ARRAY, RADIX_4 = IntegerWeights(4, radix=2), IntegerWeights(4)
TOKENS = 4


def points(c1=2, c2=1, largest=np.inf):
    """The weights that a pair can take."""
    codes = product(LATTICES["pot3"], LATTICES["pot3"], (1, -1))
    pairs = np.array([(c1 * a + e * c2 * b, c1 * b - e * c2 * a) for a, b, e in codes])
    return pairs[np.abs(pairs).max(1) <= largest]


def decibels(pairs, strides=PAIRS):
    low, high = np.random.default_rng(0).normal(size=(2, 2000, 1, PAIRS))
    partners = high[:, 0, np.arange(PAIRS) ^ np.arange(strides)[:, None]]
    wanted, tree = np.stack(np.broadcast_arrays(low, partners), -1), KDTree(pairs / pairs.std())

    def error(scale):
        distances = tree.query(wanted / scale)[0] * scale
        return np.square(distances).sum(-1).min(-1).mean() / BLOCK

    return -10 * np.log10(minimize_scalar(error, bounds=(0.6, 1.8), options={"xatol": 0.02}).fun)


def shape_of(weights, **options):
    return Design(weights, tokens=1, **options).core


def with_points(pairs):
    recoding = cheapest(frozenset(pairs.ravel().tolist()))
    growth = recoding.reach.bit_length() - TWO.recoding.reach.bit_length()
    return Core(replace(shape_of(TWO), recoding=recoding, sum_bits=shape_of(TWO).sum_bits + growth))


class Wrapper(wiring.Component):
    """Cores that share every port but their operands and totals."""

    def __init__(self, shape, copies, **ports):
        self.cores = [Core(shape) for _ in range(copies)]
        self.shared = [name for name in self.cores[0].signature.members if name not in ("operands", "totals")]
        members = {name: self.cores[0].signature.members[name] for name in self.shared}
        super().__init__(members | ports | {"totals": Out(data.ArrayLayout(shape.totals, copies))})

    def elaborate(self, platform):
        m = Module()
        m.submodules += self.cores
        for core, totals, operands in zip(self.cores, self.totals, self.feed(m), strict=True):
            m.d.comb += [getattr(core, name).eq(getattr(self, name)) for name in self.shared]
            m.d.comb += [core.operands.eq(operands), totals.eq(core.totals)]
        return m


class SideBySide(Wrapper):
    """A core for each of several tokens. Synthesis merges their weight registers."""

    def __init__(self, weights):
        shape = shape_of(weights)
        super().__init__(shape, TOKENS, operands=In(data.ArrayLayout(shape.operands, TOKENS)))

    def feed(self, m):
        return self.operands


class SharedPairs(Wrapper):
    """A pair gives b1[i] (2 x[i] - e x[j]) + b1[j] (2 x[j] + e x[i]): one basis, on sums of 10 bits.

    Each lane picks its sum by the sign and the stride. The adders that make the sums are left out, as if many
    rows shared them, so this is a lower bound.
    """

    def __init__(self, strides):
        sums = data.ArrayLayout(data.ArrayLayout(10, 2 * strides), BLOCK)
        ports = {"sums": In(sums), "signs": In(PAIRS), "stride": In(range(strides))}
        super().__init__(shape_of(ONE, act_bits=10), 1, **ports)

    def feed(self, m):
        signs, stride = (register(m, port, self.load, "held") for port in (self.signs, self.stride))
        return [Cat(Array(sums)[Cat(signs[lane % PAIRS], stride)] for lane, sums in enumerate(self.sums))]


class FewerStrides(wiring.Component):
    """The decoder, with the stride's upper bits at zero."""

    def __init__(self, strides):
        self.strides, self.decoder = strides, Decoder(Design(TWO))
        super().__init__(self.decoder.signature)

    def elaborate(self, platform):
        m = Module()
        m.submodules.decoder = decoder = self.decoder
        m.d.comb += [decoder.word.eq(self.word), self.controls.eq(decoder.controls)]
        m.d.comb += decoder.word[0].stride.eq(self.word[0].stride & self.strides - 1)
        return m


# By name: the hardware, how many cores it holds, and the pair's points and strides.
STRUCTURES = {
    "8 x 4, AND array": (lambda: Core(shape_of(ARRAY)), 1, None),
    "8 x 4, radix 4": (lambda: Core(shape_of(RADIX_4)), 1, None),
    "one basis": (lambda: Core(shape_of(ONE)), 1, (points(1, 0), 1)),
    "lanes for each basis": (lambda: Core(shape_of(ShiftWeights(grouped=True))), 1, (points(1, 0.41),)),
    "ratio 5:2": (lambda: with_points(points(5, 2)), 1, (points(5, 2),)),
    "ratio 2:1": (lambda: Core(shape_of(TWO)), 1, (points(),)),
    "ratio 2:1, no weight of 24": (lambda: with_points(points(largest=20)), 1, (points(largest=20),)),
    **{f"shared pair sums, strides: {n}": (partial(SharedPairs, n), 1, (points(), n)) for n in (16, 4, 2, 1)},
    **{f"decoder, strides: {n}": (partial(FewerStrides, n), 1, None) for n in (16, 4, 1)},
    **{
        f"side by side: {weights.name}": (partial(SideBySide, weights), TOKENS, None)
        for weights in (ARRAY, RADIX_4, TWO)
    },
}


def measure(library, build, cores, code):
    timing = best_mapping(build(), library)
    delay, area = timing.period, timing.area / cores
    return {"delay": delay, "area": area, "product": area * delay} | ({"db": decibels(*code)} if code else {})


if __name__ == "__main__":
    command_line = parser(__doc__, data=False)
    command_line.add_argument("liberty", type=Path)
    arguments = command_line.parse_args()
    results, library = Results("rtl_structures", arguments), Library(arguments.liberty)
    for name, structure in STRUCTURES.items():
        results.measure(f"Structure/{name}", partial(measure, library, *structure))
    columns = {"Delay, ns": "{delay:.2f}", "Area": "{area:,.0f}", "Area x delay": "{product:,.0f}"}
    results.table("Structure/", columns | {"dB": "{db:.2f}"})
