"""The jobs of benchmarks/gpu.py at toy sizes, so that the script is known to run before it meets a GPU."""

import runpy
from pathlib import Path

import torch

import nomac

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@torch.no_grad()
def test_each_job_gives_its_figures(gpu, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = runpy.run_path(str(BENCHMARKS / "gpu.py"))
    shape = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": 9,
    }
    rows = [
        script["packed"](gpu, 4, 32, 1, True, uncached=0),
        script["analog"](gpu, 4, 32, 2, calls=1),
        script["whole_job"](gpu, nomac.calibrate, 1, 4, shape, steps=1),
    ]
    assert [list(row) for row in rows] == [["nomac", "plain"]] * 2 + [["nomac", "kl"]]
    assert all(figure > 0 for row in rows for figure in row.values())
