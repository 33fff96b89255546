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
    reference: Annotated[
        list[str] | None, Option(help="The float model, if it has moved. Give one for all folders, or one for each.")
    ] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Write an HTML page on a converted model, or one that compares several."""
    from nomac.report import write_report

    entries = write_report(folders, output, data, labels, samples, device, reference)
    result = {
        "path": str(output),
        "quality": {str(entry.folder): entry.quality for entry in entries},
        "against_first": {str(entry.folder): entry.against_first for entry in entries if entry.against_first},
    }
    # These name files, so they are for the terminal and not for the page.
    troubles = [f"{entry.folder} was not measured anew. {entry.trouble}" for entry in entries if entry.trouble]
    show(result | {"notes": troubles}, "\n".join([*troubles, f"Wrote {output}."]), as_json)
