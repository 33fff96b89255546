import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from nomac.cli.options import Json, Output, show
from nomac.errors import NomacError

if TYPE_CHECKING:
    from nomac.rtl.design.config import Design
    from nomac.rtl.flow.compare import Activity
    from nomac.shift.format import Format

_FILES = {"engine.v", "core.v", "design.json"}
_COLUMNS = {
    "gates": ("gates", ",d"),
    "registers": ("registers", ",d"),
    "depth": ("depth", "d"),
    "delay_ns": ("delay, ns", ".2f"),
    "area": ("area", ",.0f"),
    "femtojoules_per_op": ("fJ/op", ",.1f"),
    "tops_per_watt": ("TOPS/W", ".2f"),
}


def rtl(
    output: Output,
    bits: Annotated[Literal[2, 3, 4] | None, Option(help="Bits of a weight's code.  [default: 3]")] = None,
    bases: Annotated[Literal[1, 2] | None, Option(help="How many bases.  [default: 2]")] = None,
    lattice: Annotated[str | None, Option(help="pot2, wide2, pot3, pot4 or sum4. By default joint's.")] = None,
    group_scales: Annotated[bool, Option("--group-scales", help="Add a scale stage, for geo and ref.")] = False,
    act_bits: Annotated[int | None, Option(help="Bits of an activation.  [default: 8]")] = None,
    lanes: Annotated[int, Option(help="Weights a cycle: a multiple of 32.")] = 32,
    tokens: Annotated[int, Option(help="Tokens that share each decoded word of weights.")] = 8,
    width: Annotated[int, Option(help="The most inputs in a row.")] = 4096,
    hadamard: Annotated[bool, Option(help="Put the Hadamard stage before the buffer.")] = True,
    liberty: Annotated[
        list[Path] | None,
        Option(help="A cell library, for delay, area and energy. Repeat it for several files, or name their folder."),
    ] = None,
    model: Annotated[Path | None, Option(help="A folder from quantize: take a layer's format and weights.")] = None,
    layer: Annotated[str | None, Option(help="That layer's name. By default the first.")] = None,
    data: Annotated[Path | None, Option(help="Inputs for --model, which give the layer's activations.")] = None,
    compare: Annotated[bool, Option(help="Synthesize the core, and multipliers beside it.")] = True,
    as_json: Json = False,
) -> None:
    """Write a shift-and-add engine as Verilog, and cost its core against multipliers."""
    import nomac
    from nomac.files import check_folder, new_folder
    from nomac.rtl.design.config import Design
    from nomac.rtl.design.core import Core
    from nomac.rtl.design.engine import Engine
    from nomac.rtl.design.verilog import to_verilog
    from nomac.rtl.design.weights import ShiftWeights
    from nomac.rtl.flow import compare as comparison
    from nomac.rtl.flow.liberty import Library
    from nomac.rtl.programs import NO_ICARUS, has_icarus

    if (model is None) != (data is None) or (layer and not model):
        raise NomacError("--model and --data go together, and --layer needs both.")
    if model and (group_scales or (bits, bases, lattice, act_bits) != (None,) * 4):
        raise NomacError("With --model the layer gives the bits, bases, lattice, scales and activation bits.")
    if liberty and not compare:
        raise NomacError("--liberty is for the comparison, which --no-compare leaves out.")
    check_folder(output, _owned)
    _check_inputs_are_elsewhere(output, [*(liberty or []), model, data])
    library = Library(*liberty) if liberty else None

    weights, activity = ShiftWeights(_format(bits, bases, lattice), group_scales), None
    source = "seeded Gaussian weights and activations. Pass --model and --data for a real layer's"
    if model and data:
        layer, act_bits, activity = real_layer(nomac.load(model), layer, data)
        weights, source = ShiftWeights.of(activity[0]), f"the weights and activations of {layer}"
    design = Design(weights, 8 if act_bits is None else act_bits, lanes, tokens, width, hadamard)
    if library and has_icarus():
        activity, note = activity or _gaussian(design), f"Energy is from {source}."
    else:
        activity, note = None, NO_ICARUS if library else "Pass --liberty for delay, area and energy."

    costs = comparison.compare(design, library, activity) if compare else {}
    if library:
        note = "\n".join([note, *comparison.caveats(costs[weights.name], library)])
    result = design.summary | {
        "library": library.name if library else None,
        "note": note,
        "cores": {name: asdict(cost) for name, cost in costs.items()},
    }
    with new_folder(output, _owned) as folder:
        (folder / "engine.v").write_text(to_verilog(Engine(design)))
        (folder / "core.v").write_text(to_verilog(Core(design.core), "nomac_core"))
        (folder / "design.json").write_text(json.dumps(result, indent=1))
    table = f"{_table(result)}{note}\n" if costs else ""
    show(result, f"{table}Wrote the engine ({weights.name}) to {output}.", as_json)


