"""Exported ranges on the torch tiles of aihwkit and aihwkit-lightning."""

import pytest
import torch
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.simulator.configs import TorchInferenceRPUConfig
from aihwkit.simulator.configs.utils import BoundManagementType, NoiseManagementType
from aihwkit_lightning.nn.conversion import convert_to_analog as convert_to_lightning
from aihwkit_lightning.simulator.configs import TorchInferenceRPUConfig as LightningConfig
from aihwkit_lightning.simulator.configs import WeightClipType
from safetensors.torch import load_file
from tiny import QUIET
from torch import nn

import nomac


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(7, 4, 3), nn.Flatten(), nn.Linear(100, 70), nn.ReLU(), nn.Linear(70, 20), nn.Linear(20, 5)
    )


IMAGES = list(torch.randn(4, 32, 7, 7, 7, generator=torch.Generator().manual_seed(0)))


def quiet_config(rows=512, columns=512):
    """aihwkit's torch tile, set up as a tile of ours with static ranges."""
    config = TorchInferenceRPUConfig()
    forward, mapping = config.forward, config.mapping
    forward.inp_res, forward.out_res, forward.out_bound, forward.out_noise = 254, 254, 10.0, 0.0
    forward.noise_management, forward.bound_management = NoiseManagementType.NONE, BoundManagementType.NONE
    mapping.max_input_size, mapping.max_output_size = rows, columns
    mapping.weight_scaling_omega, mapping.weight_scaling_columnwise, mapping.digital_bias = 1.0, True, True
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 0
    config.drift_compensation = None
    return config


def assert_same_but_for_ties(found, wanted):
    assert ((found - wanted).abs() > 1e-4).any(1).float().mean() < 0.1


@pytest.mark.parametrize("columns", [32, 0])
def test_aihwkit_reproduces_a_model_from_its_exported_ranges(columns, tmp_path):
    model = nomac.calibrate(network(), IMAGES, QUIET.changed(tile={"rows": 32, "columns": columns or 999}), steps=10)
    nomac.export(model, "aihwkit", tmp_path / "ranges.safetensors")
    theirs = convert_to_analog(network(), quiet_config(32, columns)).eval()
    theirs.load_state_dict(load_file(tmp_path / "ranges.safetensors"), strict=False)
    assert_same_but_for_ties(theirs(IMAGES[0]), model(IMAGES[0]))


def test_lightning_reproduces_a_model_from_its_exported_ranges(tmp_path):
    model = nomac.calibrate(network(), IMAGES, QUIET.changed(tile={"rows": 32}), steps=10)
    nomac.export(model, "aihwkit-lightning", tmp_path / "ranges.safetensors")
    config = LightningConfig()
    config.forward.inp_res, config.forward.out_res, config.forward.out_bound = 254, 254, 10
    config.mapping.max_input_size, config.clip.type = 32, WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 0
    theirs = convert_to_lightning(network(), config).eval()
    assert not theirs.load_state_dict(load_file(tmp_path / "ranges.safetensors"), strict=False).unexpected_keys
    assert_same_but_for_ties(theirs(IMAGES[0]), model(IMAGES[0]))
