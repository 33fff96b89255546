"""Each job's time beside its peer's, in the same run, on 1 and 2 threads. Run it on an idle machine.

python benchmarks/speed.py DATA --gptq-python PYTHON --aihwkit-python PYTHON
"""

import copy
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from common import PEERS, SMOLLM, Results, parser
from peers import aihwkit_model
from safetensors.torch import save_file
from torch import nn

import nomac
from nomac.analog import load_hardware
from nomac.network import readers
from nomac.network.pretrained import load_pretrained

UNCACHED_BYTES = 2**28  # of weights to go through before one is used again


def best_time(calls, seconds=1.0):
    """The least mean time of a call over rounds through them all, after one round to warm up."""
    times, end = [], time.perf_counter() + seconds
    while len(times) < 4 or time.perf_counter() < end:
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) / len(calls))
    return min(times[1:])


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
        "fp32": (source, x),
        "bf16": (copy.deepcopy(source).bfloat16(), x.bfloat16()),
        "int4": (Int4(outputs, width), x.bfloat16()),
    }
    row = {}
    for name, (layer, inputs) in layers.items():
        size = sum(tensor.nbytes for tensor in layer.state_dict().values())
        copies = [copy.deepcopy(layer) for _ in range(1 + UNCACHED_BYTES // size if tokens <= 8 else 1)]
        row[name] = best_time([partial(each, inputs) for each in copies], 0.5)
    return row


def analog_layer(tokens):
    from aihwkit_lightning.nn import AnalogLinear
    from aihwkit_lightning.simulator.configs import TorchInferenceRPUConfig, WeightClipType

    source, x = nn.Linear(768, 3072), torch.randn(tokens, 768)
    hardware = load_hardware("standard").changed(noise={"read": 0}, wires={"model": "none"}, tile={"columns": 3072})
    config = TorchInferenceRPUConfig()
    config.forward.inp_res, config.forward.out_res, config.forward.out_bound, config.forward.out_noise = (
        254,
        254,
        10,
        0.04,
    )
    config.mapping.max_input_size, config.clip.type = 512, WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 0
    layers = {
        "nomac": nomac.calibrate(source, [x], hardware, method="absmax"),
        "aihwkit's torch tile": aihwkit_model.convert(source, columns=0),
        "lightning": AnalogLinear.from_digital(source, config).train(),  # Its noise is on only in train mode.
    }
    return {name: best_time([partial(layer, x)]) for name, layer in layers.items()}


def standard_layer():
    source, x = nn.Linear(768, 3072), torch.randn(1024, 768)
    layer = nomac.calibrate(source, [x], method="absmax")
    peer = subprocess.check_output([arguments.aihwkit_python, PEERS / "aihwkit_cpp.py"], env=environment())
    return {"nomac": best_time([partial(layer, x)]), "aihwkit's C++ tile": float(peer)}


def environment():
    return os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}


def process(*command):
    """A whole command's seconds and peak megabytes."""
    start = time.perf_counter()
    child = subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def quantize(name):
    text, tokens = arguments.data / "wikitext2/valid.txt", arguments.out / "tokens.safetensors"
    batches = readers.read(text, load_pretrained(name), None, None, calibrating=True, labelled=False)
    save_file({"input_ids": torch.cat([batch.kwargs["input_ids"] for batch in batches])}, tokens)
    ours = process(sys.executable, "-m", "nomac", "quantize", name, "-o", arguments.out / "timed", "--data", text)
    theirs = process(
        arguments.gptq_python, PEERS / "gptq.py", name, tokens, "4", "bfloat16", arguments.out / "timed.st"
    )
    return {"nomac": ours[0], "GPTQ in bf16": theirs[0], "megabytes": [ours[1], theirs[1]]}


def generate(name):
    original, prompt, count = load_pretrained(name), torch.tensor([[504, 905, 314]]), 32
    models = {"nomac": nomac.quantize(original, samples=0), "transformers in bf16": original}
    calls = {k: partial(m.generate, prompt, min_new_tokens=count, max_new_tokens=count) for k, m in models.items()}
    return {key: best_time([call]) / count for key, call in calls.items()}


def show_help():
    return {"nomac": best_time([partial(process, sys.executable, "-m", "nomac", "--help")])}


def peers(row):
    return {name: seconds for name, seconds in row.items() if name not in ("nomac", "megabytes")}


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--gptq-python", type=Path, help="a Python that has llm-compressor")
    command_line.add_argument("--aihwkit-python", type=Path, help="a Python that has aihwkit's C++ tile")
    arguments = command_line.parse_args()
    jobs = {
        f"packed {outputs} x {width}, {tokens} vector{'s' * (tokens > 1)}": partial(
            packed_layer, outputs, width, tokens
        )
        for outputs, width, counts in ((4096, 4096, (1, 8, 64, 512)), (1536, 576, (1, 512)), (4096, 11008, (1,)))
        for tokens in counts
    }
    jobs["packed 4096 x 4096, 1 vector, group scales"] = partial(packed_layer, 4096, 4096, 1, "geo")
    jobs["analog 768 x 3072, 1024 vectors"] = partial(analog_layer, 1024)
    jobs["analog 768 x 3072, 1 vector"] = partial(analog_layer, 1)
    if arguments.aihwkit_python:
        jobs["analog 768 x 3072, 1024 vectors, standard"] = standard_layer
    if arguments.gptq_python:
        jobs["quantize SmolLM2-135M"] = partial(quantize, SMOLLM)
    jobs["generate a token, SmolLM2-360M"] = partial(generate, "HuggingFaceTB/SmolLM2-360M")
    jobs["nomac --help"] = show_help

    results = Results("speed", arguments)
    for threads, title in ((1, "One thread/"), (2, "Two threads/")):
        torch.set_num_threads(threads)
        with torch.no_grad():
            for name, job in jobs.items():
                results.measure(title + name, job)
        columns = {
            "nomac": lambda row: duration(row["nomac"]),
            "Peers": lambda row: ", ".join(f"{name} {duration(seconds)}" for name, seconds in peers(row).items()),
            "Fastest peer over nomac": lambda row: "".join(
                f"{s / row['nomac']:.1f}" for s in sorted(peers(row).values())[:1]
            ),
            "Peak MB": lambda row: "{:.0f} against {:.0f}".format(*row["megabytes"]),
        }
        results.table(title, columns)
