import copy

import pytest
import tiny
import torch
from torch import nn

import nomac


@pytest.mark.parametrize("kind", ["linear", "convolution"])
@torch.no_grad()
def test_a_converted_model_compiles_to_one_graph_with_the_same_outputs(convert, kind):
    torch.manual_seed(0)
    original, x = tiny.mlp(), tiny.vectors()[0]
    if kind == "convolution":
        original, x = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.ReLU()), torch.randn(5, 4, 9, 9)
    model = convert(original, [x], **{"hardware": "standard"} if convert.target == "analog" else {})
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")
    for size in (5, 5, 2):  # An analog model meets new noise each time.
        assert compiled(x[:size]).equal(model(x[:size]))


def test_gradients_pass_through_a_compiled_analog_model():
    x = tiny.vectors()[0].requires_grad_()
    model = nomac.calibrate(tiny.mlp(), [x], method="ema")
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (compiled, model)))


def test_compiled_decoding_gives_the_same_scores_with_padding():
    original = tiny.build("llama", num_hidden_layers=1)
    model = nomac.quantize(original, tiny.data_for(original), act_bits=16, include_head=True)
    prompt = {"input_ids": torch.tensor([[4, 5, 6], [0, 7, 8]]), "attention_mask": torch.tensor([[1, 1, 1], [0, 1, 1]])}
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(**prompt, **options)
    nomac.compile_decoding(model)
    with torch.profiler.profile() as profile:
        found = model.generate(**prompt, **options)
    torch.testing.assert_close(found.logits, wanted.logits, atol=2e-3, rtol=0)
    assert sum(event.name == "nomac::layer" for event in profile.events()) >= 4 * len(model.nomac.layers)


def test_a_model_that_does_not_decode_is_refused():
    with pytest.raises(nomac.NomacError, match="BertForSequenceClassification"):
        nomac.compile_decoding(tiny.build("bert"))
