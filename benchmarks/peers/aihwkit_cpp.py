"""Prints the seconds that aihwkit's C++ standard tile takes for 1024 x 768 x 3072. Runs in its own environment."""

import timeit

import torch
from aihwkit.nn import AnalogLinear
from aihwkit.simulator.presets import StandardHWATrainingPreset

layer, x = AnalogLinear(768, 3072, rpu_config=StandardHWATrainingPreset()).eval(), torch.randn(1024, 768)
layer.drift_analog_weights(3600.0)
with torch.no_grad():
    print(min(timeit.repeat(lambda: layer(x), number=1, repeat=2)))
