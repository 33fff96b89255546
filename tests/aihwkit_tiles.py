"""aihwkit's torch tile, set up as a tile of ours with static ranges."""

from aihwkit.simulator.configs import TorchInferenceRPUConfig
from aihwkit.simulator.configs.utils import BoundManagementType, NoiseManagementType

from nomac.analog import load_hardware

QUIET = load_hardware("standard").changed(
    noise={"output": 0, "read": 0},
    device={"kind": "ideal"},
    wires={"model": "none"},
    cells={"drift_compensation": False},
)


def quiet_config(rows=512, columns=512):
    config = TorchInferenceRPUConfig()
    forward, mapping = config.forward, config.mapping
    forward.inp_res, forward.out_res, forward.out_bound, forward.out_noise = 254, 254, 10.0, 0.0
    forward.noise_management, forward.bound_management = NoiseManagementType.NONE, BoundManagementType.NONE
    mapping.max_input_size, mapping.max_output_size = rows, columns
    mapping.weight_scaling_omega, mapping.weight_scaling_columnwise, mapping.digital_bias = 1.0, True, True
    config.pre_post.input_range.enable, config.pre_post.input_range.init_from_data = True, 0
    config.drift_compensation = None
    return config
