import copy
import json
import os
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import nomac
from nomac import checkpoint
from nomac.analog import load_hardware
from nomac.cli.convert import convert as run_command
from nomac.fit import gradients
from nomac.fit.journal import Journal
from nomac.fit.statistics import Moments
from nomac.model import paging
from nomac.runtime import mapped

JOBS = [
    (nomac.quantize, {}),
    (nomac.quantize, {"samples": 0}),
    (nomac.quantize, {"method": "ref", "act_scale": "static"}),
    (nomac.quantize, {"target_bits": 5.5, "act_bits": 4, "refine": True}),
    (nomac.calibrate, {"steps": 2, "precondition": True, "fit_adc": True}),
]


def saved(model, folder):
    nomac.save(model, folder)
    return tiny.contents(folder)


@pytest.mark.parametrize(("verb", "options"), JOBS, ids=lambda value: "-".join(value) if type(value) is dict else "")
def test_a_work_folder_and_resuming_from_it_change_no_byte(verb, options, folders, text, tmp_path, monkeypatch):
    def run(**more):
        return saved(verb(folders["llama"], text, **{"samples": 6} | options, **more), tmp_path / "out")

    wanted = run()
    assert run(work_dir=tmp_path / "work") == wanted
    blocks, written, write = sorted((tmp_path / "work").iterdir()), [], Journal._write
    blocks[-1].unlink()
    monkeypatch.setattr(Journal, "_write", lambda *args: (written.append(args[1]), write(*args)))
    assert run(work_dir=tmp_path / "work") == wanted
    assert written == blocks[-1:]


def test_finished_blocks_are_not_measured_again(tmp_path, monkeypatch):
    vectors = nomac.quantize(tiny.mlp(), tiny.vectors(), work_dir=tmp_path).nomac.layers["0"]["vectors"]
    monkeypatch.setattr(Moments, "__call__", None)
    assert nomac.quantize(tiny.mlp(), tiny.vectors(), work_dir=tmp_path).nomac.layers["0"]["vectors"] == vectors > 0


def test_another_jobs_blocks_are_neither_used_nor_lost(tmp_path):
    original, other = tiny.mlp(), tiny.mlp()
    other[2].weight.data[0, 0] += 1
    for count, (verb, model, data, options) in enumerate(
        [
            (nomac.quantize, original, tiny.vectors(), {}),
            (nomac.quantize, other, tiny.vectors(), {}),
            (nomac.quantize, original, tiny.vectors(seed=2), {}),
            (nomac.quantize, original, tiny.vectors(), {"bits": 2}),
            (nomac.calibrate, original, tiny.vectors(), {"method": "snr"}),
            (nomac.calibrate, original, tiny.vectors(), {"method": "snr", "hardware": "hermes"}),
        ],
        1,
    ):
        verb(model, data, work_dir=tmp_path, **options)
        assert len(list(tmp_path.iterdir())) == 3 * count


def test_a_damaged_block_and_a_bad_work_folder_are_named(tmp_path):
    nomac.quantize(tiny.mlp(), work_dir=tmp_path)
    (block,) = tmp_path.iterdir()
    block.write_bytes(block.read_bytes()[:-5])
    for folder in (tmp_path, block):
        with pytest.raises(nomac.NomacError, match=block.name):
            nomac.quantize(tiny.mlp(), work_dir=folder)


def test_a_killed_command_resumes_to_the_same_checkpoint_and_tidies_up(text, tmp_path):
    tiny.tokenizer().save_pretrained(source := tmp_path / "source")
    tiny.build("llama", num_hidden_layers=4).save_pretrained(source, max_shard_size="50KB")
    arguments = ["quantize", source, "--data", text, "-o", tmp_path / "out"]
    assert subprocess.run([sys.executable, "-c", tiny.dying_in_block(2), *arguments]).returncode == -9
    assert len(list((tmp_path / ".out.partial").glob("*.safetensors"))) == 2
    assert not (tmp_path / "out").exists()
    subprocess.run([sys.executable, "-m", "nomac", *arguments], check=True, capture_output=True)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out"}
    assert tiny.contents(tmp_path / "out") == saved(nomac.quantize(source, text), tmp_path / "unbroken")


def test_a_large_checkpoint_is_written_in_shards(convert, folders, text, tmp_path, monkeypatch):
    model, x = convert(folders["llama"], text), torch.tensor([[4, 5, 6]])
    monkeypatch.setattr(checkpoint, "_SHARD_BYTES", 10_000)
    nomac.save(model, tmp_path)
    shards = json.loads((tmp_path / "nomac.json").read_text())["tensors"]
    assert len(shards) > 2
    assert tiny.output(nomac.load(tmp_path), x).equal(tiny.output(model, x))
    (tmp_path / max(shards)).unlink()
    with pytest.raises(nomac.NomacError, match=max(shards)):
        nomac.load(tmp_path)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_preconditioned_model_from_mapped_weights_reloads_to_identical_outputs(name, tmp_path):
    data = tiny.data_for(tiny.build(name))
    model = nomac.calibrate(tiny.save(name, tmp_path / "source"), data, method="ema", precondition=True)
    nomac.save(model, tmp_path / "out")
    assert tiny.output(nomac.load(tmp_path / "out"), data[0]).equal(tiny.output(model, data[0]))


