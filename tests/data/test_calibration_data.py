"""What a conversion fits on, and what its summary is measured on."""

import itertools

import pytest
import tiny
import torch
from torch import nn
from torch.utils.data import DataLoader

import nomac
from nomac.data import batches
from nomac.summary import describe


def test_the_summarys_error_is_that_of_unseen_data():
    # With so few vectors, a layer fits those that it saw far better than any others.
    torch.manual_seed(0)
    original, seen, unseen = nn.Linear(256, 64, bias=False), torch.randn(64, 256), torch.randn(256, 256)
    model = nomac.quantize(original, [seen])
    assert model.nomac.samples + model.nomac.totals["held_back"] == 64
    assert model.nomac.totals["fit"]["l2"] == pytest.approx(tiny.error(model, original, unseen), rel=0.15)
    assert tiny.error(model, original, seen) < 0.8 * tiny.error(model, original, unseen)


def test_asking_for_all_the_samples_fits_on_all():
    record = nomac.quantize(tiny.mlp(), tiny.vectors(batches=2), samples=128).nomac
    assert (record.samples, "fit" in record.totals) == (128, False)


def test_held_back_samples_change_no_fit():
    x = torch.cat(tiny.vectors(batches=2))
    other = torch.cat([x[:-8], 100 * x[-8:]])
    first, second = (nomac.calibrate(tiny.mlp(), [data], steps=2) for data in (x, other))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.nomac.totals["fit"] != second.nomac.totals["fit"]


def test_a_file_gives_spare_samples_and_too_little_data_no_figure(folders, text):
    record = nomac.quantize(folders["llama"], text, samples=4).nomac
    assert record.samples == 4
    assert record.totals["fit"].keys() == {"kl", "l2"}
    record = nomac.quantize(tiny.mlp(), [tiny.vectors()[0][:3]]).nomac
    assert (record.samples, "fit" in record.totals) == (3, False)
    assert "No error was measured" in describe(record)


@pytest.mark.parametrize("form", [DataLoader, lambda rows: iter(rows.split(1)), lambda rows: rows.split(1)])
@pytest.mark.parametrize("samples", [None, 40])
def test_sorted_data_is_sampled_all_along(form, samples):
    rows = torch.arange(1.0, 1001)[:, None].repeat(1, 4)
    model = nomac.calibrate(nn.Linear(4, 4), form(rows), method="absmax", samples=samples)
    assert model.input_range > 900
    assert model.nomac.samples == (samples or 248)


def test_a_loader_loads_only_what_is_taken():
    class Rows:
        loaded = 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            self.loaded += 1
            return torch.ones(48)

    nomac.quantize(tiny.mlp(), DataLoader(rows := Rows()), samples=32)
    assert rows.loaded < 40


def test_a_stream_with_no_end_is_cut_and_that_is_said(monkeypatch):
    monkeypatch.setattr(batches, "LONGEST_STREAM", 50)
    record = nomac.quantize(tiny.mlp(), itertools.cycle(tiny.vectors()), samples=128).nomac
    assert record.samples == 128
    assert "first 50 batches" in record.notes[0]


def test_a_generator_may_fill_the_same_tensor_again():
    def refilled():
        buffer = torch.empty(64, 48)
        for x in tiny.vectors():
            yield buffer.copy_(x)

    found, wanted = (nomac.quantize(tiny.mlp(), data) for data in (refilled(), tiny.vectors()))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_a_batch_whose_first_axis_is_time_is_never_cut():
    torch.manual_seed(0)
    original, lengths = nn.TransformerEncoderLayer(32, 4, 48).eval(), set()
    original.register_forward_hook(lambda _, args, output: lengths.add(len(output)))
    batch = {"src": torch.randn(10, 4, 32), "src_key_padding_mask": torch.zeros(4, 10, dtype=torch.bool)}
    nomac.calibrate(original, [batch], steps=2)
    assert lengths == {10}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = tiny.mlp(48, 5)

    def forward(self, x):
        y = self.head(x)
        return [{"boxes": y[y[:, 4] > y[:, 4].mean(), :4]}]


def test_outputs_that_cannot_be_compared_cost_only_the_figure():
    for model in (
        nomac.quantize(Detector(), tiny.vectors()),
        nomac.calibrate(Detector(), tiny.vectors(), method="ema"),
    ):
        assert model(tiny.vectors()[0])[0]["boxes"].shape[1] == 4


def padded(ids, lengths):
    mask = (torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]).long()
    return ids * mask, mask


def test_padding_is_no_input_of_an_expert():
    original = tiny.build("mixtral")
    ids, mask = padded(tiny.data_for(original)[0]["input_ids"], [24, 9, 9, 4])
    record = nomac.quantize(original, [{"input_ids": ids, "attention_mask": mask}], method="ref").nomac
    seen = [layer["vectors"] for name, layer in record.layers.items() if "0.mlp.experts.down" in name]
    assert sum(seen) == 2 * mask.sum()


def test_a_source_and_a_target_of_equal_length_keep_their_own_masks():
    original, ids = tiny.build("t5"), torch.randint(3, 32, (4, 12), generator=torch.Generator().manual_seed(0))
    source, mask = padded(ids, [2, 2, 5, 12])
    batch = {"input_ids": source, "attention_mask": mask, "decoder_input_ids": ids}
    model = nomac.quantize(original, [batch])
    counts = {name: layer["vectors"] for name, layer in model.nomac.layers.items()}
    assert counts["decoder.block.0.layer.1.EncDecAttention.q"] == ids.numel()
    assert counts["decoder.block.0.layer.1.EncDecAttention.k"] == mask.sum()
    assert nomac.evaluate(model, [batch], original)["l2"] == pytest.approx(tiny.error(model, original, batch))


@pytest.mark.parametrize("options", [{}, {"act_bits": 4, "act_scale": "static"}, {"hadamard": False}])
def test_a_size_that_cannot_be_met_is_refused_before_any_layer_is_solved(options, tmp_path):
    original = tiny.build("llama")
    data = tiny.data_for(original)
    least = nomac.quantize(original, data, bits=2, **options).nomac.totals["bits"]
    with pytest.raises(nomac.NomacError, match=r"must be at least .* --bases 1"):
        nomac.quantize(original, data, target_bits=least - 0.005, work_dir=tmp_path, **options)
    assert not any(tmp_path.rglob("*.safetensors"))
    assert nomac.quantize(original, data, target_bits=least + 0.001, **options).nomac.totals["bits"] <= least + 0.001
