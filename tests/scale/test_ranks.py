"""Real processes under torchrun, on gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

import nomac
from nomac.analog import SimulatedChip

# Each job's options, and how far its error may be from that of one process.
JOBS = {
    "joint": ("quantize", {}, 0.02),
    "coarse": ("quantize", {"act_bits": 4, "act_scale": "static"}, 0.05),
    "no data": ("quantize", {"samples": 0}, 0.02),
    "one batch": ("quantize", {"samples": 64, "hadamard": False}, 0.05),
    "ref": ("quantize", {"method": "ref"}, 0.02),
    "mixed": ("quantize", {"target_bits": 4.6, "refine": True}, 0.15),
    "quantile": ("calibrate", {"method": "quantile"}, 0),
    "ema": ("calibrate", {"method": "ema"}, 0),
    "greedy": ("calibrate", {"method": "greedy", "samples": 512}, 0),
    "snr": ("calibrate", {"method": "snr", "samples": 64}, 0.02),
    "tune": ("calibrate", {"precondition": True, "steps": 20}, 0.15),
}


def run_jobs(**more):
    original, results = tiny.mlp(48, 64, 64, 1), {}
    for name, (verb, options, _) in JOBS.items():
        model = getattr(nomac, verb)(original, tiny.vectors(), **options, **more)
        results[name] = nomac.evaluate(model, tiny.vectors(seed=2), original, **more)
        results[name]["digest"] = sum(tensor.double().sum().item() for tensor in model.state_dict().values())
    return results


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return subprocess.run([*launcher, "--nproc-per-node=2", *arguments], capture_output=True, text=True, timeout=300)


def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", tiny.__file__.removesuffix("tiny.py"), prepend=os.pathsep)
    run = torchrun(__file__, tmp_path)
    assert run.returncode == 0, run.stderr
    first, second = (json.loads((tmp_path / str(rank)).read_text()) for rank in range(2))
    assert first == second
    assert "different models, data or options" in first.pop("refusal")
    for name, wanted in run_jobs().items():
        assert first[name]["l2"] == pytest.approx(wanted["l2"], rel=JOBS[name][2]), name
        assert first[name]["samples"] == wanted["samples"]


def test_a_dying_rank_ends_the_job_and_it_resumes(folders, text, tmp_path):
    arguments, script = ["quantize", folders["llama"], "--data", text, "-o", tmp_path / "out"], tmp_path / "dying.py"
    script.write_text(tiny.dying_in_block(1, rank=1))
    assert torchrun(script, *arguments).returncode
    (block,) = (tmp_path / ".out.partial").glob("*.safetensors")
    (tmp_path / "kept").hardlink_to(block)
    run = torchrun("-m", "nomac", *arguments, "--json", "--work-dir", block.parent.rename(tmp_path / "work"))
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "work" / block.name).samefile(tmp_path / "kept")
    wanted = nomac.quantize(folders["llama"], text).nomac.totals["fit"]["kl"]
    assert json.loads(run.stdout)["totals"]["fit"]["kl"] == pytest.approx(wanted, rel=0.2)
    assert nomac.load(tmp_path / "out").nomac.samples == json.loads(run.stdout)["samples"]

    blocks = set((tmp_path / "work").iterdir())
    alone = nomac.quantize(folders["llama"], text, work_dir=tmp_path / "work")
    assert set((tmp_path / "work").iterdir()) == blocks
    torch.testing.assert_close(alone.state_dict(), nomac.load(tmp_path / "out").state_dict(), rtol=0, atol=0)


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(nomac.NomacError, match="needs torchrun"):
        nomac.quantize(tiny.mlp(), distributed=True)
    with pytest.raises(nomac.NomacError, match="serves one process"):
        nomac.calibrate(tiny.mlp(), tiny.vectors(), chip=SimulatedChip(), method="snr", distributed=True)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    found, rank = run_jobs(distributed=True), torch.distributed.get_rank()
    with pytest.raises(nomac.NomacError) as refusal:
        nomac.quantize(tiny.mlp(), tiny.vectors(seed=rank), distributed=True)
    Path(sys.argv[1], str(rank)).write_text(json.dumps(found | {"refusal": str(refusal.value)}))
    torch.distributed.destroy_process_group()