def test_a_result_outlives_its_work_folder_and_the_original(convert, tmp_path):
    original, x = tiny.mlp(), tiny.vectors()
    model = convert(original, x, work_dir=tmp_path / "work", exclude="4")
    before = tiny.output(copy.deepcopy(model), x[0])
    shutil.rmtree(tmp_path / "work")
    for parameter in original.parameters():
        parameter.data.zero_()
    mapped.trim(0)
    assert tiny.output(model, x[0]).equal(before)


@pytest.mark.skipif(sys.platform != "linux", reason="trimming is for Linux")
def test_trimming_frees_what_was_read_and_never_what_was_written(tmp_path):
    for name in ("read", "written"):
        save_file({"x": torch.ones(2**23)}, tmp_path / name)
    read, written = (load_file(tmp_path / name)["x"] for name in ("read", "written"))
    mapped.register([read, written])
    mapped.trim(0)
    written[5] = 7
    assert read.sum() == 2**23
    before = mapped._resident()
    mapped.trim(2**24)
    assert before - mapped._resident() > 0.9 * read.nbytes
    assert (read.sum(), written[5]) == (2**23, 7)


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        (nomac.calibrate, {"steps": 10, "hardware": load_hardware("standard").changed(cells={"adjustable": True})}),
        (nomac.quantize, {"target_bits": 4.8, "refine": True}),
    ],
)
@pytest.mark.parametrize("name", ["llama", "mixtral", "resnet"])
def test_recomputing_and_dropping_tiles_change_nothing(verb, options, name, monkeypatch):
    original = tiny.build(name)
    data, options = (
        tiny.data_for(original, 2),
        options | {"target_bits": 12} if name == "resnet" and "refine" in options else options,
    )
    wanted = verb(original, data, **options)
    monkeypatch.setattr(gradients, "_RECOMPUTE_FROM", 0)
    monkeypatch.setattr(paging, "_CPU_BUDGET", 0)
    found = verb(original, data, **options)
    assert found.nomac == wanted.nomac
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_with_recomputing_a_step_keeps_only_each_blocks_input(monkeypatch):
    original = tiny.build("llama", num_hidden_layers=6)
    model, x = nomac.calibrate(original, tiny.data_for(original, 1), method="ema"), torch.ones(4, 24, dtype=torch.long)
    model.model.layers[0].self_attn.q_proj.input_range.requires_grad_()

    def kept_bytes():
        sizes, pager = [], paging.Pager(torch.device("cpu"))
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t)
        with gradients.recomputing(model, pager), hooks:
            model(x, use_cache=False)
        return sum(sizes)

    plain = kept_bytes()
    monkeypatch.setattr(gradients, "_RECOMPUTE_FROM", 0)
    assert kept_bytes() < plain / 8


@pytest.mark.parametrize("damage", [(b'"figures":"{\\"0\\": {\\"bits\\": 3', b"4"), (None, bytes(64))])
def test_a_block_that_is_damaged_within_is_refused(damage, tmp_path):
    nomac.quantize(tiny.mlp(), work_dir=tmp_path)
    (block,) = tmp_path.iterdir()
    data, (after, junk) = block.read_bytes(), damage
    end = data.index(after) + len(after) if after else len(data) - 1000
    block.write_bytes(data[: end - len(junk)] + junk + data[end:])
    with pytest.raises(nomac.NomacError, match=f"{block.name} is damaged"):
        nomac.quantize(tiny.mlp(), work_dir=tmp_path)


def test_models_that_differ_in_an_attribute_or_a_hook_share_no_block(tmp_path):
    def model(slope=0.1, factor=1.0, shift=0.0):
        model, offsets = tiny.mlp(48, 16, 4), torch.full((16,), shift)
        model[1] = torch.nn.LeakyReLU(slope)
        model[1].register_forward_hook(lambda module, args, y: y * factor + offsets)
        return model

    data, counts = tiny.vectors(batches=1), []
    for options in ({}, {}, {"slope": 5.0}, {"factor": 9.0}, {"shift": 9.0}):
        found = nomac.calibrate(model(**options), data, method="absmax", work_dir=tmp_path)
        assert found[2].input_range == nomac.calibrate(model(**options), data, method="absmax")[2].input_range
        counts.append(len(list(tmp_path.iterdir())))
    assert counts == [2, 2, 4, 6, 8]


def test_a_source_that_is_overwritten_before_the_save_is_noticed(text, tmp_path, monkeypatch):
    source, write = tiny.save("llama", tmp_path / "source"), Journal._write

    def overwrite():
        with (source / "model.safetensors").open("r+b") as file:
            file.seek(-4096, os.SEEK_END)
            file.write(bytes(4096))

    model = nomac.quantize(source, text, samples=2, work_dir=tmp_path / "work")
    overwrite()
    with pytest.raises(nomac.NomacError, match="was overwritten"):
        nomac.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()

    monkeypatch.setattr(Journal, "_write", lambda *args: (write(*args), overwrite()))
    with pytest.raises(nomac.NomacError, match="was overwritten"):
        nomac.quantize(source, text, samples=2, work_dir=tmp_path / "other")
    assert len(list((tmp_path / "other").iterdir())) == 1


def test_a_command_deletes_only_its_own_blocks(folders, tmp_path, capsys):
    nomac.quantize(folders["llama"], samples=0, bits=4, work_dir=tmp_path / ".out.partial")
    before = tiny.contents(tmp_path / ".out.partial")
    run_command("quantize", tmp_path / "out", False, folders["llama"], samples=0, work_dir=None)
    assert tiny.contents(tmp_path / ".out.partial") == before
    assert "another job's blocks" in capsys.readouterr().err
