"""What is saved or exported computes what was converted, or else is refused."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import nomac

TOKENS = torch.arange(3, 27).view(2, 12)


def llama(**changes):
    return tiny.build("llama", num_hidden_layers=1, **changes)


def exact(model, data=(TOKENS,), **options):
    return nomac.calibrate(model, data, "ideal", method="absmax", **options)


class LowRank(nn.Module):
    def __init__(self, base, between=None):
        super().__init__()
        self.base, self.between = base, between or nn.Dropout(0.5)
        self.down, self.up = nn.Linear(base.in_features, 4, False), nn.Linear(4, base.out_features, False)

    def forward(self, x):
        return self.base(x) + self.up(self.between(self.down(x)))


def patch_forward(block):
    block.mlp.forward = torch.tanh


# Each changes a model's first block. The flags say whether it exports, and whether it loads with no `model=`.
CHANGES = {
    "adapter": (lambda block: setattr(block.mlp, "up_proj", LowRank(block.mlp.up_proj)), True, False),
    "bent adapter": (lambda block: setattr(block.mlp, "up_proj", LowRank(block.mlp.up_proj, nn.Tanh())), False, False),
    "hook": (lambda block: block.register_forward_hook(lambda module, args, y: y + 1), False, False),
    "pre-hook": (lambda block: block.mlp.register_forward_pre_hook(lambda module, args: -args[0]), False, False),
    "forward": (patch_forward, False, False),
    "activation": (lambda block: setattr(block.mlp, "act_fn", nn.Tanh()), False, False),
    "attribute": (lambda block: setattr(block.self_attn, "scaling", 2.0), False, True),
    "config after building": (lambda block: setattr(block.mlp.config, "rms_norm_eps", 0.5), False, True),
    "added bias": (lambda block: setattr(block.mlp.up_proj, "bias", nn.Parameter(torch.ones(72))), False, None),
    "normalised norm": (lambda block: parametrizations.weight_norm(block.input_layernorm), True, False),
    "pad token": (lambda block: setattr(block.mlp.config, "pad_token_id", 2), True, True),
    "note": (lambda block: setattr(block, "note", object()), True, True),
}


def changed(name):
    model = llama()
    CHANGES[name][0](model.model.layers[0])
    return model.eval()


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_is_exported_and_loaded_right_or_refused(name, tmp_path):
    model, (_, exports, loads_alone) = exact(changed(name)), CHANGES[name]
    if exports:
        nomac.export(model, "transformers", tmp_path / "export")
        assert tiny.error(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "export"), model, TOKENS) < 1e-4
    else:
        with pytest.raises(nomac.NomacError, match=r"compute something else, as .*'model"):
            nomac.export(model, "transformers", tmp_path / "export")
        assert not list(tmp_path.iterdir())

    nomac.save(model, tmp_path / "saved")
    if not loads_alone:
        with pytest.raises(nomac.NomacError, match=r"changed in Python.*model="):
            nomac.load(tmp_path / "saved")
    again = nomac.load(tmp_path / "saved", None if loads_alone else changed(name))
    assert tiny.output(again, TOKENS).equal(tiny.output(model, TOKENS))


def test_a_hook_on_a_layer_is_merged_only_if_it_is_linear(tmp_path):
    model = exact(llama())
    layer = model.model.layers[0].mlp.down_proj
    layer.register_forward_hook(lambda module, args, y: 3 * y)
    prune.l1_unstructured(model.model.embed_tokens, "weight", 0.5)
    nomac.export(model, "transformers", tmp_path / "linear")
    assert tiny.error(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "linear"), model, TOKENS) < 1e-4
    for hook in (lambda module, args, y: y.clamp(-50, 50), lambda module, args, y: -y if y.shape[1] == 1 else y):
        with layer.register_forward_hook(hook), pytest.raises(nomac.NomacError, match="has a hook"):
            nomac.export(model, "transformers", tmp_path / "other")


@pytest.mark.parametrize("name", ["t5", "llama"])
@pytest.mark.parametrize("head", [False, True])
def test_a_head_that_differs_from_the_embedding_that_it_is_said_to_share_is_exported(name, head, tmp_path):
    original = tiny.build(name)
    original.lm_head.weight = nn.Parameter(torch.randn_like(original.lm_head.weight))
    data = tiny.data_for(original, 1)
    model = exact(original, data, include_head=head)
    nomac.export(model, "transformers", tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    assert tiny.error(type(original).from_pretrained(tmp_path), model, data[0]) < 1e-4


def test_a_weight_that_the_class_itself_normalises_is_exported(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embedding_groups": 2}
    original = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, num_conv_pos_embeddings=4)).eval()
    sound = torch.randn(2, 200)
    model = nomac.quantize(original, [sound], act_bits=16)
    assert "encoder.pos_conv_embed.conv" in model.nomac.layers
    nomac.export(model, "transformers", tmp_path)
    assert tiny.error(type(original).from_pretrained(tmp_path), model, sound) < 1e-3


def test_a_changed_table_is_saved_and_not_exported(tmp_path):
    original = llama()
    original.model.rotary_emb.inv_freq /= 4
    model = exact(original)
    with pytest.raises(nomac.NomacError, match="inv_freq was changed"):
        nomac.export(model, "transformers", tmp_path)
    nomac.save(model, tmp_path)
    assert tiny.output(nomac.load(tmp_path), TOKENS).equal(tiny.output(model, TOKENS))


def test_what_users_ordinarily_do_to_a_model_stops_neither_loading_nor_export(tmp_path):
    original = llama()
    original.resize_token_embeddings(40, mean_resizing=False)
    original.activation_checkpointing_enable()
    original.generation_config.temperature = 0.5
    original(TOKENS, output_hidden_states=True)
    model = exact(original.bfloat16())
    model.generate(TOKENS, max_new_tokens=2)
    nomac.compile_decoding(model)
    nomac.save(model, tmp_path / "saved")
    nomac.export(nomac.load(tmp_path / "saved").float(), "transformers", tmp_path / "loaded")
    nomac.export(model, "transformers", tmp_path / "export")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "export").temperature == 0.5


def test_eager_attention_is_kept(tmp_path):
    model = exact(tiny.build("gemma", attn_implementation="eager", attn_logit_softcapping=0.01))
    nomac.save(model, tmp_path / "saved")
    nomac.export(model, "transformers", tmp_path / "export")
    assert tiny.output(nomac.load(tmp_path / "saved"), TOKENS).equal(tiny.output(model, TOKENS))
    assert tiny.error(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export"), model, TOKENS) < 1e-4


class TwoTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(32, 32).bfloat16(), nn.Linear(32, 32)

    def forward(self, x):
        return self.narrow(x.to(self.narrow.weight.dtype)) + self.wide(x.to(self.wide.weight.dtype))


def test_layers_of_two_types_reload_as_they_were(convert, tmp_path):
    x = torch.randn(64, 32)
    model = convert(TwoTypes(), [x])
    nomac.save(model, tmp_path)
    torch.testing.assert_close(nomac.load(tmp_path, TwoTypes())(x), model(x), rtol=0, atol=0)


def test_a_state_dict_fits_only_layers_of_its_layout():
    model, x = nomac.quantize(tiny.mlp(), bits=4), tiny.vectors()[0]
    for options in ({"lattice": "pot"}, {"hadamard": False}):
        with pytest.raises(nomac.NomacError, match=next(iter(options))):
            nomac.quantize(tiny.mlp(), bits=4, **options).load_state_dict(model.state_dict())
    other = nomac.quantize(tiny.mlp(), bits=4, seed=1)
    other.load_state_dict(model.state_dict())
    assert other(x).equal(model(x))


@pytest.mark.parametrize("released", [False, True])
def test_a_manifest_with_hadamard_flipped_is_refused(released, tmp_path):
    if released:
        shutil.copytree(Path(__file__).parent / "released/format-1/joint", tmp_path, dirs_exist_ok=True)
    else:
        nomac.save(nomac.quantize(tiny.mlp(40, 12, 6), tiny.vectors(40)), tmp_path)
    manifest = tmp_path / "nomac.json"
    manifest.write_text(manifest.read_text().replace('"hadamard": true', '"hadamard": false'))
    with pytest.raises(nomac.NomacError, match="hadamard"):
        nomac.load(tmp_path, tiny.mlp(40, 12, 6))
