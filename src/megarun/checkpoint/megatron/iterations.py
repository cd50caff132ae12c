"""Which iteration of a run a path means."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from megarun.checkpoint.storage.files import IncompleteError
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError

logger = logging.getLogger(__name__)

TRACKER = "latest_checkpointed_iteration.txt"
ITERATION = re.compile(r"iter_([0-9]{1,18})|release")


def is_run(path: Path) -> bool:
    return (path / TRACKER).is_file() or bool(_list_iterations(path))


def read_newest(run: Path, read: Callable[[Path], Checkpoint]) -> Checkpoint:
    """The iteration that the tracker names or, if that is unfinished, the next that is whole."""
    names, skipped = _list_iterations(run), []
    if tracked := _read_tracker(run / TRACKER):
        if tracked != "release":
            newer = [name for name in names if _age(name) > _age(tracked)]
            # Megatron updates the tracker last.
            skipped = [
                f"{name}: unfinished or set aside, since {TRACKER} names {tracked}"
                for name in newer
            ]
        names = [tracked, *(name for name in names if _age(name) < _age(tracked))]

    failures: list[IncompleteError] = []
    for name in names:
        try:
            if not (run / name).is_dir():
                raise IncompleteError(f"{run / name} is missing, though {TRACKER} names it")
            checkpoint = read(run / name)
        except IncompleteError as error:
            failures.append(error)
            skipped.append(f"{name}: unfinished, since {error}")
            continue
        for reason in skipped:
            logger.warning("Using %s. Skipped %s.", name, reason)
        return replace(checkpoint, skipped=skipped)
    raise failures[0] if failures else IncompleteError(f"{run / TRACKER} is empty")


def _list_iterations(run: Path) -> list[str]:
    """Newest first."""
    entries = run.iterdir() if run.is_dir() else []
    names = [entry.name for entry in entries if ITERATION.fullmatch(entry.name) and entry.is_dir()]
    return sorted(names, key=_age, reverse=True)


def _age(name: str) -> int:
    """A release is where training started, so any iteration is newer."""
    return -1 if name == "release" else int(name.removeprefix("iter_"))


def _read_tracker(path: Path) -> str | None:
    if not path.is_file():
        return None
    latest = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if re.fullmatch(r"[0-9]{1,18}", latest):
        return f"iter_{int(latest):07d}"
    if latest not in ("", "release"):
        raise CheckpointError(f"{path} holds neither a number nor 'release'")
    return latest or None
