"""`megarun verify`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarun.cli.flags import CheckpointFlags, Model, parse_pairs, with_shared_flags
from megarun.cli.terminal import inert, write
from megarun.errors import summarize
from megarun.util.progress import progress_bar

if TYPE_CHECKING:
    from megarun.jobs.verify.report import Report


def _for_b(name: str) -> Any:
    return typer.Option(help=f"--{name}, for MODEL_B.", rich_help_panel="Second model")


@with_shared_flags
def verify(
    model_a: Model,
    model_b: Model,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    tokenizer_b: Annotated[str | None, _for_b("tokenizer")] = None,
    config_b: Annotated[str | None, _for_b("config")] = None,
    set_b: Annotated[list[str] | None, _for_b("set")] = None,
    base_b: Annotated[str | None, _for_b("base")] = None,
    revision_b: Annotated[str | None, _for_b("revision")] = None,
    flags: CheckpointFlags,
) -> None:
    """Tell whether two checkpoints are the same model. Exits 0 if they are, and 1 if not."""
    from megarun.jobs.verify.report import compare_checkpoints

    sources = list(filter(None, [config_b, parse_pairs("--set-b", set_b)]))
    flags_b = CheckpointFlags(
        tokenizer_b, sources, base_b, revision=revision_b, ignore_settings=flags.ignore_settings
    )
    a, b = flags.open(model_a), flags_b.open(model_b)
    with progress_bar("Comparing", 2 * a.num_parameters) as advance:
        report = compare_checkpoints(a, b, advance)
    data = _as_data(report) | {"versions": [a.version, b.version]}
    write((json.dumps(data) if as_json else inert("\n".join(_lines(report)))) + "\n")
    raise typer.Exit(0 if report.is_same else 1)


def _as_data(report: "Report") -> dict[str, Any]:
    layer = report.first_different_layer
    return {
        "same": report.is_same,
        **asdict(report),
        "settings": [{"name": name, "a": a, "b": b} for name, a, b in report.settings],
        "first_different_layer": layer.index if layer else None,
    }


def _lines(report: "Report") -> Iterator[str]:
    from megarun.model.description import show_setting

    settings = [
        f"{name} is {show_setting(a)} in A and {show_setting(b)} in B"
        for name, a, b in report.settings
    ]
    tensors = [f"{gap.name} {gap.problem}" for gap in report.tensors[:1]]
    if len(report.tensors) > 1:
        tensors.append(f"then {summarize(gap.name for gap in report.tensors[1:])}")
    no_tokenizer = ["not compared: one was not found"] if report.tokenizers is None else []
    sections = {
        "Settings": settings or ["same"],
        "Tokenizers": report.tokenizers or no_tokenizer or ["same"],
        "Tensors": tensors or ["same, within the rounding of their types"],
        "Outputs": [_describe_outputs(report)],
        "Notes": report.notes,
    }
    for title, findings in sections.items():
        for index, finding in enumerate(findings):
            yield f"{'' if index else title:12}{finding}"
    if not report.is_same:
        yield "They differ."
    elif report.tokenizers is None:
        yield "They are the same model on token ids."
    else:
        yield "They are the same model."


def _describe_outputs(report: "Report") -> str:
    if not report.layers:
        return "not compared: the hidden sizes differ"
    if layer := report.first_different_layer:
        return (
            f"layer {layer.index} is the first to differ: by {layer.gap:.2%}, "
            f"where rounding explains {layer.allowed:.2%}"
        )
    worst = max(report.layers, key=lambda layer: layer.gap)
    return (
        f"within {worst.gap:.2%} in all {len(report.layers)} layers, "
        f"at positions up to {worst.last_position:,}"
    )
