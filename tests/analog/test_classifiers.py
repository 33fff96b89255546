"""The default metric of the searches."""

from itertools import pairwise

import pytest
import tiny
import torch
import transformers

import nomac
from nomac.analog import load_hardware
from nomac.data.batches import Batch
from nomac.fit.objectives import giving_hidden_states, hidden_metric

NOISY = load_hardware("standard").changed(noise={"output": 0.15}, tile={"rows": 32, "columns": 24})


def history(original, **options):
    model = nomac.calibrate(original, tiny.data_for(original), NOISY, steps=2, **options)
    return model.nomac.totals["history"]


@pytest.mark.parametrize(("name", "metric"), [("bert", "hidden"), ("gpt2", "kl"), ("t5", "kl"), ("vit", "l2")])
def test_each_kind_of_model_has_its_default(name, metric):
    assert history(tiny.build(name)) == history(tiny.build(name), metric=metric)


def test_a_model_that_labels_each_token_keeps_kl():
    tagger = transformers.BertForTokenClassification(tiny.build("bert").config).eval()
    assert history(tagger) == history(tagger, metric="kl")


def test_hidden_is_the_geometric_mean_of_the_errors_at_real_tokens():
    batch = Batch(kwargs={"attention_mask": torch.tensor([[1, 1, 0]])})
    state, padding = torch.ones(1, 3, 4), torch.tensor([0, 0, 99])[:, None]
    reference = {"hidden": [state, state, state], "logits": torch.tensor([[3.0, 4.0]])}
    output = {"hidden": [state, 1.1 * state + padding, 1.4 * state], "logits": torch.tensor([[3.0, 5.0]])}
    expected = (0.01 * 0.16 * (1 / 25 + 0.16 / 2)) ** (1 / 3)
    assert hidden_metric(25)(output, reference, batch).item() == pytest.approx(expected, rel=1e-4)


def test_the_hidden_states_are_the_blocks_outputs():
    model = tiny.build("bert")
    batch = tiny.data_for(model)[0]
    with giving_hidden_states(model):
        output = model(**batch)
    wanted = model(**batch, output_hidden_states=True)
    torch.testing.assert_close(output, {"hidden": list(wanted.hidden_states[1:]), "logits": wanted.logits})


@pytest.mark.parametrize("method", ["tune", "greedy"])
def test_a_confident_classifier_is_still_searched(method):
    original = tiny.build("bert")
    original.classifier.bias.data = torch.tensor([100.0, -100.0])  # KL is zero whatever the tiles do.
    data, unseen = tiny.data_for(original), tiny.data_for(original, seed=2)

    def error(**options):
        model = nomac.calibrate(original, data, NOISY, **options)
        return nomac.evaluate(model, unseen, original)["l2"]

    search = {"method": method, "start": "absmax", "resample": False, "steps": 20}
    assert error(**search) < 0.92 * error(method="absmax")


def test_greedy_on_a_classifier_takes_rows_of_tiles_and_then_single_tiles():
    scores = history(tiny.build("bert"), method="greedy", start="absmax", resample=False)["greedy"]
    assert len(scores) == 1 + 2 * 13
    assert scores == sorted(scores, reverse=True)
    gains = [1 - later / earlier for earlier, later in pairwise(scores) if later != earlier]
    assert min(gains) > 0.01
