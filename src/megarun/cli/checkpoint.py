"""The commands that work on a checkpoint without serving it: `inspect`, `export` and `verify`."""

import json
import re
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarun.cli.flags import CheckpointFlags, Model, parse_pairs, with_shared_flags
from megarun.cli.terminal import inert, note, write
from megarun.errors import refuse_unknown, summarize
from megarun.fields import number
from megarun.settings import Settings
from megarun.urls import as_path
from megarun.util import progress_bar

if TYPE_CHECKING:
    from megarun.jobs.export.folder import Exported
    from megarun.jobs.verify import Report


@with_shared_flags
def inspect(
    model: Model,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    flags: CheckpointFlags,
) -> None:
    """Describe a checkpoint without reading its weights."""
    from megarun.checkpoint.loader import saves
    from megarun.checkpoint.saved_settings import SettingError
    from megarun.checkpoint.storage.files import IncompleteError
    from megarun.jobs.inspect import summarize_checkpoint, summarize_refusal

    def show(summary: dict[str, Any], lines: Iterator[str]) -> None:
        write((json.dumps(summary) if as_json else inert("\n".join(lines))) + "\n")

    try:
        checkpoint = flags.open(model, download=False, is_strict=False)
        run = saves(model) if as_path(model).expanduser().is_dir() else []
        summary = summarize_checkpoint(checkpoint, run)
    except IncompleteError as error:
        summary = {"path": model, "complete": False, "problem": str(error)}
        show(summary, _table({"Path": model, "Complete": "no"}))
        raise
    except SettingError as error:
        summary = summarize_refusal(model, error)
        show(summary, chain(_table({"Path": model}), _sections(_settings_sections(summary))))
        return
    show(summary, _report(summary))


def _report(summary: dict[str, Any]) -> Iterator[str]:
    from rich.filesize import decimal

    memory = summary["memory"]
    layout = [f"{axis} {size}" for axis, size in summary["saved_layout"].items()]
    state, depth = memory["state_bytes_per_sequence"], summary["prediction_depth"]
    yield from _table(
        {
            "Path": summary["path"],
            "Version": summary["version"],
            "Format": summary["format"],
            "Complete": "yes",
            "Saved layout": ", ".join(layout) or "not recorded",
            "Parameters": f"{summary['parameters']:,} in {summary['dtype']}",
            "Memory": f"{decimal(memory['weights_bytes'])} of weights; for each cached token, "
            f"{decimal(memory['cpu_cache_bytes_per_token'])} on a CPU or "
            f"{decimal(memory['gpu_cache_bytes_per_token'])} on a GPU in 16 bits",
            **({"Recurrent state": f"{decimal(state)} for each sequence"} if state else {}),
            **({"Multi-token prediction": f"to depth {depth}"} if depth else {}),
            "Exports as": summary["exports_as"] or "nothing: it has no Hugging Face equivalent",
        }
    )
    patterns = Counter(map(_kind_of, summary["ignored_tensors"]))
    sections = {
        "Saves": {
            Path(save["path"]).name: "complete" if save["complete"] else "unfinished"
            for save in summary["saves"]
            if len(summary["saves"]) > 1
        },
        "Skipped": dict.fromkeys(summary["skipped"], ""),
        "Notes": dict.fromkeys(summary["notes"], ""),
        "Tokenizer": summary["tokenizer"],
        "Architecture": summary["architecture"],
        **_settings_sections(summary),
        "Tensors ignored": patterns,
    }
    yield from _sections(sections)


def _settings_sections(summary: dict[str, Any]) -> dict[str, Mapping[str, Any]]:
    refusals = [line for refusal in summary["refusals"] for line in refusal.splitlines()]
    return {
        "Settings read, and where from": {
            name: f"{_show(origin['value'])}  ({origin['source']})"
            for name, origin in summary["settings"].items()
        },
        "Settings that megarun does not know": summary["unknown_settings"],
        "Settings that the save lacks, and their defaults": summary["assumed_settings"],
        "Why it will not run as it is": dict.fromkeys(refusals, ""),
    }


def _sections(sections: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for title, rows in sections.items():
        if rows:
            yield f"\n{title}"
            yield from _table(rows, indent="  ")


def _kind_of(tensor_name: str) -> str:
    """A pattern that stands for many tensors: a large save ignores tens of thousands."""
    if "_extra_state" in tensor_name:
        return "*._extra_state"
    return re.sub(r"\d+|(?<=optimizer\.).*|(?<=/).*", "*", tensor_name)


def _table(rows: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    width = max(map(len, rows))
    return (f"{indent}{name:{width}}  {_show(value)}".rstrip() for name, value in rows.items())


def _show(value: Any) -> str:
    if isinstance(value, list):
        runs = [(_show(item), len(list(run))) for item, run in groupby(value)]
        return ", ".join(text if count == 1 else f"{text} x {count}" for text, count in runs)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.8g}"
    return "none" if value is None else str(value)


@with_shared_flags
def export(
    model: Model,
    out_dir: Annotated[
        Path, typer.Argument(help="A new or empty folder, or its URL.", show_default=False)
    ],
    *,
    format: Annotated[
        str, typer.Option(help="huggingface; megatron; or peft, for a LoRA adapter unmerged.")
    ] = "huggingface",
    dtype: Annotated[
        str, typer.Option(help="bfloat16, float16 or float32; auto rounds nothing.")
    ] = "auto",
    max_shard_gb: Annotated[float, typer.Option(help="Most gigabytes in one file.")] = 5,
    flags: CheckpointFlags,
) -> None:
    """Write a model for transformers or Megatron, or an adapter for PEFT and vLLM."""
    from megarun.checkpoint.types import full_name, run_name
    from megarun.engine.runner.devices import chosen_dtype

    write_to = _exporter(format)
    chosen = chosen_dtype(Settings(dtype=dtype))
    max_shard_bytes = int(number(1e-9, 1e9)("max_shard_gb", max_shard_gb) * 1e9)
    out_dir = as_path(out_dir).expanduser()
    checkpoint = flags.open(model, rounds_average=chosen is None)
    # A scheduler or a closed terminal would otherwise leave the draft on the disk.
    previous = {
        each: signal.signal(each, lambda signum, frame: sys.exit(128 + signum))
        for each in signal.Signals
        if each.name in ("SIGTERM", "SIGHUP") and signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        with progress_bar("Exporting", checkpoint.num_parameters) as advance:
            exported = write_to(
                checkpoint, out_dir, dtype=chosen, max_shard_bytes=max_shard_bytes, advance=advance
            )
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
    name = full_name(run_name(checkpoint.path), checkpoint.version)
    note(f"Wrote {name} as a {exported.kind} to {out_dir}")
    for part in exported.left_out:
        note(f"The export lacks {part}.")


def _exporter(format: str) -> Callable[..., "Exported"]:
    refuse_unknown("format", [format], ["huggingface", "megatron", "peft"])
    if format == "peft":
        from megarun.jobs.export.peft import export_peft

        return export_peft
    if format == "megatron":
        from megarun.jobs.export.megatron import export_megatron

        return export_megatron
    from megarun.jobs.export.huggingface import export_checkpoint

    return export_checkpoint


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
    from megarun.jobs.verify import compare_checkpoints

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
    from megarun.model.config import show_setting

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
