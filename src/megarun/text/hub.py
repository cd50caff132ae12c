"""Files from the Hugging Face hub."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from megarun.errors import CheckpointError


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def download_from_hub(repository: str, patterns: Sequence[str]) -> Path:
    """The folder of the files that match. The hub is not asked if they are all in the cache."""
    from huggingface_hub import snapshot_download

    wanted, cached = list(patterns), None
    with suppress(OSError, ValueError):
        cached = Path(snapshot_download(repository, allow_patterns=wanted, local_files_only=True))
    # Without the repository's listing, the library cannot tell that a download is partial.
    if cached and (cached.parents[1] / "trees" / f"{cached.name}.json").is_file():
        return cached
    try:
        with _bars_only_on_a_terminal():
            return Path(snapshot_download(repository, allow_patterns=wanted))
    except Exception as error:  # its own, and those of its HTTP library
        if cached:
            return cached
        raise CheckpointError(
            f"{repository!r} is not a path, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__})"
        ) from error


@contextmanager
def _bars_only_on_a_terminal() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if sys.stderr.isatty() or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()
