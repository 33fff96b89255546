"""What the Triton kernels of both targets share, and the preconditioner's. All of it also runs in the interpreter."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 1024  # elements of a row that a program handles at once


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """On the GPU of the first argument, which need not be the current one."""
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **constants)


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    """Ties go to even, as on the CPU. The interpreter lacks libdevice's."""
    below = tl.floor(x)
    odd = below - 2 * tl.floor(below * 0.5)
    return below + tl.where(x - below == 0.5, odd, (x - below > 0.5).to(tl.float32))


@triton.jit
def clip(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(x > bound, bound, tl.where(x < -bound, -bound, x))


@triton.jit
def mix_row(
    x: tl.tensor, terms: tl.tensor, row: tl.tensor, spare: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, PASSES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """`precondition.mix_row`, ending in `row`. `terms` holds the means, then the gains."""
    source, target = (spare, row) if PASSES % 2 else (row, spare)
    for start in range(0, WIDTH, CHUNK):
        i = start + tl.arange(0, CHUNK)
        value = tl.load(x + i, i < INPUTS, 0).to(tl.float32) - tl.load(terms + i, i < INPUTS, 0)
        tl.store(source + i, value * tl.load(terms + INPUTS + i, i < INPUTS, 0), i < WIDTH)
    for _ in range(PASSES):
        tl.debug_barrier()  # Each pass reads what other threads wrote.
        for start in range(0, WIDTH // 2, CHUNK):
            i = start + tl.arange(0, CHUNK)
            a, b = tl.load(source + i, i < WIDTH // 2), tl.load(source + WIDTH // 2 + i, i < WIDTH // 2)
            tl.store(target + 2 * i, a + b, i < WIDTH // 2)
            tl.store(target + 2 * i + 1, a - b, i < WIDTH // 2)
        source, target = target, source
    tl.debug_barrier()


@triton.jit
def _mix_rows(
    x: tl.tensor, terms: tl.tensor, out: tl.tensor, spare: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, PASSES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    mix_row(x + token * INPUTS, terms, out + token * WIDTH, spare + token * WIDTH, INPUTS, WIDTH, PASSES, CHUNK)


def mix(x: Tensor, terms: Tensor, width: int, passes: int) -> Tensor:
    """Contiguous [tokens, inputs] to [tokens, width]."""
    out, spare = (x.new_empty(len(x), width) for _ in range(2))
    launch(_mix_rows, (len(x),), x, terms, out, spare, x.shape[1], width, passes, CHUNK)
    return out
