"""ORP's own solvers: `geo`, which needs no data, and `ref`, which refits its scales to the inputs."""

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nomac.numerics.matmul import product
from nomac.numerics.precondition import floored
from nomac.numerics.simd import Floats
from nomac.runtime.jit import kernel
from nomac.runtime.threads import parallel
from nomac.shift.format import BLOCK, GROUP, PAIRS, Format, PackedMatrix, Pairs, pack

_RIDGE = 1e-2
_CHUNK = 2**22  # elements of `ref`'s normal equations to hold at once
_CACHED_ROWS = 256


def smoothing(magnitude: Tensor) -> Tensor:
    """Each channel's scale, from its largest magnitude (language) or its RMS (vision).

    The root moves half of an outlier into the weights, where it would otherwise only move the problem.
    """
    return floored(magnitude.square()) ** 0.25


def solve(weight: Tensor, format: Format, gram: Tensor | None = None) -> PackedMatrix:
    """`geo` for a weight of [rows, width]; with the inputs' E[x x^T], `ref`."""
    rows, width = weight.shape
    first, second, negative = np.empty((3, rows, width // BLOCK, PAIRS), np.uint8)
    pairs = Pairs(first, second, negative.view(bool), np.empty(first.shape[:2], np.uint8))
    scales = torch.empty(rows, -(-width // GROUP), 2)
    levels = np.array(format.levels, np.float32)
    with parallel():
        _project(weight.cpu().numpy(), levels, format.bases, *vars(pairs).values(), scales.numpy())
    return with_scales(pairs, format, scales if gram is None else refit(weight, gram, pairs, format, scales))


def with_scales(pairs: Pairs, format: Format, scales: Tensor) -> PackedMatrix:
    """The stored form of bases with float scales [rows, groups, 2]."""
    scales = scales.cpu()
    # A little over, so that rounding the step to bf16 cannot push a scale past its limit.
    steps = (scales.abs().amax((1, 2)) * (1.004 / format.scale_limit)).bfloat16().float()
    integers = (scales / steps[:, None, None]).nan_to_num(0, 0, 0).round().to(torch.int8)
    return PackedMatrix(format, pairs.strides.shape[1] * BLOCK, pack(pairs, format), integers.numpy(), steps.numpy())


def refit(weight: Tensor, gram: Tensor, pairs: Pairs, format: Format, scales: Tensor) -> Tensor:
    """Better `scales` for the same bases, by ridge regression on the inputs."""
    groups, padding = scales.shape[1], (0, -weight.shape[1] % GROUP)
    gram = F.pad(gram, padding * 2) if any(padding) else gram
    size = max(1, _CHUNK // (3 * groups * max(3 * groups, GROUP)))
    size = min(size, _CACHED_ROWS) if gram.is_cpu else size
    # Of each group's rows, the part up to the diagonal, dense. Together they are half of the matrix.
    strips = [gram[end - GROUP : end, :end].contiguous() for end in range(GROUP, len(gram) + 1, GROUP)]
    found, vectors = [], gram.new_zeros(min(size, len(weight)), 3, len(gram))
    whole = (*map(torch.from_numpy, pairs.bases(format)), weight, scales.to(gram.device))
    for *parts, start in zip(*(each.split(size) for each in whole), strict=True):
        for index, part in enumerate(parts):
            vectors[: len(part), index, : part.shape[1]] = part
        found.append(_regress(_inner_products(strips, vectors[: len(start)].view(-1, 3, groups, GROUP)), start))
    return torch.cat(found)


def _inner_products(strips: list[Tensor], vectors: Tensor) -> Tensor:
    """u^T G v, as [rows, groups, 3, groups, 3], for each group's part of a row's b1, b2 and w."""
    rows, _, groups, _ = vectors.shape
    out = vectors.new_empty(rows, groups, 3, groups, 3)
    for group, strip in enumerate(strips):
        image = product(vectors[:, :, group].reshape(-1, GROUP), strip.T).view(rows, 3, group + 1, GROUP)
        if image.is_cpu:
            with parallel():
                _overlaps(image.numpy(), vectors.numpy(), out[:, group].numpy())
        else:
            out[:, group, :, : group + 1] = torch.einsum("rugi,rvgi->rugv", image, vectors[:, :, : group + 1])
    lower = torch.ones(groups, groups, dtype=torch.bool, device=out.device).tril()[:, None, :, None]
    return torch.where(lower, out, out.permute(0, 3, 4, 1, 2))


def _regress(products: Tensor, scales: Tensor) -> Tensor:
    """Minimise (w - A c)^T G (w - A c) + ridge |c - c_0|^2 for each row. A's columns are its groups' bases."""
    normal = products[:, :, :2, :, :2].double().flatten(3).flatten(1, 2)
    target = products[:, :, :2, :, 2].double().sum(3).flatten(1)
    diagonal = normal.diagonal(dim1=1, dim2=2)
    ridge = _RIDGE * diagonal + 1e-6 * diagonal.mean(1, keepdim=True) + 1e-30
    diagonal += ridge
    return torch.linalg.solve(normal, target + ridge * scales.flatten(1)).float().view_as(scales)


@kernel(parallel=True, fastmath=True)
def _overlaps(image: Floats, vectors: Floats, out: Floats) -> None:
    """That `einsum`, without its copies."""
    for row in numba.prange(len(image)):
        for own in range(3):
            for group in range(image.shape[2]):
                first = second = third = np.float32(0)
                for i in range(GROUP):
                    first += image[row, own, group, i] * vectors[row, 0, group, i]
                    second += image[row, own, group, i] * vectors[row, 1, group, i]
                    third += image[row, own, group, i] * vectors[row, 2, group, i]
                out[row, own, group, 0], out[row, own, group, 1], out[row, own, group, 2] = first, second, third


@kernel(parallel=True)
def _project(
    weight: Floats, levels: Floats, count: int, first: NDArray, second: NDArray, negative: NDArray,
    strides: NDArray, scales: Floats,
) -> None:  # fmt: skip
    for row in numba.prange(len(weight)):
        codes, b1, residual = np.empty(GROUP, np.uint8), np.empty(GROUP, np.float32), np.empty(GROUP, np.float32)
        for group in range(scales.shape[1]):
            w = weight[row, group * GROUP : (group + 1) * GROUP]
            c1, length = _primary(w, levels, codes, b1, residual)
            overlap = 0.0
            for start in range(0, len(w), BLOCK):
                block = (group * GROUP + start) // BLOCK
                stride = _best_stride(residual[start:], b1[start:]) if count == 2 else 0
                strides[row, block] = stride
                for pair in range(PAIRS):
                    i, j = start + pair, start + PAIRS + (pair ^ stride)
                    gain = residual[i] * b1[j] - residual[j] * b1[i] if count == 2 else 0.0
                    first[row, block, pair], second[row, block, pair] = codes[i], codes[j]
                    negative[row, block, pair] = gain < 0
                    overlap += abs(gain)
            # The bases are orthogonal and equally long, so each scale is a projection by itself.
            scales[row, group, 0], scales[row, group, 1] = c1, overlap / length


@kernel(fastmath=True)
def _primary(w: Floats, levels: Floats, codes: NDArray, b1: Floats, residual: Floats) -> tuple[float, float]:
    """Round w, scaled to span the lattice, to b1, and take the Gram-Schmidt residual. Returns c1 and |b1|^2."""
    unit, along, length = np.abs(w).max() / np.abs(levels).max(), 0.0, 0.0
    codes[:] = 0
    for k in range(1, len(levels)):
        threshold = np.float32(unit * (levels[k - 1] + levels[k]) / 2)
        for i in range(len(w)):
            codes[i] += w[i] > threshold
    for i in range(len(w)):
        b1[i] = levels[codes[i]]
        along, length = along + w[i] * b1[i], length + b1[i] * b1[i]
    for i in range(len(w)):
        residual[i] = w[i] - along / length * b1[i]
    return along / length, length


@kernel(fastmath=True)
def _best_stride(residual: Floats, b1: Floats) -> int:
    """The stride whose b2, with the best signs, overlaps the residual most."""
    best, most = 0, np.float32(-1)
    for stride in range(PAIRS):
        overlap = np.float32(0)
        for i in range(PAIRS):
            j = PAIRS + (i ^ stride)
            overlap += abs(residual[i] * b1[j] - residual[j] * b1[i])
        if overlap > most:
            best, most = stride, overlap
    return best
