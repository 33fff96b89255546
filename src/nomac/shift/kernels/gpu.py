"""A packed layer on a GPU, in Triton. Weights are decoded in registers, and the sums are exact integers."""

from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from nomac.numerics.gpu import CHUNK, clip, launch, mix_row, rint
from nomac.shift.format import GROUP, PackedMatrix
from nomac.shift.kernels import Inputs

_FEW_TOKENS = 4  # Up to here each token decodes the weights for itself, and no tensor core is used.


class Kernel:
    """`cpu.Kernel`, with copies of the arrays on a device."""

    def __init__(self, matrix: PackedMatrix, inputs: Inputs, bias: Tensor, device: torch.device) -> None:
        format, self._rows, self._width = matrix.format, len(matrix.packed), matrix.width
        arrays = (matrix.packed, matrix.scales, np.array(format.levels, np.int32), matrix.steps)
        self._weights = [*(torch.from_numpy(array).to(device) for array in arrays), bias.float().to(device)]
        self._terms = torch.stack([inputs.mean, inputs.gain]).float().to(device)
        self._rounding = torch.tensor([inputs.step, inputs.clip], dtype=torch.float64).to(device)
        self._inputs, self._passes, self._limit = len(inputs.gain), inputs.passes, inputs.limit
        self._layout = {
            "WIDTH": matrix.width,
            "ROW_BYTES": matrix.packed.shape[1],
            "BITS": format.bits,
            "BASES": format.bases,
            "SCALES": 0 if matrix.shares_scales else matrix.scales[0].size,
            "WIDE_WEIGHTS": not matrix.fits_bytes,
            "WIDE_X": inputs.limit > 127,
        }

    def __call__(self, x: Tensor, groups: int, shape: tuple[int, ...]) -> Tensor:
        return self._multiply(x, groups, x.new_empty((*shape, self._rows)))

    def _multiply(self, x: Tensor, groups: int, out: Tensor) -> Tensor:
        vectors = x.numel() // self._inputs
        integers = x.new_empty(vectors, self._width, dtype=torch.int16 if self._limit > 127 else torch.int8)
        scratch = x.new_empty(vectors, 2 * self._width + 1, dtype=torch.float32)
        sizes = (self._inputs, self._width, self._passes, self._limit, 4 * CHUNK)
        launch(_round_rows, (vectors,), x, self._terms, self._rounding, scratch, integers, *sizes, num_warps=16)

        tokens, rows = vectors // groups, self._rows // groups
        tallest = 64 if self._limit > 127 else 128  # what fits in shared memory
        height, across, depth = (1, 4, 1024) if tokens <= _FEW_TOKENS else (16 if tokens <= 32 else tallest, 32, GROUP)
        grid = (groups * triton.cdiv(tokens, height) * triton.cdiv(rows, across),)
        tile = {"HEIGHT": height, "ACROSS": across, "DEPTH": depth}
        launch(_multiply, grid, integers, scratch, *self._weights, out, tokens, rows, groups, **self._layout, **tile)
        return out


def accumulate(x: NDArray[np.integer], matrix: PackedMatrix, act_bits: int, device: torch.device) -> NDArray[np.int64]:
    """The accumulators of `reference.accumulate`, by the code that a layer runs."""
    ones = torch.ones(len(matrix.steps))
    kernel = Kernel(replace(matrix, steps=ones.numpy()), Inputs.exact(matrix.width, act_bits), 0 * ones, device)
    out = torch.empty(len(x), len(ones), dtype=torch.float64, device=device)
    return kernel._multiply(torch.from_numpy(x).float().to(device), 1, out).cpu().long().numpy()


