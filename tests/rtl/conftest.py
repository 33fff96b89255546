import gzip
import itertools

import pytest
from rtl.toy_library import TEXT

pytest.importorskip("pyosys", reason="pyosys has no build for Python 3.15 yet")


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
