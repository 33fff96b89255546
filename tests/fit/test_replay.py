import os
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import nomac
from nomac.data.batches import batches_of
from nomac.fit.metrics import main_output
from nomac.fit.replay import Replay
from nomac.fit.statistics import Magnitudes, Moments, Reservoir
from nomac.model.matrix import Geometry, is_matrix
from nomac.numerics import attention, gram
from nomac.numerics.attention import RoughAttention
from nomac.numerics.precondition import Preconditioner


def replay_of(model, data):
    layers = [name for name, module in model.named_modules() if is_matrix(module)]
    return Replay(model, list(batches_of(data, model)), layers)


class Blocks(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.blocks = wiring, nn.ModuleList(nn.Linear(48, 48) for _ in range(4))

    def forward(self, x):
        outputs = [x]
        for block in self.blocks if self.wiring != "looped" else [*self.blocks] * 2:
            outputs.append(block(outputs[-1]).mul_(2))
        return sum(outputs) if self.wiring == "skips" else outputs[-1]


@pytest.mark.parametrize("name", ["llama", "t5", "resnet", "chain", "skips", "looped"])
def test_replaying_from_any_block_gives_the_models_output(name):
    model = tiny.build(name) if name in tiny.ARCHITECTURES else Blocks(name)
    data = tiny.data_for(model, 2) if name in tiny.ARCHITECTURES else tiny.vectors(batches=2)
    replay = replay_of(model, data)
    assert len(replay) == {"llama": 3, "t5": 5, "resnet": 3, "chain": 4, "skips": 4, "looped": 1}[name]
    for _ in replay:
        for batch, output in zip(data, replay.finish(), strict=True):
            torch.testing.assert_close(main_output(output), tiny.output(model, batch))


def test_finished_blocks_are_not_run_again_and_only_the_latest_output_is_held():
    model, calls = tiny.build("llama", num_hidden_layers=5), []
    replay = replay_of(model, tiny.data_for(model, 3))
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda *_: calls.append(1))
    stages = list(replay)
    replay.catch_up()
    assert len(calls) == 5 * 3
    assert [name.rpartition(".")[2] for name in stages[0][0]] == ["q_proj", "k_proj", "v_proj"]
    assert sum(tensor.untyped_storage().nbytes() > 4 for tensor in replay._outputs[0].values()) == 1


def test_running_statistics_equal_those_of_all_the_data():
    data = [x + 1000 for x in tiny.vectors(300)]
    moments, magnitudes, sample, whole = (
        Moments(300, gram=True),
        Magnitudes(),
        Reservoir(100, Geometry(1, 300), 0),
        torch.cat(data).double(),
    )
    for x in data:
        for statistic in (moments, magnitudes, sample):
            statistic(x[None])
    moments.merge()
    torch.testing.assert_close(moments.covariance.double(), whole.T.cov(correction=0), rtol=1e-3, atol=1e-2)
    torch.testing.assert_close(moments.gram.double(), whole.T @ whole / len(whole), rtol=1e-5, atol=0)
    assert moments.absmax.equal(whole.abs().amax(0).float())
    assert magnitudes.quantile(0.99) == pytest.approx(whole.abs().quantile(0.99).item(), rel=0.01)
    rows = [whole[:, 0].float().tolist().index(value) for value in sample.vectors[0, :, 0].tolist()]
    assert len(rows) == 100
    assert {row // 64 for row in rows} == set(range(8))


@pytest.fixture(params=["bytes", "floats"])
def either_product(request, monkeypatch):
    """Each way of summing a wide Gram matrix, whichever this processor would take."""
    in_bytes, rounding = request.param == "bytes", Mock(wraps=gram._round)
    monkeypatch.setattr(gram, "_BYTES", in_bytes)
    monkeypatch.setattr(gram, "_round", rounding)
    yield
    assert rounding.called == in_bytes


def test_a_wide_gram_matrix_is_well_within_the_solvers_damping_despite_outliers(either_product):
    data = tiny.vectors(600, 3, size=1500)
    data[0][7, ::50] *= 3000
    moments, whole = Moments(600, gram=True), torch.cat(data).double()
    for x in data:
        moments(x[None])
    moments.merge()
    exact = whole.T.cov(correction=0)
    sizes = exact.diagonal().sqrt()
    assert ((moments.covariance - exact) / sizes / sizes[:, None]).abs().max() < 0.004


def test_the_covariance_of_few_sparse_wide_vectors_is_never_indefinite(either_product):
    torch.manual_seed(0)
    moments = Moments(1024, gram=True)
    for tokens in (40, 200, 300):
        x = F.gelu(torch.randn(tokens, 1024) - 3)
        x[0] += 30 * torch.rand(1024)
        moments(x[None])
    moments.merge()
    assert torch.linalg.eigvalsh(moments.covariance.double())[0] > -1e-3 * moments.covariance.diagonal().mean()


@pytest.mark.parametrize("length", [129, 300])
def test_rough_attention_is_torchs_within_bf16s_rounding(length, monkeypatch):
    own = Mock(wraps=attention._attend)
    monkeypatch.setattr(attention, "ROUGH", torch.bfloat16)
    monkeypatch.setattr(attention, "_attend", own)
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, heads, length, 16).bfloat16() for heads in (6, 2, 2))
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True, scale=0.3)
    with RoughAttention():
        found = attend(query, key, value)
    own.assert_called_once()
    wanted = attend(query.float(), key.float(), value.float())
    assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize(("inputs", "width"), [(64, 64), (100, 128), (576, 576), (5, 6)])
