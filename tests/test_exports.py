import csv
import json
import subprocess
from importlib.util import find_spec

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import QUIET
from torch import nn

import nomac
from nomac.model.matrix import converted_layers


def test_what_a_tool_cannot_reproduce_is_refused_with_the_reason(tmp_path):
    data, gpt2 = tiny.vectors(), tiny.build("gpt2")
    for model, to, reason in (
        (nomac.calibrate(tiny.mlp(), data, method="ema", precondition=True), "aihwkit", "preconditioned"),
        (nomac.calibrate(tiny.mlp(), data, method="ema", fit_adc=True), "aihwkit", "only DAC ranges"),
        (nomac.calibrate(gpt2, tiny.data_for(gpt2), method="ema"), "aihwkit", "leaves Conv1D"),
        (
            nomac.calibrate(tiny.mlp(), data, QUIET.changed(tile={"columns": 8})),
            "aihwkit-lightning",
            "side by side",
        ),
        (nomac.quantize(tiny.mlp(), data), "registers", "is for analog"),
        (nomac.quantize(tiny.mlp(), data), "transformers", "Only a Hugging Face"),
    ):
        with pytest.raises(nomac.NomacError, match=reason):
            nomac.export(model, to, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_registers_agree_in_json_csv_and_c_and_with_rounded_evaluation(tmp_path):
    source, name = nn.Sequential(), '=a"*/\n??/<script>é'
    source.add_module(name, tiny.mlp(48, 20)[0])
    hardware = QUIET.changed(tile={"rows": 24, "columns": 16})
    model = nomac.calibrate(source, tiny.vectors(), hardware, method="quantile")
    nomac.export(model, "registers", out := tmp_path / "out", register_bits=8)

    tiles = json.loads((out / "registers.json").read_text())["tiles"]
    ranges = [tile["range_word"] / 2 ** tile["range_shift"] for tile in tiles]
    (layer,) = converted_layers(nomac.configure(model, hardware.changed(register_bits=8))).values()
    assert ranges == layer.ranges().flatten().tolist() != layer.input_range.flatten().tolist()
    assert ranges == pytest.approx(layer.input_range.flatten().tolist(), abs=max(ranges) / 127)

    with (out / "registers.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["range_word"]) for row in rows] == [tile["range_word"] for tile in tiles]
    assert rows[0]["layer"] == f"'{name}"

    (tmp_path / "main.c").write_text(
        '#include <math.h>\n#include <stdio.h>\n#include "out/registers.h"\nint main(void) {\n'
        "for (int i = 0; i < NOMAC_TILE_COUNT; i++)\n"
        'printf("%a ", ldexp(nomac_tiles[i].range_word, -nomac_tiles[i].range_shift));\n'
        'printf("|%s", nomac_tiles[0].layer); }\n'
    )
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "main.c", "-lm"],
        cwd=tmp_path,
        check=True,
    )
    numbers, printed = subprocess.check_output([tmp_path / "a.out"]).decode().split("|")
    assert (list(map(float.fromhex, numbers.split())), printed) == (ranges, name)

    last, conductances = tiles[-1], load_file(out / "conductances.safetensors")[f"{name}/1/1"]
    scales = torch.tensor(last["scale_words"]) / 2 ** last["scale_shift"]
    assert 0 <= conductances.min() < conductances.max() <= 25
    torch.testing.assert_close((conductances[0] - conductances[1]) / 25 * scales[:, None], layer.matrix[10:, 24:])


@pytest.mark.parametrize(
    ("name", "head"),
    [("llama", False), ("llama", True), ("gpt2", False), ("mixtral", False), ("resnet", False)],
)
def test_a_transformers_export_loads_without_nomac_and_computes_the_same(name, head, tmp_path):
    original = tiny.build(name)
    data = tiny.data_for(original)
    model = nomac.quantize(original, data, act_bits=16, include_head=head)
    nomac.export(model, "transformers", tmp_path)
    plain, report = type(original).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert tiny.error(plain, model, data[0]) < 0.02 * tiny.error(original, model, data[0])


def test_an_analog_transformers_export_has_the_devices_errors(tmp_path):
    original = tiny.build("bert")
    data = tiny.data_for(original)
    hardware = QUIET.changed(device={"kind": "pcm"}, dac={"enabled": False}, adc={"enabled": False})
    model = nomac.calibrate(original, data, hardware, method="absmax", precondition=True)
    nomac.export(model, "transformers", tmp_path)
    assert (
        tiny.error(type(original).from_pretrained(tmp_path), model, data[0])
        < 1e-4
        < tiny.error(original, model, data[0])
    )


@pytest.mark.skipif(not find_spec("pyosys"), reason="pyosys has no build for Python 3.15 yet")
def test_a_memory_export_passes_its_own_testbench(tmp_path):
    data = tiny.vectors()
    nomac.export(nomac.quantize(tiny.mlp(), data), "memory", tmp_path, layer="4", input=torch.randn(4, 64))
    assert json.loads((tmp_path / "layer.json").read_text())["rows"] == 10
    subprocess.run(
        ["iverilog", "-g2012", "-o", "test", *tmp_path.glob("*.v"), *tmp_path.glob("*.sv")],
        cwd=tmp_path,
        check=True,
    )
    assert "PASS" in subprocess.check_output(["vvp", "test"], cwd=tmp_path, text=True)


def test_a_refined_model_is_exported_with_its_outputs(tmp_path):
    original = tiny.build("llama", num_hidden_layers=1)
    data = tiny.data_for(original)
    model = nomac.quantize(original, data, act_bits=16, refine=True)
    nomac.export(model, "transformers", tmp_path)
    assert tiny.error(type(original).from_pretrained(tmp_path), model, data[0]) < 1e-3
