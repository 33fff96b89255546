"""Running Yosys and Icarus Verilog, each in a scratch folder."""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from nomac.errors import NomacError

NO_ICARUS = "Energy needs Icarus Verilog. Install it with `apt install iverilog` or `brew install icarus-verilog`."

# Yosys prints to the terminal and exits on an error, so it gets a process of its own.
_YOSYS = "from pyosys import libyosys as yosys; yosys.run_pass('script script.ys', yosys.Design())"


def yosys(commands: Iterable[str], files: Mapping[str, str], result: str) -> str:
    """Run `commands` on `files`, and return the text of the file `result`."""
    files = {**files, "script.ys": "\n".join(commands)}
    return _run("Yosys", [[sys.executable, "-c", _YOSYS]], files, result)


def has_icarus() -> bool:
    return bool(shutil.which("iverilog") and shutil.which("vvp"))


def icarus(files: Mapping[str, str], result: str) -> str:
    """Simulate the Verilog among `files`, and return the text of the file `result`."""
    if not has_icarus():
        raise NomacError(NO_ICARUS)
    sources = [name for name in files if name.endswith(".v")]
    return _run("Icarus Verilog", [["iverilog", "-o", "run", *sources], ["vvp", "-n", "run"]], files, result)


def _run(program: str, steps: list[list[str]], files: Mapping[str, str], result: str) -> str:
    with TemporaryDirectory(prefix="nomac-") as scratch:
        for name, text in files.items():
            Path(scratch, name).write_text(text, "utf-8")
        for step in steps:
            done = subprocess.run(step, cwd=scratch, capture_output=True, text=True, errors="replace")
            if done.returncode:
                reason = (done.stdout + done.stderr).strip().splitlines()[-3:]
                raise NomacError(f"{program} failed: {' '.join(reason)}")
        return Path(scratch, result).read_text("utf-8")
