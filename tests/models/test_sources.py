"""Loading a float model by name, and keeping the files that lie beside its weights. The hub is only ever a mock."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.utils import hub, import_utils

import nomac
from nomac.checkpoint import load_with_original
from nomac.model.pretrained import load_pretrained, model_class, require_processor


@pytest.fixture
def source(folders, tmp_path):
    return shutil.copytree(folders["llama"], tmp_path / "source")


def store(folder, *names):
    file = folder / "model.safetensors"
    save_file({key: t.clone() for key, t in load_file(file).items()} | {name: torch.ones(1) for name in names}, file)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.2.input_layernorm.weight",
        "lm_head.weight_scale_inv",
    ],
)
def test_a_layers_tensor_never_goes_unread(name, source):
    store(source, name)
    with pytest.raises(nomac.NomacError, match=f"stores {name}"):
        load_pretrained(source)


def test_another_tasks_head_and_old_constants_may_go_unread(tmp_path):
    config = tiny.build("bert").config
    transformers.BertForPreTraining(config).save_pretrained(tmp_path)
    store(tmp_path, "bert.embeddings.position_ids", "bert.encoder.layer.0.attention.masked_bias")
    for kind in (transformers.BertForMaskedLM, transformers.BertModel):
        assert type(load_pretrained(tmp_path, kind)) is kind


@pytest.mark.parametrize(("file", "cause"), [("hf_quant_config.json", "quantized"), ("adapter_config.json", "adapter")])
def test_weights_that_another_file_qualifies_are_refused(file, cause, source):
    (source / file).write_text("{}")
    with pytest.raises(nomac.NomacError, match=cause):
        load_pretrained(source)


def test_a_repository_with_only_pickled_weights_is_not_sent_for_conversion(source, monkeypatch):
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    requests = []

    def cached_files(path_or_repo_id, filenames, **options):
        return [str(source / name) for name in filenames if (source / name).exists()] or None

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(hub, "cached_files", cached_files)
    for name in ("utils.hub", "modeling_utils", "configuration_utils", "models.auto.configuration_auto"):
        monkeypatch.setattr(f"transformers.{name}.resolve_revision", lambda *args, **options: "main", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *args, **options: requests.append(args))
    with pytest.raises(nomac.NomacError, match=r"no weights in safetensors.*pytorch_model\.bin"):
        load_pretrained("someone/model")
    assert not requests


@pytest.mark.parametrize(("family", "name"), [("gpt_neo", "GPTNeoForCausalLM"), ("bark", "BarkModel")])
def test_importing_a_class_asks_for_no_kernel(family, name, monkeypatch):
    requests, environment = [], dict(os.environ)
    monkeypatch.setattr(import_utils, "is_flash_attn_kernel_fallback_available", lambda **args: requests.append(args))
    monkeypatch.delitem(sys.modules, f"transformers.models.{family}.modeling_{family}", raising=False)
    monkeypatch.delitem(vars(sys.modules["transformers"]), name, raising=False)
    assert model_class(name).__name__ == name
    assert not requests
    assert os.environ.get("USE_HUB_KERNELS") == environment.get("USE_HUB_KERNELS")


def test_what_is_no_model_is_named_in_one_line(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.pt").write_bytes(b"PK")
    Path("timm").mkdir()
    Path("timm/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    for name, cause in (
        ("model.pt", "is a file.*in Python"),
        ("absent.pt", "no model folder"),
        ("source/model.safetensors", "Name its folder"),
        ("timm", "requires the timm library.*Install it"),
        (".", "no config.json"),
    ):
        with pytest.raises(nomac.NomacError, match=f"^.*{cause}.*$"):
            load_pretrained(name)


def test_a_truncated_tokenizer_is_named_and_does_not_stop_saving(source, tmp_path):
    file = source / "tokenizer.json"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(nomac.NomacError, match=r"tokenizer\.json in .* is damaged or truncated"):
        require_processor(load_pretrained(source))
    nomac.save(nomac.quantize(source, samples=0), tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == file.read_bytes()


def test_the_tokenizer_is_kept_from_another_working_folder(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nomac.quantize("source", samples=0)
    monkeypatch.chdir(source)
    nomac.save(model, tmp_path / "first")
    shutil.rmtree(source)
    monkeypatch.chdir(tmp_path)
    nomac.save(nomac.load("first", tiny.build("llama")), "second")
    assert require_processor(nomac.load("second"))("the film")["input_ids"] == [4, 6]
    with pytest.warns(UserWarning, match="no tokenizer or processor is saved"):
        nomac.save(model, "third")


def test_a_source_with_no_tokenizer_saves(tmp_path):
    config = transformers.CTRLConfig(vocab_size=32, n_embd=32, dff=48, n_layer=1, n_head=2)
    transformers.CTRLLMHeadModel(config).save_pretrained(tmp_path / "source")
    nomac.save(nomac.quantize(tmp_path / "source", samples=0), tmp_path / "out")
    with pytest.raises(nomac.NomacError, match="has no tokenizer"):
        require_processor(nomac.load(tmp_path / "out"))


def test_a_processor_is_kept_and_the_home_folder_is_not_spelled(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source, sizes = tmp_path / "source", {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(text_config=tiny.build("llama").config, vision_config=vision)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(source)
    transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), tiny.tokenizer()).save_pretrained(source)
    original = load_pretrained(source)
    original.config.text_config.name_or_path = source
    model = nomac.quantize(original, samples=0)
    nomac.save(model, tmp_path / "saved")
    nomac.export(nomac.load(tmp_path / "saved"), "transformers", tmp_path / "export")
    for folder in (tmp_path / "saved", tmp_path / "export"):
        assert type(transformers.AutoProcessor.from_pretrained(folder)) is transformers.LlavaProcessor
        assert not [name for name, data in tiny.contents(folder).items() if bytes(tmp_path) in data]
    assert load_with_original(tmp_path / "saved")[1].name_or_path == str(source)
