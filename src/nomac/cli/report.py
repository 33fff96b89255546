from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nomac.cli.options import Device, Json, Labels, show


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders from quantize or calibrate.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
    data: Annotated[Path | None, Option(help="Unseen data to measure quality on.")] = None,
    labels: Labels = None,
    samples: Annotated[int, Option(min=1, help="How many windows, rows or images of it.")] = 32,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Write an HTML page on a converted model, or one that compares several."""
    from nomac.report import write_report

    entries = write_report(folders, output, data, labels, samples, device)
    show(
        {"path": str(output), "quality": {entry.name: entry.quality for entry in entries}},
        f"Wrote {output}.",
        as_json,
    )