@triton.jit
def _round_rows(
    x: tl.tensor, terms: tl.tensor, rounding: tl.tensor, scratch: tl.tensor, integers: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, PASSES: tl.constexpr, LIMIT: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Write a vector's integers, and its step at the end of its row of `scratch`."""
    vector = tl.program_id(0).to(tl.int64)
    row = scratch + vector * (2 * WIDTH + 1)
    mix_row(x + vector * INPUTS, terms, row, row + WIDTH, INPUTS, WIDTH, PASSES, CHUNK)
    # As integers, magnitudes keep their order and NaN is the largest.
    tops = tl.zeros([CHUNK], tl.int32)
    for start in range(0, WIDTH, CHUNK):
        i = start + tl.arange(0, CHUNK)
        tops = tl.maximum(tops, tl.load(row + i, i < WIDTH, 0).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    top = tl.max(tops)
    own = tl.maximum(top.to(tl.float32, bitcast=True).to(tl.float64) * tl.load(rounding + 1) / LIMIT, 1e-37)
    step = tl.where(tl.load(rounding) == 0, own, tl.load(rounding))
    tl.store(row + 2 * WIDTH, tl.where(top < 0x7F800000, step.to(tl.float32), float("nan")))
    for start in range(0, WIDTH, CHUNK):
        i = start + tl.arange(0, CHUNK)
        value = rint(clip(tl.load(row + i, i < WIDTH, 0) * (1 / step).to(tl.float32), LIMIT))
        tl.store(integers + vector * WIDTH + i, value.to(integers.dtype.element_ty), i < WIDTH)


@triton.jit
def _decode(
    packed: tl.tensor, scales: tl.tensor, levels: tl.tensor, row: tl.tensor, block: tl.tensor,
    WIDTH: tl.constexpr, ROW_BYTES: tl.constexpr, BITS: tl.constexpr, BASES: tl.constexpr, SCALES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For [rows, 1, 1] and [1, blocks, 1]: each pair's two weights, and its second lane, as [rows, blocks, 16]."""
    pair, base = tl.arange(0, 16)[None, None, :], packed + row * ROW_BYTES
    at = (block * 16 + pair) * (2 * BITS)
    word = tl.load(base + at // 8).to(tl.int32)
    if BITS == 3:  # Only these words cross bytes.
        word |= tl.load(base + (at + 5) // 8).to(tl.int32) << 8
    word >>= at % 8
    p, q = tl.load(levels + (word & (2**BITS - 1))), tl.load(levels + (word >> BITS & (2**BITS - 1)))
    scale = scales + row * SCALES + (block // 4 * 2 if SCALES else 0)
    c1 = tl.load(scale).to(tl.int32)
    if BASES == 1:
        return c1 * p, c1 * q, pair + 0 * p
    signs, strides = base + WIDTH * BITS // 8, base + WIDTH * BITS // 8 + WIDTH // 16
    negative = tl.load(signs + 2 * block + pair // 8).to(tl.int32) >> pair % 8 & 1
    turn = tl.load(scale + 1).to(tl.int32) * (1 - 2 * negative)
    stride = tl.load(strides + block // 2).to(tl.int32) >> block % 2 * 4 & 15
    return c1 * p + turn * q, c1 * q - turn * p, pair ^ stride


@triton.jit
def _dot(x: tl.tensor, weights: tl.tensor, WIDE_X: tl.constexpr, WIDE_WEIGHTS: tl.constexpr) -> tl.tensor:
    """x W^T on bytes. A wide value is split into two digits."""
    x_low, low = x.to(tl.int8), tl.trans(((weights + 64 & 127) - 64 if WIDE_WEIGHTS else weights).to(tl.int8))
    x_high, high = (x.to(tl.int32) + 128 >> 8).to(tl.int8), tl.trans((weights + 64 >> 7).to(tl.int8))
    total = tl.dot(x_low, low)
    if WIDE_WEIGHTS:
        total += tl.dot(x_low, high).to(tl.int64) << 7
    if WIDE_X:
        total += tl.dot(x_high, low).to(tl.int64) << 8
    if WIDE_X and WIDE_WEIGHTS:
        total += tl.dot(x_high, high).to(tl.int64) << 15
    return total


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor, scratch: tl.tensor, packed: tl.tensor, scales: tl.tensor, levels: tl.tensor, steps: tl.tensor,
    bias: tl.tensor, out: tl.tensor, tokens: int, rows: int, groups: int,
    WIDTH: tl.constexpr, ROW_BYTES: tl.constexpr, BITS: tl.constexpr, BASES: tl.constexpr, SCALES: tl.constexpr,
    WIDE_WEIGHTS: tl.constexpr, WIDE_X: tl.constexpr, HEIGHT: tl.constexpr, ACROSS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """HEIGHT tokens by ACROSS of one group's `rows`. Reads past an end move back inside, and count for nothing."""
    task, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, HEIGHT), tl.cdiv(rows, ACROSS)
    token, own = task % down * HEIGHT + tl.arange(0, HEIGHT), task // down % across * ACROSS + tl.arange(0, ACROSS)
    group = task // (down * across)
    vector, row = group * tokens + tl.minimum(token, tokens - 1), group * rows + tl.minimum(own, rows - 1)
    BLOCKS: tl.constexpr = DEPTH // 32
    SUM: tl.constexpr = tl.int64 if WIDE_X or WIDE_WEIGHTS else tl.int32
    sums = tl.zeros([ACROSS, BLOCKS, 16] if HEIGHT == 1 else [HEIGHT, ACROSS], SUM)
    for start in range(0, WIDTH // 32, BLOCKS):
        block = start + tl.arange(0, BLOCKS)[None, :, None]
        inside = tl.minimum(block, WIDTH // 32 - 1)
        low, high, lane = _decode(
            packed, scales, levels, row[:, None, None], inside, WIDTH, ROW_BYTES, BITS, BASES, SCALES
        )
        if HEIGHT == 1:
            first, real = x + vector[:, None, None] * WIDTH + 32 * block, block < WIDTH // 32
            sums += low * tl.load(first + tl.arange(0, 16)[None, None, :], real, 0) + high * tl.load(
                first + 16 + lane, real, 0
            )
        else:
            halves = tl.permute(tl.join(low, tl.gather(high, lane, 2)), (0, 1, 3, 2))
            i = 32 * start + tl.arange(0, DEPTH)[None, :]
            inputs = tl.load(x + vector[:, None] * WIDTH + i, i < WIDTH, 0)
            sums += _dot(inputs, tl.reshape(halves, (ACROSS, DEPTH)), WIDE_X, WIDE_WEIGHTS)
    total = tl.sum(tl.sum(sums, 2), 1)[None, :] if HEIGHT == 1 else sums
    FLOAT: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    step = tl.load(scratch + vector * (2 * WIDTH + 1) + 2 * WIDTH)[:, None] * tl.load(steps + row)[None, :]
    value = total.to(FLOAT) * step + tl.load(bias + row)[None, :]
    wanted = (token < tokens)[:, None] & (own < rows)[None, :]
    tl.store(out + token[:, None] * (groups * rows) + row[None, :], value.to(out.dtype.element_ty), wanted)
