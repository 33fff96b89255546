"""Arguments that several commands take, and options made from a settings class."""

import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Optional, get_args, get_origin

import typer

from nomac.settings import DEVICE_HELP, Settings

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or folder.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder from quantize or calibrate.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")]
Data = Annotated[
    Path | None,
    typer.Option(help="A text file, a table or an image folder. A causal language model can do without."),
]
Labels = Annotated[Path | None, typer.Option(help="Each class's label on a line, in the model's order.")]
Device = Annotated[str, typer.Option(help=DEVICE_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def with_settings(settings: type[Settings]) -> Callable[[Callable], Callable]:
    """Give a command that takes **options one option for each of the settings, the method's own first."""

    def decorate(command: Any) -> Callable:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        names = [name for name in settings.model_fields if name != "distributed"]
        for name in sorted(names, key=lambda name: name in Settings.model_fields):
            field = settings.model_fields[name]
            kind = Annotated[_plain(field.annotation), typer.Option(help=field.description)]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=kind)
            )
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _plain(kind: Any) -> Any:
    """What of a field's type a command line can say. The settings class still checks the value."""
    if get_origin(kind) is list:
        return list[str]
    if get_origin(kind) is Literal or not get_args(kind):
        return kind
    return Optional[get_args(kind)[0]]  # noqa: UP045


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def speaks() -> bool:
    """Of several ranks, the first prints and saves."""
    return not under_torchrun() or os.environ.get("RANK") == "0"


def show(result: Any, text: str, as_json: bool) -> None:
    if speaks():
        print(json.dumps(result, indent=1) if as_json else text)
