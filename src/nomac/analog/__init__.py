"""The analog target: layers on noisy crossbar tiles, each with its own DAC range."""

from nomac.analog.chip.bench import Bench
from nomac.analog.chip.interface import Chip, SimulatedChip, TileName
from nomac.analog.chip.matching import match_hardware
from nomac.analog.hardware.config import Hardware, load_hardware
from nomac.analog.hardware.devices import Device
from nomac.analog.hardware.noise import Noise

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
