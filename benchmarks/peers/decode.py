"""Seconds a token of greedy generation, plain and compiled. torchao's rows run in that tool's own environment.

python decode.py MODEL nomac|bf16|int4 TOKENS

For each line that it reads, it times both once, so that the caller can interleave tools on a noisy machine.
"""

import json
import sys
import time

import torch

import nomac
from nomac.network.decoding import compile_decoding
from nomac.network.pretrained import load_pretrained


def build(name, kind):
    model = nomac.load(name) if kind == "nomac" else load_pretrained(name, dtype=torch.bfloat16)
    if kind == "int4":
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
        from torchao.quantization import quantize_

        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # Untied, so that it is quantized too.
        quantize_(model, PrototypeInt4WeightOnlyConfig(group_size=64))
    model.generation_config.eos_token_id = None
    return model


def seconds(model, tokens):
    prompt, start = torch.tensor([[504, 905, 314]]), time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False)
    return (time.perf_counter() - start) / tokens


models = {mode: build(*sys.argv[1:3]) for mode in ("plain", "compiled")}
compile_decoding(models["compiled"])
for _ in sys.stdin:
    print(json.dumps({mode: seconds(model, int(sys.argv[3])) for mode, model in models.items()}), flush=True)
