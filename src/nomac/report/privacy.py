"""A report is made to be shared, so it names files and folders without saying where they lie."""

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

# The folders of a path that starts at a root, a home, a drive or a parent. A name such as "owner/model" is none.
_FOLDERS = re.compile(r"""(?<![^\s'"(\[=,])(?:~\w*|[A-Za-z]:|\.\.?|\\)?[/\\](?:[^\s/\\'"]+[/\\]+)*(?=[^\s/\\])""")


def public_name(source: str) -> str:
    """A hub's name for a model as it is, and a path's last part."""
    # Windows' paths take either slash, and the checkpoint may have been made there.
    return source if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) else PureWindowsPath(source).name


def folder_names(folders: list[Path]) -> list[str]:
    """Each folder's own name. Folders of the same name are told apart by their place in the list."""
    names = [folder.name or folder.resolve().name for folder in folders]
    return [name if names.count(name) == 1 else f"{name} ({place})" for place, name in enumerate(names, 1)]


def without_paths(text: str, known: Iterable[str] = ()) -> str:
    """The text with each path cut to its last part. Only those that are `known` can be found if they hold spaces."""
    for path in sorted(known, key=len, reverse=True):
        text = text.replace(path, public_name(path))
    return _FOLDERS.sub("", text)
