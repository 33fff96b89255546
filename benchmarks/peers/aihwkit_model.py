"""A model on aihwkit's torch tile: the standard tile without IR drop and read noise, which that tile lacks."""

import torch
from aihwkit.inference import GlobalDriftCompensation, PCMLikeNoiseModel
from aihwkit.inference.calibration import InputRangeCalibrationType, calibrate_input_ranges
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.simulator.configs import TorchInferenceRPUConfig
from aihwkit.simulator.configs.utils import BoundManagementType, NoiseManagementType

METHODS = ("MOVING_STD", "MAX", "CACHE_QUANTILE")


def standard(columns):
    config = TorchInferenceRPUConfig()
    forward, mapping = config.forward, config.mapping
    forward.inp_res, forward.out_res, forward.out_bound, forward.out_noise = 254, 254, 10.0, 0.04
    forward.noise_management, forward.bound_management = NoiseManagementType.NONE, BoundManagementType.NONE
    mapping.max_input_size, mapping.max_output_size = 512, columns
    mapping.weight_scaling_omega, mapping.weight_scaling_columnwise, mapping.digital_bias = 1.0, True, True
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 0
    config.noise_model, config.drift_compensation = PCMLikeNoiseModel(g_max=25.0), GlobalDriftCompensation()
    return config


def convert(model, columns=512):
    return convert_to_analog(model, standard(columns)).eval()


def calibrated_ranges(model, method, batches):
    """The ranges that one of aihwkit's own methods finds, under their state-dict keys."""
    analog = convert(model)
    calibrate_input_ranges(analog, InputRangeCalibrationType[method], [([], b.kwargs) for b in batches], verbose=False)
    return {f"{name}.input_range": tile.input_range.detach().clone() for name, tile in analog.named_analog_tiles()}


def programmed(model, ranges, seed):
    """An hour after programming."""
    torch.manual_seed(seed)
    analog = convert(model)
    analog.load_state_dict(ranges, strict=False)
    assert all(tile.input_range.equal(ranges[f"{name}.input_range"]) for name, tile in analog.named_analog_tiles())
    analog.drift_analog_weights(3600.0)
    return analog
