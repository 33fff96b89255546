"""`evaluate` on two real processes under torchrun, which run this file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import nomac


def evaluate_cases(**options):
    torch.manual_seed(0)
    original, other = nn.Linear(16, 4), nn.Linear(16, 4)
    data = [{"input": torch.randn(20, 16), "labels": torch.randint(4, (20,))} for _ in range(3)]
    analog = nomac.calibrate(original, data, method="absmax")
    return {
        "chips": nomac.evaluate(analog, data, original, **options),
        "a rank with no chip": nomac.evaluate(analog, data, original, seeds=1, **options),
        "batches": nomac.evaluate(other, data, original, **options),
        "a rank with no batch": nomac.evaluate(other, data[:1], original, **options),
        "bad labels on one rank": nomac.evaluate(
            other, [data[0], data[1] | {"labels": torch.tensor([1])}], original, **options
        ),
    }


def test_ranks_give_the_figures_intervals_and_errors_of_one_process(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", __file__, tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    first, second = (json.loads((tmp_path / str(rank)).read_text()) for rank in range(2))
    assert first == second
    assert "output has NaN" in first.pop("NaN on one rank")
    assert "accuracy_gap_low" in first["chips"]
    assert "accuracy" not in first["bad labels on one rank"]
    for case, wanted in evaluate_cases().items():
        assert first[case].keys() == wanted.keys()
        for key, value in wanted.items():
            assert first[case][key] == (pytest.approx(value) if isinstance(value, float | dict) else value), (case, key)


if __name__ == "__main__":
    found = evaluate_cases(distributed=True)
    with pytest.raises(nomac.NomacError) as refusal:
        nomac.evaluate(
            nn.Identity(), [torch.ones(2, 2), torch.full((2, 2), torch.nan)], nn.Identity(), distributed=True
        )
    found["NaN on one rank"] = str(refusal.value)
    Path(sys.argv[1], str(torch.distributed.get_rank())).write_text(json.dumps(found))
