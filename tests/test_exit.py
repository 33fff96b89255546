"""The command ends its process early, and must lose nothing by that."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import atexit, runpy, sys, threading
from nomac.cli import app
from nomac.errors import NomacError

class Witness:
    def __del__(self):
        print("freed")

def finish_late():
    threading.main_thread().join()
    print("thread")

@app.command()
def toy(outcome: str):
    atexit.register(print, "late handler")
    threading.Thread(target=finish_late).start()
    print("result")
    if outcome == "refuse":
        raise NomacError("No.")
    sys.exit(int(outcome))

witness = Witness()
atexit.register(print, "early handler")
runpy.run_module("nomac", run_name="__main__")
"""


def run(outcome, **streams):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run([sys.executable, "-c", PROGRAM, "toy", outcome], env=environment, text=True, **streams)


@pytest.mark.parametrize(("outcome", "status", "errors"), [("0", 0, ""), ("3", 3, ""), ("refuse", 1, "Error: No.\n")])
def test_threads_and_exit_handlers_finish_once_and_no_object_is_freed(outcome, status, errors):
    result = run(outcome, capture_output=True)
    assert result.stdout.splitlines() == ["result", "thread", "late handler", "early handler"]
    assert (result.returncode, result.stderr) == (status, errors)


def test_output_that_could_not_be_written_is_a_failure():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as broken:
        assert run("0", stdout=broken).returncode == 1
