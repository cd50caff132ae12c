"""The input file of a job, read through once before any work is done."""

import hashlib
import json
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from megarun.errors import MegarunError, OptionError, PromptError
from megarun.jobs.batch.readers import Format, is_parquet, read_rows
from megarun.jobs.batch.rows import Row
from megarun.jobs.batch.spec import BatchSpec
from megarun.urls import as_path


class Source:
    """Its digest is of the rows, so saving the file with other line ends does not change it."""

    def __init__(
        self,
        path: Path,
        file_format: Format | None,
        job: BatchSpec,
        advice: str = "see --field, --template and --format",
    ) -> None:
        path = as_path(path)
        self.path, self._format, self._job = path, file_format, job
        self._check_has_prompts(advice)
        self._stamp = _stamp(path)
        self.is_parquet = is_parquet(path)
        self.num_rows = 0
        self.names_adapter = False  # in any row's own options
        digest = hashlib.sha256()
        for row in self.rows():
            self.num_rows += 1
            digest.update(f"{json.dumps(row.fields)}\n".encode())
            if doubt := next(job.unused_fields(row), None):
                raise OptionError(f"in row {row.position} of {path}, {doubt}")
            self.names_adapter = self.names_adapter or job.names_adapter(row)
        self.digest = digest.hexdigest()

    def rows(self) -> Generator[Row]:
        self._check_unchanged()
        yield from self._read()
        self._check_unchanged()

    def _read(self) -> Generator[Row]:
        return read_rows(self.path, self._format, self._job.prompt_fields)

    def _check_has_prompts(self, advice: str) -> None:
        """If no row has one, the fault is the command's or the file's, and not the rows'."""
        first_error = None
        with closing(self._read()) as rows:
            for row in rows:
                try:
                    if not self._job.is_request(row):
                        self._job.prompt_of(row)
                    return
                except PromptError as error:
                    first_error = first_error or error
        if first_error:
            raise MegarunError(
                f"no row of {self.path} has a prompt ({advice}). Row 0: {first_error}"
            )

    def _check_unchanged(self) -> None:
        if _stamp(self.path) != self._stamp:
            raise MegarunError(f"{self.path} changed while it was being read; run again to resume")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns or status.st_ino  # a URL has its ETag there
