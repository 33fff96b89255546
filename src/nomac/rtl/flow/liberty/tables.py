"""Look-up tables of delay, slew, setup time and energy."""

from bisect import bisect
from dataclasses import dataclass
from math import prod

from nomac.rtl.flow.liberty.syntax import Group
from nomac.rtl.flow.liberty.units import Units

_VARIABLES = {
    "input_net_transition": "slew",
    "input_transition_time": "slew",
    "constrained_pin_transition": "slew",
    "related_pin_transition": "clock_slew",
    "total_output_net_capacitance": "load",
    "related_out_total_output_net_capacitance": "other_load",
    "equal_or_opposite_output_net_capacitance": "other_load",
}


@dataclass(frozen=True)
class Table:
    """Values on a grid with one axis for each variable."""

    variables: list[str]
    axes: list[list[float]]
    values: list[float]  # row by row

    @classmethod
    def read(cls, group: Group, templates: dict[str, Group], units: Units) -> Table:
        template = templates.get(group.name, Group("template", "scalar"))
        variables, axes = [], []
        for k in "123":
            if not (variable := template.get(f"variable_{k}")):
                continue
            if variable not in _VARIABLES:
                raise ValueError(f"its {group.kind} table depends on {variable}, which is unknown before layout")
            index = group.numbers(f"index_{k}") or template.numbers(f"index_{k}")
            if index != sorted(set(index)):
                raise ValueError(f"an index of its {group.kind} table does not increase")
            variables.append(_VARIABLES[variable])
            axes.append([point * units.of_axis(variable) for point in index])
        unit = units.of_values(group.kind)
        values = [value * unit for value in group.numbers("values")]
        if not values or len(values) != prod(map(len, axes)):
            raise ValueError(f"its {group.kind} table does not fit the template {group.name}")
        return cls(variables, axes, values)

    def __call__(self, **point: float) -> float:
        """Linear between entries, and beyond the ends. A variable that is left out is zero."""
        corners = [(0, 1.0)]
        for variable, axis in zip(self.variables, self.axes, strict=True):
            if len(axis) > 1:
                position = point.get(variable, 0.0)
                k = bisect(axis, position, 1, len(axis) - 1) - 1
                share = (position - axis[k]) / (axis[k + 1] - axis[k])
                ends = (k, 1 - share), (k + 1, share)
                corners = [(at * len(axis) + end, weight * part) for at, weight in corners for end, part in ends]
        return sum(self.values[at] * weight for at, weight in corners)
