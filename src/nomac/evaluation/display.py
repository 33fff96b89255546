"""Figures and their intervals as text, for the command's table and for the report."""

import io
from typing import Any

from rich.console import Console
from rich.table import Table

from nomac.ages import spoken
from nomac.evaluation.intervals import is_share


def number(name: str, value: float, digits: int = 2) -> str:
    """A value of the figure with this name. A share or a gap has `digits` decimals of a percent."""
    if name.endswith("_gap"):
        return f"{100 * value:+.{digits}f}"
    if name.endswith("_ratio"):
        return f"{value:.3f}" if value < 10 else f"{value:.4g}"
    if is_share(name):
        return f"{value:.{digits}%}"
    if name.endswith("perplexity") and value < 1e6:
        return f"{value:.2f}"
    return f"{value:.4g}" if value >= 1 else f"{value:.3g}"


def figure(result: dict[str, Any], name: str, digits: int = 2) -> str:
    """A figure of a result with its unit, or nothing if the result lacks it."""
    if name not in result:
        return ""
    unit = {"gap": " points", "ratio": " times"}.get(name.rpartition("_")[2], "")
    return number(name, result[name], digits) + unit


def interval(result: dict[str, Any], name: str, digits: int = 2) -> str:
    if f"{name}_low" not in result:
        return ""
    return " to ".join(number(name, result[f"{name}_{end}"], digits) for end in ("low", "high"))


def spread(result: dict[str, Any], name: str, digits: int = 2) -> str:
    """A figure's standard deviation over chips."""
    deviation = result.get("spread", {}).get(name)
    return "" if deviation is None else number(name, deviation, digits)


def comparison_of(name: str) -> str:
    """The name under which a figure is compared with another model's."""
    return f"{name}_gap" if is_share(name) else f"{name}_ratio"


def headline(*results: dict[str, Any]) -> list[str]:
    """The figures to show of these results. Where KL applies, it says more than l2."""
    names = ["perplexity", "accuracy", "kl", "agreement"]
    if not all("kl" in result for result in results):
        names.append("l2")
    return [name for name in names if any(name in result for result in results)]


def table(results: list[dict[str, Any]]) -> str:
    """What `nomac eval` prints: the float model's figures, and then those of each result."""
    first, names = results[0], headline(*results)
    grid = Table("", *names, box=None, pad_edge=False, padding=(0, 2))

    def add(title: str, result: dict[str, Any], keys: list[str]) -> None:
        cells = [" +- ".join(filter(None, [figure(result, key), spread(result, key)])) for key in keys]
        intervals = [interval(result, key) for key in keys]
        for label, row in ((title, cells), ("    95% interval", intervals)):
            if any(row):
                grid.add_row(label, *row)

    add("float", first, [f"float_{name}" for name in names])
    for result in results:
        add(f"{result['hardware']} at {spoken(result['age'])}" if "hardware" in result else "shift", result, names)
        add("  against float", result, [comparison_of(name) for name in names])

    # The console is wide enough never to cut a figure, and takes a hardware's name as plain text.
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False).print(grid)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    lines.append(f"{first['samples']} samples, in float32. The intervals are for the choice of samples.")
    if first.get("spread"):
        lines.append(f"Each figure is the mean +- the standard deviation over {first['seeds']} chips.")
    notes = dict.fromkeys(note for result in results for note in result.get("notes", []))
    return "\n".join([*lines, *notes])
