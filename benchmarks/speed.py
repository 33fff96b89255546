"""Each job's time beside its peer's, in the same run, on 1 and 2 threads. Run it on an idle machine.

python benchmarks/speed.py DATA --gptq-python PYTHON --aihwkit-python PYTHON --llama-python PYTHON

A row is each tool's seconds and peak megabytes. Tools take turns, as a shared machine's speed drifts.
"""

import copy
import ctypes
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from common import (
    NOMAC,
    PEERS,
    SMOLLM,
    SMOLLM_360,
    Results,
    duration,
    parser,
    peak_megabytes,
    process,
    random_llama,
    start,
)
from peers import aihwkit_model
from safetensors.torch import save_file
from torch import nn

import nomac
from nomac.analog import load_hardware
from nomac.data import readers
from nomac.model.pretrained import load_pretrained

UNCACHED_BYTES = 2**28  # of weights to go through before one is used again
TOKENS = 64
# Llama 3.2 1B's shape, which has 1.24 billion weights.
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
BILLION |= {"vocab_size": 128_256, "tie_word_embeddings": True}


def race(layers, uncached=False):
    """Each (layer, input)'s median seconds a call, and the megabytes that a new copy and its first call take."""
    calls, times, row = {}, {name: [] for name in layers}, {}
    for name, (layer, x) in layers.items():
        layer(x)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_megabytes()
        copy.deepcopy(layer)(x)
        row[name] = peak_megabytes() - before
        size = sum(tensor.nbytes for tensor in layer.state_dict().values()) if uncached else UNCACHED_BYTES
        calls[name] = [partial(copy.deepcopy(layer), x) for _ in range(-(-UNCACHED_BYTES // size))]
    for _ in range(9):
        for name, round in calls.items():
            for timed in (False, True):
                began, count = time.perf_counter(), 0
                while not count or (timed and time.perf_counter() < began + 0.03):
                    count += len([call() is None for call in round])
            times[name].append((time.perf_counter() - began) / count)
    return {name: (statistics.median(times[name]), row[name]) for name in layers}


class Int4(nn.Module):
    """torch's own 4-bit CPU kernel, which torchao calls, in groups of 128."""

    def __init__(self, outputs, width):
        super().__init__()
        codes = torch.randint(16, (outputs, width), dtype=torch.int32)
        self.register_buffer("packed", torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1))
        self.group = 128 if width % 128 == 0 else 64
        self.register_buffer("scales", torch.rand(width // self.group, outputs, 2).bfloat16())

    def forward(self, x):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.packed, self.group, self.scales)


def packed_layer(outputs, width, tokens, method="joint"):
    source, x = nn.Linear(width, outputs, bias=False), torch.randn(tokens, width)
    layers = {
        "nomac": (nomac.quantize(source, method=method), x),
        "bf16": (copy.deepcopy(source).bfloat16(), x.bfloat16()),
        "int4": (Int4(outputs, width), x.bfloat16()),
    }
    return race(layers, uncached=tokens <= 8)


def convolution(channels, size):
    source, x = nn.Conv2d(channels, channels, 3, padding=1), torch.randn(8, channels, size, size)
    layers = {"nomac": (nomac.quantize(source), x), "fp32": (source, x)}
    return race(layers | {"bf16": (copy.deepcopy(source).bfloat16(), x.bfloat16())})


def analog_layer(tokens):
    from aihwkit_lightning.nn import AnalogLinear
    from aihwkit_lightning.simulator.configs import TorchInferenceRPUConfig, WeightClipType

    source, x = nn.Linear(768, 3072), torch.randn(tokens, 768)
    hardware = load_hardware("standard").changed(noise={"read": 0}, wires={"model": "none"}, tile={"columns": 3072})
    config = TorchInferenceRPUConfig()
    config.forward.inp_res = config.forward.out_res = 254
    config.forward.out_bound, config.forward.out_noise = 10, 0.04
    config.mapping.max_input_size, config.clip.type = 512, WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 0
    layers = {
        "nomac": nomac.calibrate(source, [x], hardware, method="absmax"),
        "aihwkit's torch tile": aihwkit_model.convert(source, columns=0),
        "lightning": AnalogLinear.from_digital(source, config).train(),  # Its noise is on only in train mode.
    }
    return race({name: (layer, x) for name, layer in layers.items()})


def standard_layer():
    source, x = nn.Linear(768, 3072), torch.randn(1024, 768)
    peer = start(arguments.aihwkit_python, PEERS / "aihwkit_cpp.py", stdout=subprocess.PIPE).communicate()[0]
    row = race({"nomac": (nomac.calibrate(source, [x], method="absmax"), x)})
    return row | {"aihwkit's C++ tile": (float(peer), None)}


def quantize(name):
    text, tokens = arguments.data / "wikitext2/valid.txt", arguments.out / "tokens.safetensors"
    batches = readers.read(text, load_pretrained(name), None, None, calibrating=True, labelled=False)
    save_file({"input_ids": torch.cat([batch.kwargs["input_ids"] for batch in batches])}, tokens)
    ours = (*NOMAC, "quantize", name, "-o", arguments.out / "timed", "--data", text)
    theirs = (arguments.gptq_python, PEERS / "gptq.py", name, tokens, 4, "bfloat16", arguments.out / "timed.st")
    return {"nomac": process(*ours), "GPTQ in bf16": process(*theirs), "nomac, ref": process(*ours, "--method=ref")}


def generate(name, against_llama):
    folder = arguments.out / f"decoded-{name.rpartition('/')[2]}"
    if not folder.exists():
        source = random_llama(arguments.out / name, **BILLION) if name == "billion" else name
        process(*NOMAC, "quantize", source, "-o", folder, "--samples=0", "--include-head")
    tools = {"nomac": (sys.executable, PEERS / "decode.py", folder, "nomac")}
    if not against_llama:
        tools["transformers in bf16"] = (sys.executable, PEERS / "decode.py", name, "bf16")
        tools["torchao int4"] = (arguments.gptq_python, PEERS / "decode.py", name, "int4")
    commands = {tool: (*command, "plain") for tool, command in tools.items()}
    commands |= {f"{tool}, compiled": (*command, "compiled") for tool, command in tools.items()}
    if against_llama:
        script = PEERS / "llama_cpp_decode.py"
        commands["llama.cpp"] = (arguments.llama_python, script, folder / "config.json", torch.get_num_threads())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = {tool: start(*command, TOKENS, **pipes) for tool, command in commands.items()}
    times = {tool: [] for tool in children}
    for _ in range(8):
        for tool, child in children.items():
            print(file=child.stdin, flush=True)
            times[tool].append(float(child.stdout.readline()))
    row = {tool: (statistics.median(times[tool][1:]), peak_megabytes(child.pid)) for tool, child in children.items()}
    for child in children.values():
        child.communicate()
    return row


def show_help():
    return {"nomac": min(process(*NOMAC, "--help") for _ in range(5))}


def compilations():
    """How many kernels Numba compiles when the commands run a second time."""
    model, out = (
        random_llama(arguments.out / "tiny", hidden_size=512, intermediate_size=512, num_hidden_layers=2),
        arguments.out / "timed",
    )
    commands = [("calibrate", model, "-o", out, "--samples=4", "--steps=2", "--precondition"), ("generate", out, "a")]
    commands += [("quantize", model, "-o", out, "--samples=4", f"--method={m}") for m in ("ref", "joint")]
    for _ in range(2):
        run = partial(subprocess.check_output, env=os.environ | {"NUMBA_DEBUG_CACHE": "1"}, text=True)
        log = "".join(run([*NOMAC, *command]) for command in (*commands, ("generate", out, "a")))
    return {"compiled": log.count("[cache] data saved"), "loaded": log.count("[cache] data loaded")}


def cell(row, ours):
    def figures(tool, seconds, megabytes):
        memory = "" if megabytes is None else f" ({max(megabytes, 0):.0f} MB)"
        return f"{tool.removeprefix('nomac').removeprefix(', ')} {duration(seconds)}{memory}".strip()

    return "; ".join(figures(tool, *row[tool]) for tool in row if tool.startswith("nomac") == ours)


def ratios(row):
    peers = [seconds for tool, (seconds, _) in row.items() if not tool.startswith("nomac")]
    return "; ".join(f"{min(peers) / row[tool][0]:.2f}" for tool in row if peers and tool.startswith("nomac"))


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--gptq-python", type=Path, help="a Python that has llm-compressor and torchao")
    command_line.add_argument("--aihwkit-python", type=Path, help="a Python that has aihwkit's C++ tile")
    command_line.add_argument("--llama-python", type=Path, help="a Python that has llama-cpp-python and gguf")
    arguments = command_line.parse_args()
    shapes = {(4096, 4096): (1, 2, 8, 64, 512), (1536, 576): (1, 8, 512), (4096, 11008): (1, 512)}
    jobs = {
        f"packed {outputs} x {width}, {tokens} vector{'s' * (tokens > 1)}": partial(
            packed_layer, outputs, width, tokens
        )
        for (outputs, width), counts in shapes.items()
        for tokens in counts
    }
    jobs["packed 4096 x 4096, 1 vector, group scales"] = partial(packed_layer, 4096, 4096, 1, "geo")
    jobs["packed 3 x 3 convolution, 128 channels, 8 x 28 x 28"] = partial(convolution, 128, 28)
    jobs["analog 768 x 3072, 1024 vectors"] = partial(analog_layer, 1024)
    jobs["analog 768 x 3072, 1 vector"] = partial(analog_layer, 1)
    if arguments.aihwkit_python:
        jobs["analog 768 x 3072, 1024 vectors, standard"] = standard_layer
    if arguments.gptq_python:
        jobs["quantize SmolLM2-135M"] = partial(quantize, SMOLLM)
        jobs["quantize SmolLM2-360M"] = partial(quantize, SMOLLM_360)
        jobs["generate a token, SmolLM2-360M"] = partial(generate, SMOLLM_360, False)
    if arguments.llama_python:
        jobs["generate a token, SmolLM2-135M"] = partial(generate, SMOLLM, True)
        jobs["generate a token, a random 1.2B Llama"] = partial(generate, "billion", True)
    jobs["nomac --help"] = show_help

    results = Results("speed", arguments)
    results.measure("Kernels/a second run", compilations)
    results.table("Kernels/", {"Compiled": "{compiled}", "Loaded from the cache": "{loaded}"})
    for threads, title in ((1, "One thread/"), (2, "Two threads/")):
        torch.set_num_threads(threads)
        with torch.no_grad():
            for name, job in jobs.items():
                results.measure(title + name, job)
        columns = {"nomac": partial(cell, ours=True), "Peers": partial(cell, ours=False)}
        results.table(title, columns | {"Fastest peer over nomac": ratios})
