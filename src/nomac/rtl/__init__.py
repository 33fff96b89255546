"""Shift-and-add and multiplier datapaths in Amaranth, and the flow that costs them. See `docs/rtl.md`."""

from importlib.util import find_spec

from nomac.errors import NomacError

for _package in ("amaranth", "pyosys"):
    if find_spec(_package) is None:
        raise NomacError(
            f'Hardware generation needs {_package}. Install it with: pip install ".[rtl]". '
            "For now that takes Python 3.14, as pyosys has no build for 3.15."
        )
