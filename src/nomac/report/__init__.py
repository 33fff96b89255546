"""`nomac report`: one self-contained HTML page for one checkpoint, or for several side by side."""

from pathlib import Path

import jinja2

from nomac import summary
from nomac.ages import spoken
from nomac.files import check_file, new_file
from nomac.report import charts, tiles
from nomac.report.measure import Entry, measure

_OPENING = rb"\s*<!doctype html>.*<title>nomac: "


def write_report(
    folders: list[Path], path: Path, data: Path | None, labels: Path | None, samples: int, device: str = "auto"
) -> list[Entry]:
    check_file(path, _OPENING)
    entries = measure(folders, data, labels, samples, device)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nomac.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"amount": summary.amount, "spoken": spoken}
    page = environment.get_template("page.html").render(entries=entries, summary=summary, charts=charts, tiles=tiles)
    with new_file(path, _OPENING) as draft:
        draft.write_text(page, encoding="utf-8")
    return entries
