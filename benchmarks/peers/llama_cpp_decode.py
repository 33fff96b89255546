"""llama.cpp's seconds a token in Q4_0, for a Llama of a given shape. Runs where llama-cpp-python and gguf are.

python llama_cpp_decode.py CONFIG.json THREADS TOKENS

The weights are random, which does not change the speed. The head is in Q4_0 too, and nothing is sampled.
It times one run for each line that it reads.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def write(config, path):
    hidden, inner, vocabulary = (config[key] for key in ("hidden_size", "intermediate_size", "vocab_size"))
    keys = config["num_key_value_heads"] * config["head_dim"]
    writer, generator = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(512)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")

    def matrix(name, outputs, width):
        rows = gguf.quantize(generator.standard_normal((64, width), np.float32) * 0.02, Q4_0)
        writer.add_tensor(f"{name}.weight", np.resize(rows, (outputs, rows.shape[1])), raw_dtype=Q4_0)

    matrix("token_embd", vocabulary, hidden)
    matrix("output", vocabulary, hidden)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    shapes = {"attn_q": (hidden, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    shapes |= {"attn_output": (hidden, hidden), "ffn_gate": (inner, hidden), "ffn_up": (inner, hidden)}
    for block in range(config["num_hidden_layers"]):
        for name, shape in (shapes | {"ffn_down": (hidden, inner)}).items():
            matrix(f"blk.{block}.{name}", *shape)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{block}.{name}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decode(model, threads, tokens):
    settings = llama_cpp.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    context, token = llama_cpp.llama_init_from_model(model, settings), (llama_cpp.llama_token * 1)(5)
    start = time.perf_counter()
    for _ in range(tokens):
        assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(token, 1)) == 0
    seconds = time.perf_counter() - start
    llama_cpp.llama_free(context)
    return seconds / tokens


with tempfile.TemporaryDirectory() as folder:
    write(json.loads(Path(sys.argv[1]).read_text()), path := f"{folder}/model.gguf")
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
    for _ in sys.stdin:
        print(decode(model, int(sys.argv[2]), int(sys.argv[3])), flush=True)
