"""The part of a Liberty cell library that synthesis, timing and energy need, in ns, pF, pJ and mW."""

from nomac.rtl.flow.liberty.cells import EDGES, Cell, Pin
from nomac.rtl.flow.liberty.library import Library

__all__ = ["EDGES", "Cell", "Library", "Pin"]
