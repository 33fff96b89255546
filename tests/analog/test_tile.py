import pytest
import tiny
import torch
from scipy import stats
from tiny import QUIET
from torch import nn

import nomac
from nomac.analog import Noise, load_hardware
from nomac.analog.layer import AnalogLayer
from nomac.analog.simulator.tiling import split

STANDARD = load_hardware("standard")


def layer_on(hardware, weight, alpha=1.0):
    source = nn.Linear(weight.shape[1], len(weight), bias=False)
    source.weight.data = weight
    layer = AnalogLayer(source, "layer", hardware)
    layer.input_range.fill_(alpha)
    return layer


def sample(columns=64, rows=96, tokens=512):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(columns, rows, generator=generator) * 0.246
    return weight, torch.rand(tokens, rows, generator=generator) * 2 - 1


def normalised(weight):
    scale = weight.abs().amax(1)
    return weight / scale[:, None], scale


def test_noise_is_normal_independent_and_repeatable():
    stream = Noise("key")
    first, second = (stream.normal(torch.empty(200_000)) for _ in range(2))
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert first.abs().max() > 4
    for a, b in ((first, second), (first[1:], first[:-1]), (first[512:] ** 2, first[:-512] ** 2)):
        assert torch.corrcoef(torch.stack([a, b]))[0, 1].abs() < 0.01
    assert Noise("key").normal(first).equal(first)


def test_inputs_split_into_near_equal_runs():
    assert split(768, 512) == [slice(0, 384), slice(384, 768)]
    assert [run.stop - run.start for run in split(1025, 512)] == [342, 342, 341]


def test_standard_has_the_published_error_on_the_test_matrix():
    weight, x = sample(512, 512)
    exact = x @ weight.T
    errors = {}
    for age in (0, 3600, 365 * 86_400):
        y = layer_on(STANDARD.changed(age=age), weight)(x)
        errors[age] = ((y - exact).norm(dim=1).mean() / exact.norm(dim=1).mean()).item()
    assert 0.13 < errors[3600] < 0.16
    assert list(errors.values()) == pytest.approx([0.135, 0.141, 0.197], abs=0.006)  # aihwkit's


@pytest.mark.parametrize("bits", [8, 9, 10])
def test_converters_and_ir_drop_follow_their_formulas(bits):
    (weight, x), alpha, levels = sample(33, 500), 0.7, 2 ** (bits - 1) - 1
    hardware = QUIET.changed(dac={"bits": bits}, adc={"bits": bits, "range": 6.0}, wires={"model": "formula"})
    w, scale = normalised(weight)
    u = ((x / alpha).clamp(-1, 1) * levels).round() / levels
    a = 500 / 571_429 * (u.abs() @ w.abs().T)
    far = (u * (1 - (1 - torch.arange(500) / 500) ** 2)) @ w.T
    z = u @ w.T - (0.5 * a - 0.2 * a**2 + 0.05 * a**3) * far
    steps = layer_on(hardware, weight, alpha)(x) / (alpha * scale) * levels / 6
    miss = (steps - (z * levels / 6).round().clamp(-levels, levels)).abs()
    assert miss.max() < 1.001
    assert (miss > 0.01).float().mean() < 0.02
    assert (z.abs() > 6).any()


def test_a_small_adc_range_keeps_its_digits_beside_a_large_one():
    layer = layer_on(STANDARD.changed(adc={"adjustable": True}, tile={"rows": 48}, register_bits=4), sample()[0])
    layer.adc_range = torch.tensor([[14.5], [0.3]])
    assert [layer.adc_range_of(tile) for tile in layer.tiles] == [15, 0.3125]


def test_output_and_read_noise_have_their_variances():
    weight, x = sample(tokens=1)
    hardware = QUIET.changed(adc={"enabled": False}, noise={"output": 0.04, "read": 0.0175})
    w, scale = normalised(weight)
    variance = (layer_on(hardware, weight)(x.expand(20_000, -1)) / scale).var(0)
    torch.testing.assert_close(variance, 0.04**2 + 0.0175**2 * (x[0] ** 2 @ w.abs().T), rtol=0.05, atol=0)


@pytest.mark.parametrize("training", [False, True])
def test_the_same_seed_gives_the_same_noise_and_another_seed_other_noise(training):
    x = tiny.vectors()
    first, second, other = (nomac.calibrate(tiny.mlp(), x, method="ema", seed=s).train(training) for s in (3, 3, 4))
    y = first(x[0])
    assert y.equal(second(x[0]))
    assert not y.equal(other(x[0]))
    assert not y.equal(first(x[0]))
    assert y.equal(nomac.configure(first)(x[0]))


def test_programming_noise_applies_without_drift_compensation():
    weight, x = sample()
    hardware = QUIET.changed(device={"kind": "pcm"}, age=0, adc={"enabled": False})
    assert 0.08 < (layer_on(hardware, weight)(x) - x @ weight.T).norm() / (x @ weight.T).norm() < 0.16


