"""Running a model and its reference over batches, and adding up each figure that applies, sample by sample."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nomac.data.batches import Batch, batches_of
from nomac.errors import NomacError
from nomac.evaluation.intervals import Sums
from nomac.fit.answers import grade, has_decoder, token_surprises
from nomac.fit.metrics import position_errors
from nomac.fit.outputs import Head, Kind, Meaning, are_probabilities, meaning_of, scores_of
from nomac.model.paging import Pager
from nomac.model.pretrained import is_causal, is_pretrained
from nomac.progress import track

FIGURES = ("perplexity", "accuracy", "float_perplexity", "float_accuracy", "kl", "agreement", "l2")
# The float model's outputs are kept for the next chip, up to this many bytes.
_KEPT_BYTES = 2**30
_PROBE_TOKENS = 8


@dataclass
class Findings:
    """What a pass learns beside its sums. A figure is shown only if it applied to every batch."""

    dropped: dict[str, str] = field(default_factory=dict)  # a figure's name, and why it does not apply
    kinds: list[str] = field(default_factory=list)  # those that accuracy took the output for
    error: str | None = None  # why there are no figures at all


class Scorer:
    def __init__(
        self, model: nn.Module, reference: nn.Module | None, pager: Pager, kind: Kind | None, repeats: bool
    ) -> None:
        """`repeats` says that the same batches will be scored again."""
        self.findings = Findings()
        self._model, self._reference, self._pager, self._kind = model, reference, pager, kind
        self._plain_model = uncompiled(model)
        self._kept, self._room = list[Tensor](), _KEPT_BYTES if repeats else 0
        # This is found on the first batch. A class of transformers declares what it returns instead.
        self._from_head = False if is_pretrained(self._plain_model) else None

    def score(self, batches: Iterable[Batch]) -> Sums:
        """Each figure's total and count for each sample, as [samples, figures, 2]."""
        rows = bytearray()  # Many small arrays would pin the heap between the large outputs.
        for index, batch in enumerate(track(batches, "Evaluating")):
            batch = batch.on(self._pager)
            rows += self._score_batch(batch, *self._run(index, batch)).tobytes()
        return np.frombuffer(rows).reshape(-1, len(FIGURES), 2)

    def _run(self, index: int, batch: Batch) -> tuple[Any, Tensor | None]:
        """The model's output, and the reference's scores."""
        if self._reference is None:
            return self._run_watched(self._model, batch), None
        output = batch.run(self._model)
        if index < len(self._kept):
            return output, self._kept[index]
        wanted = scores_of(self._run_watched(self._reference, batch), batch)
        if index == len(self._kept) and wanted.nbytes <= self._room:
            self._kept.append(wanted)
            self._room -= wanted.nbytes
        return output, wanted

    def _run_watched(self, model: nn.Module, batch: Batch) -> Any:
        head, first = Head(), self._from_head is None
        with head.watching(model) if first else nullcontext():
            output = batch.run(uncompiled(model) if first else model)
        if first:
            self._from_head = head.gave(output)
        return output

    def _score_batch(self, batch: Batch, output: Any, wanted: Tensor | None) -> Sums:
        scores = scores_of(output, batch)
        meaning = meaning_of(output, batch, self._plain_model, bool(self._from_head), self._kind)
        found: dict[str, Sums] = {}
        for prefix, whose, each in (("", "model", scores), ("float_", "reference", wanted)):
            if each is None:
                continue
            _check_finite(each, batch, meaning, whose)
            for name in self._tasks(output, batch):
                try:
                    found[prefix + name] = self._against_answers(name, each, output, batch, meaning)
                except NomacError as error:
                    self._drop(str(error), prefix + name)
        if wanted is not None:
            found |= self._against_reference(scores, wanted, batch, meaning)

        sums = np.zeros((len(batch), len(FIGURES), 2))
        for name, values in found.items():
            if np.isfinite(values).all():
                sums[:, FIGURES.index(name)] = values
            else:
                self._drop(f"The figure {name} is infinite on some of the data.", name)
        return sums

    def _tasks(self, output: Any, batch: Batch) -> list[str]:
        """The figures against right answers that this kind of model has."""
        model: Any = self._plain_model
        if is_causal(model):
            return ["perplexity"]
        if batch.labels is None:
            return []
        if "CausalLM" in type(output).__name__ and "input_ids" in batch.kwargs:
            # Its labels are one position behind its predictions, so accuracy would be wrong.
            self._drop("Perplexity needs the language model itself, not a module that wraps it.", "perplexity")
            return []
        if is_pretrained(model) and model.can_generate() and has_decoder(output, batch):
            return ["perplexity", "accuracy"]
        return ["accuracy"]

    def _against_answers(self, name: str, scores: Tensor, output: Any, batch: Batch, meaning: Meaning) -> Sums:
        if name == "perplexity":
            values, counted = token_surprises(scores, batch, has_decoder(output, batch))
        else:
            values, counted = grade(scores, batch, meaning)
            if meaning.kind not in self.findings.kinds:
                self.findings.kinds.append(meaning.kind)
        return _Samples(batch, counted.shape, counted).sums(values[counted])

    def _against_reference(self, scores: Tensor, wanted: Tensor, batch: Batch, meaning: Meaning) -> dict[str, Sums]:
        if scores.shape != wanted.shape:
            shapes = f"{tuple(scores.shape)} from the model and {tuple(wanted.shape)} from the reference"
            self._drop(f"Outputs of different shapes cannot be compared: {shapes}.", "kl", "agreement", "l2")
            return {}
        if not scores.numel():
            return {}
        shape = scores.movedim(meaning.axis, -1).shape[:-1]
        real = _real_positions(shape, batch, meaning)
        own, exact = (each.movedim(meaning.axis, -1).flatten(0, -2) for each in (scores, wanted))
        if real is not None:
            own, exact = own[real], exact[real]
        samples, classes = _Samples(batch, shape, real), meaning.kind == "classes"

        error, size, divergence = position_errors(own, exact, classes)
        found = {"l2": samples.sums(error, size)}
        if not classes:
            self._drop("", "kl", "agreement")  # Nobody expects them of this output, so it takes no note.
            return found
        if are_probabilities(exact):
            _, _, divergence = position_errors(_as_logits(own), _as_logits(exact), logits=True)
        found["kl"] = samples.sums(divergence)
        found["agreement"] = samples.sums(_choices(own) == _choices(exact))
        return found

    def _drop(self, reason: str, *names: str) -> None:
        for name in names:
            self.findings.dropped.setdefault(name, reason)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` wraps, or else the module itself."""
    return getattr(model, "_orig_mod", model)


def why_not_causal(model: Any, pager: Pager) -> str | None:
    """Why a language model has no perplexity, or None if it has. The model must give the same output each time.

    A class that can generate may still attend both ways, as BERT does unless it is set up as a decoder. Then each
    position has seen the token that it is to predict.
    """
    half = _PROBE_TOKENS // 2
    try:
        vocabulary = model.config.get_text_config().vocab_size
        text = (torch.arange(_PROBE_TOKENS)[None] + vocabulary // 3) % vocabulary
        other_ending = torch.cat([text[:, :half], (text[:, half:] + half + 1) % vocabulary], 1)
        batches = [batch.on(pager) for batch in batches_of([text, other_ending], model)]
        first, second = (scores_of(batch.run(model), batch) for batch in batches)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"Perplexity needs a model that runs on text alone, and this one raises {type(error).__name__}."
    change = (first.float() - second.float()).nan_to_num(0)
    rounding = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    if change[:, :half].norm() > rounding * change[:, half:].norm():
        return "Perplexity needs a causal model, and this one's predictions depend on later tokens."
    return None


def _real_positions(shape: torch.Size, batch: Batch, meaning: Meaning) -> Tensor | None:
    return None if meaning.spans else batch.unpadded(shape)


def _check_finite(scores: Tensor, batch: Batch, meaning: Meaning, whose: str) -> None:
    """A logit of minus infinity only rules a class out, and padding may hold anything."""
    if not scores.numel() or not scores.is_floating_point():
        return
    tops = scores.amax(meaning.axis)
    broken = ~tops.isfinite().flatten()
    if (real := _real_positions(tops.shape, batch, meaning)) is not None:
        broken &= real
    if broken.any():
        raise NomacError(
            f"The {whose}'s output has NaN or infinity, so it cannot be measured. "
            "Check the data for NaN, and try float32 if the model runs in float16."
        )


class _Samples:
    """Adds up the chosen positions of an output, sample by sample.

    If the output's first axis does not count the samples, the whole batch is taken as its first sample.
    """

    def __init__(self, batch: Batch, shape: torch.Size, chosen: Tensor | None) -> None:
        self._count = len(batch)
        if shape[0] == self._count:
            owners = np.arange(self._count).repeat(shape[1:].numel())
        else:
            owners = np.zeros(shape.numel(), int)
        self._owners = owners if chosen is None else owners[chosen.flatten().cpu().numpy()]

    def sums(self, totals: Tensor, counts: Tensor | None = None) -> Sums:
        """Without `counts`, each position counts once."""
        weights = [None if each is None else each.cpu().numpy() for each in (totals, counts)]
        return np.stack([np.bincount(self._owners, each, self._count) for each in weights], 1)


def _as_logits(probabilities: Tensor) -> Tensor:
    return probabilities.float().clamp(min=torch.finfo(torch.float32).tiny).log()


def _choices(scores: Tensor) -> Tensor:
    if scores.is_cpu:
        return torch.from_numpy(scores.float().numpy().argmax(1))  # NumPy's is many times faster.
    return scores.argmax(1)
