"""The ORP weight format. Solvers, kernels and the RTL generator all read this one description.

A row is cut into groups, and a group into micro-blocks of 32 lanes. The first basis b1 holds one lattice
level a lane. The second is never stored: a micro-block's stride t pairs lane i < 16 with lane
j = 16 + (i XOR t), each pair has a sign e, and

    b2[i] = e b1[j],    b2[j] = -e b1[i].

So b2 is orthogonal to b1 and equally long. With a group's integer scales (c1, c2) and the row's float step,

    w = step (c1 b1 + c2 b2).

`docs/checkpoint.md` works through the bit layout.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from nomac.runtime.jit import kernel

BLOCK = 32
PAIRS = BLOCK // 2
STRIDE_BITS = 4
GROUP = 128
# `joint`'s c1 : c2. The best is near 2.4 : 1, but this is within 0.1 dB of it and costs a chip no multiplier.
RATIO = (2, 1)

LATTICES: dict[str, tuple[int, ...]] = {
    # ORP's own: powers of two and a zero, which takes the place of the smallest positive level.
    "pot2": (-2, -1, 0, 2),
    "pot3": (-8, -4, -2, -1, 0, 2, 4, 8),
    "pot4": (-128, -64, -32, -16, -8, -4, -2, -1, 0, 2, 4, 8, 16, 32, 64, 128),
    # Powers of two with no zero.
    "wide2": (-4, -1, 1, 4),
    # Sums of two powers of two: a second adder a lane.
    "sum4": (-20, -15, -12, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 12, 15, 20),
}

# The CPU kernel holds a scaled level, and an activation, in at most two signed bytes.
LARGEST_SCALED_LEVEL = 63 * 127 + 63
LARGEST_ACTIVATION = 127 * 256 + 127
# Past this width the sum of a row's byte products could overflow 32 bits.
LARGEST_WIDTH = 131_072


def shift_terms(level: int) -> list[tuple[int, int]]:
    """The fewest (sign, shift) terms whose sum of sign << shift is `level`: 7 is (1 << 3) - (1 << 0)."""
    terms = []
    for shift in range(abs(level).bit_length() + 1):
        if level & 1:
            sign = 2 - (level & 3)
            terms.append((sign, shift))
            level -= sign
        level >>= 1
    return terms


def activation_limit(bits: int) -> int:
    """Activations are the integers from minus this to plus this."""
    return min(2 ** (bits - 1) - 1, LARGEST_ACTIVATION)


def padded_width(width: int) -> int:
    """A row is padded to whole micro-blocks."""
    return -(-width // BLOCK) * BLOCK


@dataclass(frozen=True)
class Format:
    """A lattice, named as in `LATTICES`, and whether the second basis is used."""

    lattice: str = "pot3"
    bases: int = 2

    @property
    def levels(self) -> tuple[int, ...]:
        """The level of each code, ascending."""
        return LATTICES[self.lattice]

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def top(self) -> int:
        """The largest magnitude of a level."""
        return max(map(abs, self.levels))

    @property
    def scale_limit(self) -> int:
        """The largest magnitude of c1 and of c2."""
        return min(127, LARGEST_SCALED_LEVEL // self.top)

    def sections(self, width: int) -> tuple[int, int, int]:
        """Bytes that the pair words, the signs and the strides take in one packed row."""
        blocks = width // BLOCK
        words = blocks * BLOCK * self.bits // 8
        return (words, blocks * PAIRS // 8, (blocks + 1) // 2) if self.bases == 2 else (words, 0, 0)


@dataclass(frozen=True)
class Pairs:
    """A matrix's bases, unpacked. With one basis every stride is 0 and no sign is negative."""

    first: NDArray[np.uint8]  # [rows, blocks, 16]: the code of lane i
    second: NDArray[np.uint8]  # [rows, blocks, 16]: the code of its partner j
    negative: NDArray[np.bool_]  # [rows, blocks, 16]: whether e is -1
    strides: NDArray[np.uint8]  # [rows, blocks]

    def bases(self, format: Format) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
        """b1 and b2 in lane order, each [rows, width]."""
        b1, b2 = np.empty((2, *self.strides.shape, BLOCK), np.int16)
        fields = map(np.ascontiguousarray, vars(self).values())
        _expand(*fields, np.array(format.levels, np.int16), format.bases - 1, b1, b2)
        return b1.reshape(len(b1), -1), b2.reshape(len(b2), -1)


