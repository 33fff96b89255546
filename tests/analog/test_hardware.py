import numpy as np
import pytest
import tiny
import torch

import nomac
from nomac.analog import Device, Noise, load_hardware
from nomac.analog.hardware.config import PRESETS
from nomac.analog.hardware.devices import Hermes

DAY = 86_400


def hardware_file(folder, text):
    (folder / "chip.toml").write_text(text)
    return folder / "chip.toml"


def test_a_file_changes_only_what_it_names(tmp_path):
    hardware = load_hardware(
        hardware_file(tmp_path, 'preset = "hermes"\nage = "1d"\n[dac]\nbits = 10\n[device]\ng_max = 30')
    )
    assert (hardware.name, hardware.age, hardware.dac.bits, hardware.adc.bits) == ("chip.toml", DAY, 10, 8)
    assert hardware.device == Hermes(g_max=30)


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_survive_a_file(preset, tmp_path):
    assert load_hardware(hardware_file(tmp_path, load_hardware(preset).to_toml())) == load_hardware(preset)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[dac]\nbitz = 8", "dac.bitz: unknown key"),
        ("[adc]\nbits = 0", "adc.bits"),
        ("[noise]\noutput = -0.1", "noise.output"),
        ("[noise]\noutput = nan", "noise.output"),
        ("[device]\nnoize = 1", "device.noize"),
        ('[device]\nkind = "flash"', "'flash' is not one of"),
        ('preset = "best"', "preset"),
        ('age = "soon"', "age"),
        ('preset = "reram-wan"\nage = 5', "measured only at"),
        ("[tile\n", "not valid TOML"),
        ('[device]\ntable = "absent.csv"', "no file at"),
    ],
)
def test_a_bad_file_names_the_key_before_any_work(text, message, tmp_path):
    with pytest.raises(nomac.NomacError, match=message):
        nomac.calibrate("no/such-model", None, hardware_file(tmp_path, text))


@pytest.mark.parametrize("preset", ["gaussian", "hermes", "reram-wan", "reram-cmo"])
def test_each_preset_computes_with_its_devices_weights(preset):
    source, x = tiny.mlp(256, 64)[0], torch.randn(256, 256)
    layer = nomac.calibrate(source, [x], load_hardware(preset).changed(noise={"output": 0.01}), method="absmax")
    weight, bias = layer.effective()
    assert 0.01 < (weight - source.weight).norm() / source.weight.norm() < 0.35
    assert tiny.error(layer, lambda x: x @ weight.T + bias, x) < 0.06


@pytest.mark.parametrize("scattered", [False, True])
def test_a_device_is_fitted_from_a_table(scattered, tmp_path):
    rng = np.random.default_rng(0)
    targets = rng.uniform(2, 20, 8000) if scattered else np.repeat([2.0, 8, 14, 20], 2000)
    measured = 0.9 * targets + (0.1 + 0.02 * targets) * rng.standard_normal(8000)
    rows = "".join(f"{t:.4f};{m:.4f}\n".replace(".", ",") for t, m in zip(targets, measured, strict=True))
    (tmp_path / "cells.csv").write_text(f"Wafer 7\nTarget;Measured\n{rows}")
    device = load_hardware(hardware_file(tmp_path, '[device]\ntable = "cells.csv"')).device
    cells = device.program(torch.full((20_000,), 11.0), Noise(0))
    assert (cells.mean(), cells.std(), device.g_max) == pytest.approx((9.9, 0.32, 20), rel=0.08)


def test_a_users_own_device_runs_and_reloads(tmp_path):
    class Leaky(Device):
        kind: str = "leaky"
        half_life: float = 3600

        def read(self, target, programmed, age, noise):
            return programmed * 0.5 ** (age / self.half_life)

    source, x = tiny.mlp(48, 8)[0], tiny.vectors()
    nomac.save(
        nomac.calibrate(source, x, load_hardware("ideal").changed(device=Leaky(half_life=1800)), method="ema"),
        tmp_path,
    )
    torch.testing.assert_close(nomac.load(tmp_path, source).effective()[0], source.weight / 4)
