"""The `nomac` command. Each file imports its heavy parts only when it runs."""

import gc
import os
import sys

import typer

from nomac.cli import calibrate, evaluate, export, generate, quantize, report, rtl
from nomac.errors import NomacError

app = typer.Typer(
    help="Fit a trained network, without retraining, to hardware with no digital multipliers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("quantize")(quantize.quantize)
app.command("calibrate")(calibrate.calibrate)
app.command("eval")(evaluate.evaluate)
app.command("generate")(generate.generate)
app.command("report")(report.report)
app.command("export")(export.export)
app.command("rtl")(rtl.rtl)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Huge pages for large tensors: calibration otherwise spends much of its time in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch and transformers makes millions of objects, and the collector spends a second or two on them.
    gc.set_threshold(200_000)
    try:
        app(prog_name="nomac")
    except (NomacError, OSError) as error:
        sys.exit(f"Error: {error}")
