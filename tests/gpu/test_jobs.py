"""Every job on the GPU, against the same job on the CPU. The models are very small, as the interpreter is slow."""

import gc
import json

import pytest
import stand_in_gpu
import tiny
import torch
from torch import nn
from typer.testing import CliRunner

import nomac
from nomac.analog import SimulatedChip, load_hardware
from nomac.cli import app
from nomac.fit import gradients
from nomac.model import paging
from nomac.shift.kernels import gpu_search

SMALL = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4}
ADJUSTABLE = load_hardware("standard").changed(adc={"adjustable": True}, cells={"adjustable": True}, tile={"rows": 16})


@pytest.fixture(autouse=True)
def fewer_programs(gpu, monkeypatch):
    if gpu.type != "cuda":
        monkeypatch.setattr(gpu_search, "_ROWS", 256)


def assert_agree(verb, original, data, tolerance=0.1, **options):
    on_gpu, on_cpu = (verb(original, data, **options, **device) for device in ({}, {"device": "cpu"}))
    assert on_gpu.nomac.settings["device"] != "cpu"
    assert all(tensor.is_cpu for tensor in on_gpu.state_dict().values())
    found, wanted = (nomac.evaluate(model, data, original, seeds=1, device="cpu")["l2"] for model in (on_gpu, on_cpu))
    assert found == pytest.approx(wanted, rel=tolerance)
    return on_gpu


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "geo"},
        {"method": "ref"},
        {"hadamard": False},
        {"act_bits": 4, "act_scale": "static"},
        {"target_bits": 7},
        {"refine": True},
    ],
    ids=str,
)
def test_quantize(options):
    assert_agree(nomac.quantize, tiny.mlp(24, 32, 16), tiny.vectors(24, 3, size=12), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 4, "hardware": ADJUSTABLE},
        {"steps": 2, "precondition": True, "ages": ["1h", "1y"]},
        {"method": "greedy", "max_steps": 2},
        {"method": "greedy", "max_steps": 1, "chip": SimulatedChip()},
        {"method": "snr", "fit_adc": True},
        {"method": "ema"},
        {"method": "absmax", "inputs": "fitted"},
    ],
    ids=lambda options: "-".join(options),
)
def test_calibrate(options):
    assert_agree(nomac.calibrate, tiny.mlp(24, 32, 16), tiny.vectors(24, 3, size=12), **options)


@pytest.mark.parametrize("name", ["mixtral", "bert", "resnet", "attention"])
@pytest.mark.parametrize("verb", [nomac.quantize, nomac.calibrate])
def test_models_with_experts_padding_convolutions_and_torch_attention(name, verb):
    torch.manual_seed(0)
    tokens = {"input_ids": torch.randint(3, 32, (2, 5)), "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])}
    # A classifier gives only two numbers a row, so its error needs more rows to be steady.
    rows = {"input_ids": torch.randint(3, 32, (7, 5)), "attention_mask": torch.ones(7, 5).tril(2).long()}
    rows["labels"] = torch.arange(7) % 2
    original, batch = {
        "mixtral": lambda: (
            tiny.build(name, **SMALL, num_hidden_layers=1, num_local_experts=2, experts_implementation="eager"),
            tokens,
        ),
        "bert": lambda: (tiny.build(name, num_hidden_layers=1), rows),
        "resnet": lambda: (
            tiny.build(name, depths=[1, 1], hidden_sizes=[8, 16]),
            {"pixel_values": torch.randn(4, 3, 4, 4)},
        ),
        "attention": lambda: (nn.TransformerEncoderLayer(16, 2, 24).eval(), torch.randn(5, 2, 16)),
    }[name]()
    model = assert_agree(verb, original, [batch], 0.3, **{"steps": 1} if verb is nomac.calibrate else {})
    found, wanted = (nomac.evaluate(model, [batch], original, seeds=1, device=device) for device in ("auto", "cpu"))
    assert found["l2"] == pytest.approx(wanted["l2"], rel=0.1)
    assert found.keys() == wanted.keys()


@pytest.mark.parametrize(
    ("verb", "options"), [(nomac.quantize, {"method": "geo"}), (nomac.calibrate, {"steps": 1, "start": "ema"})]
)
def test_a_model_larger_than_the_gpu_streams_through_it(gpu, verb, options, monkeypatch):
    original, data = tiny.mlp(*[48] * 13), tiny.vectors(48, 2, size=2)
    monkeypatch.setattr(gradients, "_RECOMPUTE_FROM", 0)

    def run():
        counter = torch.cuda if gpu.type == "cuda" else stand_in_gpu.module
        counter.reset_peak_memory_stats()
        gc.disable()  # Memory must be freed when its last use ends, and not by a later collection.
        try:
            before, model = counter.memory_allocated(), verb(original, data, **options)
        finally:
            gc.enable()
        return model.state_dict(), counter.max_memory_allocated() - before

    wanted, whole = run()
    monkeypatch.setattr(paging, "free_bytes", lambda device: 30_000)
    found, streamed = run()
    assert all(found[key].equal(wanted[key]) for key in wanted)
    assert streamed < 0.7 * sum(parameter.nbytes for parameter in original.parameters()) < whole


def test_the_commands(gpu, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    source, text = tmp_path / "source", tmp_path / "text.txt"
    tiny.build("llama", **SMALL, num_hidden_layers=1, max_position_embeddings=6).save_pretrained(source)
    tiny.tokenizer().save_pretrained(source)
    text.write_text(" ".join(tiny.sentences(3)))
    for verb, flags in (("quantize", []), ("calibrate", ["--steps", 1])):
        run(verb, source, "-o", tmp_path / verb, "--samples", 2, "--seq-len", 5, "--device", gpu.type, *flags)
        found, wanted = (run("eval", tmp_path / verb, "--data", text, "--device", d) for d in (gpu.type, "cpu"))
        assert found["kl"] == pytest.approx(wanted["kl"], rel=0.1)
    assert run("report", tmp_path / "quantize", "-o", tmp_path / "report.html", "--samples", 1)["quality"]
    found, wanted = (run("generate", tmp_path / "quantize", "the film", "--device", d) for d in (gpu.type, "cpu"))
    assert found == wanted


def test_a_gpu_that_is_not_there_is_named(gpu):
    with pytest.raises(nomac.NomacError, match=f"no {gpu.type}:99"):
        nomac.quantize(tiny.mlp(), device=f"{gpu.type}:99")
