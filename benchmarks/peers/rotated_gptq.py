"""Plain GPTQ on a uniform grid, behind nomac's preconditioner and with its statistics.

No tool ships this. It shows how much of `joint`'s lead is the preconditioner's and how much the format's.
"""

import torch

from nomac.fit import job
from nomac.model.matrix import weight_of
from nomac.settings import ShiftSettings
from nomac.shift.convert import stages

GROUP = 64


@torch.no_grad()
def rounded_weights(model, data, bits):
    """Each converted layer's rounded weight by its key, and the bits stored for a weight."""
    settings, weights, gains = ShiftSettings(device="cpu"), {}, 0
    blocks = stages(job.start("shift", model, data, settings, "required"), settings)
    for names, fitting in (each for _, fit in blocks for each in fit()):
        transform = fitting.preconditioner
        rounded = _gptq(
            transform.weights(torch.cat(fitting.weights).float()), transform.gram(fitting.moments.gram), bits
        )
        parts = transform.original_weights(rounded).split([len(weight) for weight in fitting.weights])
        weights |= {f"{name}.weight": part for name, part in zip(names, parts, strict=True)}
        gains += transform.gain.nbytes
    count = sum(weight_of(model.get_submodule(key.removesuffix(".weight"))).numel() for key in weights)
    return weights, bits + (16 + bits) / GROUP + 8 * gains / count


def _gptq(weight, gram, bits):
    gram = gram.double() + 0.01 * gram.diagonal().mean() * torch.eye(len(gram))
    factor = torch.linalg.cholesky(torch.linalg.inv(gram), upper=True).float()
    columns, top = weight.T.clone(memory_format=torch.contiguous_format), 2**bits - 1
    for start in range(0, len(columns), GROUP):
        end, group = start + GROUP, columns[start : start + GROUP]
        step, zero = _best_grid(group, top)
        errors = torch.empty_like(group)
        for k in range(len(group)):
            rounded = ((group[k] / step + zero).round().clamp(0, top) - zero) * step
            errors[k] = (group[k] - rounded) / factor[start + k, start + k]
            group[k:] -= factor[start + k, start + k : end, None] * errors[k]
        columns[end:] -= factor[start:end, end:].T @ errors
    return columns.T


def _best_grid(group, top):
    """The min-max grid, shrunk by whichever factor rounds each row best."""
    low, high = group.aminmax(dim=0)
    steps = torch.tensor([1.0, 0.93, 0.86, 0.79])[:, None] * ((high - low) / top).clamp(min=1e-12)
    zeros = (top / 2 - (high + low) / 2 / steps).round().clamp(0, top)
    rounded = ((group[:, None] / steps + zeros).round().clamp(0, top) - zeros) * steps
    best = (rounded - group[:, None]).square().sum(0).argmin(0, keepdim=True)
    return steps.gather(0, best)[0], zeros.gather(0, best)[0]
