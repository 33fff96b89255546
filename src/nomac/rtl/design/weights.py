"""What tells engines apart: how their weights are stored, and decoded into the lanes' select lines."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from amaranth.hdl import Cat, Module, Mux, Value
from amaranth.lib import data
from numpy.typing import NDArray

from nomac.rtl.design.arithmetic import lookup, wire
from nomac.rtl.design.digits import Recoding, Terms, cheapest, positional
from nomac.shift.format import BLOCK, GROUP, PAIRS, RATIO, STRIDE_BITS, Format, PackedMatrix

# A dequantizer's scale is as long as the significand of an fp16 number.
SCALE_BITS = 11


@dataclass(frozen=True)
class Image:
    """A matrix as an engine takes it."""

    blocks: dict[str, NDArray]  # each field of the micro-blocks, [rows, blocks, ...]
    terms: Terms  # [rows, width, sums, digits]: what they decode to
    scales: NDArray[np.int8] | None = None  # [rows, groups, sums], for the scale stage

    def padded(self, lanes: int) -> Image:
        """With each row repeating itself to fill its last word. The activations there are zero."""
        width = self.terms.shape[1]
        inputs = np.arange(width + -width % lanes) % width
        blocks = {name: values[:, inputs[::BLOCK] // BLOCK] for name, values in self.blocks.items()}
        return Image(blocks, self.terms[:, inputs], self.scales)


@dataclass(frozen=True)
class ShiftWeights:
    """The ORP format.

    With `grouped`, each basis has lanes of its own and a scale stage applies each group's (c1, c2). Without,
    the scales are `RATIO` and a lane holds 2 b1 + b2, so one tree serves both bases.
    """

    format: Format = Format()  # noqa: RUF009 (frozen)
    grouped: bool = False

    @classmethod
    def of(cls, matrix: PackedMatrix) -> ShiftWeights:
        """The smallest engine's, among those that can run `matrix`."""
        built_in = RATIO if matrix.format.bases == 2 else (1, 0)
        return cls(matrix.format, grouped=bool((matrix.scales != built_in).any()))

    @property
    def name(self) -> str:
        bases = "one basis" if self.format.bases == 1 else "two bases"
        return f"{bases}, {self.format.lattice}" + ", group scales" * self.grouped

    @property
    def sums(self) -> int:
        return self.format.bases if self.grouped else 1

    @property
    def recoding(self) -> Recoding:
        return cheapest(frozenset(self._sums(*self._every_lane()).ravel().tolist()))

    @property
    def block(self) -> data.StructLayout:
        """The fields of a micro-block, each as `format.pack` writes it."""
        fields: dict = {"pairs": data.ArrayLayout(2 * self.format.bits, PAIRS)}
        if self.format.bases == 2:
            fields |= {"signs": data.ArrayLayout(1, PAIRS), "stride": STRIDE_BITS}
        return data.StructLayout(fields)

    def decode(self, m: Module, block: data.View) -> list[list[Value]]:
        """Each lane's control for each sum.

        The stride is undone here, on the weights, so once for all tokens and in no activation's path.
        """
        bits = self.format.bits
        low = [pair[:bits] for pair in block.pairs]
        high = [pair[bits:] for pair in block.pairs]
        if self.format.bases == 2:
            turned = [Cat(fields) for fields in zip(high, low, ~Cat(block.signs), strict=True)]
            low = [Cat(fields) for fields in zip(low, high, block.signs, strict=True)]
            high = _exchange(m, turned, block.stride)
        recoding = self.recoding
        tables = recoding.control(self._terms(*self._every_lane())).T.tolist()
        return [[lookup(m, table, index, recoding.control_bits) for table in tables] for index in low + high]

    def image(self, matrix: PackedMatrix) -> Image:
        pairs = matrix.pairs
        blocks: dict[str, NDArray] = {"pairs": pairs.first | pairs.second << self.format.bits}
        if self.format.bases == 2:
            blocks |= {"signs": pairs.negative.astype(np.uint8), "stride": pairs.strides}
        scales = np.broadcast_to(matrix.scales, (len(matrix.packed), -(-matrix.width // GROUP), 2))
        terms = self._terms(*pairs.bases(self.format))
        return Image(blocks, terms, scales[..., : self.sums] if self.grouped else None)

    def _every_lane(self) -> tuple[NDArray, NDArray]:
        """b1 and b2, indexed by a lane's code, then its partner's, then the sign of b2."""
        levels = np.array(self.format.levels)
        if self.format.bases == 1:
            return levels, 0 * levels
        sign, partner, own = np.meshgrid((1, -1), levels, levels, indexing="ij")
        return own.ravel(), (sign * partner).ravel()

    def _sums(self, b1: NDArray, b2: NDArray) -> NDArray:
        """A lane's weight in each sum, on a new last axis."""
        if self.format.bases == self.sums:
            return np.stack([b1, b2][: self.sums], -1)
        return (RATIO[0] * b1 + RATIO[1] * b2)[..., None]

    def _terms(self, b1: NDArray, b2: NDArray) -> Terms:
        terms = self.recoding.split(self._sums(b1, b2))
        if self.format.bases > self.sums and terms.shape[-1] == 2:
            # A digit that one basis has to itself depends on one code, which more than halves the decoder.
            own = np.stack([RATIO[1] * b2, RATIO[0] * b1], -1)[..., None, :]
            return np.where(self.recoding.offers(own)[..., None], own, terms)
        return terms


def _exchange(m: Module, lanes: Sequence[Value], stride: Value) -> list[Value]:
    """Lane k takes what lane k XOR stride had: one rank of swaps for each bit of the stride."""
    for rank in range(STRIDE_BITS):
        lanes = [wire(m, Mux(stride[rank], lanes[k ^ 1 << rank], lanes[k]), "swapped") for k in range(PAIRS)]
    return list(lanes)


@dataclass(frozen=True)
class IntegerWeights:
    """Integer codes for a multiplier of `radix` 2 or 4, with one zero point and no group scales.

    With `dequantize` the codes are first multiplied by their micro-block's scale, and the lanes are 16-bit
    multipliers. That is the baseline of the ORP paper.
    """

    bits: int
    radix: int = 4
    dequantize: bool = False

    grouped = False
    sums = 1

    @property
    def name(self) -> str:
        if self.dequantize:
            return f"int{self.bits}, dequantized to 16 bits (ORP's baseline)"
        return f"int{self.bits}, " + ("AND array" if self.radix == 2 else "radix 4")

    @property
    def recoding(self) -> Recoding:
        return positional(16 if self.dequantize else self.bits, self.radix)

    @property
    def block(self) -> data.StructLayout:
        return data.StructLayout(
            {"codes": data.ArrayLayout(self.bits, BLOCK)} | ({"scale": SCALE_BITS} if self.dequantize else {})
        )

    def decode(self, m: Module, block: data.View) -> list[list[Value]]:
        """Each lane's control: each field of its code, made one-hot."""
        lanes = []
        for code in block.codes:
            if self.dequantize:
                code = wire(m, (code - 2 ** (self.bits - 1)) * block.scale + self._zero_point, "dequantized")
            controls = []
            for digit in self.recoding.digits:
                table = [digit.control(value) for value in sorted((0, *digit.values))]
                field_bits = len(digit.values).bit_length()
                controls.append(lookup(m, table, code[:field_bits], digit.control_bits))
                code = code[field_bits:]
            lanes.append([Cat(controls)])
        return lanes

    def image(self, matrix: PackedMatrix) -> Image:
        """The matrix rounded to codes that span each micro-block's weights."""
        weights = matrix.dequantize().astype(np.float64)
        blocks = weights.reshape(len(weights), -1, BLOCK)
        spans = np.ptp(blocks, axis=-1, keepdims=True) + 1e-30
        shares = (blocks - blocks.min(-1, keepdims=True)) / spans
        codes = np.rint(shares * (2**self.bits - 1)).astype(np.int64)
        fields, lanes = {"codes": codes}, codes - self._zero_point
        if self.dequantize:
            fields["scale"] = np.rint(spans / spans.max() * (2**SCALE_BITS - 1)).astype(np.int64)
            lanes = (codes - 2 ** (self.bits - 1)) * fields["scale"]
        return Image(fields, self.recoding.split(lanes.reshape(len(weights), -1, 1)))

    @property
    def _zero_point(self) -> int:
        return -sum(min(0, *digit.values) for digit in self.recoding.digits)


Weights = ShiftWeights | IntegerWeights
