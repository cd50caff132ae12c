"""One run of a batch job, from the start or from where the last one stopped."""

import logging
import secrets
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path

from megarun.errors import MegarunError
from megarun.jobs.batch.answers import Answerer, Origin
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
) -> Tally:
    """`model` is entered late, so that what can be refused without loading it is refused fast."""
    for written in (path, record_path(path)):
        if written.exists() and written.samefile(source.path):
            raise MegarunError(f"{written} is the input; name another output")
    with Output(path) as output, closing(source.rows()) as rows:
        record = None if overwrite else _earlier_record(output)
        job = _with_seed(job, record)
        # With no row done there is nothing to disagree with, and the record only lends its seed.
        resumed = None if output.is_empty else record
        if resumed:
            _check_same_job(path, resumed, job, source)
            output.keep_finished(rows)
        num_left = source.num_rows - output.tally.num_kept

        with model as answerer:
            answerer.check(job)
            origin = answerer.origin()
            if resumed:
                _check_same_model(path, resumed, origin)
            # In this order, a kill never leaves old lines beside a new record.
            output.start()
            if not resumed:
                _record_of(job, source, origin).write(path)
            elif num_left:
                _announce_resuming(resumed, origin, output.tally.num_kept)
            with (
                progress_bar("Rows", source.num_rows, done=output.tally.num_kept) as advance,
                closing(answerer.answer(job, rows)) as lines,
            ):
                for line in lines:
                    output.append(line)
                    advance(1)
    return output.tally


def _earlier_record(output: Output) -> Record | None:
    if output.is_new:
        return None
    try:
        return Record.read(output.path)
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
    rows = {"rows": source.num_rows, "sha256": source.digest}
    return Record(options.pop("seed"), rows, options, origin.model, origin.runtime, origin.save)


def _check_same_job(path: Path, record: Record, job: BatchSpec, source: Source) -> None:
    if record.input.get("sha256") != source.digest:
        raise ResumeError(path, f"it was made from another input than {source.path}")
    if changed := differences(record.options | {"seed": record.seed}, as_recorded(job.choices())):
        raise ResumeError(path, f"it was made with other options: {changed}")


def _check_same_model(path: Path, record: Record, origin: Origin) -> None:
    parts = [p for p in origin.model | record.model if record.model.get(p) != origin.model.get(p)]
    if parts:
        raise ResumeError(path, f"it was made by another model, with other {' and '.join(parts)}")


def _announce_resuming(record: Record, origin: Origin, num_kept: int) -> None:
    logger.info("Resuming at row %d.", num_kept)
    if changed := differences(record.runtime, origin.runtime):
        logger.warning(
            "Warning: the device, precision or layout differs (%s), so the remaining rows may not "
            "be what the first run would have written.",
            changed,
        )
