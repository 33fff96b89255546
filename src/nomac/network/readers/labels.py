"""Labels as people write them, turned into a model's class indices."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from nomac.errors import NomacError
from nomac.network.readers.text import read_text


def is_classifier(model: Any) -> bool:
    name = type(model).__name__
    return name.endswith(("ForSequenceClassification", "ForImageClassification")) and model.config.num_labels > 1


def class_indices(labels: list[str], model: Any, names: Path | None) -> list[int]:
    """A label is a class's name, in any letter case, or its index.

    `names` has a line for each class, in order. A label may be a whole line, or its first word.
    """
    classes = model.config.id2label
    exact, loose = defaultdict(set), defaultdict(set)
    if names:
        lines = [line.strip() for line in read_text(names).strip().splitlines()]
        if len(lines) != len(classes):
            raise NomacError(f"{names} has {len(lines)} lines, but the model has {len(classes)} classes.")
        classes = dict(enumerate(lines))
    for index, name in classes.items():
        exact[_plain(name)].add(index)
        for alias in name.split(",") + (name.split()[:1] if names else []):
            loose[_plain(alias)].add(index)

    def find(label: str) -> int:
        if (
            re.fullmatch(r"\d+([.,]\d+)?([eE][+-]?\d{1,2})?", label)
            and _plain(label) not in exact.keys() | loose.keys()
        ):
            found = {index for index in classes if index == float(label.replace(",", "."))}
        else:
            found = exact.get(_plain(label)) or loose.get(_plain(label), set())
        if len(found) != 1:
            known = "; ".join(list(classes.values())[:3])
            raise NomacError(
                f"The label {label!r} names {len(found) or 'none'} of the model's {len(classes)} classes "
                f"({known}). Pass --labels FILE, with each class's label on a line, in the model's order."
            )
        return min(found)

    indices = {label: find(label) for label in dict.fromkeys(labels)}
    return [indices[label] for label in labels]


def _plain(name: str) -> str:
    return name.strip().casefold().replace("_", " ")
