"""A hardware description whose noise matches a chip's, from the chip's answers to probe inputs."""

import math

import torch
from torch import Tensor

from nomac.analog.chip.interface import Chip, TileName
from nomac.analog.hardware.config import Hardware, HardwareLike, load_hardware
from nomac.errors import NomacError

_VECTORS_A_ROW = 8
_WEIGHT_SPREAD = 0.3  # about that of a trained layer's columns once their largest weight is 1


def match_hardware(chip: Chip, like: HardwareLike = "standard", tiles: int = 4, seed: int = 0) -> Hardware:
    """`like` gives the chip's known sizes and converters. The rest is measured on `tiles` tiles, named "probe".

    Answers to zeros give the offsets and the output noise. A regression on random inputs gives the weights
    that each tile really has, so its gains and its weight noise, and what the regression leaves gives the read
    noise. Drift and IR drop at the time of the probe count as gain and weight noise.
    """
    if tiles < 1:
        raise NomacError("tiles must be at least 1.")
    known, generator = load_hardware(like), torch.Generator().manual_seed(seed)
    probes = [_probe(chip, TileName("probe", 0, index), known, generator) for index in range(tiles)]
    found = {key: torch.stack([probe[key] for probe in probes]) for key in probes[0]}
    gain = found["gain"].mean().item()
    if not gain > 0.05:
        raise NomacError(f"The chip's answers do not follow its weights (a gain of {gain:.2g}). Check `multiply`.")

    def root(variance: Tensor) -> float:
        return math.sqrt(max(0.0, variance.mean().item()))

    def spreads(key: str) -> dict[str, float]:
        """Less what the estimates' own errors add."""
        values, columns = found[key], found[key].shape[1]
        within = values.var(1) if columns > 1 else torch.zeros(1)
        between = values.mean(1).var() - within.mean() / columns if tiles > 1 else torch.zeros(1)
        return {
            key: values.mean().item(),
            f"column_{key}": root(within - found[f"{key}_doubt"]),
            f"tile_{key}": root(between),
        }

    rounding = (known.adc.range / known.adc.levels) ** 2 / 12 * known.adc.enabled
    return known.changed(
        name="matched",
        noise={"output": root(found["silence"] - rounding), "read": root(found["read"])},
        device={"kind": "gaussian", "noise": root(found["weights"])},
        cells={"drift_compensation": False, "slices": 1, "stuck_low": 0, "stuck_high": 0},
        wires={"model": "none"},
        variation=spreads("gain") | spreads("offset"),
    )


def _probe(chip: Chip, name: TileName, known: Hardware, generator: torch.Generator) -> dict[str, Tensor]:
    rows, columns = min(known.tile.rows, 512), min(known.tile.columns, 128)
    weights = (torch.randn(columns, rows, generator=generator) * _WEIGHT_SPREAD).clamp(-1, 1)
    chip.program(name, weights)
    chip.set_range(name, 1.0)
    # Inputs on the DAC's grid meet no rounding, and are small enough to keep clear of the ADC's bound.
    count, levels = max(2048, _VECTORS_A_ROW * rows), known.dac.levels
    top = max(1, round(levels * min(1.0, known.adc.range / 3 / (_WEIGHT_SPREAD * math.sqrt(rows)))))
    x = torch.randint(-top, top + 1, (count, rows), generator=generator) / levels
    silence, answers = (torch.as_tensor(chip.multiply(name, inputs)).double() for inputs in (0 * x, x))

    x, weights, offset = x.double(), weights.double(), silence.mean(0)
    real = torch.linalg.lstsq(x, answers - offset).solution.T
    residual = (answers - offset - x @ real.T).square().sum() / ((count - rows) * columns)
    doubt = residual * torch.linalg.inv(x.T @ x).diagonal().mean()
    lengths = weights.square().sum(1)
    gain = (real * weights).sum(1) / lengths
    error = (real - gain[:, None] * weights).square().sum() / (columns * max(1, rows - 1))
    return {
        "silence": silence.var(0).mean(),
        "offset": offset,
        "offset_doubt": silence.var(0).mean() / count,
        "gain": gain,
        "gain_doubt": (error / lengths).mean(),
        "weights": (error - doubt) / gain.mean() ** 2,
        "read": (residual - silence.var(0).mean()) / (x.square() @ real.abs().T).mean(),
    }
