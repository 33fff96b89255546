from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nomac.ages import ages_in
from nomac.cli.options import Device, Folder, Json, Labels, show, under_torchrun
from nomac.errors import NomacError


def evaluate(
    folder: Folder,
    data: Annotated[Path, Option(help="A text file, a table or an image folder.")],
    labels: Labels = None,
    samples: Annotated[int | None, Option(min=1, help="Take this many, evenly spaced. By default all.")] = None,
    seq_len: Annotated[int | None, Option(min=2, help="Tokens in a text window, and at most in a row.")] = None,
    reference: Annotated[str | None, Option(help="The float model, if it has moved.")] = None,
    hardware: Annotated[list[str] | None, Option(help="Another preset or TOML file. Repeatable.")] = None,
    ages: Annotated[list[str] | None, Option(help="Ages of the chip, such as 1h,1d,1y.")] = None,
    seeds: Annotated[int, Option(min=1, help="How many simulated chips to average over.")] = 3,
    register_bits: Annotated[int | None, Option(min=4, max=24, help="Round ranges and scales, as export does.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure perplexity or accuracy, and the distance from the float model. Both run in float32."""
    from nomac.analog import load_hardware
    from nomac.checkpoint import load_with_original, read_manifest
    from nomac.data import readers
    from nomac.evaluation import measure
    from nomac.evaluation.display import table
    from nomac.runtime.device import choose_device

    readers.check_path(data)
    choose_device(device)
    own = read_manifest(folder).hardware
    if own is None and (hardware or ages or register_bits):
        raise NomacError("--hardware, --ages and --register-bits are for analog models.")
    chips: list[Any] = [load_hardware(name) for name in hardware or []] or [own]
    if ages:
        chips = [chip.changed(age=age) for chip in chips for age in ages_in(ages)]
    if register_bits:
        chips = [chip.changed(register_bits=register_bits) for chip in chips]
    model, original = load_with_original(folder, reference)
    options: dict[str, Any] = {"labels": labels, "samples": samples, "seq_len": seq_len, "seeds": seeds}
    options |= {"device": device, "distributed": under_torchrun()}
    results = [measure(model, data, original, hardware=chip, **options).figures for chip in chips]
    show(results if len(results) > 1 else results[0], table(results), as_json)
