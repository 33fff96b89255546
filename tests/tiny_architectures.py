"""Any architecture of transformers built tiny, with a batch for it, and the checks that each must pass.

`tests/models/test_architectures.py` runs a dozen, and `benchmarks/architectures.py` all that can be built.
"""

import copy
import inspect
import re
from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto

import nomac
from nomac.model.blocks import find_blocks
from nomac.model.matrix import converted_layers, weight_count
from nomac.runtime.trees import tensors_in

# A model type is built with the first of these heads that it has.
HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION", "CTC", "AUDIO_CLASSIFICATION",
)  # fmt: skip
MOST_PARAMETERS = 12_000_000
VOCABULARY, TOKENS, SAMPLES = 128, 16, 2

# The most that a setting may be, by a pattern of its name. The first pattern that fits counts.
SIZES = {
    r".*vocab_size.*|codebook_size": VOCABULARY,
    r"(.*_)?(key_value|kv)_heads|.*attention_heads|(.*_)?(n|num)_heads?|nhead": 2,
    r".*(head_dim|d_head|d_kv|head_size|kv_channels|attention_dim)": 32,
    r".*(experts_per_tok|top_k_experts|moe_top_?k|moe_k|selected_experts|top_k)": 2,
    r"(n_group|topk_group|.*n_groups|.*shared_experts)": 1,
    r".*experts": 4,
    r".*(intermediate|ffn|feedforward|feed_forward|mlp|ff).*(size|dim|size_mlp)|d_ff|dff|d_inner|n_inner": 96,
    r".*(lora_rank|state_size|d_state|chunk_size|num_queries|index_topk)": 16,
    r".*(hidden_size|hidden_dim|d_model|n_embd|embed.*(dim|size)|emb_dim|projection_dim|width)|dim|d_embed": 64,
    r"num_filters": 8,
    r"(.*_)?(layers|n_layer|num_blocks)|depth": 2,
    r"image_size": 64,
    r"max_position_embeddings|n_positions": 512,
}


