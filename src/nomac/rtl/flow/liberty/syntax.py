"""Liberty's text as a tree of groups, and the tree as text again."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

_STRING_OR_COMMENT = re.compile(r'("[^"]*")|/\*.*?\*/|//[^\n]*', re.DOTALL)
_LINE_CONTINUATION = re.compile(r"\\\s*\n")
_STATEMENT = re.compile(
    r"""\b (\w+) \s* (?: ( : \s* (?:"[^"]*"|[^;\n}]*) )  # name : value
                       | ( \( [^()"]* (?:"[^"]*"[^()"]*)* \) ) \s* (\{)? )  # name (arguments), and perhaps a group
        | \}""",
    re.VERBOSE,
)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
# Models of currents, noise and variation. They are most of a file that has them, and nothing here reads them.
_UNUSED_GROUPS = ("output_current_", "receiver_capacitance", "dynamic_current", "ccsn_", "ecsm_", "ocv_sigma_")


@dataclass
class Group:
    """`kind (name) { attributes and groups }`.

    An attribute may repeat. Each of its values is kept as it was written, with its colon or its parentheses.
    """

    kind: str
    name: str
    attributes: dict[str, list[str]] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)

    def all(self, kind: str) -> list[Group]:
        return [group for group in self.groups if group.kind == kind]

    def find(self, kind: str, name: str) -> Group | None:
        return next((group for group in self.all(kind) if group.name == name), None)

    def walk(self) -> Iterator[Group]:
        """This group, and those inside it at any depth."""
        yield self
        for group in self.groups:
            yield from group.walk()

    def get(self, attribute: str, default: str = "") -> str:
        return _bare(self.attributes[attribute][-1]) if attribute in self.attributes else default

    def number(self, attribute: str, default: float = 0.0) -> float:
        return float(self.get(attribute)) if attribute in self.attributes else default

    def numbers(self, attribute: str) -> list[float]:
        return [float(number) for number in self.get(attribute).replace(",", " ").split()]

    def is_set(self, flag: str) -> bool:
        return self.get(flag).lower() == "true"

    def rows(self, attribute: str) -> list[list[str]]:
        """The arguments of each occurrence of an attribute such as `fanout_length (1, 0.5)`."""
        return [split_names(_bare(value)) for value in self.attributes.get(attribute, [])]

    def scale(self, attribute: str, factor: float) -> None:
        """Multiply every number of the attribute, if the group has it."""
        if attribute in self.attributes and factor != 1:
            self.attributes[attribute] = [
                _NUMBER.sub(lambda number: repr(float(number[0]) * factor), value)
                for value in self.attributes[attribute]
            ]

    def text(self, without: Container[str] = ()) -> str:
        """The group as Liberty, less the inner groups of the kinds in `without`."""
        name = self.name if re.fullmatch(r"[\w, ]*", self.name) else f'"{self.name}"'
        lines = [f"{self.kind} ({name}) {{"]
        for attribute, values in self.attributes.items():
            lines += [f"{attribute} {value};" for value in values]
        lines += [group.text(without) for group in self.groups if group.kind not in without]
        return "\n".join([*lines, "}"])


def parse(text: str) -> list[Group]:
    """The outermost groups of `text`."""
    text = _STRING_OR_COMMENT.sub(r"\1", _LINE_CONTINUATION.sub("", text))
    stack = [Group("file", "")]
    for statement in _STATEMENT.finditer(text):
        name, value, arguments, opens = statement.groups()
        if name is None:
            if len(stack) == 1:
                raise ValueError("it closes a brace that it never opened")
            stack.pop()
        elif opens:
            group = Group(name, _bare(arguments))
            if not name.startswith(_UNUSED_GROUPS):
                stack[-1].groups.append(group)
            stack.append(group)
        elif name == "include_file":
            raise ValueError(f"it includes {_bare(value or arguments)}. Put that file's text in its place")
        else:
            stack[-1].attributes.setdefault(name, []).append(value or arguments)
    if len(stack) != 1:
        raise ValueError("its braces do not match, so it may be cut short")
    return stack[0].groups


def split_names(text: str) -> list[str]:
    """The items of a list, which commas or spaces separate."""
    return text.replace(",", " ").split()


def _bare(value: str) -> str:
    """A value without its colon or its parentheses, and without quotes."""
    inner = value[1:] if value.startswith(":") else value[1:-1]
    return inner.replace('"', "").strip()
