"""The converted model is the user's model, however that is put together."""

import copy
import types

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import nomac
from nomac.model.matrix import converted_layers
from nomac.model.multihead import Attention

DATA = tiny.vectors(batches=2)


def assert_converted_whole(convert, build, folder, data=DATA):
    original = build()
    model = convert(original, data)
    assert not model.nomac.left_in_float
    assert tiny.error(model, original, data[0]) < convert.tolerance
    nomac.save(model, folder)
    assert tiny.output(nomac.load(folder, build()), data[0]).equal(tiny.output(model, data[0]))

    calls = []
    for layer in converted_layers(model).values():
        layer.register_forward_hook(lambda layer, *_: calls.append(layer))
    tiny.output(model, data[0])
    assert set(calls) == set(converted_layers(model).values())
    return model


def patch_by_closure(layer):
    forward = layer.forward
    layer.forward = lambda x: 3 * forward(x)


CHANGES = {
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0] / 10),
    "hook": lambda layer: layer.register_forward_hook(lambda _, args, y: 3 * y),
    "hook with keywords": lambda layer: layer.register_forward_hook(lambda _, a, k, y: -y, with_kwargs=True),
    "hook that multiplies": lambda layer: layer.register_forward_hook(lambda m, a, y: y + a[0].abs() @ m.weight.T),
    "method": lambda layer: setattr(
        layer, "forward", types.MethodType(lambda self, x: 3 * F.linear(x, self.weight, self.bias), layer)
    ),
    "closure": patch_by_closure,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "old weight norm": nn.utils.weight_norm,
    "weight norm": parametrizations.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("change", CHANGES)
def test_what_was_added_to_a_layer_is_kept(convert, change, tmp_path):
    def build():
        model = tiny.mlp(48, 64, 10)
        CHANGES[change](model[0])
        return model

    assert_converted_whole(convert, build, tmp_path)


def test_a_patched_block_runs_its_converted_layers(convert, tmp_path):
    def build():
        model = nn.Sequential(tiny.mlp(48, 32, 16), nn.Tanh(), tiny.mlp(16, 8))
        patch_by_closure(model[0])
        model[2].register_forward_hook(lambda _, args, y: y + 1)
        return model

    assert not assert_converted_whole(convert, build, tmp_path).nomac.notes


class Parent(nn.Module):
    def __init__(self, use):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.use = nn.Linear(48, 32), nn.Linear(32, 16), use
        self.listed = [self.second]

    def forward(self, x):
        return self.use(self, self.first(x))


USES = {
    "type of weight": lambda m, h: m.second(h) * (2 if isinstance(m.second.weight, torch.Tensor) else 1),
    "factory": lambda m, h: m.second(h.to(m.second.weight)) + m.second.weight.new_ones(m.second.weight.size(0)),
    "class": lambda m, h: m.second(h) * (2 if isinstance(m.second, nn.Linear) else 1),
    "linear": lambda m, h: F.linear(h, m.second.weight, 2 * m.second.bias),
    "from the left": lambda m, h: (m.second.weight @ h.T).T,
    "einsum": lambda m, h: torch.einsum("...i,oi->...o", h, m.second.weight.float()),
    "halves": lambda m, h: sum(h @ half.t() for half in m.second.weight.chunk(2)),
    "bias": lambda m, h: m.second(h) - m.second.bias,
    "plain list": lambda m, h: m.listed[0](h),
}


@pytest.mark.parametrize("use", USES)
def test_a_parent_may_reach_into_its_layer(convert, use, tmp_path):
    model = assert_converted_whole(convert, lambda: Parent(USES[use]), tmp_path)
    assert len(converted_layers(model)) == (3 if use == "halves" else 2)


class SameSize(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0))).relu()


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=100) * 1.0


