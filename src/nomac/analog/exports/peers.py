"""Ranges under the state-dict keys of aihwkit and aihwkit-lightning."""

import json
from collections import Counter
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from nomac.analog.convert import hardware_of
from nomac.analog.layer import AnalogLayer
from nomac.errors import NomacError
from nomac.files import new_file
from nomac.model.differences import hooks_of
from nomac.model.matrix import converted_layers
from nomac.record import record_of

# A safetensors file starts with its header's length and its metadata, whose keys come in any order.
_OPENING = rb'.{8}\{"__metadata__":\{"(max_input_size|max_output_size|exclude_modules)"'


def export_ranges(model: nn.Module, path: Path, lightning: bool) -> None:
    tool, layers = "aihwkit-lightning" if lightning else "aihwkit", converted_layers(model)
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    ranges: dict[str, Tensor] = {}
    for name, layer in layers.items():
        if reason := _obstacle(layer, lightning) or _obstacle_in_model(model, name, places[layer]):
            raise NomacError(f"{tool} cannot reproduce layer {name!r}: {reason}.")
        prefix, values = f"{name}." if name else "", layer.ranges()
        if lightning:
            ranges[f"{prefix}input_range"] = values[:, 0].clone()
            continue
        for tile in layer.tiles:
            key = f"{prefix}analog_module.array.{tile.row}.{tile.column}.input_range"
            ranges[key] = values[tile.row, tile.column, None].clone()
        if len(layer.tiles) == 1:  # aihwkit makes no array of one tile if both its limits are set.
            ranges[f"{prefix}analog_module.input_range"] = values[0].clone()
    size = hardware_of(model).tile
    about = {
        "max_input_size": size.rows,
        "max_output_size": size.columns,
        "exclude_modules": list(record_of(model).left_in_float),
    }
    with new_file(path, _OPENING) as draft:
        save_file(ranges, draft, {key: json.dumps(value) for key, value in about.items()})


def _obstacle(layer: AnalogLayer, lightning: bool) -> str | None:
    if layer.preconditioner:
        return "its inputs are preconditioned. Calibrate without --precondition"
    if layer.adc_range is not None or layer.column_top is not None:
        return "its ADC or conductance ranges were adjusted, and the tool loads only DAC ranges"
    if layer.geometry.groups > 1:
        return "the tool has no grouped convolutions. Exclude the layer"
    if layer.source_kind not in ("Linear", "Conv1d", "Conv2d", "Conv3d"):
        return f"the tool leaves {layer.source_kind} layers in float"
    if reason := _obstacle_in_window(layer, lightning):
        return f"{reason}. Exclude the layer"
    if lightning and (layer.input_range != layer.input_range[:, :1]).any():
        return (
            "tiles side by side have different ranges, and the tool has one for them all. "
            f"Calibrate on hardware whose tile.columns is at least {layer.geometry.outputs}"
        )
    return None


def _obstacle_in_window(layer: AnalogLayer, lightning: bool) -> str | None:
    if (window := layer.geometry.window) is None:
        return None
    if window.mode != "constant":
        return f"the tool pads only with zeros, not by {window.mode}"
    if isinstance(layer.padding, str):
        return f"the tool takes padding as numbers, not as {layer.padding!r}"
    if len(window.size) != 2 and max(window.dilation) > 1:
        return f"the tool has no dilated {layer.source_kind}"
    if len(window.size) != 2 and not lightning and len(layer.tiles) > 1:
        return f"the tool runs a {layer.source_kind} only on a single tile, and this takes {len(layer.tiles)}"
    return None


def _obstacle_in_model(model: nn.Module, name: str, places: int) -> str | None:
    """What goes wrong as the tool puts a new module in each place of a layer."""
    layer = model.get_submodule(name)
    if name.rpartition(".")[0] in record_of(model).splits:
        return "the float model holds it as a bare parameter, which the tool leaves in float"
    if places > 1:
        return "the model holds it in several places, and the tool does not keep it one layer. Exclude the layer"
    if hooks_of(layer):
        return "the tool drops its hooks. Exclude the layer"
    return None
