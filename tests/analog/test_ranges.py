import copy

import pytest
import tiny
import torch
from tiny import QUIET
from torch import nn

import nomac
from nomac.analog import load_hardware
from nomac.analog.ranges.distributions import draw_fitted
from nomac.model.matrix import converted_layers

NOISY = load_hardware("standard").changed(noise={"output": 0.15}, tile={"rows": 32, "columns": 32})


def identity(width):
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data = torch.eye(width)
    return layer


def gaussian(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def error_of(hardware=NOISY, age=None, **options):
    model = nomac.calibrate(tiny.mlp(), tiny.vectors(batches=12), hardware, **options)
    return nomac.evaluate(model, tiny.vectors(seed=2), tiny.mlp(), age=age)["l2"]


def ranges(model):
    return torch.cat([layer.input_range.flatten() for layer in converted_layers(model).values()])


def test_the_quantile_is_of_magnitudes():
    x = gaussian(1000, 64)
    x[:, 3] = -50
    assert nomac.calibrate(identity(64), [x], method="quantile").input_range.item() == pytest.approx(50, rel=0.01)
    alpha = nomac.calibrate(identity(64), [x], method="quantile", quantile=0.9).input_range.item()
    assert alpha == pytest.approx(x.abs().quantile(0.9).item(), rel=0.01)


def test_absmax_does_not_clip_while_it_collects():
    model = nomac.calibrate(nn.Sequential(identity(4), identity(4)), [torch.full((2, 4), 20.0)], method="absmax")
    assert ranges(model).tolist() == [20, 20]


def test_ema_follows_each_batchs_largest_magnitude():
    data = [torch.full((2, 4), value) for value in (10.0, -20.0)]
    assert nomac.calibrate(identity(4), data, method="ema").input_range.item() == pytest.approx(11)


def test_each_tile_has_a_range_of_its_own_down_to_a_group_of_columns():
    x = torch.cat([torch.ones(2, 4), torch.full((2, 4), 5.0)], 1)
    model = nomac.calibrate(identity(8), [x], QUIET.changed(tile={"rows": 4, "columns": 2}), method="absmax")
    assert model.input_range.tolist() == [[1] * 4, [5] * 4]


@pytest.mark.parametrize("decibels", [10, 25])
def test_snr_meets_its_target(decibels):
    source, x = tiny.mlp(200, 64)[0], gaussian(512, 200)
    alpha = nomac.calibrate(source, [x], "gaussian", method="snr", snr=decibels).input_range.item()
    signal = (x / alpha).clamp(-1, 1) @ (source.weight / source.weight.abs().amax(1, keepdim=True)).T
    assert 10 * (signal.square().mean() / 0.1**2).log10().item() == pytest.approx(decibels, abs=0.3)


@pytest.mark.parametrize("name", ["laplace", "uniform", "expon"])
def test_the_best_fitting_distribution_is_found(name):
    uniform = torch.rand(1, 2000, 8, generator=torch.Generator().manual_seed(0))
    x = {"uniform": uniform, "expon": -uniform.log(), "laplace": (uniform / uniform.flip(1)).log()}[name]
    drawn, found = draw_fitted(x * torch.arange(1, 9), 4000, 0)
    assert found == name
    torch.testing.assert_close(drawn.std(1), x.std(1) * torch.arange(1, 9), rtol=0.15, atol=0)


def test_fitted_inputs_give_ranges_like_the_datas():
    real, fitted = (
        nomac.calibrate(identity(64), [3 * gaussian(2000, 64)], method="quantile", quantile=0.99, inputs=inputs)
        for inputs in ("data", "fitted")
    )
    assert fitted.input_range.item() == pytest.approx(real.input_range.item(), rel=0.1)
    assert fitted.nomac.layers[""]["distribution"] in ("norm", "t")


def test_fitting_the_adc_lowers_its_rounding_error():
    coarse = QUIET.changed(adc={"bits": 5})
    assert error_of(coarse, method="quantile", fit_adc=True) < 0.6 * error_of(coarse, method="quantile")


@pytest.mark.parametrize("resample", [True, False])
def test_greedy_beats_where_it_starts(resample):
    assert error_of(method="greedy", start="absmax", resample=resample) < 0.7 * error_of(method="absmax")


def test_greedy_takes_whole_steps_up_to_its_cap_and_replays_only_what_changed():
    original, data, calls = tiny.mlp(), tiny.vectors(batches=1), []

    def always_better(output, reference, batch):
        calls.append(output)
        return -len(calls)

    options = {"start": "absmax", "resample": False, "step": 0.5, "max_steps": 3}
    model = nomac.calibrate(original, data, method="greedy", metric=always_better, **options)
    torch.testing.assert_close(ranges(model), ranges(nomac.calibrate(original, data, method="absmax")) / 8)
    assert model.nomac.settings["metric"] == "always_better"


def test_greedy_gives_each_candidate_the_same_noise():
    outputs = []

    def never_better(output, reference, batch):
        outputs.append(output)
        return 1.0

    nomac.calibrate(
        tiny.mlp(),
        tiny.vectors(batches=1),
        method="greedy",
        metric=never_better,
        step=1 - 1e-12,
        resample=False,
    )
    assert not outputs[0].equal(outputs[1])  # The first is the float model's.
    assert len(outputs) == 5
    assert all(output.equal(outputs[1]) for output in outputs[2:])


@pytest.mark.parametrize("metric", ["kl", "l2", "snr", "accuracy", "perplexity"])
def test_greedy_improves_each_metric(metric):
    original = tiny.build("bert" if metric == "accuracy" else "gpt2", initializer_range=0.3)
    data = tiny.data_for(original, 4)
    if metric == "accuracy":
        data = [batch | {"labels": tiny.output(original, batch).argmax(1)} for batch in data]
    hardware = NOISY.changed(noise={"output": 0.5}, tile={"rows": 512, "columns": 512})
    options = {"metric": metric, "start": "absmax", "resample": False}
    history = nomac.calibrate(original, data, hardware, method="greedy", **options).nomac.totals["history"]["greedy"]
    assert history == sorted(history, reverse=True)
    assert history[-1] < history[0]


def test_a_metric_that_the_data_cannot_serve_is_refused():
    with pytest.raises(nomac.NomacError, match="needs labels"):
        nomac.calibrate(tiny.mlp(), tiny.vectors(), method="greedy", metric="accuracy")
    with pytest.raises(nomac.NomacError, match="passes no gradient"):
        nomac.calibrate(tiny.mlp(), tiny.vectors(), metric=lambda output, reference, batch: 1.0)


def test_tune_beats_the_statistics_changes_no_weight_and_can_start_greedy():
    tuned = error_of()
    assert tuned < 0.75 * error_of(method="quantile")
    assert tuned < 1.02 * error_of(method="greedy")
    assert error_of(method="greedy", start="tune") < 1.05 * tuned
    assert nomac.calibrate(tiny.mlp(), tiny.vectors())[2].matrix.equal(tiny.mlp()[2].weight)


def test_tune_stops_early_and_never_returns_worse_than_its_start():
    def misleading(output, reference, batch):
        error = (output - reference).square().mean()
        return -error if error.requires_grad else error

    data = tiny.vectors()
    model = nomac.calibrate(tiny.mlp(), data, QUIET.changed(adc={"adjustable": True}), metric=misleading)
    assert len(model.nomac.totals["history"]["tune"]) == 3
    assert ranges(model).equal(ranges(nomac.calibrate(tiny.mlp(), data, QUIET, method="quantile")))
    assert model[0].adc_range is None


@pytest.mark.parametrize("part", ["adc", "cells"])
def test_tune_uses_what_the_hardware_lets_it_adjust(part, tmp_path):
    # Columns of very different density, so that no one DAC range suits them all.
    source, x = tiny.mlp(256, 32)[0], gaussian(12, 64, 256)
    source.weight.data[::2, 0] *= 20
    hardware = load_hardware("standard").changed(adc={"range": 1.5}, device={"kind": "ideal"}, noise={"output": 0.02})
    fixed, free = (
        nomac.calibrate(source, list(x), hardware.changed(**{part: {"adjustable": on}})) for on in (False, True)
    )
    assert tiny.error(free, source, x[0]) < 0.9 * tiny.error(fixed, source, x[0])
    assert (fixed.adc_range, fixed.column_top) == (None, None)
    assert part == "adc" or free.column_top.max() <= 1
    nomac.save(free, tmp_path)
    assert nomac.load(tmp_path, source)(x[0]).equal(nomac.configure(free)(x[0]))


def test_tuning_for_several_ages_serves_the_worst_of_them():
    hardware = NOISY.changed(age=0, adc={"range": 1.5}, noise={"output": 0.05})
    young, lifelong = (nomac.calibrate(tiny.mlp(), tiny.vectors(), hardware, ages=ages) for ages in ([], "0,10y"))
    old = [nomac.evaluate(m, tiny.vectors(seed=2), tiny.mlp(), age="10y")["l2"] for m in (young, lifelong)]
    assert old[1] < old[0]
    assert lifelong[0].hardware.age == 0


def test_preconditioning_helps_and_keeps_to_the_parts_allowed(tmp_path):
    assert error_of(precondition=True) < 0.9 * error_of()
    for barred in ("centre", "scale", "hadamard"):
        model = nomac.calibrate(
            tiny.mlp(47, 9), tiny.vectors(47), NOISY, method="quantile", precondition=True, **{barred: False}
        )
        assert model[0].preconditioner
        assert not model[0].preconditioner.parts[barred]
        nomac.save(model, tmp_path)
        assert nomac.load(tmp_path, tiny.mlp(47, 9))(tiny.vectors(47)[0]).equal(model(tiny.vectors(47)[0]))
        assert tiny.error(nomac.configure(model, "ideal"), tiny.mlp(47, 9), tiny.vectors(47)[0]) < 1e-4


def test_a_layer_that_preconditioning_cannot_help_gets_none():
    signs = nn.Linear(64, 64)
    signs.weight.data = gaussian(64, 64).sign()
    assert (
        nomac.calibrate(
            signs, [gaussian(500, 64).sign()], "gaussian", method="absmax", precondition=True
        ).preconditioner
        is None
    )


def test_diagnostics_describe_each_tile_and_find_the_worst_layer():
    original, x = tiny.mlp(), tiny.vectors()
    original[2].weight.data[:, 0] *= 30
    original[0].weight.data[0], original[0].bias.data[0] = 0, 0
    record = nomac.calibrate(original, x, method="quantile", quantile=0.999).nomac
    shares = {name: layer["error_share"] for name, layer in record.layers.items()}
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["2"] > 0.5

    record = nomac.calibrate(
        identity(64), [gaussian(2000, 64)], QUIET.changed(adc={"range": 0.5}), method="quantile", quantile=0.9
    ).nomac
    (tile,) = record.layers[""]["tiles"]
    assert (tile["range"], tile["clipped"], tile["saturated"]) == pytest.approx((1.645, 0.1, 0.41), abs=0.015)
    assert tile["output"]["quantiles"] == pytest.approx([-0.5, -0.41, 0, 0.41, 0.5], abs=0.04)
    # Two saturated codes hold 41 % of the outputs, and the DAC's 127 levels inside the ADC's range the rest.
    assert tile["output"]["entropy"] == pytest.approx(0.41 * 2.29 + 0.59 * 7.75, abs=0.15)
    assert tile["snr"] == pytest.approx(6.4, abs=0.3)


def test_other_hardware_applies_is_named_and_leaves_the_model_as_it_was():
    data = tiny.vectors()
    model = nomac.calibrate(tiny.mlp(), data, NOISY, method="quantile")
    twin = copy.deepcopy(model)
    own, other = (nomac.evaluate(model, data, tiny.mlp(), hardware=hardware) for hardware in (None, "ideal"))
    assert other["l2"] < 1e-5 < own["spread"]["l2"] < own["l2"]
    assert (other["hardware"], own["seeds"]) == ("ideal", 3)
    assert model(data[0]).equal(twin(data[0]))


@pytest.mark.parametrize("option", ["samples", "seq_len", "steps", "max_steps", "ages"])
def test_sizes_beyond_all_need_are_refused(option):
    value = list(range(1000)) if option == "ages" else 10**11
    with pytest.raises(nomac.NomacError, match=f"Invalid option: {option}"):
        nomac.calibrate(tiny.mlp(), tiny.vectors(), **{option: value})


@pytest.mark.parametrize("method", ["quantile", "tune"])
def test_the_shares_of_the_error_predict_what_excluding_a_layer_gains(method):
    original, data = tiny.mlp(48, 200, 24, 96, 10), tiny.vectors(batches=6, size=256)
    hardware = load_hardware("gaussian").changed(noise={"output": 0.03}, device={"noise": 0.02})

    def squared_error(model):
        return nomac.evaluate(model, tiny.vectors(seed=2, size=256), original, seeds=6)["l2"] ** 2

    model = nomac.calibrate(original, data, hardware, method=method)
    whole = squared_error(model)
    shares = {name: layer["error_share"] for name, layer in model.nomac.layers.items()}
    left = {
        name: squared_error(nomac.calibrate(original, data, hardware, method=method, exclude=name)) for name in shares
    }
    gains = {name: 1 - error / whole for name, error in left.items()}
    assert shares == pytest.approx(gains, abs=0.12)
    assert sorted(shares, key=shares.get) == sorted(gains, key=gains.get)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_no_tiles_share_of_the_error_is_negative(name):
    original = tiny.build(name)
    record = nomac.calibrate(original, tiny.data_for(original), NOISY, steps=2, include_head=True).nomac
    shares = [tile["error_share"] for layer in record.layers.values() for tile in layer["tiles"]]
    assert min(shares) >= 0
    assert sum(shares) == pytest.approx(1)