class Spelled(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def test_subclasses_are_judged_by_what_they_compute(convert, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(SameSize(8, 8, 3, groups=2), nn.Flatten(), Spelled(48, 32), Scaled(32, 16))

    model = assert_converted_whole(convert, build, tmp_path, [torch.randn(200, 8, 6)])
    assert list(converted_layers(model)) == ["0.weight.0", "2", "3.weight.0"]
    assert model(1e5 * torch.randn(4, 8, 6)).max() == 100


def test_tune_reaches_the_ranges_of_a_weight_that_the_parent_multiplies_by():
    original = Parent(USES["einsum"])
    first, tuned = (nomac.calibrate(original, DATA, **options) for options in ({"method": "quantile"}, {"steps": 10}))
    assert tuned.second.weight.get_submodule("0").input_range != first.second.weight.get_submodule("0").input_range


def test_a_weight_that_is_read_only_when_decoding_is_found(convert):
    config = transformers.RecurrentGemmaConfig(
        vocab_size=32, hidden_size=32, lru_width=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=2
    )
    original = transformers.RecurrentGemmaForCausalLM(config).eval()
    data = tiny.data_for(original, 1)
    model = convert(original, data)
    assert "instead of calling" in model.nomac.left_in_float["model.layers.0.temporal_block.conv_1d"]
    assert model.generate(data[0]["input_ids"][:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 27)


def test_a_model_that_rescales_its_own_weights(convert, tmp_path):
    config = transformers.RwkvConfig(vocab_size=32, hidden_size=32, num_hidden_layers=3, rescale_every=1)
    original = transformers.RwkvForCausalLM(config).eval()
    kept, (batch,) = copy.deepcopy(original), tiny.data_for(original, 1)
    model = convert(original, [batch])
    torch.testing.assert_close(original.state_dict(), kept.state_dict(), rtol=0, atol=0)
    assert tiny.error(model, kept, batch) < convert.tolerance
    assert len(converted_layers(model)) == 3 * 7
    nomac.save(model, tmp_path)
    assert tiny.output(nomac.load(tmp_path), batch).equal(tiny.output(model, batch))


def test_weights_that_every_call_changes_stay_the_callers(convert):
    def shrink(model, h):
        model.second.weight.data.clamp_(-0.1, 0.1)
        return model.second(h)

    original = Parent(shrink)
    kept = copy.deepcopy(original)
    model = convert(original, DATA)
    assert original.second.weight.equal(kept.second.weight)
    assert list(model.nomac.left_in_float) == ["second"]
    assert tiny.error(model, kept, DATA[0]) < convert.tolerance


class Residual(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.a, self.b, self.in_place = tiny.mlp(48, 48)[0], tiny.mlp(48, 8)[0], in_place

    def forward(self, x):
        if self.in_place:
            x /= 4
            x += self.a(x).flip(-1)
            return self.b(x)
        x = x / 4
        return self.b(x + self.a(x).flip(-1))


@pytest.mark.parametrize(
    ("verb", "options"),
    [("quantize", {}), ("quantize", {"target_bits": 6, "refine": True}), ("calibrate", {"steps": 2})],
)
def test_changes_in_place_give_the_same_model_and_leave_the_data_alone(verb, options):
    data = copy.deepcopy(DATA)
    found, wanted = (getattr(nomac, verb)(Residual(in_place), data, **options) for in_place in (True, False))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict())
    assert nomac.evaluate(found, data, Residual(True))["l2"] == pytest.approx(
        nomac.evaluate(wanted, data, Residual(False))["l2"], rel=1e-3
    )
    torch.testing.assert_close(data, DATA, rtol=0, atol=0)


def test_weights_that_are_not_plain_numbers_are_refused():
    for model, message in (
        (nn.Linear(32, 8).to(torch.float8_e4m3fn), "already quantized: 'weight' is torch.float8_e4m3fn"),
        (nn.Linear(32, 8, device="meta"), "no values yet"),
        (nn.LazyLinear(8), "no values yet"),
    ):
        with pytest.raises(nomac.NomacError, match=message):
            nomac.quantize(model)


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "add_bias_kv": True}, {"kdim": 6, "add_zero_attn": True}]
)
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_attention_as_layers_is_torchs(options, need_weights, batch):
    torch.manual_seed(0)
    source = nn.MultiheadAttention(8, 2, **options).eval()
    sizes = ((4, 8), (5, source.kdim), (5, 8))
    inputs = [torch.randn((*batch, n, w) if source.batch_first else (n, *batch, w)) for n, w in sizes]
    padding = (torch.arange(5) >= 3).expand(*batch, 5)
    for mask in (None, torch.ones(4, 5).triu(1).bool(), torch.rand(2 * max(batch, default=1), 4, 5) > 2):
        arguments = {"key_padding_mask": padding, "attn_mask": mask, "need_weights": need_weights}
        torch.testing.assert_close(Attention(source)(*inputs, **arguments), source(*inputs, **arguments))


def test_torchs_attention_keeps_only_its_products_between_activations():
    model = nomac.quantize(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), [torch.randn(3, 10, 32)])
    counts = model.nomac.totals["multiplications"]
    assert counts["remaining"].keys() == {"attention", "scales", "preconditioner"}
    assert counts["remaining"]["attention"] == 2 * 10 * 10 * 32


def test_a_recurrent_layers_multiplications_are_counted():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.memory, self.head = nn.LSTM(8, 16, 2, batch_first=True), nn.Linear(16, 4)

        def forward(self, x):
            return self.head(self.memory(x)[0])

    counts = nomac.quantize(Tagger(), [torch.randn(3, 10, 8)]).nomac.totals["multiplications"]
    recurrent = 10 * 4 * 16 * (8 + 16 + 16 + 16)
    assert (counts["remaining"]["float layers"], counts["original"]) == (recurrent, recurrent + 10 * 16 * 4)


@pytest.fixture(params=[torch.float64, torch.bfloat16, "autocast"], ids=str)
def unusual_defaults(request):
    def run(function):
        if request.param == "autocast":
            with torch.autocast("cpu"):
                return function()
        torch.set_default_dtype(request.param)
        try:
            return function()
        finally:
            torch.set_default_dtype(torch.float32)

    return run


