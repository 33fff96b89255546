import gzip

import pytest
from rtl.toy_library import TEXT

pytest.importorskip("pyosys", reason="pyosys has no build for Python 3.15 yet")


@pytest.fixture(scope="session")
def liberty_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("liberty") / "toy.lib.gz"
    path.write_bytes(gzip.compress(TEXT.encode()))
    return path
