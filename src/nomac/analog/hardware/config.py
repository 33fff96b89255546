"""One validated, frozen description of a chip, from a preset or a TOML file.

Inside a tile, inputs and weights lie in [-1, 1]. One output unit is one full input on one full weight.
"""

import json
import os
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from nomac.ages import to_seconds
from nomac.analog.hardware.devices import DEVICES, Device, Measured, Pcm, Section
from nomac.data.readers.tables import read_numbers
from nomac.data.readers.text import read_text
from nomac.errors import NomacError, validating


class TileSize(Section):
    """A tile has one DAC range, so narrow tiles give each group of columns its own."""

    rows: int = Field(default=512, ge=1, strict=True)
    columns: int = Field(default=512, ge=1, strict=True)


class Dac(Section):
    enabled: bool = True  # if not, it neither clips nor rounds
    bits: int = Field(default=8, ge=2, le=24, strict=True)

    @property
    def levels(self) -> int:
        """How many lie above zero. As many lie below."""
        return 2 ** (self.bits - 1) - 1


class Adc(Dac):
    range: float = Field(default=10.0, gt=0)  # in output units
    adjustable: bool = False  # whether each tile's range can be set
    # What the ADC reads for evenly spaced inputs across its range, both as shares of the range from -1 to 1.
    transfer: tuple[float, ...] = ()

    @field_validator("transfer")
    @classmethod
    def _check_transfer(cls, table: tuple[float, ...]) -> tuple[float, ...]:
        if len(table) == 1 or any(a > b for a, b in pairwise(table)) or any(abs(a) > 2 for a in table):
            raise ValueError("needs two or more ascending values, from about -1 to about 1")
        return table


class ReadNoise(Section):
    """Drawn anew for each vector, in output units."""

    output: float = Field(default=0.04, ge=0)
    read: float = Field(default=0.0175, ge=0)  # times sqrt(sum |w| u^2)


class Cells(Section):
    """How weights are put on devices."""

    scale: Literal["column", "tile"] = "column"  # whose largest weight takes the top conductance
    adjustable: bool = False  # whether a column's top conductance can be lowered
    drift_compensation: bool = True
    slices: int = Field(default=1, ge=1, le=8, strict=True)  # devices, or pairs, that share a weight
    significance: float = Field(default=1.0, ge=1)  # of a slice over the next
    stuck_low: float = Field(default=0.0, ge=0, le=0.5)  # the share of devices stuck at g_min
    stuck_high: float = Field(default=0.0, ge=0, le=0.5)


class Wires(Section):
    """Resistances, in ohms. `formula` reads only `bit_line` and `conductance`."""

    model: Literal["none", "formula", "kirchhoff"] = "formula"
    bit_line: float = Field(default=0.35, ge=0)  # between two cells
    word_line: float = Field(default=0.35, ge=0)
    driver: float = Field(default=0.0, ge=0)
    sense: float = Field(default=0.0, ge=0)
    conductance: float = Field(default=5.0, gt=0)  # the formula's cell, in microsiemens


class Variation(Section):
    """Each tile's and column's fixed gain and offset before the ADC: means, then standard deviations."""

    gain: float = Field(default=1.0, gt=0)
    offset: float = 0.0
    tile_gain: float = Field(default=0.0, ge=0)
    tile_offset: float = Field(default=0.0, ge=0)
    column_gain: float = Field(default=0.0, ge=0)
    column_offset: float = Field(default=0.0, ge=0)


