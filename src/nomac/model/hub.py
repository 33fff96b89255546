"""Reading a model's folder or hub repository, without fetching code or asking anything of other services."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tekken.json",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)

_SWITCH = "USE_HUB_KERNELS"
_LOCK = threading.RLock()


def find_files(source: str, names: Iterable[str]) -> dict[str, Path]:
    """Those of the named files that a source has. It raises OSError if there is no such source."""
    from transformers.utils.hub import cached_file, resolve_revision

    if Path(source).is_dir():
        return {name: file for name in names if (file := Path(source) / name).is_file()}
    # With the revision resolved, the cache answers for absent files too.
    revision, found = resolve_revision(source), {}
    for name in names:
        file = cached_file(
            source,
            name,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=name == "config.json",
        )
        if file:
            found[name] = Path(file)
    return found


@contextmanager
def no_kernels() -> Iterator[None]:
    """Where the package `kernels` is installed, transformers would download compiled code from the hub and run it."""
    from transformers.utils import import_utils

    with _LOCK:
        setting, fallback = os.environ.get(_SWITCH), import_utils.is_flash_attn_kernel_fallback_available
        os.environ[_SWITCH] = "NO"
        # Importing GPT-Neo's or Bark's class tries the hub's flash attention, whatever that variable says.
        import_utils.is_flash_attn_kernel_fallback_available = lambda fa_version: False
        try:
            yield
        finally:
            import_utils.is_flash_attn_kernel_fallback_available = fallback
            for version in (2, 3, 4):  # The caller's own models get the true answer.
                getattr(import_utils, f"is_flash_attn_{version}_available").cache_clear()
            if setting is None:
                del os.environ[_SWITCH]
            else:
                os.environ[_SWITCH] = setting
