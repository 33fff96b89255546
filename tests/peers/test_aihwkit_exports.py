"""Exported ranges on the torch tiles of aihwkit and aihwkit-lightning."""

import pytest
import torch
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.simulator.configs import InferenceRPUConfig, TorchInferenceRPUConfig
from aihwkit.simulator.configs.utils import BoundManagementType, NoiseManagementType
from aihwkit_lightning.nn.conversion import convert_to_analog as convert_to_lightning
from aihwkit_lightning.simulator.configs import TorchInferenceRPUConfig as LightningConfig
from aihwkit_lightning.simulator.configs import WeightClipType
from safetensors.torch import load_file
from tiny import QUIET
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import nomac


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(7, 4, 3), nn.Flatten(), nn.Linear(100, 70), nn.ReLU(), nn.Linear(70, 20), nn.Linear(20, 5)
    )


IMAGES = list(torch.randn(4, 32, 7, 7, 7, generator=torch.Generator().manual_seed(0)))


def quiet_config(rows=512, columns=512, kind=TorchInferenceRPUConfig):
    """One of aihwkit's tiles, set up as a tile of ours with static ranges."""
    config = kind()
    forward, mapping = config.forward, config.mapping
    forward.inp_res, forward.out_res, forward.out_bound, forward.out_noise = 254, 254, 10.0, 0.0
    forward.noise_management, forward.bound_management = NoiseManagementType.NONE, BoundManagementType.NONE
    mapping.max_input_size, mapping.max_output_size = rows, columns
    mapping.weight_scaling_omega, mapping.weight_scaling_columnwise, mapping.digital_bias = 1.0, True, True
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 0
    config.drift_compensation = None
    return config


def lightning_config():
    config = LightningConfig()
    config.forward.inp_res, config.forward.out_res, config.forward.out_bound = 254, 254, 10
    config.mapping.max_input_size, config.clip.type = 32, WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 0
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
    theirs = convert_to_lightning(network(), lightning_config()).eval()
    assert not theirs.load_state_dict(load_file(tmp_path / "ranges.safetensors"), strict=False).unexpected_keys
    assert_same_but_for_ties(theirs(IMAGES[0]), model(IMAGES[0]))


def hooked(layer):
    layer.register_forward_hook(lambda module, args, y: -y)
    return layer


def twice(layer):
    return nn.Sequential(layer, nn.Tanh(), layer)


LAYERS = {
    "Conv1d": (lambda: nn.Conv1d(4, 4, 3), "", ""),
    "Conv1d over tiles": (lambda: nn.Conv1d(16, 4, 3), "single tile", ""),
    "Conv3d over tiles": (lambda: nn.Conv3d(4, 4, 3), "single tile", ""),
    "dilated Conv1d": (lambda: nn.Conv1d(4, 4, 3, dilation=2), "dilated", "dilated"),
    "dilated Conv2d": (lambda: nn.Conv2d(2, 4, 3, dilation=2), "", ""),
    "reflecting": (lambda: nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), "zeros", "zeros"),
    "same": (lambda: nn.Conv2d(2, 4, 3, padding="same"), "as numbers", "as numbers"),
    "normalised": (lambda: weight_norm(nn.Conv2d(2, 4, 3)), "leaves Parametrized", "leaves Parametrized"),
    "hooked": (lambda: hooked(nn.Conv2d(2, 4, 3)), "hooks", "hooks"),
    "shared": (lambda: twice(nn.Conv2d(2, 2, 3)), "several places", "several places"),
}


def in_tool(tool, original, ranges):
    if tool == "aihwkit":
        # Of its tiles, only the C++ one runs a Conv1d.
        theirs = convert_to_analog(original, quiet_config(32, 32, InferenceRPUConfig))
    else:
        theirs = convert_to_lightning(original, lightning_config())
    theirs.eval().load_state_dict(ranges, strict=False)
    return theirs


@pytest.mark.parametrize("tool", ["aihwkit", "aihwkit-lightning"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_in_the_tool_or_is_refused_with_the_reason(name, tool, tmp_path):
    torch.manual_seed(0)
    build, *reasons = LAYERS[name]
    original, reason = nn.Sequential(build()).eval(), reasons[tool != "aihwkit"]
    first = next(module for module in original.modules() if hasattr(module, "kernel_size"))
    x = torch.randn(8, first.in_channels, *[7] * len(first.kernel_size))
    model = nomac.calibrate(original, [x], QUIET.changed(tile={"rows": 32, "columns": 32}), method="absmax")
    if reason:
        with pytest.raises(nomac.NomacError, match=reason):
            nomac.export(model, tool, tmp_path / "ranges")
    else:
        nomac.export(model, tool, tmp_path / "ranges")
        found, wanted = in_tool(tool, original, load_file(tmp_path / "ranges"))(x), model(x)
        assert (found - wanted).norm() < 0.2 * (original(x) - wanted).norm()