def test_drift_compensation_restores_the_gain():
    weight, _ = sample()
    gains = [
        (layer_on(STANDARD.changed(age="1y", cells={"drift_compensation": on}), weight).effective()[0] * weight).sum()
        / weight.square().sum()
        for on in (False, True)
    ]
    assert gains[0] < 0.55
    assert gains[1] == pytest.approx(1, abs=0.06)


def test_variation_stuck_cells_slices_and_the_adc_table():
    weight, x = sample(400, 64)
    exact, (w, scale) = QUIET.changed(adc={"enabled": False}), normalised(weight)
    varied = layer_on(exact.changed(variation={"gain": 0.9, "column_gain": 0.05, "column_offset": 0.2}), weight)
    gains = (varied.effective()[0] / weight).median(1).values
    assert (gains.mean(), gains.std()) == pytest.approx((0.9, 0.05), abs=0.008)
    assert (varied(0 * x)[0] / scale).std() == pytest.approx(0.2, rel=0.1)

    stuck = layer_on(exact.changed(cells={"stuck_low": 0.1}), weight).effective()[0]
    assert (stuck == 0).float().mean() == pytest.approx(0.1, abs=0.01)

    noisy = exact.changed(device={"kind": "gaussian", "noise": 0.04})
    one, four, ranked = (
        (layer_on(noisy.changed(cells=cells), weight).effective()[0] / scale[:, None] - w).std()
        for cells in ({}, {"slices": 4}, {"slices": 2, "significance": 4})
    )
    assert (one, four, ranked) == pytest.approx((0.04, 0.01, 0.008), rel=0.15)

    fine = QUIET.changed(adc={"bits": 20})
    straight, bent = (layer_on(fine.changed(adc={"transfer": t}), weight)(x) for t in ([], [-1, 0, 0.5]))
    torch.testing.assert_close(bent, torch.where(straight > 0, straight / 2, straight), atol=1e-4, rtol=0)


@pytest.mark.parametrize("knob", ["input_range", "adc_range", "column_top"])
def test_gradients_match_finite_differences(knob):
    """In expectation over the noise, with clipping, saturation, noise and device error all at work."""
    weight, x = sample(48, 200, 4000)
    x = x * x.abs() * 2
    # Drift compensation is measured through the ADC, and its jitter would swamp the differences.
    cells = {"adjustable": True, "drift_compensation": False}
    hardware = STANDARD.changed(adc={"adjustable": True}, cells=cells, age=0)
    layer = layer_on(hardware, weight, 1.6)
    layer.searching, layer.adc_range, layer.column_top = (
        True,
        torch.full((1, 1), 4.0),
        torch.full((1, 48), 0.8),
    )
    start = getattr(layer, knob)

    def loss(log):
        setattr(layer, knob, start * log.exp())
        layer.reprogram()
        layer.draw = 0
        return (layer(x) - x @ weight.T).square().mean()

    log = torch.zeros((), requires_grad=True)
    loss(log).backward()
    with torch.no_grad():
        assert log.grad == pytest.approx((loss(log + 0.02) - loss(log - 0.02)) / 0.04, rel=0.25)


@pytest.mark.parametrize("age", [0, "1y"])
def test_the_input_gradient_matches_finite_differences(age):
    """Over six tiles, with clipping, saturation, gains, device error and drift compensation at work."""
    weight, x = sample(48, 200, 2000)
    hardware = STANDARD.changed(tile={"rows": 70, "columns": 30}, adc={"range": 2.5}, variation={"gain": 0.8}, age=age)
    layer, x = layer_on(hardware, weight, 1.2), (x * x.abs() * 2).requires_grad_()
    layer.searching = True
    upstream = torch.randn(len(x), len(weight), generator=torch.Generator().manual_seed(1))

    def loss(x):
        layer.draw = 0
        return (layer(x) * upstream).sum()

    loss(x).backward()
    # Along the exact layer's gradient, which is blind to the clipping, and along its own.
    for direction in (upstream @ weight, x.grad):
        step = 0.03 * direction / direction.std()
        with torch.no_grad():
            difference = (loss(x + step) - loss(x - step)).item() / 2
        assert (x.grad * step).sum().item() == pytest.approx(difference, rel=0.02)


@pytest.mark.parametrize("age", ["1h", "1y"])
def test_a_column_tops_gradient_under_drift_compensation_matches_finite_differences(age):
    """A fine ADC keeps the measured compensation from jittering."""
    weight, x = sample(48, 200, 4000)
    layer = layer_on(STANDARD.changed(adc={"bits": 16}, cells={"adjustable": True}, age=age), weight)
    layer.searching = True
    start = torch.linspace(0.3, 0.9, 48)[None]

    def loss(log):
        layer.column_top = start * log.exp()
        layer.reprogram()
        layer.draw = 0
        return (layer(x) - x @ weight.T).square().mean()

    log = torch.zeros(48, requires_grad=True)
    loss(log).backward()
    for columns in (slice(None), slice(16), slice(32, None)):
        step = torch.zeros(48)
        step[columns] = 0.05
        with torch.no_grad():
            difference = (loss(step) - loss(-step)).item() / 2
        assert (log.grad @ step).item() == pytest.approx(difference, rel=0.15)
