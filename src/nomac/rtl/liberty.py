"""The part of a Liberty cell library that timing and energy need, in ns, pF and pJ."""

import gzip
import re
import zlib
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nomac.errors import NomacError

_NOISE = re.compile(r"/\*.*?\*/|\\\s*\n", re.DOTALL)
_STATEMENT = re.compile(
    r"""(\w+) \s* (?: : \s* ("[^"]*"|[^;\n]*)  # name : value
                    | \( ([^)"]* (?:"[^"]*"[^)"]*)*) \) \s* (\{)? )  # name (arguments), and perhaps a group
        | \}""",
    re.VERBOSE,
)
_PREFIXES = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15}


@dataclass
class Group:
    """`kind (name) { attributes and groups }`."""

    kind: str
    name: str
    attributes: dict[str, str] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)

    def all(self, kind: str) -> Iterator[Group]:
        return (group for group in self.groups if group.kind == kind)

    def get(self, attribute: str, default: str = "") -> str:
        return self.attributes.get(attribute, default)

    @cached_property
    def pins(self) -> dict[str, Group]:
        return {pin.name: pin for pin in self.all("pin")}


@dataclass(frozen=True)
class Table:
    """A look-up table over some of "slew", "clock" (the clock's slew) and "load"."""

    variables: list[str]
    axes: list[list[float]]
    values: list[float]  # row by row

    def __call__(self, **point: float) -> float:
        """Linear between entries, and beyond the ends."""
        corners = [(0, 1.0)]
        for variable, axis in zip(self.variables, self.axes, strict=True):
            if len(axis) > 1:
                k = bisect(axis, point[variable], 1, len(axis) - 1) - 1
                share = (point[variable] - axis[k]) / (axis[k + 1] - axis[k])
                ends = (k, 1 - share), (k + 1, share)
                corners = [(at * len(axis) + end, weight * part) for at, weight in corners for end, part in ends]
        return sum(self.values[at] * weight for at, weight in corners)


class Library:
    """A Liberty file, plain or gzipped."""

    def __init__(self, path: Path) -> None:
        try:
            raw = path.read_bytes()
            self.text = (gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw).decode("latin-1")
        except (OSError, EOFError, zlib.error) as error:
            raise NomacError(f"Cannot read the Liberty file {path}: {error}") from None
        try:
            self._read(_parse(self.text))
        except (ValueError, LookupError) as error:
            raise NomacError(f"{path} is not a usable Liberty library: {error}") from None

    def _read(self, root: Group) -> None:
        self.name = root.name
        self.cells = {cell.name: cell for cell in root.all("cell") if re.fullmatch(r"\w+", cell.name)}
        if not any(any(cell.all("ff")) for cell in self.cells.values()):
            raise ValueError("it has no flip-flop")
        if not (buffers := list(filter(_is_buffer, self.cells.values()))):
            raise ValueError("it has no buffer")
        self.buffer = min(buffers, key=area)
        self._templates = {group.name: group for group in root.groups if group.kind.endswith("_template")}
        self._tables: dict[int, Table] = {}
        self._ns = _unit(root.get("time_unit", "1ns")) / 1e-9
        self._pf = _unit(root.get("capacitive_load_unit", "1,pf")) / 1e-12
        volt = _unit(root.get("voltage_unit", "1V"))
        self._pj = self._pf * volt**2
        self._mw = _unit(root.get("leakage_power_unit", "1nW")) / 1e-3
        if "nom_voltage" not in root.attributes:
            raise ValueError("it gives no nom_voltage")
        self.voltage = float(root.get("nom_voltage")) * volt
        self._wires = next((g for g in root.all("wire_load") if g.name == root.get("default_wire_load")), None)

    def capacitance(self, pin: Group, edge: str) -> float:
        """The load that `pin` puts on a net that makes `edge`, "rise" or "fall"."""
        return float(pin.get(f"{edge}_capacitance", pin.get("capacitance", "0"))) * self._pf

    def leakage(self, cell: Group) -> float:
        """In mW, which is pJ a ns."""
        return float(cell.get("cell_leakage_power", "0")) * self._mw

    def wire_capacitance(self, fanout: int) -> float:
        """By the library's default wire-load model, or zero if it has none."""
        if self._wires is None or not fanout:
            return 0.0
        points = _numbers(self._wires.get("fanout_length", "1,0"))
        listed = min(fanout, points[-2])
        length = Table(["fanout"], [points[::2]], points[1::2])(fanout=listed)
        length += (fanout - listed) * float(self._wires.get("slope", "0"))
        return length * float(self._wires.get("capacitance", "0")) * self._pf

    def table(self, arc: Group, kind: str) -> Table | None:
        """The table `kind` of a `timing` or `internal_power` group."""
        group = next(arc.all(kind), None)
        if group is None:
            return None
        if id(group) not in self._tables:
            template = self._templates.get(group.name, Group("template", "scalar"))
            variables, axes = [], []
            for k in "123":
                if variable := template.get(f"variable_{k}"):
                    is_load = "capacitance" in variable
                    variables.append("load" if is_load else "clock" if "related" in variable else "slew")
                    index = group.get(f"index_{k}", template.get(f"index_{k}"))
                    axes.append(_numbers(index, self._pf if is_load else self._ns))
            values = _numbers(group.get("values"), self._pj if kind.endswith("power") else self._ns)
            self._tables[id(group)] = Table(variables, axes, values)
        return self._tables[id(group)]


def area(cell: Group) -> float:
    return float(cell.get("area", "0"))


def is_clock_gate(cell: Group) -> bool:
    return "clock_gating_integrated_cell" in cell.attributes


def _is_buffer(cell: Group) -> bool:
    return len(cell.pins) == 2 and any(pin.get("function").strip("() ") in cell.pins for pin in cell.pins.values())


def _parse(text: str) -> Group:
    stack = [Group("file", "")]
    for statement in _STATEMENT.finditer(_NOISE.sub("", text)):
        name, value, arguments, opens = statement.groups()
        if name is None:
            stack.pop()
        elif opens:
            stack[-1].groups.append(Group(name, arguments.replace('"', "").strip()))
            stack.append(stack[-1].groups[-1])
        elif name == "fanout_length":  # the one attribute that repeats
            stack[-1].attributes[name] = f"{stack[-1].get(name)} {arguments}"
        else:
            stack[-1].attributes[name] = (arguments if value is None else value).replace('"', "").strip()
    if len(stack) != 1:
        raise ValueError("its braces do not match, so it may be cut short")
    if not (libraries := list(stack[0].all("library"))):
        raise ValueError("it has no library group")
    return libraries[0]


def _numbers(text: str, unit: float = 1.0) -> list[float]:
    return [float(number) * unit for number in text.replace(",", " ").split()]


def _unit(text: str) -> float:
    """A unit such as "10ps" or "1, ff", in SI."""
    if not (match := re.fullmatch(r"([\d.]+)[\s,]*([munpf]?)[sfvw]", text.lower())):
        raise ValueError(f"unknown unit {text!r}")
    return float(match[1]) * _PREFIXES[match[2]]
