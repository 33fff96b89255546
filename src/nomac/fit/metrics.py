"""How far a converted model's output is from the float model's, and from the right answers."""

import math
from typing import Any

import torch
from torch import Tensor

from nomac.data.batches import Batch
from nomac.errors import NomacError
from nomac.fit.answers import grade, has_decoder, token_surprises
from nomac.fit.outputs import main_output, meaning_of, named, scores_of

_AT_ONCE = 2**18  # values of an output to work on at a time, so that they stay in cache
_RULED_OUT = -1e4  # Models rule a class out by giving it a logit at or below this.


def has_logits(output: Any) -> bool:
    """Whether the output has `logits` with several classes on their last axis."""
    logits = named(output, "logits")
    return logits is not None and logits.ndim > 0 and logits.shape[-1] > 1 and named(output, "pred_boxes") is None


def positions(output: Any, batch: Batch, dtype: torch.dtype | None = torch.float32) -> Tensor:
    """The main output as [positions, features], without padding."""
    tensor = torch.atleast_1d(main_output(output))
    real = batch.unpadded(tensor.shape[:-1])
    tensor = tensor.reshape(-1, tensor.shape[-1]).to(dtype)
    return tensor if real is None else tensor[real]


class _Divergence(torch.autograd.Function):
    """The sum of KL(reference || output) over rows, a few rows at a time so that they stay in cache."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, reference: Tensor) -> Tensor:
        total, rows = logits.new_zeros((), dtype=torch.float64), max(1, _AT_ONCE // logits.shape[1])
        ctx.gradient = torch.empty_like(logits) if ctx.needs_input_grad[0] else None
        for start in range(0, len(logits), rows):
            own, wanted = (x[start : start + rows].log_softmax(-1) for x in (logits, reference))
            probability = wanted.exp()
            total += (wanted.sub_(own).masked_fill_(probability == 0, 0).mul_(probability)).sum()
            if ctx.gradient is not None:
                torch.sub(own.exp_(), probability, out=ctx.gradient[start : start + rows])
        return total.float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.mul_(gradient), None


def kl(output: Any, reference: Any, batch: Batch) -> Tensor:
    """The mean over positions of KL(float || converted), in nats."""
    logits = positions(output, batch)
    return _Divergence.apply(logits, positions(reference, batch)) / len(logits)


def l2(output: Any, reference: Any, batch: Batch) -> Tensor:
    """The mean over positions of the squared distance from the float model's output."""
    return (positions(output, batch) - positions(reference, batch)).square().sum(-1).mean()


def negative_snr(output: Any, reference: Any, batch: Batch) -> Tensor:
    """Minus the output's signal-to-noise ratio, in dB."""
    signal = positions(reference, batch).square().sum(-1).mean()
    return 10 * torch.log10(l2(output, reference, batch).clamp(min=1e-30) / signal)


def position_errors(own: Tensor, exact: Tensor, logits: bool) -> Tensor:
    """For two outputs of [positions, features]: each position's squared error, squared size and KL, as three rows.

    KL is zero unless the features are `logits`.
    """
    errors = own.new_zeros(3, len(own), dtype=torch.float32)
    step = max(1, _AT_ONCE // own.shape[1])
    for start in range(0, len(own), step):
        part = slice(start, start + step)
        found, wanted = own[part].float(), exact[part].float()
        if logits:
            log_wanted = wanted.log_softmax(1)
            probability = log_wanted.exp()
            log_ratio = log_wanted.sub_(found.log_softmax(1)).masked_fill_(probability == 0, 0)
            errors[2, part] = log_ratio.mul_(probability).sum(1)
        size = wanted.norm(dim=1)
        if size.max() >= -_RULED_OUT:
            # A class that both models rule out says nothing of the error, and would swamp the size.
            ruled_out = (wanted <= _RULED_OUT) & (found == wanted)
            found, wanted = found.masked_fill(ruled_out, 0), wanted.masked_fill(ruled_out, 0)
            size = wanted.norm(dim=1)
        errors[0, part] = (found - wanted).norm(dim=1).square()
        errors[1, part] = size.square()
    return errors


def error_sums(output: Any, reference: Any, batch: Batch, logits: bool) -> Tensor:
    """One batch's part of `error_figures`, on the CPU. Add up those of several batches, or of several ranks.

    With `logits`, KL is measured too. This never raises: outputs that cannot be compared give no figure.
    """
    sums = torch.zeros(4, dtype=torch.float64)  # squared error, squared size, KL, and the positions that have a KL
    try:
        own, exact = main_output(output), main_output(reference)
    except NomacError:
        return sums
    if own.shape != exact.shape:
        return sums.fill_(math.nan)
    if own.numel() and exact.is_floating_point():
        own, exact = positions(own, batch, None), positions(exact, batch, None)
        logits = logits and own.shape[1] > 1
        sums[:3] = position_errors(own.detach(), exact.detach(), logits).cpu().double().sum(1)
        sums[3] = len(own) if logits else 0
    return sums


def error_figures(sums: Tensor) -> dict[str, float]:
    """The relative error `l2` and the mean `kl`, from the total of `error_sums`. Each is there only if it applies."""
    error, size, divergence, count = sums
    figures = {"l2": (error / size).sqrt(), "kl": divergence / count}
    return {name: value.item() for name, value in figures.items() if value.isfinite()}


def hits(output: Any, batch: Batch) -> Tensor:
    """Whether each labelled position is classified correctly."""
    right, counted = grade(scores_of(output, batch), batch, meaning_of(output, batch))
    return right[counted]


def surprises(output: Any, batch: Batch) -> Tensor:
    """Minus the log probability of each token that counts, given those before it."""
    nats, counted = token_surprises(main_output(output), batch, has_decoder(output, batch))
    return nats[counted]
