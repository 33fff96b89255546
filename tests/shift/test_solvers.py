import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

from nomac.shift.format import LATTICES, Format
from nomac.shift.solvers import orp
from nomac.shift.solvers.budget import DECIBELS
from nomac.shift.solvers.joint import Solver


def gaussian(rows, width, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def correlated(width):
    mixing = gaussian(width, width, 1) * torch.logspace(0, -2, width)
    return mixing @ mixing.T


def loss(weight, matrix, gram=None):
    error = weight - torch.from_numpy(matrix.dequantize())
    return ((error if gram is None else error @ gram) * error).sum(1)


def decibels(weight, matrix):
    return 10 * torch.log10(weight.square().sum() / loss(weight, matrix).sum()).item()


@given(st.sampled_from(["pot2", "pot3", "pot4"]), st.integers(0, 1000), st.integers(1, 9), st.floats(0, 3))
def test_the_second_basis_never_raises_the_error(lattice, seed, blocks, tails):
    weight = gaussian(8, 32 * blocks, seed) * (tails * gaussian(8, 32 * blocks, seed + 1)).exp()
    matrix = orp.solve(weight, Format(lattice))
    with_one = np.square(weight.numpy() - matrix.dequantize(bases=1)).sum(1)
    assert (loss(weight, matrix).numpy() <= with_one * (1 + 1e-5)).all()
    assert np.abs(matrix.scales.astype(int)).max() <= matrix.format.scale_limit


@pytest.mark.parametrize(("lattice", "one", "two"), [("pot2", 5.1, 6.8), ("pot3", 13.3, 15.5), ("pot4", 14.4, 16.1)])
def test_geo_on_gaussian_weights(lattice, one, two):
    weight = gaussian(256, 512)
    assert decibels(weight, orp.solve(weight, Format(lattice, 1))) == pytest.approx(one, abs=0.5)
    assert decibels(weight, orp.solve(weight, Format(lattice, 2))) == pytest.approx(two, abs=0.5)


def test_ref_keeps_the_bases_and_lowers_the_output_error():
    weight, gram = gaussian(64, 416), correlated(416)
    geo, ref = orp.solve(weight, Format()), orp.solve(weight, Format(), gram)
    assert np.array_equal(geo.packed, ref.packed)
    assert loss(weight, ref, gram).sum() < 0.97 * loss(weight, geo, gram).sum()


def test_ref_solves_each_rows_ridge_regression():
    weight, gram = gaussian(300, 288), correlated(288)
    geo = orp.solve(weight, Format())
    start = torch.from_numpy(geo.scales * geo.steps[:, None, None])
    found = orp.refit(weight, gram, geo.pairs, Format(), start).flatten(1)
    bases, groups = torch.tensor(np.stack(geo.pairs.bases(Format()), 1)), torch.arange(288) // 128
    columns = (bases[:, None] * (groups == torch.arange(3)[:, None, None])).flatten(1, 2).double()
    normal = columns @ gram.double() @ columns.mT
    ridge = 0.01 * normal.diagonal(dim1=1, dim2=2)
    target = (columns @ (weight @ gram).double()[..., None])[..., 0] + ridge * start.flatten(1)
    torch.testing.assert_close(
        found, torch.linalg.solve(normal + ridge.diag_embed(), target).float(), atol=1e-4, rtol=0
    )


def least_errors(weight, levels, bases):
    """The least squared error of each micro-block of 32, at a step of 1, by trying every choice of the format."""
    blocks, levels = weight.reshape(-1, 32), torch.tensor(levels, dtype=torch.float32)
    if bases == 1:
        return (blocks[..., None] - levels).square().amin(-1).sum(-1)
    points = torch.tensor([(2 * p + e * q, 2 * q - e * p) for p in levels for q in levels for e in (1, -1)])
    totals = []
    for stride in range(16):
        pairs = torch.stack([blocks[:, :16], blocks[:, 16 + (torch.arange(16) ^ stride)]], -1)
        totals.append(torch.cdist(pairs, points).amin(-1).square().sum(-1))
    return torch.stack(totals).amin(0)


def best_decibels(weight, levels, bases):
    """The most that the format allows with one step for all the weights."""

    def error(step):
        return step**2 * least_errors(weight / step, levels, bases).sum().item()

    top = max(map(abs, levels)) * (3 if bases == 2 else 1)
    least = minimize_scalar(error, bounds=(1 / top, 4.5 / top), options={"xatol": 0.05 / top}).fun
    return 10 * np.log10(weight.square().sum().item() / least)


@pytest.mark.parametrize(("lattice", "bases"), list(itertools.product(LATTICES, (1, 2))))
def test_joint_and_the_figures_that_mixed_widths_plan_with_are_near_the_formats_best(lattice, bases):
    weight = gaussian(24, 512)
    found = decibels(weight, Solver(512).solve(weight, Format(lattice, bases)))
    best = best_decibels(weight, LATTICES[lattice], bases)
    assert found == pytest.approx(best, abs=0.2)
    assert DECIBELS[lattice][bases - 1] == pytest.approx(found, abs=0.15)


@pytest.mark.parametrize("lattice", ["wide2", "pot3", "sum4"])
def test_joint_search_equals_brute_force(lattice):
    weight, levels = gaussian(37, 32), np.array(LATTICES[lattice])
    matrix = Solver(32).solve(weight, Format(lattice))
    points = np.array([(2 * p + e * q, 2 * q - e * p) for p in levels for q in levels for e in (1, -1)])
    for row, step, found in zip(weight.numpy(), matrix.steps, loss(weight, matrix), strict=True):
        totals = []
        for stride in range(16):
            pairs = np.stack([row[:16], row[16 + (np.arange(16) ^ stride)]], 1)
            totals.append(np.square(pairs[:, None] - step * points).sum(-1).min(1).sum())
        assert found == pytest.approx(min(totals), rel=1e-3)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("width", [32, 288])
def test_feedback_lowers_the_output_error_within_and_between_micro_blocks(grouped, width):
    weight, gram = gaussian(64, width), correlated(width)
    blind, informed = (Solver(width, g, 10**6, 0, grouped).solve(weight, Format()) for g in (None, gram.clone()))
    assert loss(weight, informed, gram).sum() < 0.5 * loss(weight, blind, gram).sum()


def test_a_solver_that_knows_the_activation_noise_does_better_under_it():
    weight, gram = gaussian(64, 128), correlated(128)
    noise = 0.3 * gram.diagonal().mean().item()

    def expected(matrix):
        return loss(weight, matrix, gram).sum() + noise * np.square(matrix.dequantize()).sum()

    unaware, aware = (Solver(128, gram.clone(), 10**6, n).solve(weight, Format()) for n in (0, noise))
    assert expected(aware) < expected(unaware)
