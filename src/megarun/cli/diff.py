"""The `diff` command."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megarun.cli.flags import CheckpointFlags, output_path, with_shared_flags
from megarun.cli.terminal import inert, note, write, write_json
from megarun.errors import OptionError
from megarun.util import progress_bar

if TYPE_CHECKING:
    from megarun.jobs.diff.changes import Diff


@with_shared_flags
def diff(
    model_a: Annotated[str, typer.Argument(help="A save, or a run.", show_default=False)],
    model_b: Annotated[str | None, typer.Argument(help="A later save.", show_default=False)] = None,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Draw layers against saves, in this .html file or folder.")
    ] = None,
    flags: CheckpointFlags,
) -> None:
    """Show what changed in the weights: between two saves, or along a run."""
    from megarun.jobs.diff import report

    page = out and report.report_path(output_path(out))
    models = _saves_of(model_a) if model_b is None else [model_a, model_b]
    diffs = []
    for each in _diffs(models, flags):
        diffs.append(each)
        if not as_json:
            write(inert("\n".join(report.as_lines(each, len(models) == 2))) + "\n")
    if as_json:
        *earlier, last = map(report.as_data, diffs)
        write_json(last | {"earlier": earlier})
    elif unmoved := "\n".join(report.unmoved_lines(diffs)):
        write(inert(unmoved) + "\n")
    if page:
        report.write_report(page, diffs)
        note(f"The report is {page}")


def _saves_of(run: str) -> list[str]:
    from megarun.checkpoint.loader import saves

    found = saves(run)
    for save in found:
        if not save.complete:
            note(f"Skipped {save.path.name}, which is unfinished.")
    whole = [str(save.path) for save in found if save.complete]
    if len(whole) < 2:
        raise OptionError(f"{run} has fewer than two whole saves; name another to compare it with")
    return whole


def _diffs(models: list[str], flags: CheckpointFlags) -> Iterator["Diff"]:
    from megarun.jobs.diff.changes import diff_checkpoints

    for a, b in pairwise(map(flags.open, models)):
        with progress_bar("Comparing", b.num_parameters) as advance:
            found = diff_checkpoints(a, b, advance)
        yield found
