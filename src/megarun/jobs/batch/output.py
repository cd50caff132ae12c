"""The output file, which alone says which rows are done."""

import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megarun.errors import MegarunError
from megarun.jobs.batch.lines import Line, from_line
from megarun.jobs.batch.record import ResumeError, writing
from megarun.jobs.batch.rows import Row


@dataclass
class Tally:
    num_rows: int = 0
    num_kept: int = 0  # of those, from an earlier run
    num_errors: int = 0
    first_error: tuple[int, str] | None = None  # a row's index, and its message

    def add(self, line: Line) -> None:
        if line.error is not None:
            self.num_errors += 1
            self.first_error = self.first_error or (self.num_rows, line.error)
        self.num_rows += 1


class Output:
    """Locked while open. Nothing in it changes before `start`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tally = Tally()
        self.is_new = not path.exists()
        if not (self.is_new or path.is_file()):
            raise MegarunError(f"{path} is a folder, pipe or device; the output must be a file")
        self._kept_bytes = 0
        self._has_started = False
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise MegarunError(f"another run is writing {path}") from None
        except OSError:
            pass  # cluster file systems are often mounted without locks

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == 0

    def keep_finished(self, rows: Iterator[Row]) -> None:
        """Takes from `rows` those that have a whole line. A kill can cut only the last short."""
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            if not data.endswith(b"\n"):
                break
            row = next(rows, None)
            line = None if row is None else from_line(row, data)
            if line is None:
                raise ResumeError(self.path, f"its line {number} does not answer row {number - 1}")
            self.tally.add(line)
            self._kept_bytes += len(data)
        self.tally.num_kept = self.tally.num_rows

    def start(self) -> None:
        """Drops all but the lines that were kept."""
        self._has_started = True
        if os.fstat(self._file.fileno()).st_size != self._kept_bytes:
            self._file.truncate(self._kept_bytes)
            os.fsync(self._file.fileno())

    def append(self, line: Line) -> None:
        with writing(self.path):
            self._file.write(line.data)
            self._file.flush()
        self.tally.add(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with writing(self.path), self._file:
            if self._has_started:
                os.fsync(self._file.fileno())
            elif self.is_new:
                self.path.unlink(missing_ok=True)
