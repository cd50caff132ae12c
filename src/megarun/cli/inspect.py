"""`megarun inspect`."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from megarun.cli.flags import CheckpointFlags, Model, with_shared_flags
from megarun.cli.terminal import inert, write


@with_shared_flags
def inspect(
    model: Model,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    flags: CheckpointFlags,
) -> None:
    """Describe a checkpoint without reading its weights."""
    from megarun.checkpoint.opening import saves
    from megarun.checkpoint.saved_settings import SettingError
    from megarun.checkpoint.storage.files import IncompleteError
    from megarun.jobs.inspect import summarize_checkpoint, summarize_refusal

    def show(summary: dict[str, Any], lines: Iterator[str]) -> None:
        write((json.dumps(summary) if as_json else inert("\n".join(lines))) + "\n")

    try:
        checkpoint = flags.open(model, download=False, is_strict=False)
        run = saves(model) if Path(model).expanduser().is_dir() else []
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
            "Exports as": summary["exports_as"] or "nothing: it has no Hugging Face twin",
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
