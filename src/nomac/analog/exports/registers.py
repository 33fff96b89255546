"""The numbers to load into a chip: registers as JSON, CSV and a C header, and conductances as safetensors."""

import csv
import json
from pathlib import Path
from typing import Any

import jinja2
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from nomac.analog.convert import configured, hardware_of
from nomac.analog.layer import AnalogLayer
from nomac.analog.simulator.programming import targets_for
from nomac.analog.simulator.registers import to_fixed
from nomac.files import new_folder
from nomac.model.matrix import converted_layers

DEFAULT_BITS = 16

_HEADER = jinja2.Template(
    """\
/* Tile registers, written by nomac. Each value is its word / 2^shift, in {{ bits }} unsigned bits. */
#ifndef NOMAC_REGISTERS_H
#define NOMAC_REGISTERS_H
#include <stdint.h>

#define NOMAC_REGISTER_BITS {{ bits }}
#define NOMAC_TILE_COUNT {{ tiles | length }}

typedef struct {
    const char *layer;
{% for field in fields %}
    int32_t {{ field }};
{% endfor %}
    const {{ word }} *scale_words; /* one for each output */
} nomac_tile;

{% for tile in tiles %}
static const {{ word }} nomac_scales_{{ loop.index0 }}[] = {{ "{" }}{{ tile.scale_words | join(", ") }}};
{% endfor %}

static const nomac_tile nomac_tiles[NOMAC_TILE_COUNT] = {
{% for tile in tiles %}
    {"{{ quoted(tile.layer) }}", {% for field in fields %}{{ tile[field] }}, {% endfor %}\
nomac_scales_{{ loop.index0 }}},
{% endfor %}
};

#endif
""",
    trim_blocks=True,
    keep_trailing_newline=True,
)


def export_registers(model: nn.Module, path: Path, bits: int | None) -> None:
    hardware = hardware_of(model)
    bits = bits or hardware.register_bits or DEFAULT_BITS
    tiles: list[dict[str, Any]] = []
    tensors: dict[str, Tensor] = {}
    with new_folder(path) as folder, configured(model, hardware.changed(register_bits=bits), None):
        for layer in converted_layers(model).values():
            _add_layer(layer, bits, tiles, tensors)
        save_file(tensors, folder / "conductances.safetensors")
        about = {
            "format": "value = word / 2^shift",
            "bits": bits,
            "hardware": hardware.model_dump(mode="json"),
        }
        (folder / "registers.json").write_text(json.dumps(about | {"tiles": tiles}), encoding="utf-8")

        with (folder / "registers.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, tiles[0])
            writer.writeheader()
            for tile in tiles:
                # A spreadsheet would run a name that starts like a formula.
                name = f"'{tile['layer']}" if tile["layer"].startswith(tuple("=+-@\t\r")) else tile["layer"]
                writer.writerow(tile | {"layer": name, "scale_words": " ".join(map(str, tile["scale_words"]))})

        fields = [field for field in tiles[0] if field not in ("layer", "scale_words")]
        word = "uint16_t" if bits <= 16 else "uint32_t"
        header = _HEADER.render(bits=bits, tiles=tiles, fields=fields, word=word, quoted=_c_string)
        (folder / "registers.h").write_text(header, encoding="ascii")


def _add_layer(layer: AnalogLayer, bits: int, tiles: list[dict[str, Any]], tensors: dict[str, Tensor]) -> None:
    ranges, range_shift = to_fixed(layer.ranges(), bits)
    for tile in layer.tiles:
        weights, scale = layer.tile_weights(tile)
        scales, scale_shift = to_fixed(scale, bits)
        adc, adc_shift = to_fixed(torch.tensor(layer.adc_range_of(tile)), bits)
        tiles.append(
            {
                "layer": layer.name,
                "row": tile.row,
                "column": tile.column,
                "group": tile.group,
                "first_input": tile.inputs.start,
                "inputs": weights.shape[1],
                "first_output": tile.outputs.start,
                "outputs": weights.shape[0],
                "range_word": ranges[tile.row, tile.column].item(),
                "range_shift": range_shift,
                "adc_range_word": adc.item(),
                "adc_range_shift": adc_shift,
                "scale_shift": scale_shift,
                "scale_words": scales.tolist(),
            }
        )
        tensors[f"{layer.name}/{tile.row}/{tile.column}"] = targets_for(weights, layer.hardware)
    tensors[f"{layer.name}/bias"] = layer.offset().clone()
    if layer.preconditioner:
        tensors[f"{layer.name}/mean"], tensors[f"{layer.name}/gain"] = layer.preconditioner.terms()
        tensors[f"{layer.name}/passes"] = torch.tensor(layer.preconditioner.passes)


def _c_string(text: str) -> str:
    return "".join(chr(b) if b < 128 and (chr(b).isalnum() or chr(b) in "._") else f"\\{b:03o}" for b in text.encode())
