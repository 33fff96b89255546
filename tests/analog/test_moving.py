import pytest
import tiny
import torch
from torch import nn

import nomac
from nomac.analog import load_hardware
from nomac.summary import describe

SMALL = load_hardware("standard").changed(
    name="small", tile={"rows": 16, "columns": 32}, adc={"adjustable": True}, cells={"adjustable": True}
)
DATA = tiny.vectors()


@pytest.fixture
def model():
    return nomac.calibrate(tiny.mlp(), DATA, SMALL, steps=10)


def state(model):
    return {key: value.tolist() for key, value in model.state_dict().items()}


@pytest.mark.parametrize("reload", [False, True])
def test_other_tile_sizes_and_back_lose_nothing(model, reload, tmp_path):
    before, record, output = state(model), model.nomac.model_dump(mode="json"), model(DATA[0])
    assert {"0.adc_range", "0.column_top"} <= before.keys()
    for hardware in ("hermes", SMALL.changed(tile={"rows": 20, "columns": 7}), SMALL):
        nomac.configure(model, hardware)
        if reload:
            nomac.save(model, tmp_path)
            model = nomac.load(tmp_path, tiny.mlp())
    assert state(model) == before
    assert model.nomac.model_dump(mode="json") == record
    assert model(DATA[0]).equal(output)


def test_a_new_tile_takes_the_widest_calibrated_range_that_it_overlaps(model):
    model[0].input_range = torch.tensor([[1.0, 6.0], [3.0, 4.0], [5.0, 2.0]])
    assert nomac.configure(model, "standard")[0].input_range.tolist() == [[6]]
    nomac.configure(model, SMALL.changed(tile={"rows": 24, "columns": 22}))
    assert model[0].input_range.tolist() == [[3, 6, 6], [5, 5, 4]]


def test_the_summary_names_the_present_hardware_and_that_of_its_figures(model):
    at_home = describe(model.nomac)
    assert "other hardware" not in at_home
    summary = describe(nomac.configure(model, "hermes", age="1y").nomac)
    assert "Hardware: hermes at an age of 1 y, on 3 tiles." in summary
    assert "figures below are of: small at an age of 1 h, with tiles of 16 x 32." in summary
    assert describe(nomac.configure(model, SMALL).nomac) == at_home


def test_evaluating_on_other_hardware_leaves_ranges_and_record(model):
    nomac.configure(model, SMALL.changed(tile={"rows": 24}))
    before, record = state(model), model.nomac.model_dump()
    nomac.evaluate(model, DATA[:1], tiny.mlp(), hardware="standard", seeds=1)
    assert (state(model), model.nomac.model_dump()) == (before, record)


def test_too_many_tiles_are_refused_wherever_hardware_is_given():
    original, data = nn.Sequential(nn.Linear(800, 800), nn.Linear(800, 800)), [torch.randn(4, 800)]
    specks = SMALL.changed(tile={"rows": 1, "columns": 1})
    model = nomac.calibrate(original, data, "ideal", method="absmax")
    for run in (
        lambda: nomac.calibrate(original, data, specks),
        lambda: nomac.configure(model, specks),
        lambda: nomac.evaluate(model, data, original, hardware=specks),
    ):
        with pytest.raises(nomac.NomacError, match="1280000 tiles of 1 x 1; the limit is 1000000"):
            run()
    assert model[0].hardware.name == model.nomac.totals["hardware"] == "ideal"
