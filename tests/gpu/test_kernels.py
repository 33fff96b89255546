"""Each Triton kernel against its CPU reference."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch import nn

import nomac
from nomac.analog import load_hardware
from nomac.analog.layer import AnalogLayer
from nomac.numerics.precondition import Preconditioner
from nomac.shift import reference
from nomac.shift.format import LATTICES, Format, activation_limit
from nomac.shift.kernels import gpu as packed
from nomac.shift.solvers.joint import Solver

STANDARD = load_hardware("standard").changed(tile={"rows": 40, "columns": 24})


def distance(found, wanted):
    return ((found.cpu().float() - wanted.float()).norm() / wanted.float().norm()).item()


@pytest.mark.parametrize("lattice", LATTICES)
@pytest.mark.parametrize(
    ("bases", "grouped", "act_bits", "tokens"),
    [(2, False, 8, 1), (2, False, 8, 37), (1, False, 4, 2), (2, True, 16, 2), (2, True, 16, 5), (1, True, 8, 5)],
)
def test_the_packed_product_matches_the_reference_bit_for_bit(gpu, lattice, bases, grouped, act_bits, tokens):
    rng, limit = np.random.default_rng(tokens), activation_limit(act_bits)
    matrix = tiny.random_matrix(rng, Format(lattice, bases), 7 if tokens < 5 else 35, 9, grouped)
    x = rng.integers(-limit, limit + 1, (tokens, matrix.width))
    assert np.array_equal(packed.accumulate(x, matrix, act_bits, gpu), reference.accumulate(x, matrix))


@pytest.mark.parametrize("options", [{}, {"act_bits": 4, "act_scale": "static"}, {"method": "ref", "act_bits": 16}])
@pytest.mark.parametrize("source", ["linear", "grouped convolution"])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_shift_layer_gives_the_cpus_output(gpu, options, source):
    torch.manual_seed(0)
    original, x = (nn.Linear(70, 9), torch.randn(3, 70))
    if source != "linear":
        original, x = nn.Conv1d(8, 6, 3, groups=2), torch.randn(1, 8, 7)
    layer = nomac.quantize(original, [x], device="cpu", **options)
    assert distance(layer(x.to(gpu)), layer(x)) < 1e-6
    x[0, 0] = torch.nan
    assert layer(x.to(gpu)).isnan().cpu().equal(layer(x).isnan())


@pytest.mark.parametrize(("inputs", "width"), [(64, 64), (100, 128), (5, 6), (2100, 2112)])
def test_the_preconditioner_matches(gpu, inputs, width):
    x = torch.randn(3, inputs)
    transform = Preconditioner.fit(inputs, width, x.std(0), x.mean(0), True, 0)
    assert distance(y := transform(x.to(gpu)), transform(x)) < 1e-6
    assert distance(transform.original_weights(y), transform.original_weights(transform(x))) < 1e-6


@pytest.mark.parametrize(
    ("format", "grouped"), [(Format(), False), (Format("sum4"), False), (Format("wide2", 1), False), (Format(), True)]
)
def test_the_joint_search_finds_the_cpus_bits(gpu, format, grouped):
    torch.manual_seed(0)
    weight, mixing = torch.randn(5 if grouped else 11, 64), torch.randn(64, 64) * torch.logspace(0, -1, 64)
    wanted, found = (
        Solver(64, (mixing @ mixing.T).to(device), 10**6, 0, grouped).solve(weight.to(device), format)
        for device in ("cpu", gpu)
    )
    # Rounding can break a near tie the other way, and feedback then changes the rest of that row.
    misses = np.linalg.norm(found.dequantize() - wanted.dequantize(), axis=1) / weight.norm(dim=1).numpy()
    assert (misses > 0.01).sum() <= 1


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(
    "hardware",
    [
        STANDARD,
        load_hardware("ideal"),
        STANDARD.changed(adc={"transfer": [-1, 0, 0.5]}, variation={"column_gain": 0.05, "column_offset": 0.2}),
    ],
    ids=["standard", "ideal", "bent"],
)
def test_an_analog_layer_meets_the_cpus_noise_and_converters(gpu, hardware, tokens):
    torch.manual_seed(0)
    layer, x = AnalogLayer(nn.Linear(101, 47), "layer", hardware), torch.randn(tokens, 101)
    layer.input_range = 1 + 2 * torch.rand_like(layer.input_range)
    found, wanted = (copy.deepcopy(layer)(x.to(device)).cpu() for device in (gpu, "cpu"))
    # Now and then a sum rounds to the other side of an ADC's step.
    assert ((found - wanted).abs() > 1e-4).float().mean() <= 0.03
    assert distance(found, wanted) < 0.005


@pytest.mark.parametrize("groups", [1, 2])
def test_analog_gradients_match(gpu, groups):
    torch.manual_seed(0)
    source, x = nn.Conv1d(30 * groups, 50, 3, groups=groups), torch.randn(2, 30 * groups, 20)
    hardware, gradients = STANDARD.changed(adc={"adjustable": True}, cells={"adjustable": True}), []
    for device in (gpu, "cpu"):
        layer, own = AnalogLayer(source, "layer", hardware), x.clone().requires_grad_()
        layer.searching, layer.input_range = True, 2 * layer.input_range
        layer.adc_range, layer.column_top = layer.input_range + 1, torch.full((len(layer.input_range), 50), 0.8)
        knobs = [own, *(t.requires_grad_() for t in (layer.input_range, layer.adc_range, layer.column_top))]
        loss = (layer(own.to(device)) - source(x).detach().to(device)).square().sum()
        gradients.append(torch.autograd.grad(loss, knobs))
    assert max(map(distance, *gradients, strict=True)) < 0.05


def test_the_kernels_compile_for_an_h100():
    """The interpreter accepts some code that the compiler does not."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, Path(__file__).with_name("compile_kernels.py")], env=environment, check=True)
