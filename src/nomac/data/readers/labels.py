"""Labels as people write them, turned into a model's class indices."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nomac.data.readers.text import read_text, tidy
from nomac.errors import NomacError

# transformers' mark for a position that has no label.
NO_LABEL = -100
_REMEDY = "Pass --labels FILE, with each class's label on a line, in the model's order."


@dataclass(frozen=True)
class NamedIndex:
    """A label that a file stores as an index into its own list of class names. A negative index has no name."""

    index: int
    name: str | None

    def __str__(self) -> str:
        return self.name or str(self.index)


def is_classifier(model: Any) -> bool:
    """Whether the model gives one of several classes to a whole text or image."""
    if not _has_head(model, "ForSequenceClassification", "ForImageClassification"):
        return False
    return model.config.num_labels > 1 and model.config.problem_type in (None, "single_label_classification")


def is_tagger(model: Any) -> bool:
    """Whether the model gives a class to each token."""
    return _has_head(model, "ForTokenClassification")


def _has_head(model: Any, *heads: str) -> bool:
    return any(head in kind.__name__ for kind in type(model).__mro__ for head in heads)


class _Classes:
    """A model's classes, under its own names or those in a file."""

    def __init__(self, model: Any, file: Path | None) -> None:
        self.names = [str(name) for _, name in sorted(model.config.id2label.items())]
        if file:
            lines = [line.strip() for line in read_text(file).split("\n") if line.strip()]
            if len(lines) != len(self.names):
                raise NomacError(f"{file} has {len(lines)} lines, but the model has {len(self.names)} classes.")
            self.names = lines
        self.exact, self.loose = defaultdict(set), defaultdict(set)
        for index, name in enumerate(self.names):
            self.exact[_plain(name)].add(index)
            # The first word stands for the class in "n01440764 tench" from a file, and in a model's "1 star".
            first = [word for word in name.split()[:1] if file or _whole_number(word) is not None]
            for alias in name.split(",") + first:
                self.loose[_plain(alias)].add(index)

    def named(self, label: str) -> set[int]:
        return self.exact.get(_plain(label)) or self.loose.get(_plain(label), set())

    def one(self, label: str, found: set[int]) -> int:
        if len(found) != 1:
            raise self.unknown(label, len(found))
        return min(found)

    def unknown(self, label: str, matches: int = 0) -> NomacError:
        return NomacError(
            f"The label {label[:60]!r} names {matches or 'none'} of the model's {len(self.names)} classes "
            f"({'; '.join(self.names[:3])}). {_REMEDY}"
        )


def class_indices(labels: Collection[Any], model: Any, file: Path | None) -> dict[Any, int]:
    """The class of each distinct label of a whole column, or `NO_LABEL`.

    `file` has a line for each class, in order. A label may be a whole line, or its first word.
    """
    classes = _Classes(model, file)
    stored = {label: _stored_class(label, classes) for label in labels if isinstance(label, NamedIndex)}
    written = [label for label in labels if label not in stored]
    indices = _column_classes(list(map(str, written)), classes, trust_names=file is not None)
    return stored | dict(zip(written, indices, strict=True))


def _stored_class(label: NamedIndex, classes: _Classes) -> int:
    """The file's order of classes need not be the model's, so its index serves only if the model has no names."""
    if label.name is None:
        return NO_LABEL
    found = classes.named(label.name)
    if not found and label.index < len(classes.names) and classes.names[label.index] == f"LABEL_{label.index}":
        return label.index
    # A name may be cut short, as "neg" for "negative".
    found = found or {index for index, name in enumerate(classes.names) if _plain(name).startswith(_plain(label.name))}
    return classes.one(label.name, found)


def _column_classes(labels: list[str], classes: _Classes, trust_names: bool) -> list[int]:
    """The numbers in a column are all names of classes, or all indices."""
    count = len(classes.names)
    numbers = {label: number for label in labels if (number := _whole_number(label)) is not None}
    unlabelled = {label for label, number in numbers.items() if number in (-1, NO_LABEL) and not classes.named(label)}
    if unlabelled and sorted(set(numbers.values())) == {2: [-1, 1], 3: [-1, 0, 1]}.get(count):
        raise NomacError(
            "The label -1 may be a class, or may mark rows that have no label. Drop those rows, or pass --labels FILE, "
            "with each class's label on a line, in the model's order."
        )
    numbers = {label: number for label, number in numbers.items() if label not in unlabelled}

    are_names = all(classes.named(label) for label in numbers)
    are_indices = all(0 <= number < count for number in numbers.values())
    if are_names and are_indices and not trust_names:
        for label, number in numbers.items():
            if classes.named(label) != {number}:
                raise NomacError(
                    f"The label {label!r} may be the index of the class {classes.names[number]!r}, "
                    f"or the name of another. {_REMEDY}"
                )
    if not are_names and not are_indices:
        # The label that fits neither reading is the one to show, if there is one.
        unnamed = [label for label in numbers if not classes.named(label)]
        raise classes.unknown(next((label for label in unnamed if not 0 <= numbers[label] < count), unnamed[0]))

    def find(label: str) -> int:
        if label in unlabelled:
            return NO_LABEL
        if label in numbers and not are_names:
            return numbers[label]
        return classes.one(label, classes.named(label))

    return list(map(find, labels))


def _whole_number(label: str) -> int | None:
    """1 for "1", "01", "1.0", "1,0" and "1E+00"."""
    label = label.strip().replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(r"[+-]?\d{1,15}([.,]\d+)?([eE][+-]?\d{1,2})?", label):
        return None
    number = float(label.replace(",", "."))
    return int(number) if number.is_integer() else None


def _plain(name: str) -> str:
    if (number := _whole_number(name)) is not None:
        return str(number)
    return " ".join(tidy(name).casefold().replace("_", " ").split())
