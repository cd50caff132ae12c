"""An output that cannot grow row by row is made from JSON Lines, once they are all there."""

import gzip
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from megarun.errors import OptionError
from megarun.jobs.batch.readers import require_pyarrow
from megarun.jobs.batch.record import replacing
from megarun.jobs.batch.rows import Fields
from megarun.jobs.batch.source import Source

Container = Literal["parquet", "gzip"]

_CONTAINERS: dict[str, Container] = {".parquet": "parquet", ".pq": "parquet", ".gz": "gzip"}
_NOT_WRITTEN = {
    *(".csv", ".tsv", ".xls", ".xlsx", ".ods", ".arrow", ".feather", ".pkl", ".npy", ".db"),
    *(".sqlite", ".h5", ".yaml", ".yml", ".xml", ".zip", ".zst", ".bz2", ".xz", ".lz4", ".tar"),
}


def container_of(output: Path) -> Container | None:
    """By its name. None is plain JSON Lines."""
    container = _CONTAINERS.get(output.suffix.lower())
    inner = (output.with_suffix("") if container == "gzip" else output).suffix.lower()
    if inner in _NOT_WRITTEN or (container == "gzip" and inner in _CONTAINERS):
        raise OptionError(
            f"{output.name} is named for a format that batch does not write; end the name in "
            ".jsonl, .jsonl.gz or .parquet"
        )
    if container == "parquet":
        require_pyarrow()
    return container


def lines_path(output: Path, container: Container | None) -> Path:
    return output.with_name(f"{output.name}.jsonl") if container else output


def write_container(output: Path, container: Container, source: Source, mode: int | None) -> None:
    lines = lines_path(output, container)
    with replacing(output) as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        if container == "gzip":
            # With no name or time in its header, the same rows make the same file.
            with lines.open("rb") as plain, gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                shutil.copyfileobj(plain, packed)
        else:
            from megarun.jobs.batch.parquet import write_parquet

            table = source.path if source.is_parquet else None
            write_parquet(file, lambda: _with_answers(source, lines), table)


def _with_answers(source: Source, lines: Path) -> Iterator[tuple[Fields, Fields]]:
    with lines.open("rb") as file:
        for row, data in zip(source.rows(), file, strict=True):
            items = list(json.loads(data).items())
            yield row.fields, dict(items[[name for name, _ in items].index("index") :])
