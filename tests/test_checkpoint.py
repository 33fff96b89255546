import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny import contents

import nomac
from nomac import checkpoint

RELEASED = Path(__file__).parent / "released"
TOKENS = torch.tensor([[4, 5]])


@pytest.fixture(scope="module", params=["quantize", "calibrate"])
def saved(request, tmp_path_factory, folders, text):
    options = {"method": "ema", "precondition": True} if request.param == "calibrate" else {"act_bits": 4}
    folder = tmp_path_factory.mktemp("saved")
    nomac.save(getattr(nomac, request.param)(folders["llama"], text, **options), folder)
    return folder


@pytest.mark.parametrize(
    "folder", sorted(RELEASED.glob("*/*")), ids=lambda folder: f"{folder.parent.name}-{folder.name}"
)
def test_checkpoints_of_released_formats_still_open(folder):
    probe = load_file(folder / "probe.safetensors")
    own_model = None
    if folder.name == "encoder-layer":
        own_model = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    elif not (folder / "config.json").exists():
        own_model = tiny.mlp(40, 12, 6)
    found = tiny.output(nomac.load(folder, own_model), probe["input"])
    # Another processor may round a sum to the other side of a converter's step.
    assert (found - probe["output"]).norm() < 0.02 * probe["output"].norm()


def test_a_checkpoint_is_json_and_safetensors_and_stands_alone(saved, tmp_path):
    assert {file.suffix for file in saved.iterdir()} == {".json", ".safetensors"}
    model = nomac.load(shutil.copytree(saved, tmp_path / "moved"))
    nomac.save(model, tmp_path / "again")
    assert contents(tmp_path / "again")["nomac.safetensors"] == contents(saved)["nomac.safetensors"]
    generate = transformers.pipeline("text-generation", model=model, tokenizer=str(tmp_path / "again"))
    assert generate("the film", max_new_tokens=3)[0]["generated_text"].startswith("the film")


def test_nothing_loads_it_as_random_layers(saved, tmp_path):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(saved)
    with pytest.raises(nomac.NomacError, match=r"nomac\.save"):
        nomac.load(saved).save_pretrained(tmp_path)
    with pytest.raises(nomac.NomacError, match="already converted"):
        nomac.quantize(saved)


def test_truncated_newer_and_misfitting_checkpoints_say_so(saved, tmp_path):
    for name, change, message in (
        ("nomac.safetensors", lambda data: data[:-9], "truncated"),
        ("nomac.json", lambda data: data[:99], "truncated"),
        ("config.json", lambda data: data[:99], "damaged"),
        ("nomac.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "Upgrade nomac"),
    ):
        shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
        (tmp_path / name).write_bytes(change((saved / name).read_bytes()))
        with pytest.raises(nomac.NomacError, match=message):
            nomac.load(tmp_path)
    for other in (
        tiny.build("llama", intermediate_size=80),
        tiny.build("llama", num_hidden_layers=3),
        tiny.mlp(),
    ):
        with pytest.raises(nomac.NomacError, match="does not fit"):
            nomac.load(saved, other)


def parsed(data):
    with contextlib.suppress(ValueError):
        return json.loads(data)


@settings(max_examples=120)
@given(
    st.sampled_from(["nomac.safetensors", "nomac.json", "config.json"]),
    st.floats(0, 1),
    st.binary(max_size=2),
)
@example("nomac.json", 0.0, b" {")
@example("config.json", 1.0, b"")
def test_a_damaged_checkpoint_is_refused_or_runs(saved, tmp_path_factory, name, place, junk):
    folder = shutil.copytree(saved, tmp_path_factory.getbasetemp() / "damaged", dirs_exist_ok=True)
    data = (saved / name).read_bytes()
    at = int(place * (len(data) - 1))
    (folder / name).write_bytes(damaged := data[:at] + junk + data[at + 1 :])
    if damaged == data or (name.endswith(".json") and parsed(damaged) == parsed(data)):
        assert tiny.output(nomac.load(folder), TOKENS).equal(tiny.output(nomac.load(saved), TOKENS))
    elif name == "nomac.safetensors" or parsed(damaged) is None:
        with pytest.raises(nomac.NomacError, match="damaged"):
            nomac.load(folder)
    else:  # It is JSON of another meaning, such as an edit makes.
        with contextlib.suppress(nomac.NomacError):
            assert tiny.output(nomac.load(folder), TOKENS).isfinite().all()


def test_a_plain_module_needs_its_architecture(tmp_path):
    nomac.save(nomac.quantize(tiny.mlp()), tmp_path)
    with pytest.raises(nomac.NomacError, match="model=YourModel"):
        nomac.load(tmp_path)
    with pytest.raises(nomac.NomacError, match="not converted"):
        nomac.save(tiny.mlp(), tmp_path)


def test_other_files_are_never_lost(tmp_path):
    model = nomac.quantize(tiny.mlp())
    nomac.save(model, tmp_path / "out")
    nomac.save(nomac.quantize(tiny.mlp(), bits=2), tmp_path / "out")
    assert json.loads((tmp_path / "out/nomac.json").read_text())["record"]["settings"]["bits"] == 2
    (tmp_path / "out/notes.txt").write_text("mine")
    before = contents(tmp_path / "out")
    for path in (tmp_path / "out", tmp_path / "out/notes.txt", tmp_path / "out/notes.txt/inside"):
        with pytest.raises(nomac.NomacError, match=r"notes\.txt"):
            nomac.save(model, path)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left on device"), nomac.NomacError)],
)
def test_a_failed_save_leaves_the_earlier_checkpoint_and_no_litter(failure, raised, tmp_path, monkeypatch):
    model = nomac.quantize(tiny.mlp())
    nomac.save(model, tmp_path / "out")
    before = contents(tmp_path / "out")

    def fail(file):
        raise failure

    monkeypatch.setattr(checkpoint, "_digest", fail)
    with pytest.raises(raised):
        nomac.save(model, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert contents(tmp_path / "out") == before


def test_a_kill_while_saving_leaves_the_earlier_checkpoint(tmp_path):
    nomac.save(nomac.quantize(tiny.mlp()), tmp_path / "out")
    before = contents(tmp_path / "out")
    code = (
        "import os, pathlib, sys\nfrom nomac.files import new_folder\n"
        "with new_folder(pathlib.Path(sys.argv[1]), lambda folder: set(os.listdir(folder))) as draft:\n"
        "    (draft / 'nomac.json').write_text('{')\n    os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out"]).returncode == -9
    assert contents(tmp_path / "out") == before


def test_a_new_process_computes_the_same_from_the_cached_kernels():
    """Numba optimises code once more for its cache, so a second run does not run what the first one did."""
    code = """
import hashlib, nomac, tiny
original, data, digest = tiny.mlp(300, 70, 9), tiny.vectors(300, 4), hashlib.sha256()
for verb, options in [
    (nomac.quantize, {}), (nomac.quantize, {"method": "ref"}), (nomac.calibrate, {"steps": 3, "precondition": True})
]:
    model = verb(original, data, **options)
    for x in (data[0], data[0][0]):
        assert tiny.error(model, original, x) < 0.6
        digest.update(tiny.output(model, x).numpy())
"""
    exec(code, here := {})
    command = [sys.executable, "-c", f"{code}print(digest.hexdigest())"]
    assert subprocess.check_output(command, cwd=RELEASED.parent, text=True).strip() == here["digest"].hexdigest()
