"""Progress bars with the time left. They go to standard error, and only when that is a terminal."""

import os
from collections.abc import Iterable, Iterator

from rich import progress
from rich.console import Console

console = Console(stderr=True)


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    if not console.is_terminal or os.environ.get("LOCAL_RANK", "0") != "0":
        return iter(items)
    return iter(progress.track(items, description, total, console=console, transient=True))
