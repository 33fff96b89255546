"""The matrix-vector engine: streams round the core.

    inputs -> [Hadamard] -> buffer -> core -> [scale stage] -> + -> results
                                        ^           ^          ^
                          weights -> decoder      scales    offsets

A batch of tokens is loaded once. Each word of weights is then decoded once, and stays in the core while every
token of the batch passes, one a cycle.
"""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from nomac.rtl.design.arithmetic import add, lookup
from nomac.rtl.design.config import LARGEST_SCALE, ROW_BITS, Design
from nomac.rtl.design.control import Counter
from nomac.rtl.design.core import Core, CoreShape, register
from nomac.rtl.design.hadamard import Hadamard
from nomac.shift.format import BLOCK, GROUP


def _steps(shape: CoreShape) -> stream.Signature:
    """One token's operands, whether they end a sum, and whether they end the row."""
    return stream.Signature(data.StructLayout({"operands": shape.operands, "ends_sum": 1, "ends_row": 1}))


class Buffer(wiring.Component):
    """Takes a batch of activations, and gives it out once for each row: tile by tile, and token by token."""

    def __init__(self, design: Design) -> None:
        self.design = design
        super().__init__(
            {
                "blocks": In(design.settings["blocks"]),
                "rows": In(design.settings["rows"]),
                "i": In(stream.Signature(design.activations)),
                "o": Out(_steps(design.core)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m, design = Module(), self.design
        slots = design.lanes // BLOCK
        block = Counter.below(m, "block", design.blocks, self.blocks)
        slot = Counter(m, "slot", slots)  # the micro-block within the tile
        tile = Counter(m, "tile", design.tiles)
        token = Counter.below(m, "token", design.tokens)
        row = Counter.below(m, "row", 2**ROW_BITS, self.rows)
        full = Signal()
        address = Cat(token.count, tile.count)
        m.submodules.memory = memory = Memory(
            shape=design.lanes * design.act_bits, depth=max(design.tiles, 2) << len(token.count), init=[]
        )
        write, read = memory.write_port(granularity=BLOCK * design.act_bits), memory.read_port()

        # The core takes x + 2^(bits - 1). A tile's first micro-block also clears the others, for a short row.
        unsigned = Cat(Cat(x[:-1], ~x[-1]) for x in self.i.payload)
        zeros = Const(1 << design.act_bits - 1, design.act_bits).replicate(BLOCK)
        first = slot.count == 0
        m.d.comb += [
            write.addr.eq(address),
            write.data.eq(Cat(unsigned, Mux(first, zeros, unsigned).replicate(slots - 1))),
            write.en.eq(Cat(block.step & (first | (slot.count == k)) for k in range(slots))),
            slot.step.eq(block.step),
            slot.last.eq(block.last | (slot.count == slots - 1)),
        ]
        final_tile = register(m, tile.count, block.wraps, "final_tile")

        free = ~self.o.valid | self.o.ready
        ends_sum = tile.last
        if design.weights.grouped:
            place = Counter(m, "place", GROUP // design.lanes)  # the tile within the group
            m.d.comb += place.step.eq(full & tile.step)
            m.d.comb += place.last.eq(tile.last | (place.count == GROUP // design.lanes - 1))
            ends_sum = place.last
        m.d.comb += [
            read.addr.eq(address),
            read.en.eq(free),
            self.o.payload.operands.eq(read.data),
            self.o.payload.ends_sum.eq(register(m, ends_sum, free, "ends_sum")),
            self.o.payload.ends_row.eq(register(m, tile.last, free, "ends_row")),
        ]

        with m.If(free):
            m.d.sync += self.o.valid.eq(full)
        with m.If(full):
            m.d.comb += [token.step.eq(free), tile.step.eq(token.wraps), row.step.eq(tile.wraps)]
            m.d.comb += tile.last.eq(tile.count == final_tile)
            m.d.sync += full.eq(~row.wraps)
        with m.Else():
            m.d.comb += [block.step.eq(self.i.valid), tile.step.eq(slot.wraps), token.step.eq(block.wraps)]
            m.d.comb += [tile.last.eq(block.last), self.i.ready.eq(1)]
            m.d.sync += full.eq(token.wraps)
        return m


class Summer(wiring.Component):
    """A core with streams. It takes new controls with each batch's first token, and gives finished sums."""

    def __init__(self, shape: CoreShape) -> None:
        self.shape = shape
        super().__init__(
            {
                "i": In(_steps(shape)),
                "controls": In(stream.Signature(shape.controls)),
                "o": Out(stream.Signature(data.StructLayout({"totals": shape.totals, "ends_row": 1}))),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.core = core = Core(self.shape)
        token = Counter.below(m, "token", self.shape.tokens)
        loading = token.count == 0
        m.d.comb += [
            core.advance.eq(~self.o.valid | self.o.ready),
            self.i.ready.eq(core.advance & (self.controls.valid | ~loading)),
            self.controls.ready.eq(core.advance & self.i.valid & loading),
            token.step.eq(self.i.valid & self.i.ready),
            core.load.eq(token.step & loading),
            core.operands.eq(self.i.payload.operands),
            core.controls.eq(self.controls.payload),
        ]
        keep = Signal()
        with m.If(token.wraps):
            m.d.sync += keep.eq(~self.i.payload.ends_sum)

        # These flags go through the core's two ranks of registers beside the operands.
        flags = Cat(token.step, keep, self.i.payload.ends_sum, self.i.payload.ends_row)
        early, late = Signal(4), Signal(4)
        valid, kept, ends_sum, ends_row = late
        with m.If(core.advance):
            m.d.sync += [early.eq(flags), late.eq(early)]
            m.d.sync += [self.o.valid.eq(valid & ends_sum), self.o.payload.ends_row.eq(ends_row)]
        m.d.comb += [
            core.accumulate.eq(core.advance & valid),
            core.keep.eq(kept),
            self.o.payload.totals.eq(core.totals),
        ]
        return m


class Decoder(wiring.Component):
    """From a word of stored weights to the core's controls."""

    def __init__(self, design: Design) -> None:
        self.weights = design.weights
        super().__init__({"word": In(design.streams["weights"]), "controls": Out(design.core.controls)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        lanes = [lane for block in self.word for lane in self.weights.decode(m, block)]
        m.d.comb += self.controls.eq(Cat(control for row in zip(*lanes, strict=True) for control in row))
        return m


class Engine(wiring.Component):
    """`docs/rtl.md` describes the ports and the order of each stream."""

    def __init__(self, design: Design) -> None:
        self.design = design
        super().__init__(
            {name: In(bits) for name, bits in design.settings.items()}
            | {name: In(stream.Signature(payload)) for name, payload in design.streams.items()}
            | {"results": Out(stream.Signature(signed(design.result_bits)))}
        )

    def elaborate(self, platform: object) -> Module:
        m, design = Module(), self.design
        m.submodules.buffer = buffer = Buffer(design)
        m.submodules.decoder = decoder = Decoder(design)
        m.submodules.lanes = lanes = Summer(design.core)
        m.d.comb += [buffer.blocks.eq(self.blocks), buffer.rows.eq(self.rows)]
        inputs = wiring.flipped(self.inputs)
        if design.hadamard:
            m.submodules.hadamard = hadamard = Hadamard(design)
            m.d.comb += [hadamard.blocks.eq(self.blocks), hadamard.passes.eq(self.passes)]
            wiring.connect(m, inputs, hadamard.i)
            inputs = hadamard.o
        wiring.connect(m, inputs, buffer.i)
        wiring.connect(m, buffer.o, lanes.i)
        m.d.comb += decoder.word.eq(self.weights.payload)
        _pass(m, self.weights, lanes.controls, decoder.controls)
        self._finish(m, self._scale(m, lanes.o) if design.weights.grouped else lanes.o)
        return m

    def _scale(self, m: Module, groups: stream.Interface) -> stream.Interface:
        """Sum c1 (x . b1) + c2 (x . b2) over a row's groups."""
        shape = self.design.scale_core
        m.submodules.scaler = scaler = Summer(shape)
        sums = [add(m, list(totals), shape.operand_bits) for totals in groups.payload.totals]
        _pass(m, groups, scaler.i, Cat(sums, groups.payload.ends_row.replicate(2)))
        scales = [*range(LARGEST_SCALE + 1), 0, *range(-LARGEST_SCALE, 0)]  # in two's complement order
        table = shape.recoding.control(shape.recoding.split(scales)).tolist()
        bits = shape.recoding.control_bits
        controls = [lookup(m, table, scale.as_unsigned(), bits) for scale in self.scales.payload]
        _pass(m, self.scales, scaler.controls, Cat(controls))
        return scaler.o

    def _finish(self, m: Module, rows: stream.Interface) -> None:
        """Add the two halves of each carry-save sum, and the row's offset."""
        token = Counter.below(m, "token", self.design.tokens)
        free = ~self.results.valid | self.results.ready
        total = add(m, [*rows.payload.totals[0], self.offsets.payload], self.design.result_bits)
        m.d.comb += [
            rows.ready.eq(free & self.offsets.valid),
            token.step.eq(rows.ready & rows.valid),
            self.offsets.ready.eq(token.wraps),
            self.results.payload.eq(register(m, total, token.step, "result")),
        ]
        with m.If(free):
            m.d.sync += self.results.valid.eq(token.step)


def _pass(m: Module, source: stream.Interface, sink: stream.Interface, payload: Value) -> None:
    """Join two streams through logic that gives `payload`."""
    m.d.comb += [sink.valid.eq(source.valid), source.ready.eq(sink.ready), sink.payload.eq(payload)]