@kernel()
def _expand(
    first: NDArray, second: NDArray, negative: NDArray, strides: NDArray, levels: NDArray, unit: int,
    b1: NDArray, b2: NDArray,
) -> None:  # fmt: skip
    for row in range(len(strides)):
        for block in range(strides.shape[1]):
            for i in range(PAIRS):
                j, e = np.uint64(PAIRS + (i ^ strides[row, block])), unit * (1 - 2 * negative[row, block, i])
                low, high = levels[first[row, block, i]], levels[second[row, block, i]]
                b1[row, block, i], b1[row, block, j] = low, high
                b2[row, block, i], b2[row, block, j] = e * high, -e * low


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix as it is stored.

    `scales` has an entry for each group of 128 inputs of each row. Where all rows and groups have the same
    (c1, c2), it is stored once, as [1, 1, 2].
    """

    format: Format
    width: int  # a multiple of BLOCK
    packed: NDArray[np.uint8]  # [rows, bytes]
    scales: NDArray[np.int8]  # [rows, groups, 2] or [1, 1, 2]
    steps: NDArray[np.float32]  # [rows]; stored as bf16, which the solvers allow for

    @property
    def pairs(self) -> Pairs:
        return unpack(self.packed, self.format, self.width)

    @property
    def shares_scales(self) -> bool:
        return self.scales.size == 2

    @property
    def fits_bytes(self) -> bool:
        """Whether c1 b1 + c2 b2 always fits a signed byte."""
        return bool(np.abs(self.scales.astype(np.int16)).sum(-1).max() * self.format.top <= 127)

    def take(self, rows: slice) -> PackedMatrix:
        scales = self.scales[rows] if len(self.scales) > 1 else self.scales
        return PackedMatrix(self.format, self.width, self.packed[rows].copy(), scales.copy(), self.steps[rows].copy())

    def split(self, sizes: list[int]) -> list[PackedMatrix]:
        return [self.take(slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def integers(self, bases: int = 2) -> NDArray[np.int16]:
        """c1 b1 + c2 b2, or its first term alone, as [rows, width]."""
        b1, b2 = self.pairs.bases(self.format)
        scales = self.scales
        if scales.shape[1] > 1:
            scales = scales.repeat(GROUP, 1)[:, : self.width]
        return scales[..., 0] * b1 + scales[..., 1] * b2 * (bases == 2)

    def dequantize(self, bases: int = 2) -> NDArray[np.float32]:
        return self.integers(bases) * self.steps[:, None]


def pack(pairs: Pairs, format: Format) -> NDArray[np.uint8]:
    """Each row as its pair words (first | second << bits), then its signs, then its strides."""
    rows = len(pairs.first)
    words = pairs.first | pairs.second << format.bits
    sections = [_pack_fields(words.reshape(rows, -1), 2 * format.bits)]
    if format.bases == 2:
        sections.append(np.packbits(pairs.negative.reshape(rows, -1), axis=1, bitorder="little"))
        sections.append(_pack_fields(pairs.strides, STRIDE_BITS))
    return np.concatenate(sections, axis=1)


def unpack(packed: NDArray[np.uint8], format: Format, width: int) -> Pairs:
    """The inverse of `pack`."""
    rows, blocks = len(packed), width // BLOCK
    words, signs, strides = np.split(packed, np.cumsum(format.sections(width))[:2], axis=1)
    words = _unpack_fields(words, 2 * format.bits, blocks * PAIRS).reshape(rows, blocks, PAIRS)
    return Pairs(
        first=words & (2**format.bits - 1),
        second=words >> np.uint8(format.bits),
        negative=_unpack_fields(signs, 1, blocks * PAIRS).reshape(words.shape).astype(bool),
        strides=_unpack_fields(strides, STRIDE_BITS, blocks),
    )


def _pack_fields(fields: NDArray, bits: int) -> NDArray[np.uint8]:
    """Rows of `bits`-wide fields as little-endian bit streams. Eight fields fill `bits` bytes."""
    rows, count = fields.shape
    eights = np.pad(fields, ((0, 0), (0, -count % 8))).reshape(rows, -1, 8)
    words = np.zeros(eights.shape[:2], "<u8")
    for k in range(8):
        words |= eights[..., k].astype(np.uint64) << np.uint64(k * bits)
    return words[..., None].view(np.uint8)[..., :bits].reshape(rows, -1)[:, : -(-count * bits // 8)]


def _unpack_fields(stream: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` fields of each row's stream, which reads as zeros past its end."""
    rows, eights = len(stream), -(-count // 8)
    stream = np.pad(stream, ((0, 0), (0, eights * bits - stream.shape[1]))).reshape(rows, eights, bits)
    words = np.pad(stream, ((0, 0), (0, 0), (0, 8 - bits))).view("<u8")
    fields = (words >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8)
    return (fields & (2**bits - 1)).reshape(rows, -1)[:, :count]
