from typing import Any

from nomac.cli.convert import convert
from nomac.cli.options import Data, Json, Model, Output, with_settings
from nomac.settings import ShiftSettings


@with_settings(ShiftSettings)
def quantize(model: Model, output: Output, data: Data = None, as_json: Json = False, **options: Any) -> None:
    """Convert a model's weights for a shift-and-add datapath."""
    convert("quantize", output, as_json, model, data, **options)
