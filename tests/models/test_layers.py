"""Every kind of model and layer, on both targets."""

import copy

import pytest
import tiny
import torch
from torch import nn

import nomac
from nomac.analog import Hardware
from nomac.model.matrix import converted_layers


def reloaded(model, folder, skeleton=None):
    nomac.save(model, folder)
    return nomac.load(folder, skeleton)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_architectures_convert_and_reload_to_identical_outputs(convert, name, tmp_path):
    original = tiny.build(name)
    data, before = tiny.data_for(original), copy.deepcopy(original.state_dict())
    model = convert(original, data)
    assert tiny.error(model, original, data[0]) < convert.tolerance
    again = reloaded(model, tmp_path)
    assert tiny.output(again, data[0]).equal(tiny.output(model, data[0]))
    assert model.nomac.totals["share"] > 0.6
    assert not converted_layers(original)
    assert all(tensor.equal(before[key]) for key, tensor in original.state_dict().items())
    if original.can_generate():
        first, second = (m.generate(data[0]["input_ids"][:1, :5], max_new_tokens=4) for m in (model, again))
        assert first.equal(second)


@pytest.mark.parametrize("width", [1, 100, 576])
@pytest.mark.parametrize("shape", [(), (5,), (0,), (2, 3, 4)])
def test_any_width_and_any_input_shape(convert, width, shape):
    original = tiny.mlp(width, 50)[0]
    generator = torch.Generator().manual_seed(0)
    model, x = (
        convert(original, [torch.randn(900, width, generator=generator)]),
        torch.randn(*shape, width, generator=generator),
    )
    assert model(x).shape == original(x).shape
    assert not x.numel() or tiny.error(model, original, x) < convert.tolerance


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(6, 8, 3, stride=2, dilation=2, padding=3), (6, 21)),
        (lambda: nn.Conv1d(6, 6, 4, padding="same", padding_mode="circular", groups=6), (6, 9)),
        (
            lambda: nn.Conv2d(6, 8, (3, 2), stride=(2, 1), padding=1, padding_mode="reflect", groups=2),
            (6, 9, 7),
        ),
        (
            lambda: nn.Conv2d(4, 8, 3, dilation=2, padding="same", padding_mode="replicate", groups=4),
            (4, 8, 8),
        ),
        (lambda: nn.Conv2d(70, 5, 3, padding="valid", bias=False), (70, 5, 5)),
        (lambda: nn.Conv3d(3, 4, 2, padding=(1, 0, 1)), (3, 4, 4, 4)),
    ],
)
def test_convolutions(convert, layer, shape, tmp_path):
    torch.manual_seed(0)
    original, x = layer(), torch.randn(16, *shape)
    model = convert(original, [x])
    for batch in (x, x[0]):
        assert model(batch).shape == original(batch).shape
        assert tiny.error(model, original, batch) < convert.tolerance
    assert model(x[:0]).shape == original(x[:0]).shape
    assert reloaded(model, tmp_path, layer())(x).equal(model(x))


def test_a_large_batch_of_images_gives_each_its_own_output():
    torch.manual_seed(0)
    model, x = nomac.quantize(nn.Conv2d(16, 4, 3, padding=1)), torch.randn(7, 16, 96, 96)
    assert model(x).equal(torch.stack([model(image) for image in x]))


@pytest.mark.parametrize("batch_first", [True, False])
def test_torch_attention_runs_converted(convert, batch_first, tmp_path):
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=batch_first)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).eval()

    original, x = build(), torch.randn(6, 6, 32)
    model, calls = convert(original, [x]), []
    for layer in converted_layers(model).values():
        layer.register_forward_hook(lambda *_: calls.append(1))
    batch = {
        "src": x,
        "src_key_padding_mask": torch.zeros(6, 6, dtype=torch.bool),
        "mask": torch.ones(6, 6).triu(1).bool(),
    }
    assert tiny.error(model, original, batch) < convert.tolerance
    assert len(calls) == 12
    assert not model.nomac.left_in_float
    assert tiny.output(reloaded(model, tmp_path, build()), x).equal(tiny.output(model, x))


class ReadsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read, self.memory = nn.Linear(48, 8), nn.Linear(8, 8), nn.GRU(8, 8)

    def forward(self, x):
        return self.memory(self.called(x) * self.read.weight.sum(0))[0]


