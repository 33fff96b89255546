"""Files as bytes and as text, whatever their compression and encoding."""

import importlib
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO

from nomac.errors import NomacError

_LARGEST_FILE = 2**30
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd"}
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# The detector is offered these too, so that they are refused and not taken for Windows-1252.
_OTHER_ENCODINGS = (
    *(f"cp{page}" for page in (932, 949, 1250, 1251, 1253, 1254, 1255, 1256)),
    "gb18030",
    "big5",
    "mac-roman",
)
_BLOCK = 2**16
_SURROGATE = re.compile("[\ud800-\udfff]")


def suffix_of(path: Path) -> str:
    """The suffix that names the format: `.csv` for `Reviews.CSV.gz`."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked as it is read if the file is compressed."""
    compression = _COMPRESSIONS.get(path.suffix.lower())
    try:
        module = importlib.import_module(f"compression.{compression}") if compression else io
    except ImportError:
        raise NomacError(f"This build of Python cannot unpack {path}. Unpack it first.") from None
    try:
        with module.open(path, "rb") as file:
            file.seek(_LARGEST_FILE)
            if file.read(1):
                raise NomacError(f"{path} holds over 1 GiB. Pass a part of it: a few megabytes are enough.")
            file.seek(0)
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, getattr(module, "ZstdError", OSError)) as error:
        raise NomacError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text, with every kind of line end read as a newline."""
    with open_bytes(path) as file:
        encoding = _encoding(path, file)
        file.seek(0)
        try:
            with io.TextIOWrapper(file, encoding) as text:
                yield text
        except UnicodeError:
            raise NomacError(f"{path} is damaged, or mixes encodings. Save it as UTF-8.") from None


def _encoding(path: Path, file: BinaryIO) -> str:
    import chardet

    # Plain ASCII says nothing of the encoding, and the first accent may come late in a large file.
    blocks = iter(lambda: file.read(_BLOCK), b"")
    sample = b"".join(islice((block for block in blocks if not block.isascii() or b"\0" in block), 4))
    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        include_encodings=_ENCODINGS + _OTHER_ENCODINGS,
        compat_names=False,
        no_match_encoding=None,
    )
    # A few accents fit several code pages about as well, and Windows-1252 is by far the commonest.
    likely = [guess["encoding"] for guess in guesses if guess["confidence"] >= guesses[0]["confidence"] / 2]
    encoding = next((name for name in likely if name in _ENCODINGS), likely[0])
    if encoding is None:
        raise NomacError(f"{path} is not text, nor a table of a known kind. Save it as UTF-8 text, or as CSV.")
    if not encoding.startswith("utf") and _is_damaged_utf8(sample):
        raise NomacError(f"{path} is UTF-8 with some bytes that are damaged or in another encoding. Save it as UTF-8.")
    if encoding not in _ENCODINGS:
        raise NomacError(f"{path} seems to be in the encoding {encoding}. Save it as UTF-8.")
    return encoding


def _is_damaged_utf8(sample: bytes) -> bool:
    """One stray byte makes a file invalid as UTF-8, and any other reading would garble all its accents."""
    text = sample.decode("utf-8", "replace")
    broken = text.count("\ufffd")
    whole = len(text) - len(text.encode("ascii", "ignore")) - broken
    return 0 < broken <= whole


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read()
    if not text.strip():
        raise NomacError(f"{path} is empty.")
    return text


def read_lines(path: Path, reach: int) -> Iterator[str]:
    """The lines of a file, each shortened by `ends` without ever being held whole."""
    with open_text(path) as file:
        line = ""
        while part := file.readline(reach):
            line = ends(line + part, reach)
            if part.endswith("\n"):
                yield line
                line = ""
        yield line


def ends(text: str, reach: int) -> str:
    """The first and the last `reach` characters. A tokenizer that truncates keeps one end or the other."""
    return text if len(text) <= 2 * reach else text[:reach] + text[-reach:]


def tidy(text: str) -> str:
    """One spelling for texts that look alike: accents joined to their letters, and no-break spaces made plain.

    Half of an emoji, which JSON can hold and no tokenizer takes, becomes the replacement character.
    """
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", text)).replace("\N{NO-BREAK SPACE}", " ")
