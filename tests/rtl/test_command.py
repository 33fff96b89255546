"""`nomac rtl`, and a real converted layer."""

import importlib
import itertools
import json
import sys
from dataclasses import replace

import pytest
from rtl import toy_library as toy
from rtl.support import assert_lint_clean, assert_passes, write
from typer.testing import CliRunner

import nomac
from nomac.cli import app
from nomac.cli.rtl import real_layer
from nomac.errors import NomacError
from nomac.rtl.design.memory import export_memory
from nomac.rtl.design.weights import IntegerWeights
from nomac.rtl.flow import compare

SMALL = ("--bits", "2", "--bases", "1", "--act-bits", "2", "--width", "64", "--tokens", "1", "--no-hadamard")


@pytest.fixture(autouse=True)
def one_small_multiplier(monkeypatch):
    monkeypatch.setattr(compare, "MULTIPLIERS", (IntegerWeights(2),))


def rtl(*arguments):
    return CliRunner().invoke(app, ["rtl", *map(str, arguments)], catch_exceptions=False).stdout


def test_a_real_converted_layer_is_exact(text, tmp_path):
    name = "transformer.h.0.mlp.c_fc"
    model = nomac.quantize("distilbert/distilgpt2", text, include=name, samples=2, seq_len=64)
    _, act_bits, (matrix, x) = real_layer(model, name, text)
    rows = slice(None, None, 256)
    matrix = replace(matrix, packed=matrix.packed[rows], steps=matrix.steps[rows].copy())
    design = export_memory(matrix, act_bits, x[:4], name, tmp_path)
    assert not design.weights.grouped, "the default solver's layers must fit the engine without a scale stage"
    assert_passes(tmp_path, 4 * 12)


def test_without_a_library_it_counts_gates(tmp_path):
    printed = rtl("-o", tmp_path / "out", *SMALL)
    cost = json.loads((tmp_path / "out/design.json").read_text())["cores"]["one basis, wide2"]
    assert cost["gates"] > 32 and cost["depth"] > 4 and cost["area"] is None
    assert f"{cost['gates']:,}" in printed and "int2, radix 4" in printed and "--liberty" in printed
    assert_lint_clean(tmp_path / "out/core.v")


def test_with_a_library_it_gives_delay_area_and_energy(liberty_file, tmp_path):
    result = json.loads(rtl("-o", tmp_path, *SMALL, "--liberty", liberty_file, "--json"))
    assert result["library"] == "toy" and "Gaussian" in result["note"] and len(result["cores"]) == 2
    assert "not gated" not in result["note"] and "no default wire-load model" in result["note"]
    for cost in result["cores"].values():
        # The toy library's cells take at least 0.1 ns and 1 unit of area each.
        assert cost["delay_ns"] > 0.1 * cost["depth"] and cost["area"] > cost["gates"]
        assert cost["tops_per_watt"] == pytest.approx(1e3 / cost["femtojoules_per_op"])


def test_a_library_of_several_files_with_a_forbidden_clock_gate(write_library, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "MULTIPLIERS", ())
    monkeypatch.setenv("PATH", str(tmp_path))  # Energy is not needed here.
    logic = write_library(toy.library(toy.BUFFERS), toy.in_other_units(toy.library(toy.LOGIC)))
    registers = write_library(toy.library(toy.FLIP_FLOP, toy.FORBIDDEN_CLOCK_GATE)) / "part0.lib"
    printed = rtl("-o", tmp_path / "out", *SMALL, "--liberty", logic, "--liberty", registers)
    assert "Clocks are not gated, as the library marks GATE dont_use" in printed
    cost = json.loads((tmp_path / "out/design.json").read_text())["cores"]["one basis, wide2"]
    assert cost["clock_gates"] == 0 and cost["delay_ns"] > 0.1 * cost["depth"]


def test_without_icarus_it_says_how_to_get_energy(liberty_file, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "MULTIPLIERS", ())
    monkeypatch.setenv("PATH", str(tmp_path))
    printed = rtl("-o", tmp_path / "out", *SMALL, "--liberty", liberty_file)
    assert "delay, ns" in printed and "TOPS/W" not in printed and "apt install iverilog" in printed


def test_a_model_gives_the_format(folders, text, tmp_path):
    nomac.save(nomac.quantize(folders["llama"], method="geo", bits=2, bases=1, act_bits=4), tmp_path / "model")
    options = (
        "-o",
        tmp_path / "out",
        "--model",
        tmp_path / "model",
        "--data",
        text,
        "--no-compare",
        "--json",
    )
    with pytest.raises(NomacError, match="'missing' is no converted layer"):
        rtl(*options, "--layer", "missing")
    result = json.loads(rtl(*options, "--no-hadamard"))
    assert (result["name"], result["act_bits"]) == ("one basis, pot2, group scales", 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--lattice", "pot5"), "no lattice 'pot5'"),
        (("--lattice", "pot3", "--bits", "4"), "has 3 bits, not 4"),
        (("--act-bits", "0"), "act_bits must be from 2 to 16"),
        (("--liberty", "missing.lib"), "Cannot read the Liberty file"),
        (("--model", "folder"), "go together"),
        (("--model", "folder", "--data", "text", "--bits", "3"), "the layer gives the bits"),
    ],
)
def test_bad_options_are_named_and_write_nothing(arguments, message, tmp_path):
    with pytest.raises(NomacError, match=message):
        rtl("-o", tmp_path / "out", *arguments)
    assert not any(tmp_path.iterdir())


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "engine.v").write_text("mine")
    with pytest.raises(NomacError, match="holds other files"):
        rtl("-o", tmp_path)
    assert (tmp_path / "engine.v").read_text() == "mine"


def test_a_design_with_the_same_file_names_is_left_alone(tmp_path):
    for name in ("engine.v", "core.v", "design.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(NomacError, match="holds other files"):
        rtl("-o", tmp_path)


def test_an_earlier_output_is_replaced_unless_it_holds_an_input(tmp_path):
    out, link = tmp_path / "out", tmp_path / "link"
    out.mkdir()
    earlier = {"engine.v": "data", "core.v": toy.TEXT, "design.json": '{"lanes": 32, "library": null, "cores": {}}'}
    write(out, earlier)
    link.symlink_to(out / "core.v")
    for inputs in (
        ("--liberty", out / "core.v"),
        ("--liberty", link),
        ("--model", out, "--data", "text"),
        ("--model", "folder", "--data", out / "engine.v"),
    ):
        with pytest.raises(NomacError, match="would replace the input"):
            rtl("-o", out, *inputs)
    assert {file.name: file.read_text() for file in out.iterdir()} == earlier
    rtl("-o", out, *SMALL, "--no-compare")
    assert "module nomac_core" in (out / "core.v").read_text()


def test_the_output_cannot_be_the_library(write_library):
    folder = write_library(toy.TEXT)
    for output, liberty in itertools.product((folder, folder / "part0.lib"), repeat=2):
        with pytest.raises(NomacError, match="Name a new or empty folder"):
            rtl("-o", output, "--liberty", liberty)
    assert (folder / "part0.lib").read_text() == toy.TEXT


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyosys", None)
    with pytest.raises(NomacError, match=r'needs pyosys.*pip install "\.\[rtl\]".*Python 3\.14'):
        importlib.reload(nomac.rtl)