def test_what_cannot_be_converted_is_named(convert):
    left = convert(ReadsWeight(), tiny.vectors()).nomac.left_in_float
    assert "instead of calling" in left["read"]
    assert "GRU" in left["memory"]


def test_a_weight_read_that_no_data_revealed_is_an_error_and_not_float():
    with pytest.raises(nomac.NomacError, match="instead of calling the layer"):
        nomac.quantize(ReadsWeight(), None)(tiny.vectors()[0])


def test_tied_embeddings_are_stored_once_and_stay_tied(convert, tmp_path):
    original = tiny.build("llama")
    again = reloaded(convert(original, tiny.data_for(original)), tmp_path)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert (tmp_path / "nomac.safetensors").read_bytes().count(original.lm_head.weight.detach().numpy().tobytes()) == 1


def test_a_module_used_twice_stays_one(convert, tmp_path):
    def build():
        twice = tiny.mlp(48, 48)[0]
        return nn.Sequential(twice, nn.Tanh(), tiny.mlp(48, 48)[0], twice)

    data = tiny.vectors()
    model = convert(build(), data)
    again = reloaded(model, tmp_path, build())
    assert again[0] is again[3]
    assert again(data[0]).equal(model(data[0]))
    assert tiny.error(model, build(), data[0]) < convert.tolerance


def test_an_expert_that_no_sample_reaches_is_converted_and_named(convert):
    original = tiny.build("mixtral", num_local_experts=8, num_experts_per_tok=1)
    model = convert(original, [torch.tensor([[5, 6]])])
    assert sum("experts" in name for name in converted_layers(model)) == 2 * 2 * 8
    assert any("No sample reached" in note and "experts" in note for note in model.nomac.notes)
    assert tiny.error(model, original, tiny.data_for(original)[0]) < 2 * convert.tolerance


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        ("quantize", {}),
        ("quantize", {"bits": 2, "hadamard": False, "act_bits": 4, "act_scale": "static"}),
        ("quantize", {"method": "ref"}),
        ("calibrate", {}),
        ("calibrate", {"method": "snr", "precondition": True}),
    ],
)
def test_zeros_stay_finite_and_zero(verb, options):
    torch.manual_seed(0)
    original, x = nn.Linear(64, 8, bias=False), torch.randn(200, 64)
    original.weight.data[2], original.weight.data[:, 5], x[:, 9] = 0, 0, 0
    y = getattr(nomac, verb)(original, [x], **options)(x)
    assert y.isfinite().all()
    assert not y[:, 2].any()
    assert getattr(nomac, verb)(original, [0 * x], **options)(x).isfinite().all()
    original.weight.data[:] = 0
    assert not getattr(nomac, verb)(original, [x], **options)(x).any()


