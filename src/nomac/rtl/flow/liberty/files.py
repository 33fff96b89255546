"""The files of a library, read and joined into one `library` group."""

import gzip
import math
import statistics
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from nomac.errors import NomacError
from nomac.rtl.flow.liberty.syntax import Group, parse, split_names
from nomac.rtl.flow.liberty.units import Units, convert
from nomac.rtl.flow.liberty.wires import has_wire_loads

_SUFFIXES = (".lib", ".lib.gz", ".liberty", ".liberty.gz")


@dataclass(frozen=True)
class Part:
    """One `library` group, and what must agree with the other parts'."""

    path: Path
    group: Group
    units: Units
    voltage: float
    temperature: float | None
    has_wire_loads: bool


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Report what is wrong with a library's content as a fault of `source`."""
    try:
        yield
    except ValueError as error:
        raise NomacError(f"{source} is not a usable Liberty library: {error}.") from None


def find_files(paths: Iterable[Path]) -> list[Path]:
    """Each file once, where a folder stands for the Liberty files in it. The order of `paths` has no effect."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        inside = [file for file in path.glob("[!.]*") if file.name.lower().endswith(_SUFFIXES)]
        if not inside:
            raise NomacError(f"The folder {path} holds no .lib or .lib.gz file. Name the library's files.")
        files += inside
    return sorted({file.resolve(): file for file in files}.values())


def read_parts(path: Path) -> list[Part]:
    try:
        raw = path.read_bytes()
        text = (gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw).decode("latin-1")
    except (OSError, EOFError, zlib.error) as error:
        raise NomacError(f"Cannot read the Liberty file {path}: {error}") from None
    with blaming(path):
        libraries = [group for group in parse(text) if group.kind == "library"]
        if not libraries:
            raise ValueError("it has no library group")
        return [_part(path, library) for library in libraries]


def join(parts: list[Part]) -> Part:
    """One part with the cells of all. It has the units and the wire loads of the first that has wire loads."""
    base, *others = sorted(parts, key=lambda part: not part.has_wire_loads)
    homes = {cell.name: base.path for cell in base.group.all("cell")}
    for number, part in enumerate(others):
        _check_same_corner(base, part)
        templates, cells = templates_of(part.group), part.group.all("cell")
        for cell in cells:
            if cell.name in homes:
                raise NomacError(
                    f"The cell {cell.name} is in both {homes[cell.name]} and {part.path}. "
                    "Name the files of one corner, with each cell once."
                )
        homes |= {cell.name: part.path for cell in cells}
        for group in (*templates.values(), *cells):
            if part.units != base.units:
                convert(group, templates, part.units.over(base.units))
            _rename_templates(group, templates, f"part{number}_")
            base.group.groups.append(group)
    return base


def templates_of(library: Group) -> dict[str, Group]:
    return {group.name: group for group in library.groups if group.kind.endswith("_template")}


def _part(path: Path, library: Group) -> Part:
    if (model := library.get("delay_model", "table_lookup")) != "table_lookup":
        raise ValueError(f"its delay model is {model}, and only table_lookup is read")
    for cell in library.all("cell"):
        _spell_out(cell, library)
    units = Units.of(library)
    conditions = library.find("operating_conditions", library.get("default_operating_conditions"))
    voltage = _supply_voltage(library, conditions) * units.volts
    temperature = library.number("nom_temperature") if library.get("nom_temperature") else None
    return Part(path, library, units, voltage, temperature, has_wire_loads(library))


def _supply_voltage(library: Group, conditions: Group | None) -> float:
    """That of the cells' power pins, or else of the default operating conditions, or else the nominal one."""
    rails = {name: float(volts) for name, volts in library.rows("voltage_map")}
    supplies = [
        rails[pin.get("voltage_name")]
        for cell in library.all("cell")
        for pin in cell.all("pg_pin")
        if pin.get("pg_type") == "primary_power" and pin.get("voltage_name") in rails
    ]
    if supplies:
        return statistics.mode(supplies)
    if conditions and conditions.get("voltage"):
        return conditions.number("voltage")
    if library.get("nom_voltage"):
        return library.number("nom_voltage")
    raise ValueError("it gives no nom_voltage")


def _spell_out(cell: Group, library: Group) -> None:
    """Give each pin a group of its own, and write the library's defaults into the cell."""
    pins = [
        Group("pin", name, dict(group.attributes), deepcopy(group.groups) if position else group.groups)
        for group in cell.all("pin")
        for position, name in enumerate(split_names(group.name))
    ]
    cell.groups = [group for group in cell.groups if group.kind != "pin"] + pins
    if leakage := library.attributes.get("default_cell_leakage_power"):
        cell.attributes.setdefault("cell_leakage_power", leakage)
    if capacitance := library.attributes.get("default_input_pin_cap"):
        for pin in pins:
            if pin.get("direction") == "input":
                pin.attributes.setdefault("capacitance", capacitance)


def _check_same_corner(first: Part, second: Part) -> None:
    if not math.isclose(first.voltage, second.voltage):
        difference = f"{first.path} is for {first.voltage:g} V and {second.path} for {second.voltage:g} V"
    elif None not in (first.temperature, second.temperature) and first.temperature != second.temperature:
        difference = f"{first.path} is for {first.temperature:g} C and {second.path} for {second.temperature:g} C"
    else:
        return
    raise NomacError(f"{difference}. Name the files of one library, at one corner.")


def _rename_templates(group: Group, templates: dict[str, Group], prefix: str) -> None:
    """Two files may give one name to different templates."""
    for inner in group.walk():
        if inner.name in templates and (inner.kind.endswith("_template") or "values" in inner.attributes):
            inner.name = prefix + inner.name
