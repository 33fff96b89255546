import gzip
import itertools
from importlib.util import find_spec

import pytest
from rtl.toy_library import TEXT

# Importing pyosys would make the symbols of all later libraries global, and torch's compiled kernels share their names.
if not find_spec("pyosys"):
    pytest.skip("pyosys has no build for Python 3.15 yet", allow_module_level=True)


@pytest.fixture(scope="session")
def liberty_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("liberty") / "toy.lib.gz"
    path.write_bytes(gzip.compress(TEXT.encode()))
    return path


@pytest.fixture
def write_library(tmp_path):
    """Write each text to a file, and return the folder of the files."""
    numbers = itertools.count()

    def write(*texts):
        folder = tmp_path / f"library{next(numbers)}"
        folder.mkdir()
        for k, text in enumerate(texts):
            (folder / f"part{k}.lib").write_text(text, "utf-8")
        return folder

    return write
