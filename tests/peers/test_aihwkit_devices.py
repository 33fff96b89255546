"""Our device models against aihwkit's."""

import pytest
import torch
from aihwkit import inference as aihwkit
from aihwkit.inference.noise.hermes import HermesNoiseModel
from aihwkit.inference.noise.reram import ReRamCMONoiseModel, ReRamWan2022NoiseModel

from nomac.analog import Noise
from nomac.analog.hardware.devices import CmoReram, Hermes, Pcm, SingleHermes, WanReram

DAY = 86_400


@pytest.mark.parametrize(
    ("ours", "theirs", "ages"),
    [
        (Pcm(), aihwkit.PCMLikeNoiseModel(g_max=25), (0, 3600, 365 * DAY)),
        (Hermes(), HermesNoiseModel(num_devices=2), (0, 3600, 365 * DAY)),
        (SingleHermes(), HermesNoiseModel(num_devices=1), (0, 3600, 365 * DAY)),
        (WanReram(), ReRamWan2022NoiseModel(g_max=40), (1, DAY, 2 * DAY)),
        (CmoReram(), ReRamCMONoiseModel(g_max=88.2, g_min=9, acceptance_range=0.2), (1, 3600, 365 * DAY)),
        (
            CmoReram(window="wide"),
            ReRamCMONoiseModel(g_max=88.2, g_min=9, acceptance_range=2),
            (1, 3600, 365 * DAY),
        ),
    ],
)
def test_devices_agree_with_aihwkits_at_three_ages(ours, theirs, ages):
    torch.manual_seed(0)
    shares = torch.tensor([0.02, 0.1, 0.25, 0.5, 0.8, 1.0])[:, None].repeat(1, 40_000)
    target = ours.g_min + shares * (ours.g_max - ours.g_min)
    for age in ages:
        own = ours.read(target, ours.program(target, Noise(0)), age, Noise(1))
        programmed = theirs.apply_programming_noise_to_conductance(target.clone())
        state = theirs.generate_drift_coefficients(target.clone())
        wanted = theirs.apply_drift_noise_to_conductance(programmed, state, age)
        assert ((own.mean(1) - wanted.mean(1)).abs() < 0.03 * wanted.std(1)).all()
        torch.testing.assert_close(own.std(1), wanted.std(1), rtol=0.03, atol=0)
