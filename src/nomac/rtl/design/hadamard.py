"""The input stage: the preconditioner's butterflies, then rounding to activations."""

from amaranth.hdl import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from nomac.rtl.design.arithmetic import wire
from nomac.rtl.design.config import SAMPLE_BITS, Design
from nomac.rtl.design.control import Counter
from nomac.rtl.design.core import register
from nomac.shift.format import BLOCK, PAIRS, activation_limit


class Hadamard(wiring.Component):
    """For each token of n = 32 `blocks` samples, `passes` times

        out[2i] = a[i] + a[i + n/2],    out[2i + 1] = a[i] - a[i + n/2],

    exactly. Then a division by 2^shift, rounded half up and clipped. A pass takes `blocks` + 1 cycles.
    """

    def __init__(self, design: Design) -> None:
        self.design = design
        super().__init__(
            {
                "blocks": In(design.settings["blocks"]),
                "passes": In(design.settings["passes"]),
                "i": In(stream.Signature(design.samples)),
                "o": Out(stream.Signature(design.activations)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        size = self.design.blocks
        word = data.ArrayLayout(signed(SAMPLE_BITS + (size * BLOCK).bit_length() - 1), BLOCK)
        # A pass reads one bank and writes the other. The bank is an address's lowest bit.
        m.submodules.banks = banks = Memory(shape=word, depth=2 * max(size, 2), init=[])
        write, low, high = banks.write_port(), banks.read_port(), banks.read_port()
        bank, mixing = Signal(), Signal()
        remaining = Signal.like(self.passes)
        counter = Counter.below(m, "block", size, self.blocks)
        block, step = counter.count, counter.step

        # While mixing, a[i] is in the half word `block`, and a[i + n/2] is `blocks` half words further on.
        far = wire(m, block + self.blocks, "far")
        m.d.comb += [
            low.addr.eq(Cat(bank, Mux(mixing, block >> 1, block))),
            high.addr.eq(Cat(bank, far >> 1)),
        ]
        mixed, written, far_half = Signal(), Signal.like(block), Signal()
        m.d.sync += [mixed.eq(mixing), written.eq(block), far_half.eq(far[0])]
        with m.If(mixed):
            m.d.comb += [write.en.eq(1), write.addr.eq(Cat(~bank, written))]
            for k in range(PAIRS):
                a = wire(m, Mux(written[0], low.data[PAIRS + k], low.data[k]), "a")
                b = wire(m, Mux(far_half, high.data[PAIRS + k], high.data[k]), "b")
                m.d.comb += [write.data[2 * k].eq(a + b), write.data[2 * k + 1].eq(a - b)]
        with m.Else():
            m.d.comb += write.addr.eq(Cat(~bank, block))
            m.d.comb += [write.data[k].eq(sample) for k, sample in enumerate(self.i.payload["values"])]

        free = ~self.o.valid | self.o.ready
        m.d.comb += low.en.eq(free)
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.FSM():
            with m.State("load"):
                m.d.comb += self.i.ready.eq(~self.o.valid)
                m.d.comb += [step.eq(self.i.valid & self.i.ready), write.en.eq(step)]
                m.d.sync += remaining.eq(self.passes)
                with m.If(counter.wraps):
                    m.next = "turn"
            with m.State("turn"):
                m.d.sync += [bank.eq(~bank), remaining.eq(remaining - 1)]
                m.next = "mix"
                with m.If(remaining == 0):
                    m.next = "send"
            with m.State("mix"):
                m.d.comb += [step.eq(1), mixing.eq(1)]
                with m.If(counter.wraps):
                    m.next = "turn"
            with m.State("send"):
                m.d.comb += step.eq(free)
                m.d.sync += self.o.valid.eq(1)
                with m.If(counter.wraps):
                    m.next = "load"

        shift = register(m, self.i.payload.shift, self.i.valid & self.i.ready, "shift")
        m.d.comb += [self.o.payload[k].eq(self._rounded(m, value, shift)) for k, value in enumerate(low.data)]
        return m

    def _rounded(self, m: Module, value: Value, shift: Value) -> Value:
        limit = activation_limit(self.design.act_bits)
        rounded = wire(m, ((value.shift_left(1) >> shift) + 1).shift_right(1), "rounded")
        return Mux(rounded > limit, limit, Mux(rounded < -limit, -limit, rounded))
