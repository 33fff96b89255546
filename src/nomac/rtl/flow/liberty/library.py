"""A cell library as synthesis, timing and energy see it."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from nomac.rtl.flow.liberty import logic
from nomac.rtl.flow.liberty.cells import Cell, CellReader, is_clock_gate
from nomac.rtl.flow.liberty.files import blaming, find_files, join, read_parts, templates_of
from nomac.rtl.flow.liberty.syntax import Group
from nomac.rtl.flow.liberty.wires import WireLoad, wire_loads_by_area

# Cells with any of these are not for ordinary logic.
_SPECIAL = ("dont_use", "is_isolation_cell", "is_level_shifter", "always_on", "pad_cell", "is_macro_cell")


class Library:
    """The cells of some Liberty files, plain or gzipped. A folder stands for the files in it."""

    def __init__(self, *paths: Path) -> None:
        parts = [part for file in find_files(paths) for part in read_parts(file)]
        self.name = ", ".join(part.group.name for part in parts)
        self._source = " with ".join(map(str, paths))
        whole = join(parts)
        self.voltage = whole.voltage
        self._root = whole.group
        self._reader = CellReader(templates_of(self._root), whole.units)
        self._cells: dict[str, Cell] = {}

        groups = self._root.all("cell")
        self._usable = {cell.name: cell for cell in groups if _is_usable(cell)}
        self.forbidden_clock_gates = [cell.name for cell in groups if is_clock_gate(cell) and cell.is_set("dont_use")]
        with blaming(self._source):
            self._wire_loads = wire_loads_by_area(self._root)
            self._check_essential_cells()
            buffer = min(filter(_is_buffer, self._usable.values()), key=lambda cell: cell.number("area"))
        self.buffer = self.cell(buffer.name)

    def cell(self, name: str) -> Cell:
        """A design takes few of a library's cells, so their tables are read on first use."""
        if name not in self._cells:
            with blaming(f"{self._source}, for its cell {name},"):
                self._cells[name] = self._reader.read(self._usable[name])
        return self._cells[name]

    def wire_load(self, area: float) -> WireLoad | None:
        """The default wire-load model for a design of this area."""
        if not self._wire_loads:
            return None
        reached = [least for least in self._wire_loads if least <= area]
        return self._wire_loads[max(reached, default=min(self._wire_loads))]

    def text(self, cells: Iterable[str] | None = None) -> str:
        """One Liberty file for Yosys, with these cells or all that synthesis may use, and no tables of power."""
        header = [group for group in self._root.groups if group.kind != "cell"]
        chosen = [self._usable[name] for name in (self._usable if cells is None else cells)]
        return replace(self._root, groups=header + chosen).text(without=("internal_power", "leakage_power"))

    def _check_essential_cells(self) -> None:
        essentials = {
            "flip-flop": lambda cell: cell.all("ff"),
            "buffer": _is_buffer,
            "inverter": _is_inverter,
            "gate of two inputs": lambda cell: len(_inputs_of_gate(cell)) == 2,
        }
        for kind, matches in essentials.items():
            if not any(map(matches, self._usable.values())):
                raise ValueError(
                    f"it has no {kind} that synthesis may use. If it comes as several files, name each or their folder"
                )


def _is_usable(cell: Group) -> bool:
    # The name goes into scripts and Verilog as it is.
    return re.fullmatch(r"\w+", cell.name) is not None and not any(map(cell.is_set, _SPECIAL))


def _function_of_gate(cell: Group) -> logic.Logic:
    """The function of a combinational cell with one output, and False for any other cell."""
    outputs = [pin for pin in cell.all("pin") if pin.get("direction") == "output"]
    if len(outputs) != 1 or outputs[0].get("three_state") or cell.all("ff") or cell.all("latch"):
        return False
    if cell.all("statetable") or cell.all("bus"):
        return False
    return logic.parse(outputs[0].get("function") or "0")


def _inputs_of_gate(cell: Group) -> set[str]:
    return logic.pins(_function_of_gate(cell))


def _is_buffer(cell: Group) -> bool:
    return _sense_of_one_input(cell) == "positive_unate"


def _is_inverter(cell: Group) -> bool:
    return _sense_of_one_input(cell) == "negative_unate"


def _sense_of_one_input(cell: Group) -> str | None:
    if len(cell.all("pin")) != 2 or len(inputs := _inputs_of_gate(cell)) != 1:
        return None
    return logic.timing_sense(_function_of_gate(cell), inputs.pop())
