from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nomac.ages import ages_in, spoken
from nomac.cli.options import Device, Folder, Json, Labels, show, under_torchrun
from nomac.errors import NomacError

_COLUMNS = {"perplexity": ".2f", "accuracy": ".2%", "kl": ".4f", "agreement": ".2%"}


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
    """Measure perplexity or accuracy, and KL and agreement against the float model."""
    import nomac
    from nomac.analog import load_hardware
    from nomac.checkpoint import load_with_original, read_manifest
    from nomac.network import readers
    from nomac.network.device import choose_device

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
    results = [nomac.evaluate(model, data, original, hardware=chip, **options) for chip in chips]
    show(results if len(results) > 1 else results[0], _table(results), as_json)


def _table(results: list[dict[str, Any]]) -> str:
    first = results[0]
    keys = [key for key in _COLUMNS if key in first] or ["l2"]

    def cell(result: dict[str, Any], key: str, prefix: str = "") -> str:
        style, spread = _COLUMNS.get(key, ".4f"), result.get("spread", {}).get(prefix + key)
        value = f"{result[prefix + key]:{style}}" if prefix + key in result else ""
        return value if spread is None else f"{value} +- {spread:{style}}"

    rows = [["", *keys], ["float", *(cell(first, key, "float_") for key in keys)]]
    for result in results:
        name = f"{result['hardware']} at {spoken(result['age'])}" if "hardware" in result else "shift"
        rows.append([name, *(cell(result, key) for key in keys)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    seeds = f"; mean and standard deviation over {first['seeds']} seeds" if first.get("spread") else ""
    return "\n".join([*lines, f"{first['samples']} samples{seeds}."])