def _owned(folder: Path) -> set[str]:
    """The files of an earlier run. Someone's own design may have the same names."""
    if not all((folder / name).is_file() for name in _FILES):
        return set()
    try:
        design = json.loads((folder / "design.json").read_bytes())
    except ValueError:
        return set()
    return _FILES if isinstance(design, dict) and design.keys() >= {"lanes", "library", "cores"} else set()


def _check_inputs_are_elsewhere(output: Path, inputs: list[Path | None]) -> None:
    """The output folder is replaced whole."""
    for path in filter(None, inputs):
        if path.resolve().is_relative_to(output.resolve()):
            raise NomacError(f"Writing {output} would replace the input {path}. Name another folder.")


def _format(bits: int | None, bases: int | None, lattice: str | None) -> Format:
    from nomac.settings import ShiftSettings
    from nomac.shift.format import LATTICES, Format
    from nomac.shift.solvers.fitting import format_for

    if lattice is not None and lattice not in LATTICES:
        raise NomacError(f"There is no lattice {lattice!r}. Choose from {', '.join(LATTICES)}.")
    format = Format(lattice or format_for(bits or 3, ShiftSettings()).lattice, bases or 2)
    if bits and bits != format.bits:
        raise NomacError(f"The lattice {lattice} has {format.bits} bits, not {bits}.")
    return format


def _gaussian(design: Design) -> Activity:
    """What a layer's weights and inputs come close to after the Hadamard step."""
    import torch

    from nomac.rtl.flow.switching import TILES, TOKENS
    from nomac.shift.format import activation_limit
    from nomac.shift.solvers.joint import Solver

    width, generator = TILES * design.lanes, torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, width, generator=generator) for rows in (TILES, TOKENS))
    matrix = Solver(width, grouped=design.weights.grouped).solve(weight, design.weights.format)  # type: ignore[union-attr]
    return matrix, (x / x.abs().amax(1, keepdim=True) * activation_limit(design.act_bits)).round().long().numpy()


def real_layer(model: Any, name: str | None, data: Path) -> tuple[str, int, Activity]:
    """A layer's name, its activations' bits, and its weights with its inputs on one sample of `data`."""
    from nomac.data import readers
    from nomac.model.matrix import find_layer
    from nomac.shift.layer import ShiftLayer

    name, layer = find_layer(model, name)
    if not isinstance(layer, ShiftLayer):
        raise NomacError(f"{name} is not a shift-and-add layer. Make one with nomac quantize.")
    inputs = []
    with layer.register_forward_pre_hook(lambda _, args: inputs.append(layer.integers(args[0]))):
        next(iter(readers.read(data, model, 1, None, calibrating=True, labelled=False))).run(model)
    if not inputs:
        raise NomacError(f"The first sample of {data} does not reach {name}. Choose another with --layer.")
    return name, layer.act_bits, (layer.matrix, inputs[0])


def _table(result: dict[str, Any]) -> str:
    from rich.console import Console
    from rich.table import Column, Table

    cores = result["cores"]
    keys = [key for key in _COLUMNS if cores[result["name"]][key] is not None]
    title = f"core of {result['lanes']} lanes, {result['act_bits']}-bit activations"
    table = Table(title, *(Column(_COLUMNS[key][0], justify="right") for key in keys), box=None, pad_edge=False)
    for name, cost in cores.items():
        table.add_row(name, *(format(cost[key], _COLUMNS[key][1]) for key in keys))
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(table)
    return capture.get()
