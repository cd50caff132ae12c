"""`megarun audit`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

import megarun
from megarun.cli.flags import Model, ModelFlags, output_path, with_shared_flags
from megarun.cli.terminal import inert, note, write, write_json
from megarun.errors import MegarunError, OptionError
from megarun.util.fields import number
from megarun.util.progress import progress_bar

if TYPE_CHECKING:
    from megarun.jobs.audit.report import Report
    from megarun.jobs.audit.rollouts import Scored

# A step's whole distributions are in memory at once.
_STEP_TOKENS = 512
_MOST_NAMED_ROWS = 20


@with_shared_flags
def audit(
    model: Model,
    rollouts: Annotated[
        Path, typer.Argument(help="JSON Lines: prompt_token_ids, token_ids and logprobs.")
    ],
    *,
    threshold: Annotated[float, typer.Option(help="Exit 1 if the error is above this.")] = 1.05,
    temperature: Annotated[
        float | None,
        typer.Option(help="What the trainer divides logits by. Default: each row's, or 1."),
    ] = None,
    max_saves: Annotated[
        int, typer.Option(min=0, help="How many of a run's earlier saves to try.")
    ] = 8,
    gaps: Annotated[
        Path | None, typer.Option(help="A new file for each row's log-probs and gaps.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    flags: ModelFlags,
) -> None:
    """Score another engine's rollouts with the trainer's save, and look for the cause of a gap."""
    from megarun.jobs.audit import report as auditing

    number(1, 1e300)("--threshold", threshold)
    if temperature is not None:
        number(0, 1e6)("--temperature", temperature)
    if flags.settings.adapters:
        raise OptionError("audit takes no --adapter; give the adapter's path as the model")
    if not rollouts.is_file():
        raise MegarunError(f"there is no file {rollouts}")

    def other_saves() -> list["megarun.Save"]:
        found = megarun.saves(model) if Path(model).expanduser().is_dir() else []
        return [s for s in reversed(found) if s.complete and s.path.name != version][:max_saves]

    def on_scored(scored: "Scored") -> None:
        advance(1)
        if file:
            values = {"trainer_logprobs": scored.logprobs.tolist(), "gaps": scored.gaps.tolist()}
            file.write(json.dumps({"row": scored.rollout.number} | values) + "\n")

    with ExitStack() as stack:
        keywords: dict[str, Any] = {"max_step_tokens": _STEP_TOKENS} | flags.keywords
        llm = stack.enter_context(megarun.load(model, **keywords))
        file, version = gaps and stack.enter_context(_create(output_path(gaps))), llm.version
        advance = stack.enter_context(progress_bar("Scoring", None, done=0))
        report = auditing.audit(llm, rollouts, threshold, temperature, other_saves, on_scored)
    for each in report.skipped[:_MOST_NAMED_ROWS]:
        note(f"Skipped row {each['row']}: {each['problem']}.")
    if len(report.skipped) > _MOST_NAMED_ROWS:
        note(f"Skipped {len(report.skipped)} rows in all; --json names each.")
    if as_json:
        write_json(asdict(report) | {"trials": [trial._asdict() for trial in report.trials]})
    else:
        write(inert("\n".join(_lines(report))) + "\n")
    raise typer.Exit(0 if report.cause is None else 1)


def _create(path: Path) -> TextIO:
    try:
        return path.open("x", encoding="utf-8")
    except OSError as error:
        raise MegarunError(f"cannot create {path}: {error.strerror}") from error


def _lines(report: "Report") -> Iterator[str]:
    yield f"{report.tokens:,} tokens in {report.rows:,} rollouts, against {report.version}"
    yield (
        f"Error {report.error:.5g}, where {report.threshold} is allowed. "
        f"The mean gap is {report.mean_gap:+.4f}, and the widest {report.max_gap:.4f}."
    )
    yield f"\n{'row':>6} {'token':>6} {'theirs':>9} {'trainer':>9}  text"
    for each in report.worst:
        text = f"{each['before']}«{each['text']}»{each['after']}".replace("\n", "\\n")
        logprobs = f"{each['logprob']:9.4f} {each['trainer_logprob']:9.4f}"
        yield f"{each['row']:6} {each['position']:6} {logprobs}  {text}"
    if report.trials:
        yield "\nThe error that is left, on a sample, if"
        yield from (f"{trial.error:13.5g}  {trial.detail}" for trial in report.trials)
    yield f"\nCause: {report.cause}; {report.detail}." if report.cause else "\nThey agree."
