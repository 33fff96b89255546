import pytest
import tiny
import torch
from torch import nn

import nomac
from nomac.model.matrix import converted_layers
from nomac.shift import reference


def error_of(original=None, data="some", **options):
    original = original or tiny.mlp(160, 96, 32)
    model = nomac.quantize(original, tiny.vectors(160, 16) if data == "some" else data, **options)
    return tiny.error(model, original, tiny.vectors(160, 1, seed=2, size=512)[0])


def test_methods_rank_as_they_should():
    no_data = error_of(data=None, method="geo")
    assert error_of(data=None) < 0.85 * no_data
    assert error_of() < error_of(hadamard=False) * 1.1 < error_of(method="ref") < error_of(method="geo")
    assert error_of() < 0.6 * error_of(method="ref")


def test_more_bits_give_less_error():
    assert error_of(bits=4) < error_of(bits=4, lattice="pot") < error_of(bits=3) < error_of(bits=2)
    assert error_of(bases=2) < error_of(bases=1)
    assert error_of(act_bits=8) < error_of(act_bits=4) < error_of(act_bits=4, act_scale="static")


def conditioned_by_definition(preconditioner, x):
    """T (x - m) in float64, with none of the kernels."""
    mean, gain = preconditioner.terms()
    rows = nn.functional.pad((x.double() - mean) * gain, (0, preconditioner.width - len(gain)))
    for _ in range(preconditioner.passes):
        low, high = rows.chunk(2, dim=1)
        rows = torch.stack([low + high, low - high], dim=2).flatten(1)
    return rows


@pytest.mark.parametrize("method", ["joint", "ref", "geo"])
@pytest.mark.parametrize(("act_bits", "act_scale"), [(4, "token"), (6, "static"), (8, "token"), (16, "static")])
def test_a_layer_computes_the_integer_reference_and_stands_for_its_effective_weights(method, act_bits, act_scale):
    x = tiny.vectors(100)
    layer = nomac.quantize(tiny.mlp(100, 7)[0], x, method=method, act_bits=act_bits, act_scale=act_scale)
    integers, conditioned = layer.integers(x[0]), conditioned_by_definition(layer.preconditioner, x[0])
    limit = {4: 7, 6: 31, 8: 127, 16: 32639}[act_bits]
    step = layer.input_step if act_scale == "static" else conditioned.abs().amax(1, keepdim=True) * layer.clip / limit
    # Each is the nearest integer, but for a tie that fp32 may break either way.
    assert ((conditioned / step).clamp(-limit, limit) - torch.from_numpy(integers)).abs().max() <= 0.5 + 1e-6 * limit
    wanted = torch.from_numpy(reference.accumulate(integers, layer.matrix)) * step * layer.steps.float() + layer.bias
    torch.testing.assert_close(layer(x[0]), wanted.float(), rtol=1e-4, atol=1e-4)
    if act_bits == 16:
        torch.testing.assert_close(layer(x[0]), nn.functional.linear(x[0], *layer.effective()), rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"method": "ref"}, {"bits": 2, "bases": 1}, {"hadamard": False, "act_bits": 4}]
)
def test_weights_are_packed_and_bits_come_from_stored_bytes(options):
    layer = nomac.quantize(tiny.mlp(576, 192)[0], tiny.vectors(576), **options)
    stored = sum(tensor.nbytes for tensor in layer.state_dict().values())
    assert layer.nomac.totals["bits"] == 8 * stored / (576 * 192)
    assert options.get("bits", 3) < layer.nomac.totals["bits"] < options.get("bits", 3) + 1.05
    assert not list(layer.parameters())


def test_layers_that_read_one_tensor_share_a_preconditioner():
    original = tiny.build("llama")
    attention = nomac.quantize(original, tiny.data_for(original)).model.layers[0].self_attn
    assert attention.q_proj.preconditioner is attention.v_proj.preconditioner
    assert attention.q_proj.preconditioner is not attention.o_proj.preconditioner


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet = tiny.mlp(160, 96)[0], tiny.mlp(160, 96)[0]

    def forward(self, x):
        return self.loud(x) + 0.01 * self.quiet(x)


def test_target_bits_meets_the_size_and_spends_where_it_matters():
    data = tiny.vectors(160, 16)
    even = nomac.quantize(TwoPaths(), data)
    mixed = nomac.quantize(TwoPaths(), data, target_bits=even.nomac.totals["bits"])
    assert mixed.nomac.totals["bits"] <= even.nomac.totals["bits"]
    assert (mixed.loud.format.bits, mixed.quiet.format.bits) == (4, 2)
    assert tiny.error(mixed, TwoPaths(), data[0]) < 0.6 * tiny.error(even, TwoPaths(), data[0])
    with pytest.raises(nomac.NomacError, match="too low"):
        nomac.quantize(TwoPaths(), data, target_bits=2.1)


def test_refine_lowers_the_error_and_changes_no_code():
    original = tiny.build("qwen")
    data, unseen = tiny.data_for(original, 24), tiny.data_for(original, seed=2)
    plain, refined = (nomac.quantize(original, data, bits=2, refine=refine) for refine in (False, True))
    assert nomac.evaluate(refined, unseen, original)["kl"] < 0.95 * nomac.evaluate(plain, unseen, original)["kl"]
    for before, after in zip(converted_layers(plain).values(), converted_layers(refined).values(), strict=True):
        assert before.packed.equal(after.packed)


@pytest.mark.parametrize("vectors", [1, 6, 40])
def test_thin_data_is_no_worse_than_none_and_is_named(vectors):
    data = tiny.vectors(160, 1, size=vectors)
    assert error_of(data=data) < 1.05 * error_of(data=None)
    assert "thin" in nomac.quantize(tiny.mlp(160, 96, 32), data).nomac.notes[0]


def test_remaining_multiplications_are_counted():
    original = tiny.build("llama")
    counts = nomac.quantize(original, tiny.data_for(original)).nomac.totals["multiplications"]
    matrices, head, attention = 2 * (2 * 48 * 48 + 2 * 48 * 24 + 3 * 48 * 72), 48 * 32, 2 * 2 * 48 * 24
    assert counts["original"] == matrices + head + attention
    scales = 2 * (6 * 64 + 96 + 2 * (3 * 48 + 2 * 24 + 2 * 72))
    assert counts["remaining"] == {
        "scales": scales,
        "preconditioner": 2 * (6 * 48 + 72),
        "attention": attention,
        "float layers": head,
    }


def test_nan_in_an_input_is_not_hidden():
    x = torch.ones(2, 48)
    x[0, 5] = torch.nan
    assert nomac.quantize(tiny.mlp(), None)(x).isnan().all(1).tolist() == [True, False]
