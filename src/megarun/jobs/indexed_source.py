"""Megatron's tokenised data, a `.bin` file and its `.idx`, as the input of a job."""

from collections.abc import Generator
from itertools import chain, pairwise
from pathlib import Path

from megarun.jobs.batch.readers import Format
from megarun.jobs.batch.rows import Row
from megarun.jobs.batch.source import Source
from megarun.jobs.batch.spec import BatchSpec
from megarun.jobs.eval.data import WINDOW, open_indexed, prefix_of


class IndexedSource(Source):
    """A row for each sequence in the index, with its ids as `prompt`."""

    def __init__(self, prefix: Path, job: BatchSpec) -> None:
        self._tokens = open_indexed(prefix, max_tokens=None)
        super().__init__(self._tokens.ids.path, None, job)

    def _read(self) -> Generator[Row]:
        ids, offsets = self._tokens.ids, self._tokens.byte_offsets
        assert offsets
        parts = (offsets.read(at, at + WINDOW) for at in range(0, offsets.size, WINDOW))
        starts = chain.from_iterable((part // ids.dtype.itemsize).tolist() for part in parts)
        for position, (start, stop) in enumerate(pairwise(chain(starts, [ids.size]))):
            yield Row(position, {"prompt": ids.read(start, stop).astype(int).tolist()}, None)


def open_source(path: Path, file_format: Format | None, job: BatchSpec) -> Source:
    """Whole documents are no prompts to continue, so generating is left to be refused."""
    if job.task != "generate" and file_format is None and (prefix := prefix_of(path)):
        return IndexedSource(prefix, job)
    return Source(path, file_format, job)
