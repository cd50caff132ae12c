"""`megarun batch`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megarun.cli.flags import Model, ModelFlags, output_path, text_or_file, with_shared_flags
from megarun.cli.terminal import note
from megarun.errors import OptionError
from megarun.jobs.batch.output import container_of, lines_path
from megarun.jobs.batch.readers import Format
from megarun.jobs.batch.record import RECORD_VERSION, Record, ResumeError
from megarun.jobs.batch.spec import BatchSpec, Pooling, TaskName
from megarun.options import Options

if TYPE_CHECKING:
    from megarun.jobs.batch.answers import Answerer
    from megarun.jobs.batch.output import Tally


@with_shared_flags
def batch(
    context: typer.Context,
    model: Model,
    input_file: Annotated[
        Path,
        typer.Argument(
            metavar="IN", help="JSON Lines, a JSON array, CSV or one prompt a line; .gz or Parquet."
        ),
    ],
    output_file: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", help="JSON Lines, .gz or .parquet. It is resumed if need be."
        ),
    ],
    *,
    task: Annotated[TaskName, typer.Option(help="What to do with each prompt.")] = "generate",
    file_format: Annotated[
        Format | None, typer.Option("--format", help="The input's. Default: by its name.")
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(help="The prompt's field. Default: prompt, query, input, text or messages."),
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(
            "--template",
            help="Makes a prompt of fields, as in 'Translate {text} to {language}'. Or its file.",
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Ask through the chat template.")] = False,
    system: Annotated[
        str | None, typer.Option(help="A system message for rows that have none. Implies --chat.")
    ] = None,
    reasoning: Annotated[
        bool | None, typer.Option(help="Write a chat's reasoning and content apart. Default: yes.")
    ] = None,
    options_field: Annotated[
        str, typer.Option(help="The field of a row's options: . for the row itself, '' for none.")
    ] = "options",
    context_field: Annotated[
        str | None, typer.Option(help="To score: the field of the text that precedes the prompt.")
    ] = None,
    marker: Annotated[str | None, typer.Option(help="For rewards: what ends each step.")] = None,
    reward_tokens: Annotated[
        list[str] | None,
        typer.Option("--reward-tokens", help="For rewards: repeat it, the good one first."),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(help="To score a text past the context: windows begin so far apart."),
    ] = None,
    pooling: Annotated[
        Pooling, typer.Option(help="To embed or classify: which tokens' outputs to give.")
    ] = "last",
    normalize: Annotated[bool, typer.Option(help="Give embeddings a length of 1.")] = True,
    details: Annotated[bool, typer.Option("--details", help="Write token ids too.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again instead of resuming.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this existing Ray cluster.")
    ] = None,
    options: Options,
    flags: ModelFlags,
) -> None:
    """Answer every row of a file, in order. Run it again to resume. Exits 1 if a row failed."""
    from megarun.jobs.batch.job import first_save, run_batch
    from megarun.jobs.indexed_source import open_source

    output = output_path(output_file)
    record = None if overwrite else _record_beside(output)
    # Version 1 wrote JSON Lines under any name, and knew no data set's shape.
    is_version_1 = record is not None and record.version == 1 and _has_rows(output)
    container = None if is_version_1 else container_of(output)
    resumed = record if _has_rows(lines_path(output, container)) else None
    job = BatchSpec(
        task=task,
        options=options,
        prompt_field=field,
        template=None if template is None else text_or_file("--template", template),
        chat=chat or system is not None,
        system=system,
        reasoning=reasoning,
        options_field=options_field,
        context_field=context_field,
        marker=marker,
        reward_tokens=tuple(reward_tokens or ()),
        stride=stride,
        pooling=pooling,
        normalize=normalize,
        details=details,
        max_length=flags.settings.max_length,
        record_version=resumed.version if resumed else RECORD_VERSION,
    )
    if ray is not None:
        if not find_spec("ray"):
            raise OptionError("--ray needs Ray; add it with: pip install 'megarun[ray]'")
        from megarun.jobs.batch.ray_replicas import check_cluster, on_cluster

        check_cluster(ray, flags.settings)
    start = time.perf_counter()
    source = open_source(input_file.expanduser(), file_format, job)
    if not (source.names_adapter or resumed):
        flags.require_picked_adapter(options.adapter)
    if resumed and not flags.checkpoint.revision:
        model = first_save(model, resumed, flags.checkpoint.open)
    if ray is None:
        answerer = _load_here(model, flags)
    else:
        # Unlike the settings, the flag tells one replica from no preference.
        num_replicas = context.params["dp"]
        answerer = on_cluster(
            ray,
            model,
            vars(flags.checkpoint),
            flags.settings,
            num_replicas,
            source.num_rows,
            job.record_version,
        )
    tally = run_batch(job, source, output, answerer, overwrite=overwrite, container=container)
    _summarize(tally, output_file, time.perf_counter() - start)
    raise typer.Exit(1 if tally.num_errors else 0)


def _record_beside(output: Path) -> Record | None:
    """One that cannot be read is reported later, if it matters."""
    try:
        return Record.read(output) if output.name else None
    except ResumeError:
        return None


def _has_rows(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


@contextmanager
def _load_here(model: str, flags: ModelFlags) -> Iterator["Answerer"]:
    from megarun.jobs.batch.answers import LocalAnswerer

    with flags.load(model) as llm:
        yield LocalAnswerer(llm, flags.settings)


def _summarize(tally: "Tally", path: Path, seconds: float) -> None:
    kept = f", {tally.num_kept} of them from an earlier run" if tally.num_kept else ""
    note(f"{path}: {_count(tally.num_rows, 'row')}{kept}, in {seconds:.1f} s")
    if tally.num_cut:
        cut = _count(tally.num_cut, "answer")
        note(f'{cut} cut at --max-tokens or the context\'s end, with finish_reason "length".')
    if tally.first_error:
        index, message = tally.first_error
        failed = _count(tally.num_errors, "row")
        note(f"{failed} failed. The first error, at index {index}: {message}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
