"""How far a figure may be from its value on all data like the samples, at 95 % confidence.

Each figure is a total over a count. Both are sums over the samples, which come here as an array of
[samples, (total, count)]. Samples are taken as independent of each other, and the positions within one are not.
"""

import math

import numpy as np
from numpy.typing import NDArray

type Sums = NDArray[np.float64]
type Interval = tuple[float, float]

_CONFIDENCE = 0.95
_Z = 1.959963984540054  # the normal distribution's quantile for that confidence
_LARGEST_LOG = 700  # math.exp overflows soon after this


def value_of(name: str, total: float, count: float) -> float:
    """A figure from its total and its count."""
    if name.endswith("perplexity"):
        return _exp(total / count)
    return math.sqrt(total / count) if name == "l2" else total / count


def is_share(name: str) -> bool:
    return name.endswith(("accuracy", "agreement"))


def interval(name: str, value: float, sums: Sums) -> Interval | None:
    """The interval round a figure's value, or None if the samples are too few to tell."""
    sums = sums[sums[:, 1] > 0]
    if is_share(name):
        return _wilson(sums)
    return _scaled(value, _log_deviations(name, sums))


def compare(name: str, value: float, sums: Sums, base: float, base_sums: Sums) -> dict[str, float]:
    """A figure against another model's on the same samples, with the paired interval as `_low` and `_high`.

    Shares give their difference as `_gap`, and other figures their `_ratio`.
    """
    scored = (sums[:, 1] > 0) | (base_sums[:, 1] > 0)
    sums, base_sums = sums[scored], base_sums[scored]
    if is_share(name):
        return with_ends(f"{name}_gap", value - base, _paired_shares(sums, base_sums))
    if value <= 0 or base <= 0:
        return {}
    deviations = _log_deviations(name, sums) - _log_deviations(name, base_sums)
    return with_ends(f"{name}_ratio", value / base, _scaled(value / base, deviations))


def with_ends(name: str, value: float, ends: Interval | None) -> dict[str, float]:
    if ends is None:
        return {name: value}
    return {name: value, f"{name}_low": min(ends[0], value), f"{name}_high": max(ends[1], value)}


def _wilson(sums: Sums) -> Interval:
    """Wilson's interval, which holds for few samples and near 0 or 1.

    Samples with several positions count as the number of independent positions that would have the same variance.
    """
    samples, (right, positions) = len(sums), sums.sum(0)
    share, effective = right / positions, samples
    if positions > samples > 1 and (error := _half_width(_deviations(sums)) / _Z) > 0:
        effective = min(positions, share * (1 - share) / error**2)
    weight = _Z**2 / effective
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(max(0, weight * share * (1 - share)) + weight**2 / 4) / (1 + weight)
    return max(0.0, float(centre - reach)), min(1.0, float(centre + reach))


def _paired_shares(sums: Sums, base_sums: Sums) -> Interval | None:
    """The interval of the mean difference between two models' hits.

    One more position is counted for each model as the only one that is right. Otherwise two models that happen to
    agree on a few samples would be called equal with certainty.
    """
    if len(sums) < 2:
        return None
    differences = np.stack([sums[:, 0] - base_sums[:, 0], sums[:, 1]], 1)
    differences = np.concatenate([differences, [[1, 1], [-1, 1]]])
    total, count = differences.sum(0)
    reach = _half_width(_deviations(differences), len(sums))
    return max(-1.0, float(total / count - reach)), min(1.0, float(total / count + reach))


def _deviations(sums: Sums) -> Sums:
    """How much each sample moves the total over the count, to first order."""
    total, count = sums.sum(0)
    return (sums[:, 0] - total / count * sums[:, 1]) / count


def _log_deviations(name: str, sums: Sums) -> Sums:
    """How much each sample moves the logarithm of a figure. On that scale an interval stays above zero."""
    total, count = sums.sum(0)
    if name.endswith("perplexity"):
        return _deviations(sums)
    if total <= 0:
        return np.zeros(len(sums))
    return _deviations(sums) * count / total / (2 if name == "l2" else 1)


def _scaled(value: float, log_deviations: Sums) -> Interval | None:
    if len(log_deviations) < 2:
        return None
    factor = _exp(_half_width(log_deviations))
    return value / factor, min(value * factor, _exp(math.inf))


def _half_width(deviations: Sums, samples: int | None = None) -> float:
    """Half of Student's interval. `samples` is how many of the deviations are real, if not all."""
    from scipy.special import stdtrit

    samples = samples or len(deviations)
    variance = np.square(deviations).sum() * samples / (samples - 1)
    return float(stdtrit(samples - 1, (1 + _CONFIDENCE) / 2) * math.sqrt(variance))


def _exp(log: float) -> float:
    return math.exp(min(log, _LARGEST_LOG))
