import json

import pytest
import tiny
import torch

import nomac
from nomac.analog import Bench, SimulatedChip, load_hardware, match_hardware
from nomac.model.matrix import converted_layers

TILES = load_hardware("standard").changed(tile={"rows": 32, "columns": 64})
HIDDEN = TILES.changed(noise={"output": 0.2})
DATA = tiny.vectors(batches=2, size=256)


def ranges(model):
    return torch.cat([layer.input_range.flatten() for layer in converted_layers(model).values()])


def greedy_on(chip, **options):
    return nomac.calibrate(tiny.mlp(), DATA, TILES, chip, method="greedy", **{"start": "absmax"} | options)


class Flaky(SimulatedChip):
    def multiply(self, tile, x):
        if self.calls == 300:
            raise ConnectionError("the probe card lifted")
        return super().multiply(tile, x)


def test_greedy_on_a_chip_beats_its_start_and_leaves_the_final_ranges_loaded():
    chip = SimulatedChip(HIDDEN)
    model = greedy_on(chip)
    assert list(chip._ranges.values()) == ranges(model).tolist()
    assert model.nomac.totals["chip_calls"] == chip.calls
    start = nomac.calibrate(tiny.mlp(), DATA, TILES, method="absmax")
    after, before = (nomac.evaluate(m, tiny.vectors(seed=2), tiny.mlp(), chip=chip)["l2"] for m in (model, start))
    assert after < 0.6 * before


def test_gains_within_the_chips_noise_are_not_accepted():
    model = greedy_on(Bench(SimulatedChip(HIDDEN), repeats=6), step=0.9999, resample=False)
    steps = (ranges(model) / ranges(nomac.calibrate(tiny.mlp(), DATA, TILES, method="absmax"))).log() / -1e-4
    assert steps.sum() < 1.5


def test_snr_measures_the_chips_own_noise():
    on_chip = nomac.calibrate(tiny.mlp(), DATA, TILES, SimulatedChip(HIDDEN), method="snr", snr=5)
    simulated = nomac.calibrate(tiny.mlp(), DATA, HIDDEN, method="snr", snr=5)
    torch.testing.assert_close(ranges(on_chip), ranges(simulated), rtol=0.2, atol=0)


@pytest.mark.parametrize("options", [{}, {"start": "snr"}])
@pytest.mark.parametrize("budget", [0, 10, 300])
def test_the_budget_is_kept(budget, options):
    chip = SimulatedChip(HIDDEN)
    model = greedy_on(Bench(chip, budget=budget), **options)
    assert chip.calls == budget
    assert "budget" in model.nomac.notes[0]
    assert (ranges(model) > 0).all()


def test_a_failed_run_resumes_without_losing_finished_tiles(tmp_path):
    journal = tmp_path / "journal.json"
    with pytest.raises(ConnectionError):
        greedy_on(Bench(Flaky(HIDDEN), journal=journal))
    finished = list(json.loads(journal.read_text())["ranges"].values())
    assert 0 < len(finished) < 6
    resumed = greedy_on(Bench(SimulatedChip(HIDDEN), journal=journal))
    assert ranges(resumed)[: len(finished)].tolist() == finished
    again = greedy_on(Bench(SimulatedChip(HIDDEN), journal=journal))
    assert again.nomac.totals["chip_calls"] <= 6  # One pass, to reach the later blocks.
    assert ranges(again).equal(ranges(resumed))


def test_a_journal_serves_only_the_run_that_wrote_it(tmp_path):
    def run(model=None, data=DATA, hardware=TILES, repeats=2, budget=60, **options):
        bench = Bench(SimulatedChip(), repeats, budget, tmp_path / "journal.json")
        return nomac.calibrate(model or tiny.mlp(), data, hardware, bench, method="greedy", **options)

    run()
    written = tiny.contents(tmp_path)
    other_bias, other_activation = tiny.mlp(), tiny.mlp()
    other_bias[0].bias.data += 1
    other_activation[1] = torch.nn.Tanh()
    for change, cause in (
        ({"model": other_bias}, "another model"),
        ({"model": other_activation}, "another model"),
        ({"data": [100 * x for x in DATA]}, "other data"),
        ({"step": 0.5}, "other settings"),
        ({"metric": "snr"}, "other settings"),
        ({"repeats": 3}, "other settings"),
        ({"hardware": TILES.changed(dac={"bits": 4})}, "other tiles or converters"),
        ({"hardware": TILES.changed(tile={"rows": 16})}, "other tiles or converters"),
    ):
        with pytest.raises(nomac.NomacError, match=cause):
            run(**change)
    assert tiny.contents(tmp_path) == written
    # A run may resume with more calls, and with noise that was matched to the chip anew.
    assert "budget" not in "".join(run(hardware=HIDDEN, budget=None).nomac.notes)


def test_misuse_is_named(tmp_path):
    class Mute(SimulatedChip):
        def multiply(self, tile, x):
            return x[:1]

    (notes := tmp_path / "notes.json").write_text("mine")
    for run, message in (
        (lambda: nomac.calibrate(tiny.mlp(), DATA, chip=SimulatedChip()), "Only snr and greedy"),
        (lambda: greedy_on(object()), "lacks program"),
        (lambda: greedy_on(Mute()), "must answer"),
        (lambda: greedy_on(Bench(SimulatedChip(), journal=notes)), "not a nomac journal"),
    ):
        with pytest.raises(nomac.NomacError, match=message):
            run()
    assert notes.read_text() == "mine"


def test_a_chips_hidden_settings_are_recovered():
    variation = {"gain": 0.9, "offset": 0.05, "column_gain": 0.04, "column_offset": 0.1}
    hidden = load_hardware("standard").changed(
        tile={"rows": 128},
        noise={"output": 0.07, "read": 0.03},
        device={"kind": "gaussian", "noise": 0.05},
        cells={"drift_compensation": False},
        variation=variation,
    )
    found = match_hardware(SimulatedChip(hidden), load_hardware("standard").changed(tile={"rows": 128}))
    assert (found.noise.output, found.device.noise) == pytest.approx((0.07, 0.05), rel=0.03)
    assert found.noise.read == pytest.approx(0.03, rel=0.1)
    assert {key: getattr(found.variation, key) for key in variation} == pytest.approx(variation, abs=0.01)
