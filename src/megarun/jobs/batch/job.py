"""One run of a batch job, from the start or from where the last one stopped."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarun.checkpoint.loader import saves
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, MegarunError
from megarun.jobs.batch.answers import Answerer, Origin
from megarun.jobs.batch.output import (
    Container,
    Output,
    Tally,
    error_of,
    lines_path,
    parse_line,
    write_container,
)
from megarun.jobs.batch.record import Record, ResumeError, as_recorded, differences, record_path
from megarun.jobs.batch.rows import is_conversation
from megarun.jobs.batch.source import Source
from megarun.jobs.batch.spec import BatchSpec
from megarun.jobs.stored import fingerprint
from megarun.urls import as_path
from megarun.util import progress_bar

logger = logging.getLogger(__name__)

_PRECISION = ("dtype", "fp8")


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
        has_work = num_kept < source.num_rows or not resumed
        if resumed and has_work:
            _check_same_meaning(path, resumed, job, output, source)
            if container and path.exists() and resumed.container != _describe_file(path):
                raise MegarunError(
                    f"{path} may have been edited since it was written, and more rows would "
                    f"replace it. Move it away: it is then made again from {lines.name}"
                )
        mode = path.stat().st_mode if container and path.exists() else None

        with model as answerer:
            answerer.check(job)
            origin = answerer.origin(job.record_version)
            origin = replace(origin, settings=origin.settings | _overruled_defaults(job, origin))
            if resumed:
                _check_same_model(path, resumed, origin, has_work)
            # In this order, a kill never leaves old lines beside a new record.
            if container and has_work:
                path.unlink(missing_ok=True)
            output.start()
            current = _record_of(job, source, origin)
            if resumed:
                current = replace(resumed, input=current.input)
                if current != resumed:
                    logger.info("The input has changed, but not in any row that was answered.")
            if current != resumed:
                current.write(path)
            if resumed and has_work:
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
        if container and not path.exists():
            write_container(path, container, source, mode)
            replace(current, container=_describe_file(path)).write(path)
    return output.tally


def _describe_file(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _overruled_defaults(job: BatchSpec, origin: Origin) -> dict[str, Any]:
    """A job's choices leave out megarun's own defaults, which matter where the model has others."""
    changed = job.options.changed()
    return {
        name: value
        for name, value in job.options.given().items()
        if name not in changed and origin.default_options.get(name, value) != value
    }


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
    before, now = record.options | {"seed": record.seed}, as_recorded(job.choices())
    if record.version < 3:  # when this only added fields
        before, now = (each | {"reasoning": None} for each in (before, now))
    if changed := differences(before, now):
        raise ResumeError(path, f"it was made with other options: {changed}")


def _check_same_meaning(
    path: Path, record: Record, job: BatchSpec, output: Output, source: Source
) -> None:
    """The rows that an earlier version wrote must be what this one would have."""
    if record.version >= 3:
        return
    closings = (b"</think>", b"[/THINK]", b"<|end|><|start|>assistant")  # all that they knew
    with closing(source.rows()) as rows:
        for row, line in output.answered(rows):
            if error_of(parse_line(line) or {}):
                continue
            if job.is_request(row):
                if job.reasoning is not False and any(mark in line for mark in closings):
                    cause = (
                        "left reasoning in each reply's content; to go on so, add --no-reasoning"
                    )
                    raise ResumeError(path, f"megarun 0.2 {cause}")
            elif job.task == "score" and is_conversation(job.prompt_of(row)):
                cause = "scored whole conversations, and now only the assistant's turns count"
                raise ResumeError(path, f"megarun 0.2 {cause}")


def _check_same_model(path: Path, record: Record, origin: Origin, has_work: bool) -> None:
    if origin.had_other_ids and has_work:
        raise ResumeError(
            path,
            "megarun 0.2.0 gave this model's text other token ids than it was trained on, so the "
            "finished rows would not match the rest",
        )
    parts = [p for p in origin.model | record.model if record.model.get(p) != origin.model.get(p)]
    if parts := [part for part in parts if not (part == "tokenizer" and origin.had_other_ids)]:
        cause = f"it was made by another model, with other {' and '.join(parts)}"
        if "weights" in parts and record.save:
            cause += f". To go on, name the save that began it, which was {record.save.get('path')}"
        raise ResumeError(path, cause)
    before, now = (
        each.settings | {name: each.runtime.get(name) for name in _PRECISION}
        for each in (record, origin)
    )
    if changed := differences(before, now):
        raise ResumeError(path, f"it was made with other settings: {changed}")


def _announce_resuming(record: Record, origin: Origin, position: int) -> None:
    logger.info("Resuming at row %d.", position)
    if changed := differences(record.runtime, origin.runtime):
        logger.warning(
            "The device, layout or version differs (%s), so the last bits of the remaining rows "
            "may not be what the first run would have written.",
            changed,
        )


def first_save(model: str, record: Record, open_at: Callable[[str], Checkpoint]) -> str:
    """What to load. `model` itself if it holds no such save; the digests then decide."""
    path, version = Path(str(record.save.get("path", model))), record.save.get("version")
    if not as_path(model).expanduser().exists():
        is_snapshot = f"models--{model.replace('/', '--')}" in path.parts and path.exists()
        return str(path) if is_snapshot else model
    try:
        run = saves(model)
    except CheckpointError:
        return model
    newest_first = run[::-1] if len(run) > 1 else []
    for index, save in enumerate(newest_first):
        if version:  # that of a mean names several saves, and its path is the last of them
            is_first = save.path.name in (version, path.name)
        else:
            is_first = _made(record, save.path, open_at)
        if is_first and save.complete:
            if any(newer.complete for newer in newest_first[:index]):
                logger.info("Going on with %s, which began this job.", save.path.name)
            return str(save.path)
    return model


def _made(record: Record, path: Path, open_at: Callable[[str], Checkpoint]) -> bool:
    with suppress(CheckpointError):
        return fingerprint(open_at(str(path)))["weights"] == record.model.get("weights")
    return False
