"""From a tile's weights to the conductances of its devices, and back to the weights that it really has."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nomac.analog.hardware.config import Hardware
from nomac.analog.hardware.noise import Noise
from nomac.analog.simulator.circuit import effective_conductances


@dataclass(frozen=True)
class Conductances:
    """Each is [slices, devices, columns, rows] in microsiemens. A pair's positive device comes first."""

    programmed: Tensor
    aged: Tensor


def targets_for(weights: Tensor, hardware: Hardware) -> Tensor:
    """[devices, columns, rows] for weights in [-1, 1]."""
    device = hardware.device
    shares = torch.stack([weights, -weights]).clamp_(min=0) if device.paired else (weights[None] + 1) / 2
    return shares.mul_(device.g_max - device.g_min).add_(device.g_min)


def program(weights: Tensor, hardware: Hardware, key: int) -> Conductances:
    """Set a tile's devices. Each slice makes up for the error that those before it were found to have."""
    device, cells = hardware.device, hardware.cells
    shares, missing, states = _significances(hardware), weights, []
    for index, share in enumerate(shares):
        target = targets_for((missing / sum(shares[index:])).clamp_(-1, 1), hardware)
        programmed = device.program(target, Noise(key, index, "program"))
        aged = device.read(target, programmed, hardware.age, Noise(key, index, "read"))
        if cells.stuck_low or cells.stuck_high:
            luck = Noise(key, index, "stuck").uniform(target)
            programmed, aged = (
                g.masked_fill(luck < cells.stuck_low, device.g_min).masked_fill(
                    luck > 1 - cells.stuck_high, device.g_max
                )
                for g in (programmed, aged)
            )
        states.append((programmed, aged))
        if index + 1 < len(shares):
            missing = missing - share * _difference(programmed, hardware)
    return Conductances(
        *(torch.stack(state) if len(state) > 1 else state[0][None] for state in zip(*states, strict=True))
    )


def weights_from(conductances: Tensor, hardware: Hardware) -> Tensor:
    """The [columns, rows] matrix that the ADCs see. Each slice and each sign is an array with its own wires."""
    if hardware.wires.model == "kirchhoff":
        if not hardware.device.paired:  # The middle of the range comes from a reference array.
            middle = (hardware.device.g_min + hardware.device.g_max) / 2
            conductances = torch.cat([conductances, torch.full_like(conductances, middle)], 1)
        arrays = [effective_conductances(array, hardware.wires) for array in conductances.flatten(0, 1)]
        conductances = torch.stack(arrays).view_as(conductances)
    parts = [
        _difference(pair, hardware).mul_(share)
        for pair, share in zip(conductances, _significances(hardware), strict=True)
    ]
    return sum(parts[1:], parts[0])


def _difference(devices: Tensor, hardware: Hardware) -> Tensor:
    low, high = hardware.device.g_min, hardware.device.g_max
    reference = devices[1] if len(devices) == 2 else (low + high) / 2
    return (devices[0] - reference).div_(high - low if hardware.device.paired else (high - low) / 2)


def _significances(hardware: Hardware) -> list[float]:
    powers = [hardware.cells.significance**-index for index in range(hardware.cells.slices)]
    return [power / sum(powers) for power in powers]
