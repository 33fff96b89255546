"""The analog target: layers on noisy crossbar tiles, each with its own DAC range."""

from nomac.analog.bench import Bench
from nomac.analog.chip import Chip, SimulatedChip, TileName
from nomac.analog.devices import Device
from nomac.analog.hardware import Hardware, load_hardware
from nomac.analog.matching import match_hardware
from nomac.analog.noise import Noise

__all__ = [
    "Bench",
    "Chip",
    "Device",
    "Hardware",
    "Noise",
    "SimulatedChip",
    "TileName",
    "load_hardware",
    "match_hardware",
]
