"""What a model's output stands for. That decides which figures mean something."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nomac.data.batches import Batch
from nomac.errors import NomacError
from nomac.model.matrix import MatrixLayer
from nomac.model.pretrained import is_pretrained
from nomac.runtime.trees import output_tensors

# classes: scores that compete, of which the highest is chosen.
# binary: scores that each answer yes or no, as from a multi-label head or a single logit.
# values: anything else, such as embeddings, a regression or boxes.
Kind = Literal["classes", "binary", "values"]

IGNORED = -100  # torch's label for a position that is not scored
_GLANCE = 16  # rows that are enough to recognise probabilities by


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    axis: int = -1  # the axis that runs over classes or features
    spans: bool = False  # The classes are the text's tokens, at which an answer may start or end.
    logits: bool = True  # False if the scores may be probabilities.


def main_output(output: Any) -> Tensor:
    """The logits, or else the first tensor that the model returns."""
    if (logits := named(output, "logits")) is not None:
        return logits
    if not (tensors := output_tensors(output)):
        raise NomacError(f"The model returns {type(output).__name__}, with no tensor to compare.")
    # A model that was given labels puts its loss first.
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])


def named(output: Any, name: str) -> Tensor | None:
    """The tensor that an output holds under a name, if any."""
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if isinstance(value, Tensor) else None


def scores_of(output: Any, batch: Batch) -> Tensor:
    """The part of an output that is measured, with at least two axes.

    For question answering that is [samples, start or end, tokens], with the padding ruled out.
    """
    start, end = named(output, "start_logits"), named(output, "end_logits")
    if start is not None and end is not None:
        spans = torch.stack([start, end], 1)
        real = batch.unpadded(start.shape)
        return spans if real is None else spans.masked_fill(~real.view_as(start)[:, None], -torch.inf)
    scores = main_output(output)
    if scores.is_complex():
        return torch.view_as_real(scores)
    if scores.ndim == 1 and len(scores) == len(batch):
        return scores[:, None]
    return torch.atleast_2d(scores)


def meaning_of(
    output: Any, batch: Batch, model: Any = None, from_head: bool = False, kind: Kind | None = None
) -> Meaning:
    """Judge by what the model declares, then by the labels, and then by the output itself.

    `from_head` says that the output is what the model's last linear layer returned. `kind` overrules the judgement.
    """
    scores = scores_of(output, batch)
    labels = batch.labels if isinstance(batch.labels, Tensor) else None
    if named(output, "start_logits") is not None:
        return Meaning(kind or "classes", spans=True)
    if _generates(model) and (named(output, "logits") is not None or not isinstance(output, Mapping)):
        return Meaning(kind or "classes")

    axis = -1 if from_head else _class_axis(scores, labels)
    logits = from_head or is_pretrained(model) or named(output, "logits") is not None
    kind = kind or _declared_kind(model, output, scores, axis)
    if kind is None and labels is not None:
        kind = _kind_for_labels(scores, labels, axis, soft=is_pretrained(model))
    if kind is None:
        # With more than three axes, and nothing else to go by, there is no telling which axis has the classes.
        known = logits and (scores.ndim <= 3 or from_head or is_pretrained(model))
        kind = "classes" if known or _is_distribution(scores.movedim(axis, -1)) else "values"
    if kind == "classes" and scores.shape[axis] == 1:
        kind = "binary"
    return Meaning(kind, axis, logits=logits)


def are_probabilities(scores: Tensor) -> bool:
    """Whether the last axis holds shares that add up to one."""
    rows = scores.flatten(0, -2)[:_GLANCE].float()
    return rows.shape[1] > 1 and bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.01).all())


class Head:
    """Tells whether a model returned the output of its last linear layer as it was, as a classifier does.

    An embedding has nearly always been normalized or pooled since.
    """

    def __init__(self) -> None:
        self._last: tuple[Tensor, Tensor] | None = None

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, nn.Linear) or (isinstance(module, MatrixLayer) and not module.geometry.window):
                    hooks.enter_context(module.register_forward_hook(self._remember))
            yield

    def gave(self, output: Any) -> bool:
        if self._last is None:
            return False
        (last, first_values), tensor = self._last, main_output(output)
        same_memory = tensor.untyped_storage() is last.untyped_storage()
        same_features = last.shape[-1] == 1 or tensor.shape[-1:] == last.shape[-1:]
        # An activation that works in place leaves its result in the same memory.
        return same_memory and same_features and last.flatten()[: len(first_values)].equal(first_values)

    def _remember(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not output.is_nested:
            self._last = (output, output.flatten()[:4096].clone())


def _generates(model: Any) -> bool:
    return is_pretrained(model) and model.can_generate()


def _class_axis(scores: Tensor, labels: Tensor | None) -> int:
    """Images have their channels on axis 1, and sequences their features last, unless the labels' shape differs."""
    usual = 1 if scores.ndim > 3 else -1
    if labels is None or scores.ndim == 2:
        return usual
    fitting = [axis for axis in (usual, 1, -1) if scores.movedim(axis, -1).shape[:-1] == labels.shape]
    return fitting[0] if fitting else usual


def _declared_kind(model: Any, output: Any, scores: Tensor, axis: int) -> Kind | None:
    """The kind that the output's names and the model's config settle. None leaves it to the labels."""
    is_detector = named(output, "pred_boxes") is not None or "ObjectDetection" in type(model).__name__
    if is_detector or not scores.is_floating_point():
        return "values"  # A detector's queries come in no fixed order, and many score each class on its own.
    if not is_pretrained(model):
        return None
    has_head = named(output, "logits") is not None if isinstance(output, Mapping) else model.base_model is not model
    if not has_head:
        return "values"
    config, width = model.config, scores.shape[axis]
    if width == config.num_labels:
        problems: dict[str | None, Kind] = {
            "regression": "values",
            "multi_label_classification": "binary",
            "single_label_classification": "classes",
        }
        return problems.get(config.problem_type)
    if width == getattr(config.get_text_config(), "vocab_size", None) or "MultipleChoice" in type(model).__name__:
        return "classes"
    # transformers also gives the name `logits` to reconstructed pixels and to speakers' embeddings.
    is_users = not type(model).__module__.startswith("transformers.")
    return None if is_users or "NextSentence" in type(model).__name__ else "values"


def _kind_for_labels(scores: Tensor, labels: Tensor, axis: int, soft: bool) -> Kind | None:
    """With `soft`, labels that are shares adding up to one are taken for those of classes."""
    if labels.numel() != scores.numel():
        return "classes" if (labels == labels.long()).all() else None
    yes_or_no = bool(((labels == 0) | (labels == 1) | (labels == IGNORED) | (labels == -1)).all())
    rows = labels.reshape(scores.shape).movedim(axis, -1)
    if (yes_or_no or soft) and rows.shape[-1] > 1 and ((rows.float().sum(-1) - 1).abs() < 0.01).all():
        return "classes"
    return "binary" if yes_or_no else "values"


def _is_distribution(scores: Tensor) -> bool:
    """Whether the last axis is the result of a softmax or a log-softmax."""
    rows = scores.flatten(0, -2)[:_GLANCE].float()
    return are_probabilities(rows) or are_probabilities(rows.exp())
