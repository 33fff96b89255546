"""The `nomac` command. Each file imports its heavy parts only when it runs."""

import atexit
import gc
import logging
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
    """Run the command in `sys.argv`, and raise `SystemExit` with its status."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Compiling for the CPU would warn that there is no GPU, on a machine that has CUDA's compiler.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    # Where the home is read-only, matplotlib would warn that its cache is temporary.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    # Huge pages for large tensors: calibration otherwise spends much of its time in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch and transformers makes millions of objects, on which the collector would spend a second.
    gc.set_threshold(200_000)
    try:
        app(prog_name="nomac")
    except (NomacError, OSError) as error:
        sys.exit(f"Error: {error}")


def run() -> None:
    """`main` as a whole process, which skips the two seconds that Python takes to free torch and transformers."""
    try:
        main()
    except SystemExit as stop:
        # A message stands for status 1. Python prints it, and waits for threads, before it calls the newest handler.
        atexit.register(_end_process, 1 if isinstance(stop.code, str) else stop.code or 0)
        raise


def _end_process(status: int) -> None:
    atexit.unregister(_end_process)
    atexit._run_exitfuncs()
    try:
        for stream in (sys.stdout, sys.stderr):
            if stream is not None:
                stream.flush()
    except OSError:
        status = status or 1
    os._exit(status)
