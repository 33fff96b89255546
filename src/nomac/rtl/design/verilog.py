"""Verilog from Amaranth, and from the templates beside this file."""

from amaranth.back import rtlil
from amaranth.lib import wiring
from jinja2 import Environment, PackageLoader, StrictUndefined

from nomac.rtl.programs import yosys

ENGINE = "nomac_engine"

_templates = Environment(
    loader=PackageLoader("nomac.rtl"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, **values: object) -> str:
    return _templates.get_template(template).render(values)


def to_verilog(component: wiring.Component, name: str = ENGINE) -> str:
    """One Verilog-2001 module. No operator in it widens an operand silently, so linters pass it."""
    files = {"design.il": rtlil.convert(component, name, emit_src=False), "widen.v": render("widen.v")}
    commands = [
        "read_rtlil design.il",
        "proc -norom -noopt",
        "flatten -noscopeinfo",
        "pmuxtree",
        "techmap -map widen.v",
        "opt_clean -purge",
        "splitnets -driver",  # Icarus is ten times slower on buses that many gates drive
        "opt_clean -purge",
        "memory_collect",
        "write_verilog -noattr design.v",
    ]
    return yosys(commands, files, "design.v")
