"""The rooms of `docs/architecture.md`, and the direction of imports between them."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import nomac

PACKAGE = Path(nomac.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
# From the top down. Rooms on one level may import each other, except the two targets.
LEVELS = [
    {"__init__", "__main__", "cli"},
    {"report"},
    {"evaluation", "decoding", "checkpoint", "exports", "float_export"},
    {"rtl"},
    {"shift", "analog"},
    {"fit"},
    {"data"},
    {"model"},
    {"numerics"},
    {"runtime"},
    {"settings", "record", "summary", "files", "ages", "errors", "progress"},
]
LEVEL_OF = {room: level for level, rooms in enumerate(LEVELS) for room in rooms}


def rooms_imported_by(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("nomac."))


@pytest.mark.parametrize("room", sorted(LEVEL_OF))
def test_imports_point_down(room):
    sources = [source for source in SOURCES if source.relative_to(PACKAGE).parts[0].removesuffix(".py") == room]
    assert sources
    for source in sources:
        for other in rooms_imported_by(source):
            assert LEVEL_OF[other] >= LEVEL_OF[room], f"{source} imports {other}"
            assert {room, other} != {"shift", "analog"}, f"{source} imports {other}"


def test_every_room_has_a_level_and_no_folder_is_crowded():
    assert {source.relative_to(PACKAGE).parts[0].removesuffix(".py") for source in SOURCES} == LEVEL_OF.keys()
    assert max(Counter(source.parent for source in SOURCES).values()) <= 16
