"""The report's charts, as SVG images that the page holds inline."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from nomac.ages import spoken
from nomac.record import Record
from nomac.report.measure import Entry

_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # Labels hold users' text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "svg.hashsalt": "nomac",
}


@dataclass
class _Chart:
    axes: Any
    html: Markup


@contextmanager
def _chart(description: str, width: float = 4.6, **labels: str) -> Iterator[_Chart]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, 2.8), layout="constrained")
        chart = _Chart(figure.add_subplot(**labels), Markup())
        yield chart
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    source = base64.b64encode(file.getvalue()).decode()
    chart.html = Markup('<img alt="{}" src="data:image/svg+xml;base64,{}">').format(description, source)


def by_layer(record: Record, key: str, label: str) -> Markup:
    with _chart(f"{label} of each layer", xlabel="layer, in the model's order", ylabel=label) as chart:
        for index, (name, colour) in enumerate(
            (("first basis alone", "C1"), ("both bases", "C0"))[: record.settings["bases"]]
        ):
            chart.axes.plot([layer[key][index] for layer in record.layers.values()], ".", color=colour, label=name)
        chart.axes.set_ylim(0, chart.axes.get_ylim()[1] * 1.25)
        chart.axes.legend(loc="upper left", ncols=2)
    return chart.html


def search(name: str, history: list[float]) -> Markup:
    step = "check on held-back data" if name == "tune" else "layers finished"
    with _chart(f"The score under {name}", xlabel=step, ylabel="score, lower is better", title=name) as chart:
        chart.axes.plot(history, ".-")
        chart.axes.xaxis.get_major_locator().set_params(integer=True)
    return chart.html


def by_age(runs: list[dict[str, Any]]) -> Markup:
    key, label = _measure_of(*runs)
    if not all(key in run for run in runs):
        return Markup()
    with _chart("Quality against age", xlabel="age", ylabel=label, title="ageing", xscale="log") as chart:
        ages = [max(1, run["age"]) for run in runs]
        chart.axes.plot(ages, [run[key] for run in runs], ".-")
        chart.axes.set_xticks(ages, [spoken(run["age"]) for run in runs])
        chart.axes.set_ylim(0, chart.axes.get_ylim()[1] * 1.1)
        chart.axes.minorticks_off()
    return chart.html


def comparison(entries: list[Entry]) -> Markup:
    measured = [entry for entry in entries if "l2" in entry.quality or "kl" in entry.quality]
    if not measured:
        return Markup()
    key, label = _measure_of(*(entry.quality for entry in measured))
    measured = [entry for entry in measured if key in entry.quality]
    with _chart("The checkpoints' errors", 9.2, xlabel=label) as chart:
        chart.axes.barh(range(len(measured)), [entry.quality[key] for entry in measured], 0.6)
        for place, quality in enumerate(entry.quality for entry in measured):
            if f"{key}_low" in quality:
                chart.axes.plot([quality[f"{key}_low"], quality[f"{key}_high"]], [place, place], "k|-")
        chart.axes.set_yticks(range(len(measured)), [entry.name[-40:] for entry in measured])
        chart.axes.invert_yaxis()
    return chart.html


def _measure_of(*qualities: dict[str, Any]) -> tuple[str, str]:
    return ("kl", "KL from float, nats") if all("kl" in each for each in qualities) else ("l2", "relative error")
