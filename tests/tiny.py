"""Tiny seeded models and data."""

from itertools import pairwise

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from nomac.analog import load_hardware
from nomac.fit.metrics import main_output
from nomac.shift.format import PackedMatrix, Pairs, pack

WORDS = ["the", "a", "film", "is", "was", "good", "bad", "very", "not", "and", "café", "电影", ".", ","]
VOCABULARY = 32
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_CLASSES = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "initializer_range": 0.2}
_BUILDS = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "qwen": ("Qwen2ForCausalLM", _DECODER),
    "gemma": ("Gemma2ForCausalLM", _DECODER),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "mamba": ("MambaForCausalLM", {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": VOCABULARY, "n_embd": 40, "n_layer": 2, "n_head": 2, "n_positions": 64}),
    "bert": (
        "BertForSequenceClassification",
        _ENCODER | _CLASSES | {"vocab_size": VOCABULARY, "max_position_embeddings": 64},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "vocab_size": VOCABULARY,
            "d_model": 32,
            "d_ff": 48,
            "d_kv": 8,
            "num_heads": 2,
            "num_layers": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "vit": ("ViTForImageClassification", _ENCODER | _CLASSES | {"image_size": 16, "patch_size": 8}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1], "id2label": _CLASSES["id2label"]},
    ),
}
ARCHITECTURES = list(_BUILDS)
# Converters and nothing else.
QUIET = load_hardware("standard").changed(
    noise={"output": 0, "read": 0},
    device={"kind": "ideal"},
    wires={"model": "none"},
    cells={"drift_compensation": False},
)


def build(name, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, _BUILDS[name][0])
    return kind(kind.config_class(**_BUILDS[name][1] | changes)).eval()


def data_for(model, batches=4, seed=1):
    generator = torch.Generator().manual_seed(seed)
    if model.main_input_name == "pixel_values":
        return [{"pixel_values": torch.randn(8, 3, 16, 16, generator=generator)} for _ in range(batches)]
    texts = [torch.randint(3, VOCABULARY, (4, 24), generator=generator) for _ in range(batches)]
    if model.config.is_encoder_decoder:
        return [{"input_ids": text, "decoder_input_ids": text[:, :10]} for text in texts]
    return [{"input_ids": text} for text in texts]


def tokenizer():
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", unk_token="<unk>")


def save(name, folder):
    model = build(name)
    model.save_pretrained(folder)
    if model.main_input_name == "pixel_values":
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        tokenizer().save_pretrained(folder)
    return folder


def sentences(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(len(WORDS), (count, 9), generator=generator).tolist()
    return [" ".join(WORDS[word] for word in row[: 3 + index % 7]) for index, row in enumerate(rows)]


def mlp(*widths):
    torch.manual_seed(0)
    widths = widths or (48, 64, 64, 10)
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.GELU())]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    return nn.Sequential(*layers[:-1]).eval()


def vectors(width=48, batches=8, seed=1, size=64):
    """Correlated inputs with a mean, heavy tails and one loud channel, as real layers get."""
    fixed, generator = torch.Generator().manual_seed(7), torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=fixed) * torch.logspace(0, -1.5, width)[:, None]
    mixing[:, 0] *= 12
    x = torch.randn(batches, size, width, generator=generator) @ mixing
    return list(x * torch.randn(batches, size, 1, generator=generator).mul(0.4).exp() + 1)


def random_pairs(rng, format, rows, blocks):
    codes = rng.integers(len(format.levels), size=(2, rows, blocks, 16), dtype=np.uint8)
    two = format.bases == 2
    strides = rng.integers(16 if two else 1, size=(rows, blocks), dtype=np.uint8)
    return Pairs(*codes, (rng.random((rows, blocks, 16)) < 0.5) & two, strides)


def random_matrix(rng, format, rows, blocks, grouped):
    scales = np.array([[[2, 1]]])
    if grouped:
        scales = rng.integers(-format.scale_limit, format.scale_limit + 1, (rows, -(-blocks // 4), 2))
    scales[..., format.bases :] = 0
    packed = pack(random_pairs(rng, format, rows, blocks), format)
    return PackedMatrix(format, 32 * blocks, packed, scales.astype(np.int8), np.ones(rows, np.float32))


@torch.no_grad()
def output(model, batch):
    return main_output(model(**batch) if isinstance(batch, dict) else model(batch))


def error(model, original, batch):
    """The relative distance between two models' outputs."""
    wanted = output(original, batch).float()
    return ((output(model, batch).float() - wanted).norm() / wanted.norm()).item()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def dying_in_block(index, rank=0):
    """A program that is the `nomac` command, except that one process is killed while it works on that block."""
    return f"""
import os
from nomac.cli import main
from nomac.fit.journal import Journal

def layers(self, step, make, empty, layers=Journal.layers):
    dies = step.endswith("-{index}") and self.ranks.rank == {rank}
    return layers(self, step, (lambda: os.kill(os.getpid(), 9)) if dies else make, empty)

Journal.layers = layers
main()
"""
