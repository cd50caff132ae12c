"""Which saves of a run to measure. Nothing here opens one, so it is cheap to ask often."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megarun.checkpoint import runs
from megarun.checkpoint.nemo import locating
from megarun.checkpoint.storage.files import IncompleteError
from megarun.errors import OptionError


@dataclass(frozen=True)
class Selection:
    first: int = 0
    last: int | None = None
    stride: int = 1

    @classmethod
    def parse(cls, text: str) -> "Selection":
        """FIRST:LAST:STRIDE, of which any may be left out, or one iteration."""
        match = re.fullmatch(r"(\d{0,18})(?:(:)(\d{0,18})(?::([1-9]\d{0,17})?)?)?", text.strip())
        if not match:
            raise OptionError(
                f"--iterations takes FIRST:LAST:STRIDE, as in 1000::500, not {text!r}"
            )
        last = match[3] if match[2] else match[1]
        return cls(int(match[1] or 0), int(last) if last else None, int(match[4] or 1))

    def __contains__(self, iteration: int | None) -> bool:
        """Strides count iterations and not saves, so that deleting a save moves no other."""
        if iteration is None:
            return True
        is_within = self.first <= iteration and (self.last is None or iteration <= self.last)
        return is_within and (iteration - self.first) % self.stride == 0


def steps_of(run: Path) -> list[runs.RunStep]:
    """Oldest first. A step with a `problem` is one that the trainer has not vouched for yet."""
    try:
        if found := locating.find_saves(run):
            steps = [runs.RunStep(path, locating.step_number(path)) for path in found]
        else:
            steps = [] if runs.find_parts(run) else runs.list_steps(run)
    except (FileNotFoundError, IncompleteError):  # the trainer is changing the folder right now
        return []
    return sorted(steps, key=lambda step: step.iteration or 0)


def stamp_of(save: Path) -> str:
    """Changes when a file of the save does, as when training is rolled back and saves it again."""
    files = [Path(folder, name) for folder, _, names in os.walk(save) for name in names]
    digest = hashlib.sha256()
    for file in sorted(files) or [save]:
        with suppress(OSError):
            status = file.stat()
            digest.update(ascii((file.name, status.st_size, int(status.st_mtime))).encode())
    return digest.hexdigest()[:16]


def modified_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
