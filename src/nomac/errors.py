"""The one exception that nomac raises for bad input."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class NomacError(ValueError):
    """Something the user gave cannot be used. The message names the cause, and the remedy if there is one."""


def first_line(error: BaseException) -> str:
    """Enough of another library's error to put into one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def validating(subject: str) -> Iterator[None]:
    """Turn pydantic's report into one line that names each bad key of `subject`."""
    try:
        yield
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            key = ".".join(map(str, fault["loc"]))
            reason = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
            reason = reason.removeprefix("Value error, ")
            faults.append(f"{key}: {reason}" if key else reason)
        raise NomacError(f"Invalid {subject}: {'; '.join(faults)}") from None
