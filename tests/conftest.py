import pytest
import tiny
from hypothesis import settings

import nomac

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["shift", "analog"])
def convert(request):
    """Each target at its most exact, so that a test of structure can demand a small error."""

    def run(model, data, **options):
        if request.param == "shift":
            return nomac.quantize(model, data, **{"bits": 4} | options)
        return nomac.calibrate(model, data, **{"hardware": "ideal", "method": "absmax"} | options)

    run.target, run.tolerance = request.param, 0.25 if request.param == "shift" else 1e-4
    return run


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Saved tiny models, with a tokenizer or an image processor."""
    return {name: tiny.save(name, tmp_path_factory.mktemp(name)) for name in ("llama", "bert", "vit")}


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("\n".join(tiny.sentences(200)), encoding="utf-8")
    return path
