"""The manual's examples run, and a few real models go through both jobs."""

import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import torch

import nomac
from nomac.analog import load_hardware
from nomac.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(page for page in ROOT.glob("docs/*.md") if page.name != "rtl.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec("\n".join(blocks(page, "python")), {"__name__": __name__})


@pytest.mark.parametrize("page", [page for page in PAGES if "\nnomac " in page.read_text()], ids=lambda page: page.name)
def test_commands_run_on_a_tiny_model(page, folders, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^nomac .*", "".join(blocks(page, "sh")), re.M):
        words = [str(text) if word.endswith(".txt") else word for word in shlex.split(line, comments=True)]
        if "memory" in words and not find_spec("pyosys"):
            pytest.skip("pyosys has no build for Python 3.15 yet")
        if words[1] in ("quantize", "calibrate"):
            words[2:3] = [str(folders["llama"]), "--samples", "8"]
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as exit:
            main()
        assert not exit.value.code, line


def test_the_documented_hardware_file_is_the_standard_tile(tmp_path):
    (tmp_path / "standard").write_text(blocks(ROOT / "docs/hardware.md", "toml")[0])
    assert load_hardware(tmp_path / "standard") == load_hardware("standard")


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "docs/rtl.md"]:
        for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
            assert (page.parent / link).exists(), (page, link)


def test_a_real_language_model_still_speaks(tmp_path):
    name, manual = "distilbert/distilgpt2", ROOT / "docs/analog.md"
    nomac.save(nomac.quantize(name, manual, samples=4, seq_len=256, include="transformer.h.[01]"), tmp_path)
    model, original = nomac.checkpoint.load_with_original(tmp_path)
    assert nomac.evaluate(model, ROOT / "docs/data.md", original, samples=1, seq_len=256)["kl"] < 0.1


def test_a_real_classifier_keeps_its_labels_on_standard_tiles(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    (tmp_path / "seen.txt").write_text("\n".join(tiny.sentences(32)), encoding="utf-8")
    (tmp_path / "unseen.csv").write_text("text,label\na wonderful film,positive\na dull and tedious mess,negative\n")
    model = nomac.calibrate(name, tmp_path / "seen.txt", steps=10, include="*.layer.0.*", include_head=True)
    assert nomac.evaluate(model, tmp_path / "unseen.csv", seeds=2)["accuracy"] == 1
