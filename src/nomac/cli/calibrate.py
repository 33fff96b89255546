from typing import Annotated, Any

import typer

from nomac.cli.convert import convert
from nomac.cli.options import Data, Json, Model, Output, with_settings
from nomac.settings import AnalogSettings

Hardware = Annotated[str, typer.Option(help="standard, ideal, gaussian, hermes, reram-wan, reram-cmo, or a TOML file.")]


@with_settings(AnalogSettings)
def calibrate(
    model: Model,
    output: Output,
    data: Data = None,
    hardware: Hardware = "standard",
    as_json: Json = False,
    **options: Any,
) -> None:
    """Put a model on analog crossbar tiles, and choose each tile's DAC range."""
    convert("calibrate", output, as_json, model, data, hardware, **options)
