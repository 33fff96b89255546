"""Seconds a token of greedy generation by transformers. torchao's rows run in that tool's own environment.

python decode.py MODEL nomac|bf16|int4 plain|compiled TOKENS

It times one run for each line that it reads, so that the caller can let the tools take turns.
"""

import sys
import time

import torch

import nomac
from nomac.decoding import compile_decoding
from nomac.model.pretrained import load_pretrained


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


name, kind, mode, tokens = sys.argv[1:]
model = build(name, kind)
if mode == "compiled":
    compile_decoding(model)
for _ in sys.stdin:
    with torch.inference_mode(kind != "int4"):  # torchao's tensors fail in that mode.
        print(seconds(model, int(tokens)), flush=True)
