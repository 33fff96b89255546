"""A library's units, and the conversion of its figures to another library's."""

import re
from dataclasses import astuple, dataclass

from nomac.rtl.flow.liberty.syntax import Group

_PREFIXES = {"k": 1e3, "": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15}


@dataclass(frozen=True)
class Units:
    """What 1 in a library is worth."""

    ns: float
    pf: float
    volts: float
    kilohms: float
    mw: float  # of leakage

    @classmethod
    def of(cls, library: Group) -> Units:
        return cls(
            ns=_in_si(library.get("time_unit", "1ns"), "s") / 1e-9,
            pf=_in_si(library.get("capacitive_load_unit", "1,pf"), "f") / 1e-12,
            volts=_in_si(library.get("voltage_unit", "1V"), "v"),
            kilohms=_in_si(library.get("pulling_resistance_unit", "1kohm"), "ohm") / 1e3,
            mw=_in_si(library.get("leakage_power_unit", "1nW"), "w") / 1e-3,
        )

    def of_axis(self, variable: str) -> float:
        """The unit of a table's index."""
        return self.pf if "capacitance" in variable else self.ns

    def of_values(self, kind: str) -> float:
        """The unit of a table's values. Those of `rise_power` and its like are energies, in pJ."""
        return self.pf * self.volts**2 if kind.endswith("power") else self.ns

    def over(self, other: Units) -> Units:
        """What 1 in these units is worth in the other's."""
        return Units(*(mine / theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


def convert(group: Group, templates: dict[str, Group], factors: Units) -> None:
    """Multiply the figures of a cell or a template, and of every group in it, by their factors."""
    for inner in group.walk():
        for attribute in inner.attributes:
            if attribute.endswith(("capacitance", "capacitance_range")):
                inner.scale(attribute, factors.pf)
        inner.scale("max_transition", factors.ns)
        inner.scale("cell_leakage_power", factors.mw)
        if inner.kind == "leakage_power":
            inner.scale("value", factors.mw)
        inner.scale("values", factors.of_values(inner.kind))
        if template := templates.get(inner.name):
            for axis in "123":
                inner.scale(f"index_{axis}", factors.of_axis(template.get(f"variable_{axis}")))


def _in_si(text: str, symbol: str) -> float:
    """The size of a unit such as "10ps" or "1, ff"."""
    if not (match := re.fullmatch(rf"([\d.]+(?:e-?\d+)?)[\s,]*([kmunpf]?){symbol}", text.lower())):
        raise ValueError(f"unknown unit {text!r}")
    return float(match[1]) * _PREFIXES[match[2]]
