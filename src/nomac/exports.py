"""`nomac.export`."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from nomac.analog.exports.peers import export_ranges
from nomac.analog.exports.registers import export_registers
from nomac.analog.exports.spice import export_spice
from nomac.errors import NomacError
from nomac.files import new_folder
from nomac.float_export import export_transformers
from nomac.model import pretrained
from nomac.model.matrix import find_layer
from nomac.record import record_of
from nomac.runtime.defaults import usual_defaults
from nomac.settings import ExportForm

_TARGETS = {"memory": "shift"} | dict.fromkeys(("registers", "aihwkit", "aihwkit-lightning", "spice"), "analog")
_OPTIONS = {
    "layer": ("memory", "spice"),
    "input": ("memory", "spice"),
    "tile": ("spice",),
    "register_bits": ("registers",),
}


@usual_defaults()
def export(
    model: nn.Module,
    to: ExportForm,
    path: str | os.PathLike[str],
    *,
    layer: str | None = None,
    tile: tuple[int, int] | None = None,
    input: torch.Tensor | None = None,
    register_bits: int | None = None,
) -> None:
    """Write a converted model in another tool's form. `docs/export.md` describes each.

    `memory` and `spice` are of one `layer`, by default the first, and take an `input` to test it with.
    """
    target, path = record_of(model).target, Path(path)
    if to != "transformers" and to not in _TARGETS:
        raise NomacError(f"There is no export to {to!r}. Choose from transformers, {', '.join(_TARGETS)}.")
    if _TARGETS.get(to, target) != target:
        raise NomacError(f"The export to {to} is for {_TARGETS[to]} models, and this model's target is {target}.")
    for option, value in {
        "layer": layer,
        "input": input,
        "tile": tile,
        "register_bits": register_bits,
    }.items():
        if value is not None and to not in _OPTIONS[option]:
            raise NomacError(f"{option} is for the export to {' or '.join(_OPTIONS[option])}, not to {to}.")

    with torch.no_grad():
        if to == "transformers":
            _export_transformers(model, path)
        elif to == "memory":
            _export_memory(model, path, layer, input)
        elif to == "registers":
            export_registers(model, path, register_bits)
        elif to == "spice":
            export_spice(model, path, layer, tile or (0, 0), input)
        else:
            export_ranges(model, path, lightning=to == "aihwkit-lightning")


def _export_transformers(model: Any, path: Path) -> None:
    if not pretrained.is_pretrained(model):
        raise NomacError("Only a Hugging Face model can be exported to transformers.")
    with new_folder(path) as folder:
        export_transformers(model, folder)


def _export_memory(model: nn.Module, path: Path, name: str | None, x: torch.Tensor | None) -> None:
    name, layer = find_layer(model, name)
    if layer.geometry.groups > 1:
        raise NomacError(f"Layer {name!r} is a grouped convolution, and the engine runs one matrix.")
    from nomac.rtl.design.memory import export_memory  # needs the rtl extra

    integers = layer.random_integers(8) if x is None else layer.integers(x)
    with new_folder(path) as folder:
        export_memory(layer.matrix, layer.act_bits, integers, name, folder)
        # What the chip does before and after the engine.
        mean, gain = layer.preconditioner.terms()
        around = {"mean": mean, "gain": gain, "bias": layer.bias, "input_step": layer.input_step}
        save_file(
            {k: v for k, v in around.items() if v is not None},
            folder / "digital.safetensors",
            {"layout": json.dumps(layer.layout())},
        )
