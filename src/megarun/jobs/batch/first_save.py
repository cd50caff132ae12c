"""Finds the save that a job began with, in a run that has saved others since."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megarun.checkpoint.opening import saves
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError
from megarun.jobs.batch.record import Record
from megarun.jobs.stored import fingerprint

logger = logging.getLogger(__name__)


def first_save(model: str, record: Record, open_at: Callable[[str], Checkpoint]) -> str:
    """What to load. `model` itself if it holds no such save; the digests then decide."""
    path, version = Path(str(record.save.get("path", model))), record.save.get("version")
    if not Path(model).expanduser().exists():
        is_snapshot = f"models--{model.replace('/', '--')}" in path.parts and path.exists()
        return str(path) if is_snapshot else model
    try:
        whole = [save.path for save in reversed(saves(model)) if save.complete]
    except CheckpointError:
        return model
    for candidate in whole if len(whole) > 1 else ():
        if candidate.name == version or (not version and _made(record, candidate, open_at)):
            if candidate != whole[0]:
                logger.info("Going on with %s, which began this job.", candidate.name)
            return str(candidate)
    return model


def _made(record: Record, path: Path, open_at: Callable[[str], Checkpoint]) -> bool:
    with suppress(CheckpointError):
        return fingerprint(open_at(str(path)))["weights"] == record.model.get("weights")
    return False
