"""A conversion's outcome in a few plain lines."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from nomac.ages import spoken
from nomac.record import Record

_MOST_PATTERNS, _MOST_NUMBERS = 8, 6
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole part of a dotted name


def headline(record: Record) -> list[str]:
    totals, settings = record.totals, record.settings
    layers = f"{len(record.layers)} layers ({amount(totals['weights'])} weights, {totals['share']:.0%} of all)"
    if record.target == "shift":
        counts = totals["multiplications"]
        left = sum(counts["remaining"].values())
        parts = ", ".join(f"{use} {amount(count)}" for use, count in counts["remaining"].items())
        return [
            f"Quantized {layers} with {settings['method']}.",
            f"Stored: {totals['bits']:.2f} bits a weight. Activations: {settings['act_bits']} bits.",
            f"Multiplications a {counts['per']}: {amount(left)}, from {amount(counts['original'])} ({parts}).",
        ]
    lines = [
        f"Calibrated {layers} with {settings['method']}.",
        f"Hardware: {totals['hardware']} at an age of {spoken(totals['age'])}, on {totals['tiles']} tiles.",
    ]
    if home := totals.get("calibrated_on"):
        lines.append(
            f"It was calibrated on other hardware, which the figures below are of: {home['name']} at an age of "
            f"{spoken(home['age'])}, with tiles of {home['tile']['rows']} x {home['tile']['columns']}."
        )
    lines += [
        f"Score under {name}: {run[0]:.4g} to {min(run) if name == 'tune' else run[-1]:.4g}."
        for name, run in totals["history"].items()
        if run
    ]
    if worst := [(name, layer) for name, layer in worst_layers(record)[:3] if layer["error_share"]]:
        named = ", ".join(f"{name} {layer['error_share']:.0%}" for name, layer in worst)
        lines.append(f"Largest shares of the error: {named}. --exclude keeps a layer digital.")
    return lines


def worst_layers(record: Record) -> list[tuple[str, dict[str, Any]]]:
    """An analog model's layers, by their share of the error."""
    return sorted(record.layers.items(), key=lambda item: -(item[1]["error_share"] or 0))


def some_of(names: Iterable[str], most: int = 4) -> str:
    """Name the first few and count the rest, so that a line stays short however large the model is."""
    names = list(names)
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"


def left_in_float(record: Record) -> list[str]:
    """A line for each reason. The record has every name."""
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in record.left_in_float.items():
        names_by_reason[reason].append(name or "the model")
    return [f"{some_of(_patterns(names), _MOST_PATTERNS)}: {reason}" for reason, names in names_by_reason.items()]


def _patterns(names: list[str]) -> list[str]:
    """Join names that differ only in their first number, as in layers.{0,1,2}.router."""
    numbers_by_ends: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        if number := _NUMBER.search(name):
            numbers_by_ends[name[: number.start()], name[number.end() :]].append(number[0])
        else:
            numbers_by_ends[name, ""].append("")
    return [before + _choice_of(numbers) + after for (before, after), numbers in numbers_by_ends.items()]


def _choice_of(numbers: list[str]) -> str:
    """A long run of numbers is written by its ends, as a shell does."""
    if len(numbers) == 1:
        return numbers[0]
    if len(numbers) <= _MOST_NUMBERS:
        return "{" + ",".join(numbers) + "}"
    if all(int(later) == int(earlier) + 1 for earlier, later in pairwise(numbers)):
        return "{" + f"{numbers[0]}..{numbers[-1]}" + "}"
    return "{" + some_of(numbers, _MOST_NUMBERS) + "}"


def describe(record: Record) -> str:
    lines = headline(record)
    if fit := record.totals.get("fit"):
        figure = f"KL {fit['kl']:.3g}" if "kl" in fit else f"relative error {fit['l2']:.3g}"
        count = record.totals["held_back"]
        samples = "1 sample" if count == 1 else f"{count} samples"
        lines.append(f"Against float on {samples} that the fit never saw: {figure}. nomac eval measures more.")
    else:
        lines.append("No error was measured, as no comparable data could be held back. nomac eval measures it.")
    left = [f"  {line}" for line in left_in_float(record)]
    return "\n".join([*lines, *record.notes, "Left in float:" if left else "No matrix is left in float.", *left])


def amount(count: float) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if count >= size), (1, ""))
    return f"{count / size:.4g}{unit}"