@pytest.mark.parametrize(("verb", "options"), [("quantize", {}), ("calibrate", {"steps": 2, "precondition": True})])
def test_torchs_defaults_change_nothing(unusual_defaults, verb, options, tmp_path):
    original = tiny.mlp(48, 32, 8)

    def whole_job():
        nomac.save(getattr(nomac, verb)(original, DATA, **options), tmp_path / "model")
        model = nomac.load(tmp_path / "model", original)
        return model(DATA[0]), nomac.evaluate(model, DATA, original)["l2"]

    torch.testing.assert_close(unusual_defaults(whole_job), whole_job(), rtol=0, atol=0)


def test_a_model_that_cannot_run_block_by_block_says_so():
    shared = tiny.mlp(48, 48)[0]
    original = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared), nn.Linear(48, 4))
    assert "grows with the model" in nomac.quantize(original, DATA).nomac.notes[0]
    assert not nomac.quantize(tiny.mlp(), DATA).nomac.notes


def test_tying_weights_again_leaves_a_converted_head_alone(convert, tmp_path):
    original = tiny.build("llama")
    (batch,) = tiny.data_for(original, 1)
    model = convert(original, [batch], include_head=True)
    wanted = tiny.output(model, batch)
    for _ in range(2):
        model.tie_weights()
        assert tiny.output(model.to("cpu"), batch).equal(wanted)
        nomac.save(model, tmp_path)
        model = nomac.load(tmp_path)


def test_a_layer_follows_its_tensors_as_a_copy_does(convert):
    model = convert(tiny.mlp(48, 8)[0], DATA)
    for change in (
        lambda: model.bias.add_(1),
        lambda: setattr(model, "bias", 2 * model.bias),
        lambda: (model.steps if convert.target == "shift" else model.matrix).mul_(2),
    ):
        before = model(DATA[0])
        change()
        assert not model(DATA[0]).equal(before)
        assert model(DATA[0]).equal(copy.deepcopy(model)(DATA[0]))


@pytest.mark.parametrize("layer", [lambda: nn.Linear(6, 6), lambda: nn.Conv1d(4, 4, 3, padding=1, groups=2)])
def test_a_gradient_passes_straight_through_a_shift_layer(layer):
    torch.manual_seed(0)
    original, x = layer(), torch.randn(50, 4, 6, requires_grad=True)
    model = nomac.quantize(original, [x], bits=4)
    weight = model.effective()[0]
    original.weight.data = weight.reshape(original.weight.shape)
    probe = torch.randn(50, 4, 6)
    found, wanted = (torch.autograd.grad(((x + each(x)) * probe).sum(), x) for each in (model, original))
    torch.testing.assert_close(found, wanted)


def test_the_result_keeps_no_state_from_the_calibration_data(convert):
    def remember(model, h):
        model.last = h
        return model.second(h)

    assert not hasattr(convert(Parent(remember), DATA), "last")


def test_what_a_model_sets_as_it_runs_does_not_stop_its_export(tmp_path):
    config = transformers.SwinConfig(image_size=16, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
    original, batch = transformers.SwinModel(config).eval(), {"pixel_values": torch.randn(2, 3, 16, 16)}
    model = nomac.calibrate(original, [batch], "ideal", method="absmax")
    assert tiny.error(model, original, batch) < 1e-4
    assert model.nomac.set_by_running
    nomac.export(model, "transformers", tmp_path)
    assert tiny.error(transformers.SwinModel.from_pretrained(tmp_path), original, batch) < 1e-4


def test_a_layer_is_measured_though_its_parent_calls_its_forward(convert):
    found, wanted = (convert(Parent(use), DATA) for use in (lambda m, h: m.second.forward(h), lambda m, h: m.second(h)))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_the_proof_looks_into_an_object_that_the_model_returns(convert):
    original = Parent(lambda m, h: types.SimpleNamespace(y=USES["class"](m, h)))
    found, wanted = convert(original, DATA)(DATA[0]).y, original(DATA[0]).y
    assert (found - wanted).norm() < convert.tolerance * wanted.norm()


def test_a_compiled_model_converts_as_the_plain_one_does(convert):
    found, wanted = (convert(model, DATA) for model in (torch.compile(tiny.mlp(), backend="eager"), tiny.mlp()))
    assert list(map(torch.Tensor.tolist, found.buffers())) == list(map(torch.Tensor.tolist, wanted.buffers()))


def test_a_model_that_turns_autocast_on_is_tuned():
    original = Parent(torch.autocast("cpu")(lambda m, h: m.second(h)))
    history = nomac.calibrate(original, DATA, steps=10).nomac.totals["history"]["tune"]
    assert history[-1] < history[0]


def test_attention_whose_weights_the_parent_reads_keeps_them_in_float(convert):
    original = Parent(lambda m, h: m.attention(h, h, h)[0] * m.attention.in_proj_weight.std())
    original.attention = nn.MultiheadAttention(32, 2)
    model = convert(original, DATA)
    assert list(model.nomac.left_in_float) == [f"attention.{part}_proj" for part in "qkv"]
    assert tiny.error(model, original, DATA[0]) < convert.tolerance
