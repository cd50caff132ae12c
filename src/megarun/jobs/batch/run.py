"""One run of a batch job, from the start or from where the last one stopped."""

import logging
import secrets
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarun.errors import MegarunError
from megarun.jobs.batch.answers import Answerer, Origin
from megarun.jobs.batch.containers import Container, lines_path, write_container
from megarun.jobs.batch.output import Output, Tally
from megarun.jobs.batch.record import Record, ResumeError, as_recorded, differences, record_path
from megarun.jobs.batch.source import Source
from megarun.jobs.batch.spec import BatchSpec
from megarun.util.progress import progress_bar

logger = logging.getLogger(__name__)


def run_batch(
    job: BatchSpec,
    source: Source,
    path: Path,
    model: AbstractContextManager[Answerer],
    *,
    overwrite: bool = False,
    container: Container | None = None,
) -> Tally:
    """`model` is entered late, so that what can be refused without loading it is refused fast."""
    lines = lines_path(path, container)
    for written in (path, lines, record_path(path)):
        if written.exists() and written.samefile(source.path):
            raise MegarunError(f"{written} is the input; name another output")
    if container and path.exists() and not path.is_file():
        raise MegarunError(f"{path} is a folder, pipe or device; the output must be a file")
    with Output(lines) as output:
        record = None if overwrite else _earlier_record(path, output)
        job = _with_seed(job, record)
        # With no row done there is nothing to disagree with, and the record only lends its seed.
        resumed = None if output.is_empty else record
        if resumed:
            _check_same_job(path, resumed, job)
            with closing(source.rows()) as rows:
                output.keep_finished(rows, source.num_rows)
        num_kept = output.tally.num_kept

        with model as answerer:
            answerer.check(job)
            origin = answerer.origin()
            if resumed:
                _check_same_model(path, resumed, origin)
            # In this order, a kill never leaves old lines beside a new record.
            if container and (num_kept < source.num_rows or not resumed):
                path.unlink(missing_ok=True)
            output.start()
            if not resumed:
                _record_of(job, source, origin).write(path)
            elif resumed.input != _describe_input(source):
                logger.info("The input has changed, but not in any row that was answered.")
                replace(resumed, input=_describe_input(source)).write(path)
            if resumed and num_kept < source.num_rows:
                _announce_resuming(resumed, origin, output.first_unanswered)
            with (
                progress_bar("Rows", source.num_rows, done=num_kept) as advance,
                closing(source.rows()) as rows,
                closing(answerer.answer(job, output.unanswered(rows))) as answered,
            ):
                for line in answered:
                    output.append(line)
                    advance(1)
        output.finish()
        if container:
            write_container(path, container, source)
    return output.tally


def _earlier_record(path: Path, output: Output) -> Record | None:
    if output.is_empty and path.exists() and path.stat().st_size:
        raise ResumeError(path, f"it exists, but its rows in {output.path.name} do not")
    if output.is_new:
        return None
    try:
        return Record.read(path)
    except ResumeError:
        if output.is_empty:
            return None
        raise


def _with_seed(job: BatchSpec, record: Record | None) -> BatchSpec:
    if job.options.seed is not None:
        return job
    # 53 bits survive any JSON reader.
    seed = record.seed if record else secrets.randbits(53)
    return replace(job, options=job.options.replace(seed=seed))


def _record_of(job: BatchSpec, source: Source, origin: Origin) -> Record:
    options = as_recorded(job.choices())
    seed, rows = options.pop("seed"), _describe_input(source)
    return Record(seed, rows, options, origin.model, origin.runtime, origin.save, origin.settings)


def _describe_input(source: Source) -> dict[str, Any]:
    return {"rows": source.num_rows, "sha256": source.digest}


def _check_same_job(path: Path, record: Record, job: BatchSpec) -> None:
    if changed := differences(record.options | {"seed": record.seed}, as_recorded(job.choices())):
        raise ResumeError(path, f"it was made with other options: {changed}")


def _check_same_model(path: Path, record: Record, origin: Origin) -> None:
    parts = [p for p in origin.model | record.model if record.model.get(p) != origin.model.get(p)]
    if parts:
        cause = f"it was made by another model, with other {' and '.join(parts)}"
        if "weights" in parts and record.save:
            cause += f". To go on, name the save that began it, which was {record.save.get('path')}"
        raise ResumeError(path, cause)
    if changed := differences(record.settings, origin.settings):
        raise ResumeError(path, f"it was made with other settings: {changed}")


def _announce_resuming(record: Record, origin: Origin, position: int) -> None:
    logger.info("Resuming at row %d.", position)
    if changed := differences(record.runtime, origin.runtime):
        logger.warning(
            "Warning: the device, precision or layout differs (%s), so the remaining rows may not "
            "be what the first run would have written.",
            changed,
        )
