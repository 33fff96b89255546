"""Converted models in forked processes and in several threads."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from torch.utils.data import DataLoader

import nomac

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
PATIENCE = 120  # seconds, after which a child is taken to hang


def converted_models():
    """Large enough for the kernels, and for torch, to use their threads. Neither model has noise."""
    original, data = tiny.mlp(256, 256, 8), tiny.vectors(256, 2, size=256)
    shift = nomac.quantize(original, data)
    analog = nomac.calibrate(original, data, hardware="ideal", method="absmax", precondition=True)
    return [shift, analog], data[0]


def answers(models, x):
    with torch.no_grad():
        return torch.cat([model(part) for model in models for part in (x, x[:1])])


def in_a_fork(work):
    """What `work` returns in a forked pool's worker."""
    receiver, sender = FORK.Pipe(duplex=False)
    with FORK.Pool(1, initializer=lambda: sender.send(work().tolist())):
        assert receiver.poll(PATIENCE)
        return torch.tensor(receiver.recv())


def check_forks_and_threads():
    torch.set_num_threads(2)
    models, x = converted_models()
    wanted = answers(models, x)

    assert in_a_fork(lambda: answers(models, x)).equal(wanted)
    assert in_a_fork(lambda: torch.tensor(torch.get_num_threads())) == 2
    loader = DataLoader(
        [x],
        collate_fn=lambda rows: answers(models, *rows),
        num_workers=1,
        multiprocessing_context=FORK,
        timeout=PATIENCE,
    )
    torch.testing.assert_close(list(loader), [wanted], rtol=1e-3, atol=1e-3)

    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(answers, models, x) for _ in range(40)]
        calls[0].result()  # The fork comes while the threads are at work.
        assert in_a_fork(lambda: answers(models, x)).equal(wanted)
        assert all(call.result().equal(wanted) for call in calls)


def test_models_run_in_forked_workers_and_in_two_threads_at_once():
    before = torch.get_num_threads()
    try:
        check_forks_and_threads()
    finally:
        torch.set_num_threads(before)


def test_they_do_under_numbas_workqueue_layer_too():
    code = """
import multiprocessing.resource_tracker, numba, test_threads
from nomac.runtime.threads import threads
threads()
assert multiprocessing.resource_tracker._resource_tracker._pid is None
multiprocessing.set_start_method("fork")
test_threads.check_forks_and_threads()
assert numba.threading_layer() == "workqueue"
"""
    folder = Path(__file__).parent
    paths = os.pathsep.join([str(folder), str(folder.parent), *sys.path])
    settings = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings | {"PYTHONPATH": paths}, check=True)
