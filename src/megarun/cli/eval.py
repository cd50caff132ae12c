"""`megarun eval` and `megarun audit`."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

import megarun
from megarun.cli.flags import CheckpointFlags, Model, ModelFlags, output_path, with_shared_flags
from megarun.cli.terminal import inert, note, write, write_json
from megarun.errors import MegarunError, OptionError
from megarun.fields import number
from megarun.options import Options
from megarun.urls import as_path
from megarun.util import progress_bar

if TYPE_CHECKING:
    from megarun.jobs.audit import Report, Scored
    from megarun.jobs.eval.job import EvalSpec
    from megarun.jobs.eval.results import Row

# A step's whole distributions are in memory at once.
_STEP_TOKENS = 512
_MOST_NAMED_ROWS = 20


def _loss(description: str, **limits: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Loss", show_default=False, **limits)


def _task(description: str, **limits: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Tasks", show_default=False, **limits)


@with_shared_flags
def evaluate(
    runs: Annotated[
        list[str],
        typer.Argument(help="Training runs, saves or hub ids.", show_default=False),
    ],
    *,
    data: Annotated[
        list[str] | None,
        _loss("A prefix of .bin and .idx files, or a .jsonl or .txt file. May be repeated."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Prompts to sample from, as `batch` reads them.")
    ] = None,
    tasks: Annotated[list[str] | None, _task("lm-eval's tasks, with commas between.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("megarun-eval"),
    watch: Annotated[
        bool, typer.Option("--watch", help="Stay, and measure each new save once it is whole.")
    ] = False,
    poll_seconds: Annotated[
        float, typer.Option(min=0.01, help="How often --watch looks for saves.")
    ] = 2.0,
    iterations: Annotated[
        str, typer.Option(help="FIRST:LAST:STRIDE, as in 1000::500. Default: all.")
    ] = "",
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write TensorBoard events too.")
    ] = False,
    max_tokens_per_set: Annotated[int | None, _loss("Stop after this many tokens.", min=1)] = None,
    seq_length: Annotated[
        int | None, _loss("Tokens in a sample. Default: as saved.", min=1)
    ] = None,
    reset_position_ids: Annotated[bool | None, _loss("Megatron's flag. Default: as saved.")] = None,
    reset_attention_mask: Annotated[bool | None, _loss("The same.")] = None,
    eod_mask_loss: Annotated[bool | None, _loss("The same.")] = None,
    inter_document_masking: Annotated[bool | None, _loss("The same.")] = None,
    include_path: Annotated[Path | None, _task("A folder with tasks of your own.")] = None,
    limit: Annotated[int | None, _task("Most examples of each task.", min=1)] = None,
    num_fewshot: Annotated[int | None, _task("Examples in each prompt.", min=0)] = None,
    apply_chat_template: Annotated[bool | None, _task("Put prompts to the model as chats.")] = None,
    flags: ModelFlags,
    options: Options,
) -> None:
    """Measure each save of a run: loss, samples and benchmarks. Exits 1 if a save failed."""
    from megarun.jobs.eval.benchmarks import Benchmarks
    from megarun.jobs.eval.data import is_data, open_sets
    from megarun.jobs.eval.job import EvalSpec, Selection
    from megarun.jobs.eval.report import require_writer
    from megarun.jobs.eval.samples import read_prompts

    sets = [*(data or []), *(word for word in runs if data and is_data(word))]
    models = [word for word in runs if word not in sets]
    names = [name.strip() for word in tasks or [] for name in word.split(",") if name.strip()]
    packing = _given(
        seq_length=seq_length,
        reset_position_ids=reset_position_ids,
        reset_attention_mask=reset_attention_mask,
        eod_mask_loss=eod_mask_loss,
        inter_document_masking=inter_document_masking,
    )
    choices = _given(limit=limit, num_fewshot=num_fewshot, apply_chat_template=apply_chat_template)
    if not (models and (sets or prompts or names)):
        raise OptionError("give a run, and what to measure: --data, --prompts or --tasks")
    _refuse_unused("--data", sets, packing | _given(max_tokens_per_set=max_tokens_per_set))
    _refuse_unused("--prompts", prompts, options.replace(adapter=None).changed())
    flags.require_picked_adapter(options.adapter)
    _refuse_unused("--tasks", names, choices | _given(include_path=include_path))
    out = output_path(out)
    paths, checkpoint = _find_runs(models, flags.checkpoint, may_wait=watch)
    if inside := next((path for path in paths if out.resolve().is_relative_to(path)), None):
        raise OptionError(f"--out must lie outside {inside}, since eval never writes into a run")
    if tensorboard:
        require_writer()
    spec = EvalSpec(
        list(dict.fromkeys(paths)),
        Selection.parse(iterations),
        open_sets(sets, max_tokens_per_set),
        packing,
        read_prompts(prompts, options) if prompts else [],
        Benchmarks(names, include_path, **choices) if names else None,
        vars(checkpoint),
        flags.settings.changed(),
        options.adapter,
    )
    raise typer.Exit(_run(spec, out, poll_seconds if watch else None, tensorboard))


def _find_runs(
    words: list[str], flags: CheckpointFlags, may_wait: bool
) -> tuple[list[Path], CheckpointFlags]:
    """And the flags that open them. A hub id becomes its folder in the cache, of one revision."""
    from megarun.hub import is_hub_id

    paths = {word: as_path(word).expanduser().resolve() for word in words}
    # A run that is being waited for may have a name like a hub id.
    on_hub = [word for word in words if is_hub_id(word) and not (may_wait or paths[word].exists())]
    paths |= {word: flags.open(word).path for word in on_hub}
    return list(paths.values()), replace(flags, revision=None) if on_hub else flags


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _refuse_unused(flag: str, value: object, dependent: dict[str, Any]) -> None:
    if dependent and not value:
        raise OptionError(f"--{next(iter(dependent)).replace('_', '-')} is for {flag}")


def _run(spec: "EvalSpec", out: Path, poll_seconds: float | None, tensorboard: bool) -> int:
    from megarun.jobs.eval.job import Evaluation
    from megarun.jobs.eval.report import check_replaceable, write_events, write_report
    from megarun.jobs.eval.results import Results, locked

    inputs = spec.inputs()

    def publish(row: "Row | None") -> list["Row"]:
        if rows := results.comparable_rows(inputs, spec.runs):
            write_report(out / "report.html", rows)
            if tensorboard:
                write_events(out / "tensorboard", rows)
        if row:
            note(_summary(row))
        return rows

    with locked(out), TemporaryDirectory(prefix="megarun-eval-") as scratch:
        check_replaceable(out / "report.html")
        results = Results(out)
        with closing(Evaluation(spec, results, Path(scratch), publish)) as evaluation:
            if poll_seconds is None:
                evaluation.run()
            else:
                publish(None)
                with suppress(KeyboardInterrupt):
                    evaluation.watch(poll_seconds)
        if rows := publish(None):
            _print_table(rows)
            note(f"The report is {out / 'report.html'}")
    return 1 if evaluation.failed else 0


def _summary(row: "Row") -> str:
    from megarun.jobs.eval.report import show_number
    from megarun.jobs.eval.results import metrics_of

    parts = [f"{m.name} {m.field} {show_number(m.of(row))}" for m in metrics_of([row])[:4]]
    return f"{Path(row['path']).name}: {row.get('error') or ', '.join(parts) or 'sampled'}"


def _print_table(rows: list["Row"]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from megarun.jobs.eval.report import show_count, show_number
    from megarun.jobs.eval.results import best, by_run, jumps, label_of, metrics_of

    runs, metrics = by_run(rows), metrics_of(rows, ("loss", "perplexity", "bits_per_byte"))
    table = Table("run", box=box.SIMPLE_HEAD, show_edge=False)
    for title in ("iteration", "tokens", *(f"{m.name}\n{m.field}" for m in metrics)):
        table.add_column(Text(inert(title)), justify="right", overflow="fold")
    table.add_column()
    winner = best(rows, metrics[0]) if metrics and len(rows) > 1 else None
    for name, own in runs.items():
        risen = {path for m in metrics if m.field == "loss" for path in jumps(own, m)}
        for row in own:
            cells = [name, label_of(row), show_count(row.get("consumed_tokens"))]
            cells += [show_number(metric.of(row)) for metric in metrics]
            remark = "failed" if "error" in row else "jump" if row["path"] in risen else ""
            last = Text("best", "green") if row is winner else Text(remark, "red")
            table.add_row(*(Text(inert(cell)) for cell in cells), last)
    if sys.stdout.isatty():
        Console().print(table)
    else:
        with (console := Console(width=10_000)).capture() as captured:
            console.print(table)
        write(captured.get())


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
    from megarun.jobs import audit as auditing

    number(1, 1e300)("--threshold", threshold)
    if temperature is not None:
        number(0, 1e6)("--temperature", temperature)
    if flags.settings.adapters:
        raise OptionError("audit takes no --adapter; give the adapter's path as the model")
    if not (rollouts := as_path(rollouts).expanduser()).is_file():
        raise MegarunError(f"there is no file {rollouts}")

    def other_saves() -> list["megarun.Save"]:
        found = megarun.saves(model) if as_path(model).expanduser().is_dir() else []
        others = (save for save in reversed(found) if save.path.name != version and save.complete)
        return list(islice(others, max_saves))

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
