"""Any NeMo save, or a run that holds several."""

import logging
from dataclasses import replace
from pathlib import Path

from megarun.checkpoint.nemo import nemo1, nemo2
from megarun.checkpoint.nemo.locating import (
    find_saves,
    is_marked_unfinished,
    is_nemo2,
    is_packed,
    newest_first,
)
from megarun.checkpoint.storage.files import IncompleteError
from megarun.checkpoint.types import Checkpoint, Overrides

logger = logging.getLogger(__name__)


def recognizes(path: Path) -> bool:
    return bool(find_saves(path))


def read(path: Path, overrides: Overrides) -> Checkpoint:
    failures: dict[str, IncompleteError] = {}
    for save in newest_first(find_saves(path)):
        try:
            checkpoint = _read_save(save, overrides)
        except IncompleteError as error:
            failures[save.name] = error
            continue
        skipped = [f"{name}: unfinished, since {error}" for name, error in failures.items()]
        for reason in skipped:
            logger.warning("Using %s. Skipped %s.", save.name, reason)
        return replace(checkpoint, skipped=skipped)
    raise next(iter(failures.values()))


def _read_save(path: Path, overrides: Overrides) -> Checkpoint:
    if is_marked_unfinished(path):
        raise IncompleteError(f"NeMo marked {path} as unfinished")
    if is_nemo2(path) and not is_packed(path):
        return nemo2.read(path, overrides)
    nemo2.refuse_base(path, overrides)
    return (nemo1.read_packed if is_packed(path) else nemo1.read_lightning)(path, overrides)
