"""What a search or a fit lowers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nomac.data.batches import Batch
from nomac.errors import NomacError
from nomac.fit.metrics import has_logits, hits, kl, l2, main_output, negative_snr, positions, surprises
from nomac.model.blocks import find_blocks
from nomac.model.pretrained import is_pretrained
from nomac.runtime.trees import tensors_in

# Takes the converted model's output, the float model's and the batch. Lower is better.
Metric = Callable[[Any, Any, Batch], Any]

_TINY = 1e-12

METRICS: dict[str, Metric] = {
    "kl": kl,
    "l2": l2,
    "snr": negative_snr,
    "accuracy": lambda output, _, batch: 1 - hits(output, batch).float().mean(),
    "perplexity": lambda output, _, batch: surprises(output, batch).mean(),
}


def choose_metric(metric: str | Metric | None, reference: Any, batch: Batch) -> Metric:
    """By default KL where a text model gives logits at every position, and otherwise l2."""
    if callable(metric):
        return metric
    return METRICS[metric or ("kl" if has_token_logits(reference, batch) else "l2")]


def has_token_logits(output: Any, batch: Batch) -> bool:
    """KL suits these. It is blind to all but the likeliest classes, so a few confident answers tell it nothing."""
    return has_logits(output) and "input_ids" in batch.kwargs and main_output(output).ndim > 2


def is_text_classifier(model: Any, batch: Batch) -> bool:
    """Whether this is a Hugging Face text model whose head answers once for a text, and not at every token."""
    if not (_has_head(model) and "input_ids" in batch.kwargs) or "TokenClassification" in type(model).__name__:
        return False
    return not model.can_generate() and model.get_output_embeddings() is None


def _has_head(model: Any) -> bool:
    return is_pretrained(model) and model.base_model is not model


@contextmanager
def giving_hidden_states(model: Any) -> Iterator[None]:
    """For a while, the model returns its blocks' outputs as `hidden`, and its main output as `logits`."""
    if not _has_head(model):
        raise NomacError("The metric hidden needs a Hugging Face model with a head. Use l2.")
    states: list[Tensor] = []

    def keep(block: nn.Module, args: tuple, output: Any) -> None:
        states.extend(tensor.clone() for tensor in tensors_in(output)[:1] if tensor.is_floating_point())

    def give(model: nn.Module, args: tuple, output: Any) -> dict[str, Any]:
        return {"hidden": list(states), "logits": main_output(output)}

    body = model.base_model
    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: states.clear()))
        for block in [body.get_submodule(name) for name in find_blocks(body)] or [body]:
            hooks.enter_context(block.register_forward_hook(keep))
        hooks.enter_context(model.register_forward_hook(give))
        yield


def power_of(output: Any, batch: Batch) -> Tensor:
    """The mean over positions of the output's squared size."""
    return positions(output, batch).square().sum(-1).mean()


def hidden_metric(logits_power: float) -> Metric:
    """The geometric mean of the relative squared errors of each block's output and of the logits.

    A classifier's answer is a few numbers a row, where its hidden states are hundreds a token. In a geometric mean, a
    gain in an early block shows even while the later ones are lost in noise. The model must run within
    `giving_hidden_states`, and `logits_power` is the float model's over all the data.
    """

    def metric(output: Any, reference: Any, batch: Batch) -> Tensor:
        pairs = zip(output["hidden"], reference["hidden"], strict=True)
        errors = [l2(own, exact, batch) / power_of(exact, batch).clamp(min=_TINY) for own, exact in pairs]
        errors = [error for error in errors if error > _TINY]  # Blocks before the first converted layer have none.
        logits_error = l2(output, reference, batch) / max(logits_power, _TINY)
        if errors:
            # The error of a few logits can be near zero by chance, so a part of the last block's is its floor.
            logits_error = logits_error + errors[-1] / len(errors)
        return torch.stack([*errors, logits_error]).clamp(min=_TINY**2).log().mean().exp()

    return metric
