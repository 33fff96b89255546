"""Check every GPU path against the CPU, and then time it. All weights are random, and nothing is downloaded.

python benchmarks/gpu.py [--blocks 32]

It needs pytest, and for the whole 7B shape about 20 GB of main memory.
"""

import copy
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from common import Results, duration, parser
from torch import nn
from transformers import initialization

import nomac
from nomac.analog import load_hardware
from nomac.runtime.device import choose_device

UNCACHED_BYTES = 2**28  # several times an H100's second-level cache


def seconds(calls, device, graph=False, rounds=15):
    """The median time of a call. In a CUDA graph the kernels run back to back, with no Python between them."""

    def run():
        for call in calls:
            call()

    run()
    if graph and device.type == "cuda":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            run()
        run = captured.replay
    times = []
    for _ in range(rounds):
        torch.get_device_module(device).synchronize(device)
        began = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize(device)
        times.append((time.perf_counter() - began) / len(calls))
    return statistics.median(times)


def packed(device, outputs, width, tokens, graph, uncached=UNCACHED_BYTES):
    source, x = nn.Linear(width, outputs, bias=False).bfloat16(), torch.randn(tokens, width).bfloat16().to(device)
    row = {}
    for name, layer in (("nomac", nomac.quantize(source, device=device)), ("plain", source)):
        count = 1 + uncached // sum(tensor.nbytes for tensor in layer.state_dict().values())
        row[name] = seconds([partial(copy.deepcopy(layer).to(device), x) for _ in range(count)], device, graph)
    return row


def analog(device, outputs, width, tokens, calls=20, **changes):
    source, x = nn.Linear(width, outputs), torch.randn(tokens, width)
    hardware = load_hardware("standard").changed(**changes)
    layers = {"nomac": nomac.calibrate(source, [x], hardware, method="absmax", device=device), "plain": source}
    return {name: seconds([partial(layer.to(device), x.to(device))] * calls, device) for name, layer in layers.items()}


def whole_job(device, verb, windows, length, shape, **options):
    with initialization.no_init_weights():
        model = transformers.LlamaForCausalLM._from_config(transformers.LlamaConfig(**shape), dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.copy_(torch.randn(parameter.shape, device=device) * 0.02 if parameter.ndim > 1 else torch.ones(1))
    data, began = torch.randint(model.config.vocab_size, (windows, length)).split(4), time.perf_counter()
    converted = verb(model, data, device=device, **options)
    seconds, unseen = time.perf_counter() - began, torch.randint(model.config.vocab_size, (1, length))
    return {"nomac": seconds, "kl": nomac.evaluate(converted, unseen, model, seeds=1, device=device)["kl"]}


if __name__ == "__main__":
    command_line = parser(__doc__, data=False)
    command_line.add_argument("--blocks", type=int, default=32, help="of 7B's shape to quantize")
    arguments, gpu = command_line.parse_args(), choose_device("cuda")
    subprocess.run([sys.executable, "-m", "pytest", "--quiet", "tests/gpu"], cwd=Path(__file__).parents[1], check=True)

    quiet = {"noise": {"read": 0}, "wires": {"model": "none"}}
    jobs = {
        "packed 4096 x 4096, 1 vector, in a graph (target 2.5)": partial(packed, gpu, 4096, 4096, 1, True),
        "packed 11008 x 4096, 1 vector, in a graph (target 2.5)": partial(packed, gpu, 11008, 4096, 1, True),
        "packed 4096 x 4096, 1 vector, from Python": partial(packed, gpu, 4096, 4096, 1, False),
        "packed 4096 x 4096, 512 vectors": partial(packed, gpu, 4096, 4096, 512, True),
        "analog 768 x 3072, 1024 vectors (target 0.33)": partial(analog, gpu, 3072, 768, 1024, **quiet),
        "analog 768 x 3072, 1024 vectors, standard": partial(analog, gpu, 3072, 768, 1024),
        f"quantize {arguments.blocks} blocks, 128 x 2048 tokens (target 420 s for 32)": partial(
            whole_job, gpu, nomac.quantize, 128, 2048, {"num_hidden_layers": arguments.blocks}
        ),
        "calibrate 1 block, 32 x 512 tokens": partial(
            whole_job, gpu, nomac.calibrate, 32, 512, {"num_hidden_layers": 1}
        ),
    }
    results, title = Results("gpu", arguments), f"{torch.cuda.get_device_name(gpu)}/"
    with torch.no_grad():
        for name, job in jobs.items():
            results.measure(title + name, job)
    columns = {name: partial(lambda key, row: duration(row[key]), name) for name in ("nomac", "plain")}
    results.table(title, columns | {"Plain over nomac": lambda row: f"{row['plain'] / row['nomac']:.2f}"})