# Settings that some configurations leave empty, and what to fill in.
BLANKS = {
    "vocab_size": VOCABULARY,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "pad_token_id": 0,
    "vocabulary_map": {"<image>": 3},
}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}
# What the patterns get wrong, by model type.
CHANGES = {
    "dbrx": {"attn_config": {"rope_theta": 10_000, "clip_qkv": 8, "kv_n_heads": 2}},
    "codegen": {"rotary_dim": 8, "n_head": 4},
    "gptj": {"rotary_dim": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "bamba": {"mamba_n_heads": 4, "attn_layer_indices": [1]},
    "mamba2": {"num_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.5, "hidden_dim": 320},
}


def model_types():
    names = dict(modeling_auto.MODEL_MAPPING_NAMES)
    for head in reversed(HEADS):
        names |= getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return {kind: name if isinstance(name, str) else name[0] for kind, name in sorted(names.items())}


def shrunk(settings, keep):
    """A configuration's dictionary with each size made small, except those whose names match `keep`."""
    small = {}
    for key, value in settings.items():
        limit = next((limit for pattern, limit in SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if key == "per_layer_config" and value and not re.fullmatch(keep, "num_hidden_layers"):
            value = {1: shrunk(next(iter(value.values())), keep)}
        elif isinstance(value, dict) and value.get("model_type") == "timm_backbone":
            value = RESNET | {"out_indices": list(value.get("out_indices") or [4])}
        elif isinstance(value, dict):
            value = shrunk(value, keep)
        elif re.fullmatch(keep, str(key)):
            pass
        elif value is None and key in BLANKS:
            value = BLANKS[key]
        elif type(value) is int and limit:
            value = min(value, limit)
        elif re.search(r"token_(id|index)$", str(key)) and value is not None:
            value = [small_token(each) for each in value] if isinstance(value, list) else small_token(value)
        elif key in ("num_heads", "num_attention_heads") and isinstance(value, list | tuple):
            value = [2] * len(value)
        elif key == "depths" and value:
            value = [min(depth, 2) if isinstance(depth, int) else depth for depth in value]
        elif key in ("hidden_sizes", "neck_hidden_sizes", "conv_dim", "tdnn_dim") and value and min(value) % 4 == 0:
            value = [max(8, size // 32 * 4) for size in value]
        elif key in ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index") and value:
            value = 1
        elif key == "mrope_section":
            value = [6, 5, 5]
        small[key] = value

    # A list with an entry for each layer keeps its kinds of layer, as far as it can.
    layers = settings.get("num_hidden_layers")
    if isinstance(layers, int) and layers != small["num_hidden_layers"]:
        for key, value in small.items():
            if isinstance(value, list) and len(value) == layers:
                small[key] = [value[0], next((entry for entry in value if entry != value[0]), value[1])]
    return small


def small_token(token):
    return token if not isinstance(token, int) or token < VOCABULARY else 3 + token % 29


def inputs_for(model):
    """Batches that the model might take, the fullest first."""
    accepted = inspect.signature(model.forward).parameters
    config = model.config

    def setting(*names, default):
        parts = [config, *(getattr(config, key, None) for key in config.sub_configs)]
        found = (getattr(part, name, None) for name in names for part in parts)
        return next((value for value in found if value), default)

    size = setting("image_size", default=64)
    size = (size, size) if isinstance(size, int) else tuple(size.values() if isinstance(size, dict) else size)[-2:]
    image = torch.randn(SAMPLES, setting("num_channels", default=3), *size)
    mels = setting("num_mel_bins", "feature_size", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    tokens = torch.randint(40, min(VOCABULARY, setting("vocab_size", default=VOCABULARY) + 40), (SAMPLES, TOKENS))
    tokens %= setting("vocab_size", default=VOCABULARY)
    text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    frames = 2 * setting("max_source_positions", default=32)
    choices = [
        text | {"pixel_values": image},
        {"pixel_values": image},
        {"pixel_values": image[:, None].repeat(1, setting("num_frames", default=2), 1, 1, 1)},
        {"input_values": torch.randn(SAMPLES, 4000)},
        {"input_values": torch.randn(SAMPLES, 1, 4000)},
        {"input_values": torch.randn(SAMPLES, setting("max_length", default=64), mels)},
        {"input_features": torch.randn(SAMPLES, mels, frames)},
        {"input_features": torch.randn(SAMPLES, 64, mels)},
        {"input_features": torch.randn(SAMPLES, 64, mels), "attention_mask": torch.ones(SAMPLES, 64, dtype=torch.long)},
        text,
    ]
    if model.main_input_name == "input_ids":
        choices = [choices[0], text, *choices[1:]]
    target = {"decoder_input_ids": tokens[:, :6]} if "decoder_input_ids" in accepted else {}
    return [choice | target for choice in choices if all(key in accepted for key in choice.keys() - {"attention_mask"})]


def build(model_type):
    """A tiny model of that type in eval mode, and a batch that it runs on. Raises if no attempt works."""
    kind = getattr(transformers, model_types()[model_type])
    defaults = kind.config_class().to_dict()
    error = None
    for keep in (
        "",
        "image_size",
        ".*layers|depth|depths",
        ".*(head_dim|image_size)",
        ".*(hidden_sizes|heads|image_size)",
    ):
        try:
            config = kind.config_class.from_dict(shrunk(defaults, keep) | CHANGES.get(model_type, {}))
            if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
                config.decoder_start_token_id = 0
            with torch.device("meta"):
                size = sum(parameter.numel() for parameter in kind(copy.deepcopy(config)).parameters())
            if size > MOST_PARAMETERS:
                raise ValueError(f"it still has {size} parameters")
            torch.manual_seed(0)
            model = kind(config).eval()
            for batch in inputs_for(model):
                try:
                    awake = awakened(copy.deepcopy(model), batch)
                    first = outputs(copy.deepcopy(awake), batch)[0]
                    if first.isfinite().all() and first.std() > 1e-12:
                        return awake, batch
                except Exception as caught:
                    error = error or caught
            raise error or ValueError("it takes no text, image or sound alone")
        except Exception as caught:
            error = error or caught
    raise error


@torch.no_grad()
def awakened(model, batch):
    """New weights are often zero, or shrink the signal to nothing, and would hide any error of the layers before."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and "bias" not in name and parameter.numel() and parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.1)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.reset_parameters()
        norm.train().momentum = 1
    if norms:
        outputs(model, batch)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.running_var += norm.running_var.mean()  # Two samples give some channels next to no variance.
        norm.eval().momentum = momentum
    return model


@torch.no_grad()
def outputs(model, batch):
    torch.manual_seed(0)
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    return [tensor for tensor in tensors_in(model(**batch, **options)) if tensor.is_floating_point()]


def generated(model, batch):
    """The logits of a few steps of decoding."""
    prompt = {key: value[:1].clone() for key, value in batch.items() if not key.startswith("decoder_")}
    torch.manual_seed(0)
    output = model.generate(
        **prompt, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return [tensor.float() for tensor in tensors_in(getattr(output, "logits", None) or output)]


def distance(found, wanted):
    """The largest relative error among a model's outputs."""
    assert [tensor.shape for tensor in found] == [tensor.shape for tensor in wanted]
    errors = [0.0]
    for own, exact in zip(found, wanted, strict=True):
        real = exact.abs() < 1e30
        errors.append(((own[real] - exact[real]).double().norm() / (exact[real].double().norm() + 1e-300)).item())
    return torch.tensor(errors).max().item()


def converted_share(model):
    """Of the matrices in the model's blocks, tables apart, the share of the weights that is converted."""
    blocks = torch.nn.ModuleList(map(model.get_submodule, find_blocks(model))) or model.base_model
    tables = {module.weight for module in blocks.modules() if isinstance(module, torch.nn.Embedding)}
    left = sum(p.numel() for p in blocks.parameters() if p.squeeze().ndim > 1 and p not in tables)
    converted = weight_count(converted_layers(blocks).values())
    return converted / max(1, converted + left)


def check(original, batch, folder):
    """Raises AssertionError where a result is wrong. Returns the share converted, and what else was done."""
    before, done = copy.deepcopy(original), []
    wanted = outputs(copy.deepcopy(original), batch)
    analog = nomac.calibrate(original, [batch], "ideal", method="absmax")
    shift = nomac.quantize(original, [batch])
    torch.testing.assert_close(original.state_dict(), before.state_dict(), rtol=0, atol=0, equal_nan=True)

    try:
        nomac.export(analog, "transformers", folder / "exported")
    except nomac.NomacError as error:
        done.append(f"export refused: {error}")
    else:
        exported = type(original).from_pretrained(folder / "exported")
        assert distance(outputs(exported, batch), wanted) < 1e-3, "the export differs"
        done.append("exports")

    results = {}
    for name, converted in (("analog", analog), ("shift", shift)):
        nomac.save(converted, folder / name)
        results[name] = outputs(converted, batch)
        assert distance(outputs(nomac.load(folder / name), batch), results[name]) == 0, f"{name} reloads wrong"
    assert distance(results["analog"], wanted) < 1e-3, "it differs from the original on ideal hardware"
    assert not all(map(torch.equal, results["shift"], wanted, strict=False)), "its converted layers have no effect"

    wanted_steps = None
    if original.can_generate():
        with suppress(Exception):  # Some tiny models cannot generate even in float.
            wanted_steps = generated(copy.deepcopy(original), batch)
    if wanted_steps is not None:
        assert distance(generated(analog, batch), wanted_steps) < 1e-3, "it generates other logits"
        assert generated(shift, batch)
        done.append("generates")
    return converted_share(analog), done
