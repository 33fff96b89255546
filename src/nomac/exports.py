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
from nomac.network import pretrained
from nomac.network.defaults import usual_defaults
from nomac.network.matrix import converted_layers, find_layer, weight_of
from nomac.network.surgery import working_copy
from nomac.record import record_of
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
        pretrained.save_description(model, folder)
        plain = pretrained.skeleton(folder, type(model).__name__, model.dtype)
        layers = converted_layers(model)
        if model.get_output_embeddings() in layers.values():
            plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
        else:
            plain.tie_weights()
        # The working copy has the converted model's module names, and its parameters are views of `plain`'s.
        views = working_copy(plain, record_of(model))
        state = model.state_dict()
        for name, parameter in views.named_parameters():
            if name in state and name.rpartition(".")[0] not in layers:
                parameter.copy_(state[name])
        for name, buffer in plain.named_buffers():
            buffer.copy_(state.get(name, buffer))
        for name, layer in layers.items():
            _write_effective(name, layer, views.get_submodule(name))
        plain.save_pretrained(folder)


def _write_effective(name: str, layer: Any, target: Any) -> None:
    weight, bias = layer.effective()
    weight_of(target).copy_(weight)
    if target.bias is not None:
        target.bias.copy_(bias)
    elif layer.bias is None and bias.any():
        raise NomacError(f"On its tiles, layer {name!r} gains a bias, for which the model's class has no place.")


def _export_memory(model: nn.Module, path: Path, name: str | None, x: torch.Tensor | None) -> None:
    name, layer = find_layer(model, name)
    if layer.geometry.groups > 1:
        raise NomacError(f"Layer {name!r} is a grouped convolution, and the engine runs one matrix.")
    from nomac.rtl.memory import export_memory  # needs the rtl extra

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
