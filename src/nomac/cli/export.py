from pathlib import Path
from typing import Annotated

from typer import Option

from nomac.cli.options import Folder, Json, show
from nomac.settings import ExportForm


def export(
    folder: Folder,
    to: Annotated[ExportForm, Option(help="memory is for shift models; all but it and transformers, for analog.")],
    output: Annotated[Path, Option("--output", "-o", help="A file for spice and aihwkit, otherwise a folder.")],
    layer: Annotated[str | None, Option(help="For memory and spice. By default the first.")] = None,
    tile: Annotated[tuple[int, int] | None, Option(metavar="ROW COLUMN", help="For spice. By default 0 0.")] = None,
    input: Annotated[Path | None, Option(help="For spice: a table whose column 'input' has a value a row.")] = None,
    register_bits: Annotated[int | None, Option(min=4, max=24, help="For registers. By default 16.")] = None,
    as_json: Json = False,
) -> None:
    """Write a converted model for another tool, or for a chip."""
    import torch

    import nomac
    from nomac.data.readers.tables import read_numbers

    x = torch.tensor(read_numbers(input, ("input",))[0]) if input else None
    nomac.export(nomac.load(folder), to, output, layer=layer, tile=tile, input=x, register_bits=register_bits)
    show({"to": to, "path": str(output)}, f"Wrote {output}.", as_json)
