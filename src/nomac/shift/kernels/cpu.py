"""A packed layer on the CPU."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nomac.runtime.threads import parallel
from nomac.shift.format import GROUP, PAIRS, Format, PackedMatrix
from nomac.shift.kernels import Inputs, panels
from nomac.shift.kernels.panels import PATH, RECORD, WEIGHT_BASE, X_BASE, Plan

_OVERREAD = 128  # how far past a row's end the vector loads may reach


class Kernel:
    """Reads the matrix's arrays in place."""

    def __init__(self, matrix: PackedMatrix, inputs: Inputs, bias: Tensor) -> None:
        format, (self._rows, size) = matrix.format, matrix.packed.shape
        self._arrays: list[NDArray] = []  # These must outlive their addresses.
        first_in_tail = max(0, self._rows - 1 - _OVERREAD // size)
        words, signs, _ = format.sections(matrix.width)
        shared = matrix.shares_scales
        tables = _code_tables(format, matrix.fits_bytes)
        if by_words := shared and 2 * format.bits <= PATH.WORD_BITS:
            tables = _word_tables(tables[:, matrix.scales.ravel()], format.bits)
        self._plan = Plan(
            packed=self._address(matrix.packed),
            rows=self._rows,
            row_bytes=size,
            first_in_tail=first_in_tail,
            tail=self._address(np.pad(matrix.packed[first_in_tail:].ravel(), (0, _OVERREAD))) - first_in_tail * size,
            signs_at=words if signs else 0,
            strides_at=words + signs if signs else 0,
            zeros=self._address(np.zeros(size + _OVERREAD, np.uint8)),
            scales=self._address(matrix.scales),
            scale_bytes=0 if shared else matrix.scales[0].nbytes,
            tables=self._address(tables),
            table_bytes=tables[0].nbytes,
            by_words=by_words,
            digits=len(tables),
            bits=format.bits,
            width=matrix.width,
            half=-(-matrix.width // GROUP) * GROUP // 2,
            steps=self._address(matrix.steps),
            bias=self._address(bias.float().numpy()),
            inputs=len(inputs.gain),
            mean=self._address(inputs.mean.float().numpy()),
            gain=self._address(inputs.gain.float().numpy()),
            passes=inputs.passes,
            limit=inputs.limit,
            step=inputs.step,
            clip=inputs.clip,
        )
        self.record = np.array([tuple(self._plan)], RECORD)

    def __call__(self, x: Tensor, groups: int, shape: tuple[int, ...]) -> Tensor:
        """Contiguous fp32 or bf16 vectors, group after group, to [*shape, rows] of the same type."""
        out, tokens = x.new_empty((*shape, self._rows)), x.numel() // (groups * self._plan.inputs)
        with parallel() as parts:
            panels.run(self.record, x.data_ptr(), out.data_ptr(), groups, tokens, x.dtype is torch.bfloat16, parts)
        return out

    def integers(self, x: Tensor) -> NDArray[np.int64]:
        """fp32 [groups, tokens, inputs] as the datapath's [vectors, width]."""
        with parallel() as parts:
            digits = panels.digits(self.record, x.numpy(), parts)[0]
        values = np.einsum("gtdk,d->gtk", digits.astype(np.int64), X_BASE ** np.arange(digits.shape[2]))
        lanes = values.reshape(-1, 2, self._plan.half // PAIRS, PAIRS).swapaxes(1, 2)
        return lanes.reshape(-1, 2 * self._plan.half)[:, : self._plan.width]

    def _address(self, array: NDArray) -> int:
        self._arrays.append(np.ascontiguousarray(array))
        return self._arrays[-1].ctypes.data


def accumulate(x: NDArray[np.integer], matrix: PackedMatrix, act_bits: int) -> NDArray[np.int64]:
    """The accumulators of `reference.accumulate`, by the code that a layer runs."""
    ones, out = torch.ones(len(matrix.steps)), np.empty((len(x), len(matrix.steps)))
    kernel = Kernel(replace(matrix, steps=ones.numpy()), Inputs.exact(matrix.width, act_bits), 0 * ones)
    with parallel() as parts:
        digits = panels.digits(kernel.record, x[None].astype(np.float32), parts)
        panels.multiply(*digits, kernel.record, out, parts)
    return out.astype(np.int64)


@cache
def _code_tables(format: Format, fits: bool) -> NDArray[np.int8]:
    """[digits, scale as a byte, code]. The codes repeat to fill 16, so stray bits above a code do no harm."""
    scaled = np.arange(256).astype(np.int8)[:, None] * np.resize(np.array(format.levels), 16)
    high = (scaled + WEIGHT_BASE // 2) // WEIGHT_BASE
    return np.array([scaled] if fits else [scaled - high * WEIGHT_BASE, high]).astype(np.int8)


def _word_tables(by_code: NDArray[np.int8], bits: int) -> NDArray[np.int8]:
    """From c1's and c2's [digits, 2, code] to [digits, lane and sign, pair word]."""
    words, (primary, secondary) = np.arange(2**PATH.WORD_BITS), by_code.swapaxes(0, 1)
    first, second = words % 16, (words >> bits) % 16
    low, high = (primary[:, first], secondary[:, second]), (primary[:, second], secondary[:, first])
    return np.stack([np.add(*low), np.subtract(*low), np.subtract(*high), np.add(*high)], 1)
