"""Scoring an output against the right answers. Where a score does not apply, the error says why."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nomac.data.batches import Batch
from nomac.errors import NomacError
from nomac.fit.outputs import IGNORED, Meaning, named

_MEDIA = ("pixel_values", "input_features", "input_values")  # how the keywords of images and sound start


def grade(scores: Tensor, batch: Batch, meaning: Meaning) -> tuple[Tensor, Tensor]:
    """Whether each position is right, and whether it counts. Both have the shape of `scores` less its classes."""
    labels = batch.labels
    if labels is None:
        raise NomacError("Accuracy needs labels: a label column, class folders, or 'labels' in each batch.")
    if not isinstance(labels, Tensor):
        raise NomacError("Accuracy needs labels that are numbers.")
    if meaning.kind == "values" or meaning.spans:
        raise NomacError("Accuracy needs a classifier's output, and labels that name its classes.")
    if meaning.kind == "binary":
        right, counted = _grade_binary(scores, labels, meaning)
    else:
        right, counted = _grade_classes(scores, labels, meaning)
    if (real := batch.unpadded(right.shape)) is not None:
        counted = counted & real.view_as(counted)
    return right, counted


def _grade_binary(scores: Tensor, labels: Tensor, meaning: Meaning) -> tuple[Tensor, Tensor]:
    """A position is right if all of its answers are."""
    if labels.numel() != scores.numel():
        raise NomacError(f"Accuracy needs a label for each logit: a batch has {labels.numel()} for {scores.numel()}.")
    labels = labels.reshape(scores.shape)
    known = labels >= 0
    # With no 0 beside it, -1 may as well mean "no" as "unknown".
    is_signed = (labels == -1).any() and (labels == 1).any() and not (labels == 0).any()
    if is_signed or ((labels != 0) & (labels != 1) & known).any():
        raise NomacError(f"Accuracy of this output needs labels of 0 and 1, with {IGNORED} for none.")
    after_sigmoid = not meaning.logits and bool(((scores >= 0) & (scores <= 1)).all())
    right = (scores > (0.5 if after_sigmoid else 0)) == (labels == 1)
    return (right | ~known).all(meaning.axis), known.any(meaning.axis)


def _grade_classes(scores: Tensor, labels: Tensor, meaning: Meaning) -> tuple[Tensor, Tensor]:
    classes = scores.shape[meaning.axis]
    if labels.shape == scores.shape:  # One-hot, or a share for each class.
        labels = labels.float().argmax(meaning.axis)
    elif meaning.axis == 1 and scores.ndim == 4 and labels.ndim == 3 and labels.shape[1:] != scores.shape[2:]:
        # Segmenters work at a lower resolution than their labels, and their losses enlarge the logits like this.
        scores = F.interpolate(scores.float(), labels.shape[1:], mode="bilinear")
    guesses = scores.argmax(meaning.axis)
    if guesses.numel() != labels.numel():
        raise NomacError(
            f"Accuracy needs a label for each prediction: a batch has {labels.numel()} for {guesses.numel()}."
        )
    labels = labels.reshape(guesses.shape)
    if (labels != labels.long()).any():
        raise NomacError("Accuracy needs labels that are whole numbers.")
    labels = labels.long()
    counted = labels >= 0
    if guesses.ndim > 2 and classes <= 255:
        counted &= labels != 255  # Masks are images, in which 255 marks a pixel with no label.
    if (labels[counted] >= classes).any():
        raise NomacError(f"Accuracy needs labels from 0 to {classes - 1}, and a batch has {int(labels.max())}.")
    return guesses == labels, counted


def has_decoder(output: Any, batch: Batch) -> bool:
    """Whether the output is that of an encoder-decoder model. Only those are given the labels."""
    keywords = {"labels", "decoder_input_ids", "decoder_inputs_embeds"}
    return bool(keywords & batch.kwargs.keys()) or named(output, "encoder_last_hidden_state") is not None


def token_surprises(logits: Tensor, batch: Batch, decoder: bool) -> tuple[Tensor, Tensor]:
    """Minus the log probability of the token that each position predicts, and whether the position counts.

    `decoder` says that the logits are an encoder-decoder model's.
    """
    targets = _decoder_targets(logits, batch) if decoder else _next_tokens(logits, batch)
    if (targets >= logits.shape[-1]).any():
        raise NomacError(f"Perplexity needs tokens below {logits.shape[-1]}, and a batch has {int(targets.max())}.")
    counted = targets >= 0
    targets = targets.masked_fill(~counted, IGNORED).flatten()
    nats = F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
    return nats.view(counted.shape), counted


def _decoder_targets(logits: Tensor, batch: Batch) -> Tensor:
    """The model shifts the labels to make its decoder's input, so each position predicts its own label."""
    labels = _token_labels(logits, batch)
    if labels is None:
        raise NomacError("Perplexity of an encoder-decoder model needs the target's tokens as 'labels'.")
    mask = batch.kwargs.get("decoder_attention_mask")
    if isinstance(mask, Tensor) and mask.shape == labels.shape:
        return labels.masked_fill(mask == 0, IGNORED)
    return labels


def _next_tokens(logits: Tensor, batch: Batch) -> Tensor:
    """What each position of a causal model should predict, from the labels or else from its input."""
    tokens, labels = batch.kwargs.get("input_ids"), _token_labels(logits, batch)
    if not isinstance(tokens, Tensor) or tokens.shape != logits.shape[:-1] or tokens.ndim != 2:
        tokens = None
    mask, places = batch.kwargs.get("attention_mask"), batch.kwargs.get("position_ids")

    if labels is not None:
        targets = labels if tokens is not None and _already_shifted(labels, tokens) else _shifted(labels, IGNORED)
    elif tokens is None:
        raise NomacError("Perplexity needs a causal language model, and batches with input_ids or labels.")
    elif any(key.startswith(_MEDIA) for key in batch.kwargs) or (isinstance(mask, Tensor) and mask.ndim > 2):
        raise NomacError("Perplexity with images, sound or a custom mask needs 'labels' that mark the tokens to score.")
    else:
        targets = _shifted(tokens.long(), IGNORED)

    if isinstance(mask, Tensor) and mask.shape == targets.shape:
        # Padding neither predicts nor is predicted.
        targets = targets.masked_fill((mask == 0) | (_shifted(mask, 1) == 0), IGNORED)
    if isinstance(places, Tensor) and places.ndim == 2:
        # Where texts are packed into one row, none predicts the start of the next.
        targets = targets.masked_fill(_shifted(places, 1) == 0, IGNORED)
    return targets


def _token_labels(logits: Tensor, batch: Batch) -> Tensor | None:
    """The labels, if they give a token for each position."""
    labels = batch.labels
    if isinstance(labels, Tensor) and logits.ndim == 3 and labels.shape == logits.shape[:-1]:
        return labels.long()
    return None


def _shifted(rows: Tensor, last: int) -> Tensor:
    """Each position takes the next one's value."""
    return F.pad(rows[:, 1:], (0, 1), value=last)


def _already_shifted(labels: Tensor, tokens: Tensor) -> bool:
    """transformers takes labels that line up with the input, but many loaders give each position's next token."""
    aligned = ((labels == tokens) | (labels < 0)).all()
    ahead = ((labels[:, :-1] == tokens[:, 1:]) | (labels[:, :-1] < 0)).all()
    return bool(ahead and not aligned)
