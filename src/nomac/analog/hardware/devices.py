"""Memory devices: what a cell's conductance becomes when it is programmed, and as it ages.

Conductances are in microsiemens and times in seconds. r is a conductance over `g_max`, and xi a normal draw.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor

from nomac.analog.hardware.noise import Noise

DEVICES: dict[str, type[Device]] = {}


class Section(BaseModel):
    """A part of a hardware description. A misspelt key is an error, never a default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Device(Section):
    """An exact device. Subclass it with a `kind` of your own, and override `program`, `read` or both."""

    kind: str = "ideal"
    g_max: float = Field(default=25.0, gt=0)
    g_min: float = Field(default=0.0, ge=0)
    # A weight is the difference of a pair, or else one device's distance from the middle of its range.
    paired: ClassVar[bool] = True

    def program(self, target: Tensor, noise: Noise) -> Tensor:
        """The conductances that cells take when they are set to `target`."""
        return target

    def read(self, target: Tensor, programmed: Tensor, age: float, noise: Noise) -> Tensor:
        """Their conductances `age` seconds later. `noise` gives the same draws at every age."""
        return programmed

    def check_age(self, age: float) -> None:
        """Raise ValueError for an age that the model does not cover."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.g_min >= self.g_max:
            raise ValueError("g_min must be below g_max")
        return self

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "kind" not in cls.__annotations__:
            raise TypeError(f'{cls.__name__} needs a name of its own for checkpoints: kind: str = "..."')
        DEVICES[cls.model_fields["kind"].default] = cls


DEVICES["ideal"] = Device


def _polynomial(r: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The coefficients are those of r^0, r^1, ..."""
    total = torch.full_like(r, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total.mul_(r).add_(coefficient)
    return total


def _falling(log_r: Tensor, offset: float, slope: float, low: float, high: float) -> Tensor:
    return (log_r * -slope).add_(offset).clamp_(low, high)


class Gaussian(Device):
    """Each weight is off by `noise` times the full range, once and for all."""

    kind: str = "gaussian"
    noise: float = Field(default=0.02, ge=0)

    def program(self, target: Tensor, noise: Noise) -> Tensor:
        return target + self.noise * (self.g_max - self.g_min) / math.sqrt(2) * noise.normal(target)


class Pcm(Device):
    """Phase-change memory as in Rasch et al. 2023, Eqs. 7-13, with aihwkit's noise on the idle device too.

    Programming adds sigma(r) xi. Drift multiplies by ((t + t0) / t0)^-nu, with nu drawn once a device. 1/f noise
    multiplies by 1 + q(r) sqrt(ln((t + t0 + t_read) / (2 t_read))) xi.
    """

    kind: str = "pcm"
    _TIMES: ClassVar[tuple[float, float]] = (20.0, 250e-9)  # t0 and t_read
    _SPREAD: ClassVar[tuple[float, ...]] = (0.26348, 1.9650, -1.1731)  # at the default g_max

    def program(self, target: Tensor, noise: Noise) -> Tensor:
        spread = _polynomial(target / self.g_max, self._SPREAD)
        stretch = self.g_max / type(self).model_fields["g_max"].default
        return target.addcmul(spread, noise.normal(target), value=stretch).clamp_(min=0)

    def read(self, target: Tensor, programmed: Tensor, age: float, noise: Noise) -> Tensor:
        t0, t_read = self._TIMES
        mean, spread = self._drift((target / self.g_max).clamp_(min=1e-7))
        nu = mean.addcmul_(spread, noise.normal(target)).abs_()
        drifted = nu.mul_(-math.log1p(age / t0)).exp_().mul_(programmed)
        growth = math.sqrt(math.log((age + t0 + t_read) / (2 * t_read)))
        flicker = self._flicker((programmed / self.g_max).clamp_(min=1e-7)).mul_(noise.normal(target))
        return drifted.mul_(flicker.mul_(growth).add_(1)).clamp_(min=0)

    def _drift(self, r: Tensor) -> tuple[Tensor, Tensor]:
        log_r = r.log()
        return _falling(log_r, 0.0244, 0.0155, 0.049, 0.1), _falling(log_r, -0.0059, 0.0125, 0.008, 0.045)

    def _flicker(self, r: Tensor) -> Tensor:
        return r.log().mul_(-0.65).exp_().mul_(0.0088).clamp_(max=0.2)


class Hermes(Pcm):
    """The PCM of IBM's HERMES chip (Le Gallo et al. 2023), with two devices for each sign."""

    kind: str = "hermes"
    g_max: float = Field(default=20.7, gt=0)
    _TIMES = (300.0, 512e-9)
    _SPREAD = (0.16603222, 4.71806468, -8.48101252, 4.68961419)
    _DRIFT_SPREAD: ClassVar[tuple] = (0.3055, (-0.0057, 0.0117, 0.0091, 0.04), (0.0073, 0.0093, -0.0118))
    _FLICKER: ClassVar[tuple] = (0.16, (-0.0069, 0.0117, 0.015, 0.04), (0.0123, 0.0211, -0.0280, 0.0069))

    def _drift(self, r: Tensor) -> tuple[Tensor, Tensor]:
        mean = _two_regimes(r, 0.0945, (-0.0182, 0.0387, 0.072, 0.13), (0.0736, -0.0126, -0.0436))
        return mean, _two_regimes(r, *self._DRIFT_SPREAD)

    def _flicker(self, r: Tensor) -> Tensor:
        return _two_regimes(r, *self._FLICKER)


class SingleHermes(Hermes):
    """The same, with one device for each sign."""

    kind: str = "hermes-single"
    g_max: float = Field(default=10.35, gt=0)
    _TIMES = (200.0, 512e-9)
    _SPREAD = (0.15781817, 2.32443916, -2.16310839, 0.68841818)
    _DRIFT_SPREAD = (0.3039, (-0.0023, 0.0120, 0.0124, 0.04), (0.0104, 0.0116, -0.0165))
    _FLICKER = (0.1591, (0.0038, 0.0078, 0.0179, 0.04), (0.0088, 0.0768, -0.1352, 0.0664))


def _two_regimes(r: Tensor, edge: float, low: Sequence[float], high: Sequence[float]) -> Tensor:
    return torch.where(r < edge, _falling(r.log(), *low), _polynomial(r, high))


class WanReram(Device):
    """The ReRAM of Wan et al. 2022: no mean drift, and a spread that was measured at three ages."""

    kind: str = "reram-wan"
    g_max: float = Field(default=40.0, gt=0)
    _SPREADS: ClassVar[dict[float, tuple[float, ...]]] = {
        1: (0.348, 16.030, -43.853, 45.393, -16.815),
        86_400: (0.701, 22.086, -50.773, 47.095, -16.458),
        172_800: (0.782, 20.274, -43.507, 37.062, -11.934),
    }

    def program(self, target: Tensor, noise: Noise) -> Tensor:
        return self._at(target, 1, noise)

    def read(self, target: Tensor, programmed: Tensor, age: float, noise: Noise) -> Tensor:
        return programmed if age == 1 else self._at(target, age, noise)

    def check_age(self, age: float) -> None:
        if age not in self._SPREADS:
            raise ValueError(f"reram-wan was measured only at ages of 1, 86400 and 172800 s, not {age:g}")

    def _at(self, target: Tensor, age: float, noise: Noise) -> Tensor:
        spread = _polynomial(target / self.g_max, self._SPREADS[age]) * (self.g_max / 40)
        return target.addcmul(spread, noise.normal(target)).clamp_(min=0)


class CmoReram(Device):
    """The CMO/HfOx ReRAM of Falcone et al. 2025, with one device for each weight.

    `window` is the programming loop's acceptance window: 0.2 % or 2 %.
    """

    kind: str = "reram-cmo"
    g_max: float = Field(default=88.2, gt=0)
    g_min: float = Field(default=9.0, ge=1)
    window: Literal["narrow", "wide"] = "narrow"
    paired: ClassVar[bool] = False

    def program(self, target: Tensor, noise: Noise) -> Tensor:
        spread = _polynomial(target, (0.00081107, 0.00106879) if self.window == "narrow" else (0.0112185, 0.0112903))
        return target.addcmul(spread, noise.normal(target))

    def read(self, target: Tensor, programmed: Tensor, age: float, noise: Noise) -> Tensor:
        if age == 0:
            return programmed.clamp(self.g_min, self.g_max)
        log_age = math.log(age)
        relaxed = programmed - 0.089002 * log_age + (0.411833 + 0.042011 * log_age) * noise.normal(target)
        flicker = 0.0277316 * math.sqrt(math.log((age + 1e-6) / 2e-6)) * relaxed.clamp(min=1).log10()
        return relaxed.addcmul_(flicker, noise.normal(target)).clamp_(self.g_min, self.g_max)

    def check_age(self, age: float) -> None:
        if 0 < age < 1:
            raise ValueError("reram-cmo relaxes by a law that holds from 1 s on; use an age of 0, or 1 or more")


class Measured(Device):
    """A device fitted to measurements: the mean and spread at some targets, with straight lines between."""

    kind: str = "measured"
    targets: tuple[float, ...] = Field(min_length=2)
    means: tuple[float, ...]
    spreads: tuple[float, ...]

    @classmethod
    def fit(cls, targets: Sequence[float], measured: Sequence[float]) -> Self:
        """From pairs of a target and what the cell then measured. Scattered targets are pooled into levels."""
        wanted, got = np.asarray(targets, float), np.asarray(measured, float)
        levels, level = np.unique(wanted, return_inverse=True)
        if len(levels) > 1 and np.bincount(level).min() < 4:
            edges = np.quantile(wanted, np.linspace(0, 1, min(32, len(wanted) // 16) + 1)[1:-1])
            level = np.unique(np.searchsorted(edges, wanted), return_inverse=True)[1]
        pools = [level == index for index in range(level.max(initial=-1) + 1)]
        if len(pools) < 2 or min(map(np.sum, pools)) < 2:
            raise ValueError("needs four measurements at each of two or more targets, or 32 scattered ones")
        return cls(
            g_min=wanted.min(),
            g_max=wanted.max(),
            targets=tuple(wanted[pool].mean() for pool in pools),
            means=tuple(got[pool].mean() for pool in pools),
            spreads=tuple((got - wanted)[pool].std(ddof=1) for pool in pools),
        )

    def program(self, target: Tensor, noise: Noise) -> Tensor:
        def along(values: Any) -> Tensor:
            return torch.from_numpy(np.interp(target.numpy(), self.targets, values)).float()

        shift = along(np.subtract(self.means, self.targets))
        return (target + shift + along(self.spreads) * noise.normal(target)).clamp_(min=0)

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        if not len(self.targets) == len(self.means) == len(self.spreads):
            raise ValueError("targets, means and spreads must be equally long")
        if min(self.spreads) < 0 or any(a >= b for a, b in pairwise(self.targets)):
            raise ValueError("targets must ascend, and no spread may be negative")
        return self
