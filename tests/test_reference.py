"""A converted model is only ever measured against the float model that it came from."""

import copy
import json

import pytest
import tiny
import torch
import transformers

import nomac
from nomac.checkpoint import check_reference, load_with_original


def convert(model, folder):
    nomac.save(nomac.quantize(model, samples=0), folder)
    return folder


def trained(model):
    model = copy.deepcopy(model)
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[3, 5] += 0.01
    return model


def test_a_source_trained_in_memory_or_saved_again_is_refused_until_the_right_one_is_named(tmp_path):
    source = tiny.save("llama", tmp_path / "source")
    later = trained(transformers.LlamaForCausalLM.from_pretrained(source))
    first, second = convert(source, tmp_path / "first"), convert(later, tmp_path / "second")
    load_with_original(first)
    with pytest.raises(nomac.NomacError, match=r"weights differ.*--reference"):
        load_with_original(second)
    later.save_pretrained(source)
    load_with_original(second)
    with pytest.raises(nomac.NomacError, match=r"weights differ.*--reference"):
        load_with_original(first)
    load_with_original(first, str(tiny.save("llama", tmp_path / "moved")))


def test_a_source_from_a_subfolder_is_not_taken_for_its_parent(tmp_path):
    source = tiny.save("llama", tmp_path / "source")
    trained(tiny.build("llama")).save_pretrained(source / "later")
    folder = convert(transformers.LlamaForCausalLM.from_pretrained(source, subfolder="later"), tmp_path / "out")
    with pytest.raises(nomac.NomacError, match="subfolder"):
        load_with_original(folder)
    load_with_original(folder, str(source / "later"))


def test_the_reference_has_the_config_that_was_converted(folders, tmp_path):
    original = transformers.LlamaForCausalLM.from_pretrained(folders["llama"], hidden_act="relu")
    model, reference = load_with_original(convert(original, tmp_path))
    assert tiny.error(reference, original, tiny.data_for(original)[0]) < 1e-6
    with pytest.raises(nomac.NomacError, match="another hidden_act"):
        check_reference(model, tiny.build("llama"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_casts_do_not_make_another_model(dtype):
    original = tiny.mlp()
    original[2].to(dtype)
    model = nomac.quantize(original)
    check_reference(model, original)
    check_reference(model, tiny.mlp().double())
    with pytest.raises(nomac.NomacError, match="weights differ"):
        check_reference(model, tiny.mlp().bfloat16())


def test_experts_are_hashed_as_the_caller_holds_them():
    check_reference(nomac.quantize(tiny.build("mixtral"), samples=0), tiny.build("mixtral"))


def test_a_checkpoint_with_no_digest_still_finds_its_source(folders, tmp_path):
    manifest = convert(folders["llama"], tmp_path) / "nomac.json"
    fields = json.loads(manifest.read_text())
    del fields["record"]["origin"]
    manifest.write_text(json.dumps(fields))
    assert load_with_original(tmp_path)[1].name_or_path == str(folders["llama"])
