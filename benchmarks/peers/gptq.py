"""llm-compressor's GPTQ at its best settings for small models. Runs in that tool's own environment.

python gptq.py MODEL TOKENS.safetensors BITS DTYPE OUT.safetensors
"""

import sys

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

GROUP = 64

name, tokens, bits, dtype, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
ids = load_file(tokens)["input_ids"]
weights = {"num_bits": int(bits), "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
oneshot(
    model=model,
    dataset=Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}),
    recipe=GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]),
    max_seq_length=ids.shape[1],
    num_calibration_samples=len(ids),
)
# GPTQ leaves each weight on its grid. A group stores a 16-bit scale and a zero point.
rounded = {
    f"{n}.weight": m.weight.detach().contiguous() for n, m in model.named_modules() if hasattr(m, "weight_scale")
}
save_file(rounded, out, metadata={"bits": str(int(bits) + (16 + int(bits)) / GROUP)})
