"""`nomac report`: one self-contained HTML page for one checkpoint, or for several side by side."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from nomac import summary
from nomac.ages import spoken
from nomac.evaluation import display
from nomac.files import check_file, new_file
from nomac.report import charts, tiles
from nomac.report.measure import Entry, measure
from nomac.report.privacy import public_name, without_paths

_OPENING = rb"\s*<!doctype html>.*<title>nomac: "


def write_report(
    folders: list[Path],
    path: Path,
    data: Path | None,
    labels: Path | None,
    samples: int,
    device: str = "auto",
    references: list[str] | None = None,
) -> list[Entry]:
    check_file(path, _OPENING)
    entries = measure(folders, data, labels, samples, device, references or [])
    paths = [str(folder.resolve()) for folder in folders] + [entry.record.source or "" for entry in entries]

    def public(value: Any) -> Any:
        """Every value passes through this on its way into the page. Markup has been through it, or is a chart."""
        return without_paths(value, paths) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nomac.report", "."),
        autoescape=True,
        finalize=public,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"amount": summary.amount, "spoken": spoken, "public_name": public_name}
    page = environment.get_template("page.html").render(
        entries=entries, summary=summary, display=display, charts=charts, tiles=tiles
    )
    with new_file(path, _OPENING) as draft:
        draft.write_text(page, encoding="utf-8")
    return entries
