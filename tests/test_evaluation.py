"""Which figures `evaluate` gives for each kind of output, and that they are right."""

import copy
import math

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from scipy import stats
from torch import nn

import nomac
from nomac.data.batches import batches_of
from nomac.evaluation import intervals
from nomac.fit import metrics

FIGURES = {"perplexity", "accuracy", "kl", "agreement", "l2"}
BERT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def build(name, **config):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)).eval()


def disturbed(model, size=0.05):
    """A stand-in for a converted model."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter += size * torch.randn_like(parameter)
    return model


def tokens(rows=6, length=12):
    return torch.randint(3, tiny.VOCABULARY, (rows, length))


def shown(model, batch, **options):
    return FIGURES & nomac.evaluate(disturbed(model), [batch], model, **options).keys()


def divergence(own, wanted, axis=-1):
    own, wanted = own.log_softmax(axis), wanted.log_softmax(axis)
    return (wanted.exp() * (wanted - own)).sum(axis).mean().item()


class Then(nn.Module):
    """A linear layer, and then a function of its output."""

    def __init__(self, function, outputs=5):
        super().__init__()
        self.layer, self.function = nn.Linear(8, outputs), function

    def forward(self, input):
        return self.function(self.layer(input))


@pytest.mark.parametrize(
    ("name", "config", "wanted"),
    [
        ("BertModel", {}, {"l2"}),
        ("BertModel", {"return_dict": False}, {"l2"}),
        ("ElectraForPreTraining", {}, {"l2"}),
        ("BertForSequenceClassification", {"num_labels": 1}, {"l2"}),
        ("BertForSequenceClassification", {"num_labels": 3, "problem_type": "regression"}, {"l2"}),
        ("BertForSequenceClassification", {"num_labels": 3, "problem_type": "multi_label_classification"}, {"l2"}),
        ("BertForSequenceClassification", {"num_labels": 3}, {"l2", "kl", "agreement"}),
        ("BertForTokenClassification", {"return_dict": False}, {"l2", "kl", "agreement"}),
        ("BertForMaskedLM", {}, {"l2", "kl", "agreement"}),
    ],
)
def test_a_head_of_transformers_gets_the_figures_of_its_kind(name, config, wanted):
    assert shown(build(name, **BERT, **config), {"input_ids": tokens()}) == wanted


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda y: y, {"l2", "kl", "agreement"}),
        (lambda y: y.log_softmax(-1), {"l2", "kl", "agreement"}),
        (lambda y: {"logits": y / 2}, {"l2", "kl", "agreement"}),
        (F.normalize, {"l2"}),
        (torch.relu_, {"l2"}),
        (lambda y: {"logits": y, "pred_boxes": y[:, :4]}, {"l2"}),
    ],
)
def test_a_plain_module_is_a_classifier_only_if_it_ends_like_one(function, wanted):
    assert shown(Then(function), torch.randn(16, 8)) == wanted


def test_labels_and_output_kind_settle_what_a_bare_tensor_is():
    x = torch.randn(16, 8)
    assert shown(Then(lambda y: y), {"input": x, "labels": torch.randn(16, 5)}) == {"l2"}
    assert shown(Then(lambda y: y), x, output_kind="values") == {"l2"}
    assert shown(Then(lambda y: y / 2), x, output_kind="classes") == {"l2", "kl", "agreement"}
    assert shown(Then(lambda y: y / 2), {"input": x, "labels": torch.arange(16) % 5}) == FIGURES - {"perplexity"}


def test_probabilities_have_the_kl_of_their_logits():
    original, x = Then(lambda y: y.softmax(-1)), torch.randn(16, 8)
    model = disturbed(original)
    assert nomac.evaluate(model, x, original)["kl"] == pytest.approx(
        divergence(model.layer(x), original.layer(x)), 1e-3
    )


@pytest.mark.parametrize("function", [lambda y: y, lambda y: y[:, 0], torch.sigmoid])
@pytest.mark.parametrize("form", [torch.Tensor.long, torch.Tensor.float, torch.Tensor.bool])
def test_one_logit_answers_yes_or_no(function, form):
    model, x = Then(function, outputs=1), torch.randn(40, 8)
    labels = model.layer(x)[:, 0] > 0
    labels[:10] = ~labels[:10]
    result = nomac.evaluate(model, {"input": x, "labels": form(labels)}, model)
    assert (result["accuracy"], result["float_accuracy"], "kl" in result) == (0.75, 0.75, False)


def test_a_row_with_several_labels_is_right_if_all_are_and_one_hot_labels_name_a_class():
    model, x = Then(lambda y: y), torch.randn(40, 8)
    several = (model(x) > 0).float()
    several[:10, 2] = 1 - several[:10, 2]
    result = nomac.evaluate(model, {"input": x, "labels": several}, model)
    assert (result["accuracy"], "agreement" in result) == (0.75, False)
    one_hot = F.one_hot(model(x).argmax(1), 5)
    assert nomac.evaluate(model, {"input": x, "labels": one_hot})["accuracy"] == 1
    mixed = nomac.evaluate(model, [{"input": x, "labels": each} for each in (one_hot, several)], model)
    assert FIGURES & mixed.keys() == {"l2"}


def test_question_answering_compares_starts_and_ends_over_real_tokens():
    original = build("BertForQuestionAnswering", **BERT)
    model, ids = disturbed(original, 0.2), tokens()
    own, wanted = (torch.cat(each(ids[:, :8])[:2]) for each in (model, original))
    answers = {"start_positions": torch.ones(6).long(), "end_positions": torch.ones(6).long()}
    batch = {"input_ids": ids, "attention_mask": (torch.arange(12) < 8).long().expand(6, -1)} | answers
    result = nomac.evaluate(model, batch, original)
    assert result["kl"] == pytest.approx(divergence(own, wanted), rel=1e-3)
    assert result["l2"] == pytest.approx(((own - wanted).norm() / wanted.norm()).item(), rel=1e-3)
    assert result["agreement"] == (own.argmax(1) == wanted.argmax(1)).double().mean()


def test_segmentation_has_its_classes_on_axis_one():
    sizes = {"hidden_sizes": [8], "depths": [1], "num_attention_heads": [1], "decoder_hidden_size": 8}
    stage = {"num_encoder_blocks": 1, "sr_ratios": [1], "patch_sizes": [7], "strides": [4], "mlp_ratios": [1]}
    original = build("SegformerForSemanticSegmentation", **sizes, **stage, num_labels=4)
    model, images = disturbed(original, 0.3), torch.randn(3, 3, 16, 16)
    own, wanted = model(images).logits, original(images).logits
    labels = F.interpolate(own, (16, 16), mode="bilinear").argmax(1)
    labels[:, :8], labels[:, 8:10] = 255, (labels[:, 8:10] + 1) % 4
    result = nomac.evaluate(model, {"pixel_values": images, "labels": labels}, original)
    assert result["kl"] == pytest.approx(divergence(own, wanted, 1), rel=1e-3)
    assert result["agreement"] == (own.argmax(1) == wanted.argmax(1)).double().mean()
    assert result["accuracy"] == 0.75
    assert shown(original, {"pixel_values": images}) == {"l2", "kl", "agreement"}
    assert shown(nn.Conv2d(3, 3, 3), images) == {"l2"}


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([{"class_labels": torch.tensor([1])}] * 4, "numbers"),
        (torch.tensor([1, 2]), "a batch has 2 for 4"),
        (torch.tensor([1, 2, 3, 5]), "from 0 to 4"),
    ],
)
def test_labels_that_cannot_be_scored_leave_the_other_figures(labels, cause):
    original, x = Then(lambda y: y), torch.randn(4, 8)
    data = [{"input": x, "labels": torch.arange(4)}, {"input": x, "labels": labels}]
    result = nomac.evaluate(disturbed(original), data, original)
    assert FIGURES & result.keys() == {"l2", "kl", "agreement"}
    assert cause in result["notes"][0]
    with pytest.raises(nomac.NomacError, match=cause):
        nomac.evaluate(original, data)


def test_outputs_of_other_shapes_leave_the_other_figures():
    result = nomac.evaluate(tiny.build("gpt2"), tokens(), tiny.build("gpt2", vocab_size=40))
    assert FIGURES & result.keys() == {"perplexity"}
    assert result["float_perplexity"] > result["perplexity"]
    assert "different shapes" in result["notes"][0]


def test_embeddings_as_input_have_a_perplexity_only_with_labels():
    model, ids = tiny.build("llama"), tokens()
    batch = {"inputs_embeds": model.get_input_embeddings()(ids)}
    assert shown(model, batch) == {"l2", "kl", "agreement"}
    assert nomac.evaluate(model, batch | {"labels": ids}) == pytest.approx(nomac.evaluate(model, ids))


@pytest.mark.parametrize("name", ["llama", "mixtral", "mamba", "t5"])
def test_perplexity_is_that_of_the_models_own_loss(name):
    model, ids = tiny.build(name), tokens()
    labels = tokens() if name == "t5" else ids.clone()
    labels[:3, :4] = labels[2:, 9:] = -100
    batch = {"input_ids": ids, "labels": labels}
    loss = model(**batch).loss.item()
    assert nomac.evaluate(model, batch)["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    (batch,) = batches_of(batch, model)
    assert metrics.surprises(batch.run(model), batch).mean().item() == pytest.approx(loss, rel=1e-4)


def test_labels_that_are_already_shifted_are_not_shifted_again():
    model, ids = tiny.build("llama"), tokens()
    shifted = nomac.evaluate(model, {"input_ids": ids[:, :-1], "labels": ids[:, 1:]})
    assert shifted["perplexity"] == pytest.approx(nomac.evaluate(model, ids)["perplexity"], rel=1e-4)


@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_model_that_sees_later_tokens_has_no_perplexity(is_decoder):
    original, ids = build("BertLMHeadModel", **BERT, is_decoder=is_decoder), tokens()
    assert ("perplexity" in shown(original, ids)) == is_decoder
    noisy = nomac.calibrate(original, ids, method="absmax")
    if is_decoder:
        assert nomac.evaluate(noisy, ids, seeds=1)["perplexity"] > 1
    else:
        with pytest.raises(nomac.NomacError, match="depend on later tokens"):
            nomac.evaluate(noisy, ids, seeds=1)


@pytest.mark.parametrize("rows", [slice(None), slice(3, 4)])
@pytest.mark.parametrize("whose", ["model", "reference"])
def test_nan_in_an_output_is_an_error(rows, whose):
    def spoil(y):
        y[rows, 1] = math.nan
        return y

    models = {"model": Then(lambda y: y), "reference": Then(lambda y: y), whose: Then(spoil)}
    with pytest.raises(nomac.NomacError, match=f"The {whose}'s output has NaN"):
        nomac.evaluate(data=torch.randn(8, 8), **models)


@pytest.mark.parametrize("floor", [-math.inf, torch.finfo(torch.float32).min])
def test_a_class_that_is_ruled_out_changes_no_figure(floor):
    original, x = Then(lambda y: {"logits": y}), torch.randn(16, 8)
    model = disturbed(original)
    wanted = nomac.evaluate(model, x, original)
    model.function = original.function = lambda y: {"logits": F.pad(y, (0, 1), value=floor)}
    assert nomac.evaluate(model, x, original) == pytest.approx(wanted, rel=1e-3)


def test_evaluation_starts_at_the_configured_chip():
    original, (x,) = tiny.mlp(), tiny.vectors(batches=1)
    model = nomac.calibrate(original, x, method="absmax")
    direct = [tiny.error(nomac.configure(model, seed=seed), original, x) for seed in (7, 6, 5)]
    assert nomac.evaluate(model, x, original, seeds=1)["l2"] == pytest.approx(direct[2], rel=1e-4)
    result = nomac.evaluate(model, x, original)
    assert (result["l2"], result["spread"]["l2"]) == pytest.approx((np.mean(direct), np.std(direct, ddof=1)), rel=1e-3)
    assert result["seed"] == 5
    for seeds in (0, 10**10, 2.5):
        with pytest.raises(nomac.NomacError, match="seeds counts the chips"):
            nomac.evaluate(model, x, original, seeds=seeds)


def test_the_result_says_when_the_reference_is_another_model():
    original, (x,) = tiny.mlp(), tiny.vectors(batches=1)
    model = nomac.calibrate(original, x, "ideal", method="absmax")
    same, other = (nomac.evaluate(model, x, each, seeds=1) for each in (original, disturbed(original)))
    assert (same["reference_is_original"], "notes" in same) == (True, False)
    assert other["reference_is_original"] is False
    assert "not the float model that was converted" in other["notes"][0]
    assert other["l2"] > 0.1


@pytest.mark.parametrize(("right", "rows"), [(31, 32), (32, 32), (0, 5), (1, 1), (700, 872)])
def test_accuracy_has_wilsons_interval(right, rows):
    labels = (torch.arange(rows) >= right).long()
    result = nomac.evaluate(nn.Identity(), {"input": torch.tensor([[2.0, 1]]).expand(rows, -1), "labels": labels})
    wanted = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert (result["accuracy_low"], result["accuracy_high"]) == pytest.approx(wanted)


def test_windows_are_the_units_of_perplexitys_intervals():
    original, ids = tiny.build("llama"), tokens(10)
    model = disturbed(original, 0.02)
    own, base = (np.array([each(row, labels=row).loss for row in ids.split(1)]) for each in (model, original))
    result = nomac.evaluate(model, ids.split(4), original)
    for name, test in (("perplexity", stats.ttest_1samp(own, 0)), ("perplexity_ratio", stats.ttest_rel(own, base))):
        wanted = np.exp(test.confidence_interval())
        assert [result[f"{name}_low"], result[f"{name}_high"]] == pytest.approx(wanted, rel=1e-4)
    assert "perplexity_low" not in nomac.evaluate(model, ids[:1])


@pytest.mark.parametrize(("rows", "positions"), [(32, 1), (400, 1), (16, 50)])
def test_intervals_of_shares_cover_the_truth(rows, positions):
    """Rows differ in how hard they are. The converted model loses a twentieth of the float model's hits."""
    generator, covered, widths = np.random.default_rng(0), [], []
    for _ in range(500):
        base = generator.random((rows, positions)) < generator.beta(9, 1, (rows, 1))
        own = base & (generator.random((rows, positions)) < 0.95)
        sums, base_sums = (np.stack([hits.sum(1), np.full(rows, float(positions))], 1) for hits in (own, base))
        low, high = intervals.interval("accuracy", own.mean(), sums)
        gap = intervals.compare("accuracy", own.mean(), sums, base.mean(), base_sums)
        covered.append((low <= 0.855 <= high, gap["accuracy_gap_low"] <= -0.045 <= gap["accuracy_gap_high"]))
        widths.append((high - low, gap["accuracy_gap_high"] - gap["accuracy_gap_low"]))
    assert (np.mean(covered, 0) > 0.92).all()
    alone, paired = np.mean(widths, 0)
    assert paired < alone


def test_models_that_agree_on_a_few_rows_are_not_called_equal():
    model, x = Then(lambda y: y), torch.randn(32, 8)
    result = nomac.evaluate(model, {"input": x, "labels": model(x).argmax(1)}, model)
    assert result["accuracy_gap_low"] < -0.05 < result["accuracy_gap"] == 0 < 0.05 < result["accuracy_gap_high"]
