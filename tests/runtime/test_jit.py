"""The cache of compiled kernels, on a toy package that has nomac's name and its `jit.py`."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nomac.runtime import jit

SOURCE = Path(jit.__file__).parents[2]
TOY = {
    "__init__.py": "",
    "unrelated.py": "VALUE = 1\n",
    "runtime/__init__.py": "",
    "runtime/constants.py": "OFFSET = 1\n",
    "runtime/helper.py": """
from nomac.runtime import constants
from nomac.runtime.jit import kernel

@kernel()
def shifted(x):
    return x + constants.OFFSET
""",
    "runtime/top.py": """
from nomac.runtime.helper import shifted
from nomac.runtime.jit import callback, kernel

@kernel()
def tenfold(x):
    return 10 * shifted(x)

@callback("int64(int64)")
def hundredfold(x):
    return 100 * shifted(x)
""",
}
PROGRAM = """
from nomac.runtime.top import hundredfold, tenfold
print(tenfold(1), hundredfold.ctypes(1), tenfold.stats.cache_hits.total() + hundredfold.cache_hits)
"""
COMPILED, LOADED = "20 200 0", "20 200 2"


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "site" / "nomac"
    (folder / "runtime").mkdir(parents=True)
    for name, text in TOY.items():
        (folder / name).write_text(text)
    shutil.copy(jit.__file__, folder / "runtime")
    return folder


def run(package, home, prologue=""):
    """The kernels' results in a new process, and how many of the two came from the cache."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    environment |= {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1", "HOME": str(home)}
    command = [sys.executable, "-c", prologue + PROGRAM]
    result = subprocess.run(command, env=environment, cwd=package.parents[1], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def cached(folder):
    return {file.name for file in folder.rglob("*.nb[ic]")}


def test_kernels_follow_a_constant_two_imports_away_and_ignore_other_files(package, tmp_path):
    assert run(package, tmp_path) == COMPILED
    (package / "unrelated.py").write_text("VALUE = 2\n")
    assert run(package, tmp_path) == LOADED

    before = cached(package)
    (package / "runtime/__pycache__/gone.kernel-7.py314.nbi").touch()
    constants = package / "runtime/constants.py"
    times = constants.stat()
    constants.write_text("OFFSET = 2\n")
    os.utime(constants, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run(package, tmp_path) == "30 300 0"
    assert len(cached(package)) == len(before) == 6
    assert not cached(package) & before


def test_a_read_only_install_is_cached_at_home_unless_others_can_write_there(package, tmp_path):
    # A file in the folder's place stops root too.
    (package / "runtime/__pycache__").touch()
    home = tmp_path / "home"
    assert [run(package, home), run(package, home)] == [COMPILED, LOADED]
    home.chmod(0o777)
    assert run(package, home) == COMPILED


@pytest.mark.parametrize("home", ["/dev/null", "nowhere"])
def test_kernels_run_where_no_cache_can_be_written(package, tmp_path, home):
    (package / "runtime/__pycache__").touch()
    assert run(package, home) == COMPILED
    assert not cached(tmp_path)


def test_kernels_compiled_before_the_install_became_read_only_are_used(package):
    assert run(package, "/dev/null") == COMPILED
    # Numba tries a folder by making a temporary file there.
    refuse = "import tempfile\ndef refuse(**options): raise PermissionError\ntempfile.TemporaryFile = refuse\n"
    assert run(package, "/dev/null", refuse) == LOADED


def test_the_digest_sees_every_import_and_no_kernel_goes_round_it():
    files = {".".join(file.relative_to(SOURCE).with_suffix("").parts): file for file in SOURCE.glob("nomac/**/*.py")}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    for module, file in files.items():
        text, imported = file.read_text(encoding="utf-8"), set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, module
                imported |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
        assert imported & files.keys() <= jit.imports_of(module), module
        assert "@numba." not in text, module
