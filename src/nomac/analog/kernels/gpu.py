"""Tiles on a GPU. One Triton kernel runs a whole layer, from the DACs to the ADCs, with the CPU's noise."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nomac.analog.kernels import TILE, Gradients, Work
from nomac.numerics.gpu import clip, launch, rint

_FIELDS = tl.constexpr(TILE.itemsize // 4)
_GROUP, _FIRST_INPUT, _ROWS, _FIRST_OUTPUT, _COLUMNS, _KEY, _SALT = map(tl.constexpr, range(7))
_LEVELS, _ALPHA, _BOUND, _STEP, _ROUNDING, _OUTPUT, _READ, _DROOP = map(tl.constexpr, range(7, 15))
_ACROSS, _DEPTH = 64, 32


def multiply(x: Tensor, work: Work, out: Tensor, slopes: Tensor | None = None) -> None:
    """As `cpu.multiply`."""
    (count, columns, rows), tokens = work.weights.shape, x.shape[1]
    table = torch.from_numpy(work.tiles.view(np.int32)).to(x.device, non_blocking=True)
    height = 16 if tokens <= 16 else 64
    grid = (triton.cdiv(tokens, height) * triton.cdiv(columns, _ACROSS) * work.across,)
    tensors = (x, table, work.weights, work.columns, work.transfer, out, out if slopes is None else slopes)
    constants = {
        "WIDTH": x.shape[2],
        "OUTPUTS": out.shape[1],
        "TILES": (count // work.across, work.across),
        "SIZE": (columns, rows),
        "BLOCK": (height, _ACROSS, _DEPTH),
        "READ": bool(work.tiles["read_variance"].any()),
        "DROOP": bool(work.tiles["droop"].any()),
        "TRANSFER": len(work.transfer),
        "KINDS": 0 if slopes is None else slopes.shape[1] // tokens,
        # Three passes of tf32 have about the error of fp32. Weights that are rough already need only one.
        "PRECISION": "tf32x3" if work.weights.dtype == torch.float32 else "tf32",
    }
    launch(_multiply, grid, *tensors, tokens, **constants, num_warps=8)


def gradients(x: Tensor, work: Work, slopes: Tensor, gradient: Tensor, change: Tensor | None) -> Gradients:
    """As `cpu.gradients`, a row of tiles at a time. Tensors are [tiles, tokens, columns or rows]."""
    x_gradient, parts = torch.zeros_like(x), []
    for start in range(0, len(work.tiles), work.across):
        span = slice(start, start + work.across)
        tiles, weights, columns = work.tiles[span], work.weights[span].float(), work.columns[span, :, None]
        alpha, bound = (
            torch.tensor(tiles[field].tolist(), device=x.device)[:, None, None] for field in ("alpha", "bound")
        )
        outputs = (tiles["first_output"][:, None] + np.arange(weights.shape[1])).clip(max=gradient.shape[1] - 1)
        scaled = gradient[:, torch.from_numpy(outputs)].transpose(0, 1) * columns[:, 2] * alpha
        own_slopes = slopes[span].unflatten(1, (-1, x.shape[1]))
        own = scaled * columns[:, 0] * (own_slopes[:, 0].abs() < 0.9 * bound)

        first, rows, levels = (tiles[field][0].item() for field in ("first_input", "rows", "levels"))
        inputs = x[:, :, first : first + rows].repeat_interleave(len(tiles) // len(x), 0) / alpha
        u = (inputs.clamp(-1, 1) * levels).round() / levels if levels else inputs
        back, passes = own @ weights[:, :, :rows], inputs.abs() <= (1 if levels else torch.inf)
        x_gradient[:, :, first : first + rows] = (back * passes / alpha).unflatten(0, (len(x), -1)).sum(1)
        devices = own.sum(1) if change is None else (own.mT @ u * change[span, :, :rows]).sum(2)
        parts.append(((scaled[:, None] * own_slopes).sum(2), (back * (u - inputs * passes)).sum((1, 2)), devices))
    totals, dacs, devices = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    return Gradients(x_gradient, totals, dacs, None if change is None else devices)


@triton.jit
def _number(tile: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(tile + field).to(tl.float32, bitcast=True)


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@triton.jit
def _normal(tile: tl.tensor, position: tl.tensor) -> tl.tensor:
    """`noise.normal`."""
    key, salt = tl.load(tile + _KEY).to(tl.uint32), tl.load(tile + _SALT).to(tl.uint32)
    word = _scramble(_scramble(position.to(tl.uint32) ^ key) + salt)
    t = tl.sqrt(-2 * tl.log(((word >> 1).to(tl.float32) + 0.5) * 2.0**-32))
    size = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return tl.where(word & 1 != 0, size, -size)


@triton.jit
def _products(
    x: tl.tensor, weights: tl.tensor, tile: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, READ: tl.constexpr, DROOP: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """From the addresses of [tokens, 1] inputs and [1, columns] weights: w u, the read variance and the IR drop."""
    rows, levels, inverse = tl.load(tile + _ROWS), _number(tile, _LEVELS), tl.div_rn(1.0, _number(tile, _ALPHA))
    z = tl.zeros([x.shape[0], weights.shape[1]], tl.float32)
    power, load, far = z, z, z
    for start in range(0, ROWS, DEPTH):
        row = start + tl.arange(0, DEPTH)
        u = tl.load(x + row[None, :], row[None, :] < rows, 0) * inverse
        u = tl.where(levels > 0, rint(clip(u, 1.0) * levels) / tl.maximum(levels, 1.0), u)
        w = tl.load(weights + row[:, None], row[:, None] < ROWS, 0).to(tl.float32)
        z = tl.dot(u, w, z, input_precision=PRECISION)
        if READ:
            power = tl.dot(u * u, tl.abs(w), power)
        if DROOP:
            left = 1 - row[None, :] / rows
            load, far = tl.dot(tl.abs(u), tl.abs(w), load), tl.dot(u * (1 - left * left), w, far)
    a = _number(tile, _DROOP) * load
    return z, _number(tile, _READ) * power, a * (0.5 + a * (0.05 * a - 0.2)) * far


@triton.jit
def _bend(level: tl.tensor, table: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    place = (level + 1) * ((LENGTH - 1) / 2)
    below = tl.maximum(tl.minimum(place.to(tl.int32), LENGTH - 2), 0)
    return tl.load(table + below) + (place - below) * (tl.load(table + below + 1) - tl.load(table + below))


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor, table: tl.tensor, weights: tl.tensor, columns: tl.tensor, transfer: tl.tensor, out: tl.tensor,
    slopes: tl.tensor, tokens: int, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, TILES: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, READ: tl.constexpr, DROOP: tl.constexpr, TRANSFER: tl.constexpr,
    KINDS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Some tokens and some columns of one column of tiles. It adds those tiles up in order, so runs repeat."""
    task, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, BLOCK[0]), tl.cdiv(SIZE[0], BLOCK[1])
    top = task // (down * across)
    token = (task % down * BLOCK[0] + tl.arange(0, BLOCK[0]))[:, None]
    column = (task // down % across * BLOCK[1] + tl.arange(0, BLOCK[1]))[None, :]
    width, inside = tl.load(table + top * _FIELDS + _COLUMNS), tl.minimum(column, SIZE[0] - 1)
    target = out + token * OUTPUTS + tl.load(table + top * _FIELDS + _FIRST_OUTPUT) + column
    total = tl.load(target, (token < tokens) & (column < width), 0)
    for grid_row in range(TILES[0]):
        index = grid_row * TILES[1] + top
        tile, own = table + index * _FIELDS, columns + index * 3 * SIZE[0] + inside
        inputs = x + (tl.load(tile + _GROUP) * tokens + tl.minimum(token, tokens - 1)) * WIDTH
        inputs += tl.load(tile + _FIRST_INPUT)
        cells = weights + (index * SIZE[0] + inside) * SIZE[1]
        z, reading, drop = _products(inputs, cells, tile, SIZE[1], BLOCK[2], READ, DROOP, PRECISION)

        bound, step, offset = _number(tile, _BOUND), _number(tile, _STEP), tl.load(own + SIZE[0])
        variance = _number(tile, _OUTPUT) + _number(tile, _ROUNDING) + reading
        share = _normal(tile, token * width + column) * tl.rsqrt(variance + 1e-30)
        z = (z - drop) * tl.load(own) + offset + share * variance
        level = clip(z, bound)
        if TRANSFER:
            level = clip(_bend(level / bound, transfer, TRANSFER) * bound, bound)
        level = tl.where(step > 0, rint(level / tl.maximum(step, 1e-30)) * step, level)
        total += level * (tl.load(own + 2 * SIZE[0]) * _number(tile, _ALPHA))

        saturated, rounding = tl.abs(z) > bound, level - z + share * _number(tile, _ROUNDING)
        fixed = rounding + share * _number(tile, _OUTPUT) + offset + drop
        found = (
            tl.where(saturated, level, fixed),
            tl.where(saturated, level, rounding),
            tl.where(saturated, 0, share * reading),
        )
        for kind in tl.static_range(KINDS):
            place = slopes + ((index * KINDS + kind) * tokens + token) * SIZE[0] + column
            tl.store(place, found[kind].to(slopes.dtype.element_ty), (token < tokens) & (column < SIZE[0]))
    tl.store(target, total, (token < tokens) & (column < width))
