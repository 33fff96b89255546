from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nomac.ages import ages_in, spoken
from nomac.cli.options import Folder, Json, show
from nomac.errors import NomacError

_COLUMNS = {"perplexity": ".2f", "accuracy": ".2%", "kl": ".4f", "agreement": ".2%"}


def evaluate(
    folder: Folder,
    data: Annotated[Path, Option(help="A text file, a table or an image folder.")],
    labels: Annotated[Path | None, Option(help="Each class's label on a line, in the model's order.")] = None,
    samples: Annotated[int | None, Option(min=1, help="Take this many, evenly spaced. By default all.")] = None,
    seq_len: Annotated[int | None, Option(min=2, help="Tokens in a text window, and at most in a row.")] = None,
    reference: Annotated[str | None, Option(help="The float model, if it has moved.")] = None,
    hardware: Annotated[list[str] | None, Option(help="Another preset or TOML file. Repeatable.")] = None,
    ages: Annotated[list[str] | None, Option(help="Ages of the chip, such as 1h,1d,1y.")] = None,
    seeds: Annotated[int, Option(min=1, help="How many simulated chips to average over.")] = 3,
    as_json: Json = False,
) -> None:
    """Measure perplexity or accuracy, and KL and agreement against the float model."""
    import torch

    import nomac
    from nomac.analog.convert import configured
    from nomac.network import readers
    from nomac.network.pretrained import load_pretrained
    from nomac.record import record_of

    readers.check_path(data)
    model = nomac.load(folder).float()
    chips = [(name, age) for name in hardware or [None] for age in ages_in(list(ages or [])) or [None]]  # type: ignore[list-item]
    for chip in chips if hardware or ages else ():
        with configured(model, *chip):  # Refuse a bad one before measuring the others.
            pass
    if not (source := reference or record_of(model).source):
        raise NomacError(f"{folder} does not name its float model. Pass --reference.")
    try:
        original = load_pretrained(source, type(model), torch.float32)
    except NomacError as error:
        raise NomacError(f"{error} If the float model has moved, pass --reference.") from None
    options: dict[str, Any] = {"labels": labels, "samples": samples, "seq_len": seq_len, "seeds": seeds}
    results = [nomac.evaluate(model, data, original, hardware=name, age=age, **options) for name, age in chips]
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
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    seeds = f"; mean and standard deviation over {first['seeds']} seeds" if first.get("spread") else ""
    return "\n".join([*lines, f"{first['samples']} samples{seeds}."])
