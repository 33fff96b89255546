"""Rows of text as padded batches, for models that take a text at a time: encoders, classifiers and translators."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import accumulate, batched, groupby
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from nomac.data.readers.labels import NO_LABEL, class_indices, is_classifier, is_tagger
from nomac.data.readers.rows import Row, read_rows
from nomac.data.readers.spacing import evenly, others, pick
from nomac.data.readers.text import ends
from nomac.errors import NomacError

_BATCH_ROWS, _BATCH_TOKENS, _SPARE_ROWS = 32, 4096, 32
# Only so many characters for each token that will be kept are tokenized, as a long text takes much memory.
_CHARACTERS_A_TOKEN = 64
# These pool, convolve or take the last position without regard to the mask, so padding changes their outputs.
_MIX_IN_PADDING = ("canine", "convbert", "funnel", "mobilebert", "nystromformer", "xlnet", "yoso")

# The model's arguments for one row: a list of numbers under each keyword, and perhaps a class.
type Encoded = dict[str, Any]


def row_batches(
    path: Path,
    model: Any,
    tokenizer: Any,
    samples: int | None,
    length: int,
    calibrating: bool,
    labelled: bool,
    names: Path | None,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Evenly spaced rows, and spare ones when calibrating. The file is gone through twice, and never held whole."""

    def rows() -> Iterator[Row]:
        return read_rows(path, length * _CHARACTERS_A_TOKEN, class_folders=is_classifier(model))

    scored = labelled and (is_classifier(model) or is_tagger(model))
    count, labels = _survey(path, rows(), is_tagger(model)) if scored else (sum(1 for _ in rows()), [])
    if not count:
        raise NomacError(f"{path} is empty, or has no rows with text.")
    classes = class_indices(labels, model, names) if labels else {}
    if set(classes.values()) == {NO_LABEL}:
        classes = {}

    indices = evenly(count, samples)
    spare_indices = others(count, indices, _SPARE_ROWS if calibrating else 0)
    picked = pick(rows(), [*indices, *spare_indices])
    chosen = [picked[index] for index in indices]
    seen = {row.parts for row in chosen}
    spare = [picked[index] for index in spare_indices if picked[index].parts not in seen]

    def batches(group: list[Row]) -> list[dict[str, Any]]:
        encoded = _encode(group, model, tokenizer, length, classes)
        return list(_padded(encoded, model, tokenizer, labelled))

    taken = batches(chosen)
    if not taken:
        raise NomacError(f"The model's tokenizer finds no tokens in {path}.")
    return taken, batches(spare)


def _survey(path: Path, rows: Iterable[Row], tagging: bool) -> tuple[int, list[Any]]:
    """The number of rows, and the distinct labels of them all."""
    count, labels, bare = 0, dict[Any, None](), None
    for row in rows:
        count += 1
        if row.label is None:
            bare = bare or row
            continue
        own = _tags(row) if tagging else [row.label]
        if tagging and len(own) != len(_words(row)):
            raise NomacError(
                f"This model needs a label for each word, but {path} has {len(own)} "
                f"for the {len(_words(row))} words of {_opening(row)}."
            )
        try:
            labels.update(dict.fromkeys(own))
        except TypeError:
            raise NomacError(
                f"This model gives one label to each {'word' if tagging else 'text'}, "
                f"but {path} has several for {_opening(row)}."
            ) from None
    if labels and bare:
        raise NomacError(f"{path} has labels, but none for the text {_opening(bare)}. Label it -1 to leave it out.")
    return count, list(labels)


def _opening(row: Row) -> str:
    return repr(row.parts[0][:60])


def _words(row: Row) -> list[str]:
    return row.words or " ".join(row.parts).split()


def _tags(row: Row) -> list[Any]:
    return row.label if isinstance(row.label, list) else str(row.label).split()


def _writes(model: Any) -> bool:
    """Whether the model has a decoder that needs a text of its own. A classifier makes one from its input."""
    has_other_head = type(model).__name__.endswith(("Classification", "QuestionAnswering", "EncoderModel"))
    return getattr(model.config, "is_encoder_decoder", False) and not has_other_head


def _encode(rows: list[Row], model: Any, tokenizer: Any, length: int, classes: dict[Any, int]) -> list[Encoded]:
    if classes and is_tagger(model):
        return [_encode_tagged(row, tokenizer, length, classes) for row in rows]
    if _writes(model):
        return _encode_exchanges(rows, model, tokenizer, length)
    encoded = _tokenize([_inputs(row, tokenizer) for row in rows], tokenizer, length)
    if classes:
        for row, fields in zip(rows, encoded, strict=True):
            fields["labels"] = classes[row.label]
    return encoded