class Hardware(Section):
    """The defaults are the standard tile of Rasch et al. 2023, read an hour after programming."""

    name: str = "custom"
    age: float = Field(default=3600.0, ge=0)  # seconds since programming
    register_bits: int = Field(default=0, ge=0, le=24, strict=True)  # of ranges and scales; 0 for floats
    tile: TileSize = TileSize()
    dac: Dac = Dac()
    adc: Adc = Adc()
    noise: ReadNoise = ReadNoise()
    device: SerializeAsAny[Device] = Pcm()
    cells: Cells = Cells()
    wires: Wires = Wires()
    variation: Variation = Variation()

    def changed(self, **changes: Any) -> Hardware:
        """A validated copy. A section takes a dict of the keys to change: `changed(dac={"bits": 10})`."""
        fields = self.model_dump()
        for key, value in changes.items():
            old = fields.get(key)
            same_kind = (
                isinstance(old, dict) and isinstance(value, dict) and value.get("kind") in (None, old.get("kind"))
            )
            fields[key] = old | value if same_kind else value
        with validating(f"hardware {fields['name']}"):
            return Hardware(**fields)

    def to_toml(self) -> str:
        def lines(fields: dict[str, Any]) -> str:
            plain = {key: value for key, value in fields.items() if not isinstance(value, dict)}
            return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in plain.items())

        fields = self.model_dump(mode="json")
        return lines(fields) + "".join(f"\n[{k}]\n{lines(v)}" for k, v in fields.items() if isinstance(v, dict))

    @field_validator("age", mode="before")
    @classmethod
    def _read_age(cls, age: Any) -> float:
        return to_seconds(age)

    @field_validator("device", mode="before")
    @classmethod
    def _find_device(cls, device: Any) -> Any:
        if not isinstance(device, dict):
            return device
        if (kind := str(device.get("kind"))) not in DEVICES:
            raise ValueError(f"kind {kind!r} is not one of {', '.join(DEVICES)}; import your own device first")
        return DEVICES[kind](**device)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        self.device.check_age(self.age)
        if self.adc.enabled and not self.dac.enabled:
            raise ValueError("adc.enabled needs dac.enabled, whose range sets the ADC's scale")
        if self.adc.transfer and not self.adc.enabled:
            raise ValueError("adc.transfer needs adc.enabled")
        return self


_QUIET: dict[str, Any] = {
    "adc": {"enabled": False},
    "wires": {"model": "none"},
    "cells": {"drift_compensation": False},
}

PRESETS: dict[str, dict[str, Any]] = {
    "standard": {},
    "ideal": _QUIET | {"dac": {"enabled": False}, "noise": {"output": 0, "read": 0}, "device": {"kind": "ideal"}},
    "gaussian": _QUIET | {"noise": {"output": 0.1, "read": 0}, "device": {"kind": "gaussian"}},
    "hermes": {"device": {"kind": "hermes"}},
    "reram-wan": {"device": {"kind": "reram-wan"}, "age": 86_400, "cells": {"drift_compensation": False}},
    "reram-cmo": {"device": {"kind": "reram-cmo"}, "cells": {"drift_compensation": False}},
}

HardwareLike = Hardware | str | os.PathLike[str]


def load_hardware(source: HardwareLike) -> Hardware:
    """A preset by its name, or a TOML file. The file changes `standard`, or the preset that its `preset` names."""
    if isinstance(source, Hardware):
        return source
    if source in PRESETS:
        return Hardware().changed(name=source, **PRESETS[str(source)])
    path = Path(source)
    if not path.is_file():
        raise NomacError(f"The hardware {path} is neither a file nor a preset ({', '.join(PRESETS)}).")
    try:
        fields = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise NomacError(f"{path} is not valid TOML: {error}.") from None
    if (preset := str(fields.pop("preset", "standard"))) not in PRESETS:
        raise NomacError(f"Invalid hardware {path.name}: preset: {preset!r} is not one of {', '.join(PRESETS)}")
    if isinstance(device := fields.get("device"), dict) and "table" in device:
        fields["device"] = _fit_table(path.parent / str(device.pop("table"))).model_dump() | device
    return load_hardware(preset).changed(**{"name": path.name} | fields)


def _fit_table(path: Path) -> Measured:
    columns = read_numbers(path, ("target", "measured"))
    try:
        return Measured.fit(*columns)
    except ValueError as error:
        raise NomacError(f"Cannot fit a device to {path}: {error}.") from None
