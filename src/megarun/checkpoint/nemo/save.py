"""One NeMo save, of either generation."""

from pathlib import Path

from megarun.checkpoint.nemo import nemo1, nemo2
from megarun.checkpoint.nemo.locating import is_marked_unfinished, is_nemo2, is_packed
from megarun.checkpoint.storage.files import IncompleteError
from megarun.checkpoint.types import Checkpoint, Overrides


def read(path: Path, overrides: Overrides) -> Checkpoint:
    if is_marked_unfinished(path):
        raise IncompleteError(f"NeMo marked {path} as unfinished")
    if is_nemo2(path) and not is_packed(path):
        return nemo2.read(path, overrides)
    nemo2.refuse_base(path, overrides)
    return (nemo1.read_packed if is_packed(path) else nemo1.read_lightning)(path, overrides)