def test_the_preconditioner_is_an_identity_that_spreads_an_outlier(inputs, width):
    x, weight = tiny.vectors(inputs)[0], tiny.mlp(inputs, 9)[0].weight.detach()
    transform = Preconditioner.fit(inputs, width, x.std(0), x.mean(0), True, 0)
    y = transform(x) @ transform.weights(weight).T + weight @ transform.terms()[0]
    torch.testing.assert_close(y, x @ weight.T, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(transform.original_weights(transform.weights(weight)), weight)
    centred, wanted = x - transform.terms()[0], transform(x).T @ transform(x)
    assert (transform.gram(centred.T @ centred) - wanted).norm() < 1e-5 * wanted.norm()
    spread = Preconditioner.fit(inputs, width, None, None, True, 0)(torch.eye(inputs))
    assert spread.abs().max() == 1
    assert (spread.count_nonzero(1) > width / 2).all()


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_padding_changes_neither_statistics_nor_metrics(name):
    original = tiny.build(name)
    ids = tiny.data_for(original, 1)[0]["input_ids"]
    mask = (torch.arange(24) < torch.tensor([24, 9, 15, 4])[:, None]).long()
    padded = [{"input_ids": ids.masked_fill(mask == 0, 0), "attention_mask": mask}]
    plain = [row[real.bool()][None] for row, real in zip(ids, mask, strict=True)]
    first, second = (nomac.calibrate(original, data, method="quantile", quantile=0.9) for data in (padded, plain))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0.01, atol=0)
    model = nomac.quantize(original, padded, act_bits=16)
    assert nomac.evaluate(model, padded, original) == pytest.approx(nomac.evaluate(model, plain, original), rel=0.01)


def test_metrics_match_their_definitions():
    original = tiny.build("gpt2", initializer_range=0.3)
    (batch,) = data = tiny.data_for(original, 1)
    model = nomac.quantize(original, data, bits=2)
    own, wanted = (tiny.output(each, batch).log_softmax(-1) for each in (model, original))
    result = nomac.evaluate(model, data, reference=original)
    assert result["kl"] == pytest.approx((wanted.exp() * (wanted - own)).sum(-1).mean().item(), rel=1e-3)
    assert result["agreement"] == (own.argmax(-1) == wanted.argmax(-1)).double().mean()
    assert result["float_perplexity"] == pytest.approx(original(**batch, labels=batch["input_ids"]).loss.exp().item())


def test_kernels_keep_to_the_thread_count_of_the_environment():
    code = (
        "import torch, numba; from nomac.runtime.threads import threads as t; t(); print(t(), torch.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"OMP_NUM_THREADS": "1"}) == b"1 1\n"