def _inputs(row: Row, tokenizer: Any) -> tuple[str, ...]:
    """One text, or a pair."""
    if row.chat:
        return (row.whole(tokenizer),)
    return ("\n".join(row.texts), row.reply) if row.reply else row.texts


def _tokenize(inputs: list[tuple[str, ...]], tokenizer: Any, length: int) -> list[Encoded]:
    """Texts and pairs, a few at a time. A chat template writes the start token, which must not come twice."""

    def kind(texts: tuple[str, ...]) -> tuple[int, bool]:
        return len(texts), bool(tokenizer.chat_template and start and texts[0].startswith(start))

    start, encoded = tokenizer.bos_token, []
    for (_, has_start), alike in groupby(inputs, kind):
        for few in batched(alike, _BATCH_ROWS, strict=False):
            columns = [
                [ends(text, length * _CHARACTERS_A_TOKEN) for text in column] for column in zip(*few, strict=True)
            ]
            fields = tokenizer(*columns, truncation=True, max_length=length, add_special_tokens=not has_start)
            encoded += [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
    return encoded


def _encode_tagged(row: Row, tokenizer: Any, length: int, classes: dict[Any, int]) -> Encoded:
    """Each word is scored at its first token."""
    if not tokenizer.is_fast:
        raise NomacError("This tokenizer cannot tell which word a token is from. Pass labelled batches from Python.")
    words = _words(row)[:length]
    fields = tokenizer(" ".join(words), truncation=True, max_length=length)
    labels = [NO_LABEL] * len(fields["input_ids"])
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    for word, start, tag in zip(words, starts, _tags(row), strict=False):
        if word and (token := fields.char_to_token(start)) is not None:
            labels[token] = classes[tag]
    return dict(fields) | {"labels": labels}


def _encode_exchanges(rows: list[Row], model: Any, tokenizer: Any, length: int) -> list[Encoded]:
    """The encoder reads the text and the decoder the reply. Where there is no reply, the decoder reads the text too."""
    sources, replies = [], []
    for row in rows:
        parts = row.parts
        has_reply = row.reply is not None or (row.chat is not None and len(parts) > 1)
        sources.append(("\n".join(parts[:-1]),) if has_reply else parts)
        replies.append(parts[-1] if has_reply else None)
    encoded = _tokenize(sources, tokenizer, length)
    scored = all(replies) and model.can_generate()
    for fields, reply in zip(encoded, replies, strict=True):
        target = fields["input_ids"]
        if reply:
            reply = ends(reply, length * _CHARACTERS_A_TOKEN)
            target = tokenizer(text_target=reply, truncation=True, max_length=length)["input_ids"]
        fields["decoder_input_ids"] = _decoder_input(target, model)
        fields["decoder_attention_mask"] = [1] * len(target)
        if scored:
            fields["labels"] = target
    return encoded


def _decoder_input(target: list[int], model: Any) -> list[int]:
    """The target, one step late."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([target]))[0].tolist()
    return [getattr(model.config, "decoder_start_token_id", None) or 0, *target[:-1]]


def _padded(rows: list[Encoded], model: Any, tokenizer: Any, labelled: bool) -> Iterator[dict[str, Any]]:
    """Rows of like length go together, so that little is padding.

    Whatever the tokenizer's habit, padding is on the right, where it moves no token's position, and has the id in
    the model's config, by which a decoder finds each row's last token.
    """
    pad = _pad_id(model)
    fills = {"input_ids": pad or 0, "token_type_ids": tokenizer.pad_token_type_id, "labels": NO_LABEL}
    rows = sorted((row for row in rows if row["input_ids"]), key=lambda row: -len(row["input_ids"]))
    done = 0
    while done < len(rows):
        size = 1 if pad is None else min(_BATCH_ROWS, max(1, _BATCH_TOKENS // len(rows[done]["input_ids"])))
        group, done = rows[done : done + size], done + size
        if pad is not None:
            group = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in group]
        yield {
            key: _stacked([row[key] for row in group], fills.get(key, 0))
            for key in group[0]
            if labelled or key != "labels"
        }


def _stacked(values: list[Any], fill: int) -> torch.Tensor:
    if isinstance(values[0], list):
        return pad_sequence([torch.tensor(row) for row in values], batch_first=True, padding_value=fill)
    return torch.tensor(values)


def _pad_id(model: Any) -> int | None:
    """None for a model that must get one row at a time."""
    config = model.config.get_text_config()
    pad = getattr(config, "pad_token_id", None)
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if not takes_mask or config.model_type in _MIX_IN_PADDING or not isinstance(pad, int):
        return None
    return pad if 0 <= pad < getattr(config, "vocab_size", pad + 1) else None
