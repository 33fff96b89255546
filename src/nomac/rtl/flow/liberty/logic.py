"""Liberty's Boolean expressions, such as a pin's `function` and a table's `when`, as decision diagrams."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from operator import and_, or_, xor
from typing import NamedTuple


class Choice(NamedTuple):
    """`high` where the pin is 1, and otherwise `low`. Both ask only about pins later in the alphabet."""

    pin: str
    low: Logic
    high: Logic


type Logic = bool | Choice

# From the operator that binds least tightly.
_OPERATORS = ((("+", "|"), or_), (("*", "&"), and_), (("^",), xor))


@cache
def parse(text: str) -> Logic:
    tokens = deque([*re.findall(r"[\w\[\]]+|\S", text), "end of text"])
    try:
        logic = _expression(tokens)
        _expect(tokens, "end of text")
    except ValueError as error:
        raise ValueError(f"{error} in the expression {text!r}") from None
    return logic


def pins(logic: Logic) -> set[str]:
    """The pins on which `logic` depends."""
    if isinstance(logic, bool):
        return set()
    return {logic.pin} | pins(logic.low) | pins(logic.high)


def given(logic: Logic, levels: Mapping[str, bool]) -> Logic:
    """`logic` with some of its pins held at `levels`."""
    if isinstance(logic, bool) or not levels:
        return logic
    if logic.pin in levels:
        return given(logic.high if levels[logic.pin] else logic.low, levels)
    return _choice(logic.pin, given(logic.low, levels), given(logic.high, levels))


@cache
def sensitivity(logic: Logic, pin: str) -> Logic:
    """Where a change of `pin` changes `logic`: the Boolean difference."""
    return _combine(xor, given(logic, {pin: False}), given(logic, {pin: True}))


def timing_sense(logic: Logic, pin: str) -> str:
    """How `logic` follows `pin`, in the words of Liberty's attribute."""
    changes = sensitivity(logic, pin)
    can_rise = _combine(and_, changes, given(logic, {pin: True})) is not False
    can_fall = _combine(and_, changes, given(logic, {pin: False})) is not False
    if can_rise == can_fall:
        return "non_unate"
    return "positive_unate" if can_rise else "negative_unate"


def probability(logic: Logic, duties: Mapping[str, float]) -> float:
    """How often `logic` holds, if each pin is independently high for its share of the time, or else for half."""
    if isinstance(logic, bool):
        return float(logic)
    duty = duties.get(logic.pin, 0.5)
    return (1 - duty) * probability(logic.low, duties) + duty * probability(logic.high, duties)


def _choice(pin: str, low: Logic, high: Logic) -> Logic:
    return low if low == high else Choice(pin, low, high)


def _combine(operator: Callable[[bool, bool], bool], left: Logic, right: Logic) -> Logic:
    if isinstance(left, bool) and isinstance(right, bool):
        return operator(left, right)
    pin = min(side.pin for side in (left, right) if isinstance(side, Choice))
    low, high = (_combine(operator, given(left, {pin: level}), given(right, {pin: level})) for level in (False, True))
    return _choice(pin, low, high)


def _expression(tokens: deque[str], level: int = 0) -> Logic:
    if level == len(_OPERATORS):
        return _operand(tokens)
    symbols, operator = _OPERATORS[level]
    logic = _expression(tokens, level + 1)
    # Two operands side by side are an AND too.
    while tokens[0] in symbols or (operator is and_ and (tokens[0] in ("(", "!") or _is_name(tokens[0]))):
        if tokens[0] in symbols:
            tokens.popleft()
        logic = _combine(operator, logic, _expression(tokens, level + 1))
    return logic


def _operand(tokens: deque[str]) -> Logic:
    token = tokens.popleft()
    if token == "!":
        return _combine(xor, _operand(tokens), True)
    if token == "(":
        logic = _expression(tokens)
        _expect(tokens, ")")
    elif token in ("0", "1"):
        logic = token == "1"
    elif _is_name(token):
        logic = Choice(token, False, True)
    else:
        raise ValueError(f"unexpected {token}")
    while tokens[0] == "'":
        tokens.popleft()
        logic = _combine(xor, logic, True)
    return logic


def _expect(tokens: deque[str], wanted: str) -> None:
    if (token := tokens.popleft()) != wanted:
        raise ValueError(f"unexpected {token}")


def _is_name(token: str) -> bool:
    return re.fullmatch(r"[\w\[\]]+", token) is not None
