"""One engine's settings, and the widths that follow from them."""

from dataclasses import asdict, dataclass

from amaranth.hdl import Shape, signed
from amaranth.lib import data

from nomac.errors import NomacError
from nomac.rtl.design.core import CoreShape
from nomac.rtl.design.digits import cheapest
from nomac.rtl.design.weights import Weights
from nomac.shift.format import BLOCK, GROUP, LARGEST_WIDTH

SAMPLE_BITS = 16  # of the Hadamard stage's inputs
SHIFT_BITS = 5
ROW_BITS = 24
LARGEST_SCALE = 127


@dataclass(frozen=True)
class Design:
    """Multiplies `tokens` vectors of up to `width` inputs by a matrix, `lanes` weights a cycle."""

    weights: Weights
    act_bits: int = 8
    lanes: int = BLOCK
    tokens: int = 8
    width: int = 4096
    hadamard: bool = False

    def __post_init__(self) -> None:
        limits = {
            "act_bits": (2, 16),
            "lanes": (BLOCK, 1024),
            "tokens": (1, 256),
            "width": (1, LARGEST_WIDTH),
        }
        for name, (least, most) in limits.items():
            if not least <= getattr(self, name) <= most:
                raise NomacError(f"{name} must be from {least} to {most}, not {getattr(self, name)}.")
        if self.lanes % BLOCK:
            raise NomacError(f"Lanes come in micro-blocks of {BLOCK}, so there cannot be {self.lanes}.")
        if self.weights.grouped and GROUP % self.lanes:
            raise NomacError(f"With group scales the lanes must divide a group of {GROUP}, unlike {self.lanes}.")

    @property
    def tiles(self) -> int:
        """The most steps of `lanes` inputs that a row takes."""
        return -(-self.width // self.lanes)

    @property
    def blocks(self) -> int:
        """The most micro-blocks in a row."""
        return -(-self.width // BLOCK)

    @property
    def result_bits(self) -> int:
        """Enough for any input: no accumulator can overflow."""
        scale = LARGEST_SCALE * self.weights.sums if self.weights.grouped else 1
        return (self.blocks * BLOCK * self.weights.recoding.reach * scale).bit_length() + self.act_bits

    @property
    def core(self) -> CoreShape:
        """The lanes. They sum a whole row, or with group scales one group at a time."""
        recoding = self.weights.recoding
        group_bits = (GROUP * recoding.reach * (2**self.act_bits - 1)).bit_length()
        sum_bits = group_bits if self.weights.grouped else self.result_bits
        return CoreShape(recoding, self.lanes, self.act_bits, sum_bits, self.weights.sums, self.tokens)

    @property
    def scale_core(self) -> CoreShape:
        """The scale stage is one more core: its operands are a group's sums and its weights the scales."""
        recoding = cheapest(frozenset(range(-LARGEST_SCALE, LARGEST_SCALE + 1)))
        return CoreShape(recoding, self.weights.sums, self.core.sum_bits, self.result_bits, 1, self.tokens)

    @property
    def activations(self) -> data.ArrayLayout:
        return data.ArrayLayout(signed(self.act_bits), BLOCK)

    @property
    def samples(self) -> data.StructLayout:
        return data.StructLayout({"values": data.ArrayLayout(signed(SAMPLE_BITS), BLOCK), "shift": SHIFT_BITS})

    @property
    def streams(self) -> dict[str, data.Layout | Shape]:
        """The payload of each input stream."""
        scales = {"scales": data.ArrayLayout(signed(8), self.weights.sums)} if self.weights.grouped else {}
        return {
            "inputs": self.samples if self.hadamard else self.activations,
            "weights": data.ArrayLayout(self.weights.block, self.lanes // BLOCK),
            **scales,
            "offsets": signed(self.result_bits),
        }

    @property
    def settings(self) -> dict[str, int]:
        """The width of each port that says how large the matrix is."""
        passes = {"passes": self.width.bit_length().bit_length()} if self.hadamard else {}
        return {"blocks": self.blocks.bit_length(), "rows": ROW_BITS, **passes}

    @property
    def summary(self) -> dict[str, object]:
        """The settings and the streams' widths, for JSON."""
        bits = {name: Shape.cast(payload).width for name, payload in self.streams.items()}
        return asdict(self) | {"name": self.weights.name, "stream_bits": bits | {"results": self.result_bits}}
