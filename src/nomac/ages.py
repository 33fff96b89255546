"""A chip's age as people write it: seconds, or a number with a unit, such as 1h or 2.5y."""

from collections.abc import Sequence

from nomac.errors import NomacError

_UNITS = {"y": 365 * 86_400, "d": 86_400, "h": 3600, "min": 60, "s": 1}


def to_seconds(age: float | str) -> float:
    text = str(age).strip().lower()
    unit = next((unit for unit in _UNITS if text.endswith(unit)), "")
    try:
        return float(text.removesuffix(unit)) * _UNITS.get(unit, 1)
    except ValueError:
        raise NomacError(f"{age!r} is not an age. Give seconds, or a number with s, min, h, d or y.") from None


def ages_in(ages: float | str | Sequence[float | str]) -> list[float]:
    """One age or several, in a list or between commas."""
    items = ages if isinstance(ages, list | tuple) else [ages]
    return [to_seconds(age) for item in items for age in str(item).split(",")]


def spoken(seconds: float) -> str:
    unit = next((unit for unit, length in _UNITS.items() if seconds >= length), "s")
    return f"{seconds / _UNITS[unit]:.3g} {unit}"
