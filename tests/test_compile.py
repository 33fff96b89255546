import copy
from collections import Counter
from contextlib import contextmanager

import pytest
import tiny
import torch
from torch import nn

import nomac
from nomac.decoding.fusion import FuseLayers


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
    model.generate(**prompt, **options)  # Compiling calls the operators too.
    with torch.profiler.profile() as profile:
        found = model.generate(**prompt, **options)
    torch.testing.assert_close(found.logits, wanted.logits, atol=2e-3, rtol=0)
    # Each of four steps has q with k and v, o, gate with up, down, and the head.
    calls = Counter(event.name for event in profile.events())
    assert (calls["nomac::packed"], calls["nomac::layer"]) == (4 * 5, 0)

    silent = copy.deepcopy(model)
    silent.model.norm.weight.zero_()
    assert not silent(**prompt).logits.any() and model(**prompt).logits.any()


class Readers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(200, outputs) for outputs in (700, 3, 200, 65))

    def forward(self, x):
        a, b, y = self.a(x), self.b(x), self.c(x)
        before = self.d(y)
        y.view(-1).neg_()
        return a, b, before, self.d(y)


@contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("threads", [1, 2])  # Several threads take a path of their own for a lone vector.
@torch.inference_mode()
def test_fused_layers_are_exact_and_follow_new_weights(dtype, threads):
    torch.manual_seed(0)
    model, other = (nomac.quantize(Readers()).to(dtype) for _ in range(2))
    calls = []

    def backend(graph, inputs):
        FuseLayers()(graph.graph)
        graph.recompile()
        calls.append(graph.code.count("fusion__together("))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for shape in ((1, 1), (2, 3), (5, 3)):
        x = torch.randn(*shape, 400).to(dtype)[..., ::2]
        with thread_count(threads):
            found = compiled(x)
        with thread_count(1):
            torch.testing.assert_close(found, model(x), rtol=0, atol=0)
    model.load_state_dict(other.state_dict(), assign=True)
    torch.testing.assert_close(compiled(x), other(x), rtol=0, atol=0)
    assert set(calls) == {3}


def test_a_model_that_does_not_decode_is_refused():
    with pytest.raises(nomac.NomacError, match="BertForSequenceClassification"):
        nomac.compile_decoding(tiny.build("bert"))


@torch.no_grad()
def test_the_two_targets_never_share_a_cached_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.args[2] for node in graph.graph.nodes if node.target is torch.ops.nomac.layer])
        return graph

    for model in (nomac.quantize(tiny.mlp()), nomac.calibrate(tiny.mlp(), tiny.vectors(), method="ema")):
        torch.compiler.reset()
        torch.compile(model, backend=backend, fullgraph=True)(tiny.vectors()[0])
    assert len(graphs[0]) == 3
    assert set(graphs[0]).isdisjoint(graphs[1])
