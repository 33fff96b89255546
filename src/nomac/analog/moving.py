"""Moving a calibrated model to other hardware, so that nothing is lost and its record stays true.

While a model is away from the hardware that it was calibrated on, the record's totals describe that hardware under
`calibrated_on`. A layer whose tiles have another shape there has its calibrated ranges under `calibrated_ranges`.
The record is saved with the model, so the way back is open after loading too.
"""

from typing import Any

import torch
from torch import nn

from nomac.analog.hardware.config import Hardware, TileSize
from nomac.analog.layer import AnalogLayer
from nomac.analog.simulator.tiling import check_tile_count
from nomac.model.matrix import converted_layers
from nomac.record import record_of

_RANGES = ("input_range", "adc_range", "column_top")


def move(model: nn.Module, hardware: Hardware, seed: int | None) -> None:
    """The record gets new totals, and its old ones are not changed."""
    record, layers = record_of(model), converted_layers(model)
    check_tile_count((layer.geometry for layer in layers.values()), hardware.tile)
    present = next(iter(layers.values())).hardware
    totals = dict(record.totals)
    home = totals.pop("calibrated_on", None) or present.model_dump(mode="json")
    put_aside = dict(totals.pop("calibrated_ranges", {}))

    if hardware.tile != present.tile:
        # New ranges always follow from the calibrated ones, so that moving twice widens them no more than once.
        for name, layer in layers.items():
            if name in put_aside:
                _restore(layer, TileSize(**home["tile"]), put_aside.pop(name))
            tiles, ranges = layer.tiles, _ranges_of(layer)
            layer.configure(hardware, layer.seed)
            if layer.tiles != tiles:
                put_aside[name] = ranges
    for layer in layers.values():
        layer.configure(hardware, layer.seed if seed is None else seed)

    totals |= hardware_totals(layers, hardware)
    if hardware.model_dump(mode="json") != home:
        totals["calibrated_on"] = home
    if put_aside:
        totals["calibrated_ranges"] = put_aside
    record.totals = totals


def hardware_totals(layers: dict[str, AnalogLayer], hardware: Hardware) -> dict[str, Any]:
    """What the record says of the hardware that the layers are on."""
    return {"hardware": hardware.name, "age": hardware.age, "tiles": sum(len(layer.tiles) for layer in layers.values())}


def _ranges_of(layer: AnalogLayer) -> dict[str, list]:
    return {key: values.tolist() for key in _RANGES if (values := getattr(layer, key)) is not None}


def _restore(layer: AnalogLayer, size: TileSize, ranges: dict[str, list]) -> None:
    layer.configure(layer.hardware.model_copy(update={"tile": size}), layer.seed)
    for key in _RANGES:
        setattr(layer, key, torch.tensor(ranges[key], dtype=torch.float32, device="cpu") if key in ranges else None)
