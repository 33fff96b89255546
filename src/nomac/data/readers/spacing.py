"""Which of a file's samples are taken."""

from collections.abc import Iterable, Sequence


def evenly(total: int, count: int | None) -> Sequence[int]:
    """`count` evenly spaced indices below `total`, or all of them."""
    if not count or count >= total:
        return range(total)
    return [part * total // count for part in range(count)]


def others(total: int, chosen: Sequence[int], count: int) -> list[int]:
    """Up to `count` evenly spaced indices below `total` that are not among the ascending indices `chosen`."""
    left = total - len(chosen)
    count = min(count, left)
    indices, passed = [], 0
    for part in range(count):
        rank = (2 * part + 1) * left // (2 * count)
        while passed < len(chosen) and chosen[passed] <= rank + passed:
            passed += 1
        indices.append(rank + passed)
    return indices


def pick[T](items: Iterable[T], indices: Iterable[int]) -> dict[int, T]:
    """The items at some indices of a stream, which is never held whole."""
    wanted = set(indices)
    return {index: item for index, item in enumerate(items) if index in wanted}
