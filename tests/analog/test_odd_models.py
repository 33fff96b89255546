"""Models that autograd, or a comparison of outputs, cannot take as they are."""

import pytest
import tiny
import torch
from torch import nn

import nomac
from nomac.analog import convert
from nomac.data.batches import Batch
from nomac.fit import gradients
from nomac.model.matrix import converted_layers

DATA = tiny.vectors(32, batches=3)


def ranges(model):
    return torch.cat([layer.input_range.flatten() for layer in converted_layers(model).values()])


def shares(model):
    return [layer["error_share"] for layer in model.nomac.layers.values()]


class Residual(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.a, self.b = in_place, nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        h = x.tanh()
        if self.in_place:
            h += self.a(h)
        else:
            h = h + self.a(h)
        return self.b(h)


def residuals(in_place):
    torch.manual_seed(0)
    return nn.Sequential(Residual(in_place), Residual(in_place))


class Ending(nn.Module):
    """Two layers, and then something awkward."""

    def __init__(self, ending):
        super().__init__()
        self.body, self.ending = tiny.mlp(32, 16, 5), ending

    def forward(self, x):
        return self.ending(self.body(x))


def boxes(y):
    return [{"boxes": y[y[:, 4] > 0, :4]}]


@pytest.mark.parametrize("large", [False, True])
def test_adding_in_place_is_calibrated_as_adding_is(large, monkeypatch):
    if large:
        monkeypatch.setattr(gradients, "_RECOMPUTE_FROM", 0)
    plain, in_place = (nomac.calibrate(residuals(each), DATA, steps=10) for each in (False, True))
    assert not ranges(plain).equal(ranges(nomac.calibrate(residuals(False), DATA, method="quantile")))
    torch.testing.assert_close(ranges(in_place), ranges(plain))
    assert shares(in_place) == pytest.approx(shares(plain), rel=1e-4)


def test_what_autograd_allows_in_place_costs_no_copies():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Linear(32, 32)).requires_grad_(False)
    assert not gradients.try_out(model, ["0", "2"], Batch((DATA[0],))).overwrites


def test_taps_see_a_layer_before_its_own_hooks_do():
    layer, batch, seen = nn.Linear(32, 4).requires_grad_(False), Batch((DATA[0],)), {}
    layer.register_forward_pre_hook(lambda _, args: args[0] + 1)
    layer.register_forward_hook(lambda _, args, output: 3 * output)

    def watch(name, x, output):
        seen["x"] = x
        return output, lambda kept, gradient: seen.update(output=kept, gradient=gradient)

    gradients.backpropagate(layer, None, [""], batch, torch.sum, watch)
    assert seen["x"].equal(DATA[0] + 1)
    torch.testing.assert_close(seen["output"], layer.forward(DATA[0] + 1))
    assert (seen["gradient"] == 3).all()


@pytest.mark.parametrize(
    ("ending", "has_shares"),
    [
        (boxes, True),
        (lambda y: y[:0], False),
        (lambda y: y.argmax(1), False),
        (lambda y: y.detach(), False),
        (lambda y: y.tolist(), False),
        (lambda y: torch.from_numpy(y.numpy()), False),
        (lambda y: torch.igamma(y.abs() + 1, torch.ones(())), False),  # It has no derivative.
        (lambda y: y * torch.nan, False),
    ],
)
def test_the_closing_measurements_survive_any_output(ending, has_shares):
    model = nomac.calibrate(Ending(ending), DATA, method="quantile")
    assert all(layer["tiles"][0]["snr"] > 0 for layer in model.nomac.layers.values())
    assert all((share is not None) == has_shares for share in shares(model))


@pytest.mark.parametrize(
    ("ending", "options", "cause"),
    [
        (boxes, {}, "shape of the model's output changes"),
        (boxes, {"method": "greedy"}, "shape of the model's output changes"),
        (lambda y: y.tolist(), {"method": "greedy"}, "no tensor to compare"),
        (lambda y: y[:0], {}, "output is empty"),
        (lambda y: y.detach(), {}, "passes no gradient"),
        (lambda y: torch.from_numpy(y.numpy()), {}, "cannot run with gradients"),
        (lambda y: y[:, :1], {"metric": "kl"}, "two or more logits"),
        (lambda y: y, {"metric": "hidden"}, "with a head"),
        (lambda y: y, {"metric": "perplexity"}, "causal language model"),
        (lambda y: y, {"metric": lambda output, reference, batch: 1.0}, "passes no gradient"),
        (lambda y: y, {"metric": lambda output, reference, batch: output - reference}, "returns a number"),
        (lambda y: y, {"metric": lambda output, reference: 0}, "returns a number"),
        (lambda y: y, {"metric": lambda *_: torch.nan, "method": "greedy"}, "NaN"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_any_layer_is_converted(ending, options, cause, monkeypatch):
    monkeypatch.setattr(convert, "_first_ranges", lambda *_: pytest.fail("The long work began."))
    with pytest.raises(nomac.NomacError, match=cause):
        nomac.calibrate(Ending(ending), DATA, **options)


def test_a_detector_is_searched_by_a_metric_of_its_own():
    def miscount(output, reference, batch):
        return abs(len(output[0]["boxes"]) - len(reference[0]["boxes"]))

    model = nomac.calibrate(Ending(boxes), DATA, method="greedy", start="absmax", resample=False, metric=miscount)
    history = model.nomac.totals["history"]["greedy"]
    assert history[-1] < history[0]