def test_an_input_with_all_zero_weights_has_no_effect():
    original, x = tiny.mlp(48, 8)[0], tiny.vectors()
    original.weight.data[:, 5] = 0
    model = nomac.quantize(original, x)
    assert model(x[0] + 100 * (torch.arange(48) == 5)).equal(model(x[0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_models_keep_their_type_without_overflow(convert, dtype, tmp_path):
    original, data = tiny.mlp(48, 16).to(dtype), [100 * x.to(dtype) for x in tiny.vectors()]
    model = convert(original, data)
    assert model(data[0]).dtype == dtype
    assert tiny.error(model, original, data[0]) < max(convert.tolerance, 0.01)
    assert reloaded(model, tmp_path, tiny.mlp(48, 16))(data[0]).equal(model(data[0]))


def test_casting_copying_and_state_dicts_keep_the_chips_numbers(convert):
    data = tiny.vectors()
    model, other = convert(tiny.mlp(), data), convert(tiny.mlp(), data[:1], seed=5)
    wanted = model(data[0])
    assert copy.deepcopy(model).half().to(torch.float32)(data[0]).equal(wanted)
    other(data[0])
    other.load_state_dict(model.state_dict())
    assert other(data[0]).equal(wanted)


def test_training_the_original_afterwards_changes_nothing(convert):
    original = tiny.build("llama")
    data = tiny.data_for(original)
    model = convert(original, data)
    wanted = tiny.output(copy.deepcopy(model), data[0])
    for parameter in original.parameters():
        parameter.data.zero_()
    assert tiny.output(model, data[0]).equal(wanted)


def test_nan_and_infinity_are_errors_that_name_the_layer(convert):
    broken = tiny.mlp()
    broken[2].weight.data[0, 0] = torch.inf
    with pytest.raises(nomac.NomacError, match=r"'2' has NaN or infinity in its weights"):
        convert(broken, tiny.vectors())
    with pytest.raises(nomac.NomacError, match=r"input of layer '0' has NaN"):
        convert(tiny.mlp(), [torch.full((4, 48), torch.nan)])


def test_tune_passes_gradients_through_a_float_layer_in_fp16():
    original, data = tiny.mlp().half(), [x.half() for x in tiny.vectors()]
    history = nomac.calibrate(original, data, steps=10, exclude="4").nomac.totals["history"]["tune"]
    assert history[-1] < history[0]


def test_a_converted_model_is_refused(convert):
    with pytest.raises(nomac.NomacError, match="already converted"):
        convert(convert(tiny.mlp(), tiny.vectors()), tiny.vectors())


def test_dropout_never_reaches_the_statistics(convert):
    original = nn.Sequential(nn.Dropout(0.5), tiny.mlp()).train()
    first, second = convert(original, tiny.vectors()), convert(copy.deepcopy(original).eval(), tiny.vectors())
    assert original.training
    assert not first.training
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_data_may_be_a_generator_and_any_form_of_batch(convert):
    data = tiny.vectors()
    wanted = convert(tiny.mlp(), data).state_dict()
    for form in (iter(data), ((x,) for x in data), [{"input": x} for x in data]):
        torch.testing.assert_close(convert(tiny.mlp(), form).state_dict(), wanted, rtol=0, atol=0)
    assert convert(tiny.mlp(), iter(data), samples=70).nomac.samples == 70


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (["a sentence"], "must be a tensor"),
        ([(torch.ones(2, 48), torch.ones(2))], "leave labels out"),
        ([torch.ones(2, 47)], "fails on the first batch"),
        (3, "iterable of batches"),
    ],
)
def test_bad_data_is_named(convert, data, message):
    with pytest.raises(nomac.NomacError, match=message):
        convert(tiny.mlp(), data)


def test_missing_data_says_what_to_pass_unless_the_model_can_write_its_own():
    for run in (lambda: nomac.calibrate(tiny.mlp()), lambda: nomac.quantize(tiny.mlp(), method="ref")):
        with pytest.raises(nomac.NomacError, match="Pass --data"):
            run()
    first, second = (nomac.quantize(tiny.build("llama"), samples=6, seq_len=20) for _ in range(2))
    assert first.nomac.samples == 6
    assert "sampled itself" in first.nomac.notes[0]
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_include_exclude_and_the_head(convert):
    original = tiny.build("vit")
    data = tiny.data_for(original)
    left = convert(original, data).nomac.left_in_float
    assert "head" in left["classifier"]
    assert any("input embedding" in reason for reason in left.values())
    assert "classifier" in converted_layers(convert(original, data, include_head=True))
    assert list(converted_layers(convert(tiny.mlp(), tiny.vectors(), include=["0", "2"], exclude="2"))) == ["0"]
    assert "4" in converted_layers(convert(tiny.mlp(), tiny.vectors()))
    with pytest.raises(nomac.NomacError, match="'typo' matches no layer"):
        convert(original, data, exclude="typo")


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(nomac.NomacError, match="the limit is 131072"):
        nomac.quantize(nn.Linear(131_073, 1))
    with pytest.raises(nomac.NomacError, match="the limit is 1000000"):
        nomac.calibrate(nn.Linear(1001, 1000), torch.ones(1, 1001), Hardware().changed(tile={"rows": 1, "columns": 1}))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("verb", "options"), [("calibrate", {"steps": 10}), ("quantize", {"refine": True})])
def test_the_callers_gradient_mode_changes_nothing(mode, verb, options):
    original = tiny.mlp()
    wanted = getattr(nomac, verb)(original, tiny.vectors(), **options).state_dict()
    with mode():
        found = getattr(nomac, verb)(original, tiny.vectors(), **options).state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
