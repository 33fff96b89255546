import pytest

pytest.importorskip("aihwkit", reason="aihwkit has no build for Python 3.15 yet")
