"""The few byte-vector operations that differ between processors, as LLVM IR.

`Portable` writes them in plain IR for any target. Each subclass swaps in its own instructions.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

Value = Any
i8, i16, i32, i64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def constant(element: ir.Type, values: Iterable[int]) -> Value:
    lanes = list(values)
    return ir.Constant(ir.VectorType(element, len(lanes)), lanes)


class Portable:
    BYTES = 16  # a vector's width; each 16 bytes serve one micro-block
    TOKENS = 2  # a tile's height, set by the number of registers
    OFFSET = 0  # what `dot` needs added to the weights
    WORD_BITS = 0  # the widest pair word that `word_lookup` can index with

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.b = builder
        self.bytes = ir.VectorType(i8, self.BYTES)
        self.shorts = ir.VectorType(i16, self.BYTES // 2)
        self.sums = ir.VectorType(i32, self.BYTES // 4)

    def lookup(self, table: Value, index: Value) -> Value:
        """table[index] within each run of 16 bytes, for indices below 16."""
        result = self.bytes(None)
        for lane in map(i32, range(self.BYTES)):
            entry = self.b.extract_element(table, self.b.extract_element(index, lane))
            result = self.b.insert_element(result, entry, lane)
        return result

    def dot(self, sums: Value, weights: Value, x: Value) -> Value:
        """Add the products of signed bytes to `sums`, in any lanes. No weight is -128."""
        wide = ir.VectorType(i32, self.BYTES)
        products = self.b.mul(self.b.sext(weights, wide), self.b.sext(x, wide))
        for start in range(4):
            sums = self.b.add(sums, self.pick(products, range(start, self.BYTES, 4)))
        return sums

    def codes(self, address: Value, bits: Value) -> tuple[Value, Value]:
        """The two codes of each pair word at `address`, a byte each, with stray bits above them."""
        b, word = self.b, self.b.shl(bits, i64(1))
        starts = [b.add(address, b.mul(word, i64(2 * block))) for block in range(self.BYTES // 16)]
        source = self.join([self.load(start, ir.VectorType(i8, 16)) for start in starts])

        def shorts(value: int) -> Value:
            return self.shorts([value] * self.shorts.count)

        def in_high_bytes(parity: int) -> Value:
            # Gather the two bytes that hold each word. A product then serves as a shift that varies by lane.
            pairs = constant(i16, [(2 * lane + parity) % 16 for lane in range(self.shorts.count)])
            offset = b.mul(pairs, self.splat(word, self.shorts))
            index = b.and_(b.add(b.mul(b.lshr(offset, shorts(3)), shorts(0x101)), shorts(0x100)), shorts(0xF0F))
            window = b.bitcast(self.lookup(source, b.bitcast(index, self.bytes)), self.shorts)
            return b.mul(window, b.lshr(shorts(256), b.and_(offset, shorts(7))))

        words = b.or_(b.lshr(in_high_bytes(0), shorts(8)), b.and_(in_high_bytes(1), shorts(-256)))
        return b.bitcast(words, self.bytes), b.bitcast(b.lshr(words, self.splat(bits, self.shorts)), self.bytes)

    def partners(self, strides: Value, block: Value) -> Value:
        """Each lane's number XOR its micro-block's stride, from `block` on. The address `strides` holds nibbles."""
        b, word = self.b, self.b.zext(self.load(self.b.add(strides, self.b.lshr(block, i64(1))), i16), i64)
        word = b.lshr(word, b.shl(b.and_(block, i64(1)), i64(2)))
        runs = [self.splat(b.lshr(word, i64(4 * k)), ir.VectorType(i8, 16)) for k in range(self.BYTES // 16)]
        return self._crossed(self.join(runs))

    def word_lookup(self, table: Value, words: Value) -> Value:
        """table[word] in the whole vector, whatever lies above a word's WORD_BITS."""
        raise NotImplementedError

    def _crossed(self, strides: Value) -> Value:
        lanes = constant(i8, [lane % 16 for lane in range(self.BYTES)])
        return self.b.xor(self.b.and_(strides, self.bytes([15] * self.BYTES)), lanes)

    def pointer(self, address: Value, kind: ir.Type) -> Value:
        return self.b.inttoptr(address, kind.as_pointer())

    def load(self, address: Value, kind: ir.Type) -> Value:
        return self.b.load(self.pointer(address, kind), align=1)

    def store(self, address: Value, value: Value) -> None:
        self.b.store(value, self.pointer(address, value.type), align=1)

    def pick(self, vector: Value, lanes: Iterable[int], other: Value = None) -> Value:
        return self.b.shuffle_vector(vector, vector if other is None else other, constant(i32, lanes))

    def join(self, parts: list[Value]) -> Value:
        """Vectors end to end."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return self.pick(low, range(2 * low.type.count), high)

    def splat(self, value: Value, kind: ir.VectorType) -> Value:
        if value.type != kind.element:
            value = self.b.trunc(value, kind.element)
        return self.pick(self.b.insert_element(kind(None), value, i32(0)), [0] * kind.count)

    def call(self, name: str, result: ir.Type, *args: Value) -> Value:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)


class Avx2(Portable):
    BYTES = 32

    def lookup(self, table: Value, index: Value) -> Value:
        return self.call("llvm.x86.avx2.pshuf.b", self.bytes, table, index)

    def dot(self, sums: Value, weights: Value, x: Value) -> Value:
        # The instruction wants one unsigned factor, so x's sign moves to the weight.
        magnitude = self.call("llvm.abs.v32i8", self.bytes, x, ir.IntType(1)(0))
        signed = self.call("llvm.x86.avx2.psign.b", self.bytes, weights, x)
        pairs = self.call("llvm.x86.avx2.pmadd.ub.sw", self.shorts, magnitude, signed)
        return self.b.add(sums, self.call("llvm.x86.avx2.pmadd.wd", self.sums, pairs, constant(i16, [1] * 16)))


class Avx512(Portable):
    BYTES = 64
    TOKENS = 4
    OFFSET = 128
    WORD_BITS = 6

    def lookup(self, table: Value, index: Value) -> Value:
        return self.call("llvm.x86.avx512.pshuf.b.512", self.bytes, table, index)

    def dot(self, sums: Value, weights: Value, x: Value) -> Value:
        factors = (self.b.bitcast(factor, self.sums) for factor in (weights, x))
        return self.call("llvm.x86.avx512.vpdpbusd.512", self.sums, sums, *factors)

    def codes(self, address: Value, bits: Value) -> tuple[Value, Value]:
        # Bring eight words to each 64-bit lane, then cut a byte at each word's bit offset.
        b, code = self.b, self.splat(bits, self.bytes)
        word = b.add(code, code)
        lane, within = constant(i8, [k // 8 for k in range(64)]), constant(i8, [k % 8 for k in range(64)])
        eights = self.word_lookup(self.load(address, self.bytes), b.add(b.mul(lane, word), within))
        return self._cut(eights, b.mul(within, word)), self._cut(eights, b.add(b.mul(within, word), code))

    def partners(self, strides: Value, block: Value) -> Value:
        words = self.splat(self.load(self.b.add(strides, self.b.lshr(block, i64(1))), i32), self.sums)
        offsets = constant(i8, [4 * (lane // 16) for lane in range(64)])
        return self._crossed(self._cut(self.b.bitcast(words, self.bytes), offsets))

    def word_lookup(self, table: Value, words: Value) -> Value:
        return self.call("llvm.x86.avx512.permvar.qi.512", self.bytes, table, words)

    def _cut(self, source: Value, offsets: Value) -> Value:
        """The byte at each bit offset of its own 64-bit lane."""
        return self.call("llvm.x86.avx512.pmultishift.qb.512", self.bytes, offsets, source)


class Neon(Portable):
    TOKENS = 4

    def lookup(self, table: Value, index: Value) -> Value:
        return self.call("llvm.aarch64.neon.tbl1.v16i8", self.bytes, table, index)

    def dot(self, sums: Value, weights: Value, x: Value) -> Value:
        # Two products fit 16 bits, as no weight is -128.
        wide = ir.VectorType(i16, 16)
        products = self.b.mul(self.b.sext(weights, wide), self.b.sext(x, wide))
        pairs = self.b.add(self.pick(products, range(8)), self.pick(products, range(8, 16)))
        return self.b.add(sums, self.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", self.sums, pairs))


class NeonDot(Neon):
    def dot(self, sums: Value, weights: Value, x: Value) -> Value:
        return self.call("llvm.aarch64.neon.sdot.v4i32.v16i8", self.sums, sums, weights, x)


def best_for(triple: str, features: str) -> type[Portable]:
    """The widest path for an LLVM target, given its features as "+avx2,-avx512f,..."."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        return NeonDot if "dotprod" in present else Neon
    if {"avx512bw", "avx512vbmi", "avx512vnni"} <= present:
        return Avx512
    return Avx2 if "avx2" in present else Portable
