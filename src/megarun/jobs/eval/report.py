"""report.html: one file with no script, whose charts are drawn here as SVG."""

import json
import math
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from megarun.errors import MegarunError, OptionError
from megarun.jobs.eval.results import (
    JUMP,
    Metric,
    Row,
    best,
    by_run,
    jumps,
    label_of,
    metrics_of,
    replace_file,
)

_AXES = {"iteration": "iteration", "consumed_tokens": "consumed tokens"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 404, 20, 204  # of the plot, in the SVG's own units
_SIGNATURE = " · megarun eval</title>".encode()
_FIELD_NAMES = {"bits_per_byte": "bits a byte"}

_NUM_NEWEST = 4
_SUFFIX = ".megarun"


class _Point(NamedTuple):
    x: float
    y: float
    tip: str
    jump: float | None
    is_best: bool


class _Chart(NamedTuple):
    axis: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[list[_Point]]  # one for each run
    failures: list[tuple[float, str]]
    worst_jump: _Point | None


def write_report(path: Path, rows: list[Row]) -> None:
    runs, metrics = by_run(rows), metrics_of(rows, ("loss", "bits_per_byte"))
    axes = {a: name for a, name in _AXES.items() if a == "iteration" or any(r.get(a) for r in rows)}
    risen = {
        m: {p: it for own in runs.values() for p, it in jumps(own, m).items()} for m in metrics
    }
    headlined = [m for m in metrics if m.field != "bits_per_byte" and len(rows) > 1]
    bests = {m: row for m in headlined if (row := best(rows, m))}
    by_path = {row["path"]: row for row in rows}
    worst_jumps = {
        m: (by_path[max(risen[m], key=risen[m].__getitem__)], max(risen[m].values()))
        for m in headlined
        if risen[m]
    }
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": show_number, "count": show_count, "label": label_of}
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    text = environment.from_string(template).render(
        runs=runs,
        axes=axes,
        metrics=metrics,
        num_saves=len(rows),
        field_names=_FIELD_NAMES,
        charts={metric: [_chart(runs, metric, axis) for axis in axes] for metric in metrics},
        jumps=risen,
        jumped=set().union(*risen.values()),
        jump=JUMP,
        bests=bests,
        worst_jumps=worst_jumps,
        run_names={row["run"]: name for name, own in runs.items() for row in own},
        prompts=_prompts(runs),
        telling=_telling_saves(runs, [*bests.values(), *(row for row, _ in worst_jumps.values())]),
        box={"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
    )
    replace_file(path, text)


def check_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_file() and _SIGNATURE in path.read_bytes()):
        raise MegarunError(f"{path} is not a report of eval's; move it, or use another --out")


def show_number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if abs(value) < 1e5 else f"{value:.3e}"


def show_count(value: float | None) -> str:
    if value is None:
        return ""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def _chart(runs: dict[str, list[Row]], metric: Metric, axis: str) -> _Chart:
    def place(row: Row) -> float | None:
        return row.get(axis) or (0 if axis == "iteration" else None)

    placed = {
        name: [(x, metric.of(row), row) for row in rows if (x := place(row)) is not None]
        for name, rows in runs.items()
    }
    everything = [each for own in placed.values() for each in own]
    to_x, x_ticks = _scale([x for x, _, _ in everything], _LEFT, _RIGHT, least_step=1)
    curves = [[y for _, y, _ in own if y is not None] for own in placed.values()]
    if metric.section == "data":
        curves = list(map(_past_the_first_fall, curves))
    to_y, y_ticks = _scale([y for curve in curves for y in curve], _BOTTOM, _TOP)
    winner = best([row for _, _, row in everything], metric) if len(everything) > 1 else None
    lines = []
    for name, own in placed.items():
        risen = jumps(runs[name], metric)
        lines.append(
            [
                _Point(
                    to_x(x),
                    to_y(y),
                    f"{name}, {label_of(row)}: {show_number(y)}",
                    risen.get(row["path"]),
                    row is winner,
                )
                for x, y, row in own
                if y is not None
            ]
        )
    failures = [(to_x(x), row["error"]) for x, _, row in everything if "error" in row]
    jumped = (point for line in lines for point in line if point.jump)
    worst = max(jumped, key=lambda point: point.jump or 0, default=None)
    return _Chart(axis, x_ticks, y_ticks, lines, failures, worst)


def _past_the_first_fall(losses: list[float]) -> list[float]:
    """A long run's first losses are so high that they would flatten the rest of its curve."""
    later = losses[len(losses) // 10 :]
    ceiling = 2 * max(later, default=0) - min(later, default=0)
    return [loss for loss in losses if loss <= ceiling]


def _telling_saves(runs: dict[str, list[Row]], marked: list[Row]) -> set[str]:
    """Those whose samples are in sight at first: each run's last few, and the `marked`."""
    return {row["path"] for rows in runs.values() for row in (*rows[-_NUM_NEWEST:], *marked)}


def _scale(
    values: list[float], start: float, end: float, least_step: float = 1e-9
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """From a value to its place between `start` and `end`, and ticks at round values."""
    low, high = min(values, default=0), max(values, default=1)
    rough = max((high - low) / 5 or abs(high) / 10 or 1, least_step, abs(high) * 1e-3)
    power: float = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)

    def to_place(value: float) -> float:
        return round(start + (end - start) * (value / step - first) / (last - first), 1)

    return to_place, [(to_place(i * step), show_count(i * step)) for i in range(first, last + 1)]


def _prompts(runs: dict[str, list[Row]]) -> list[tuple[str, list[list[tuple[Row, str] | None]]]]:
    """Each prompt's answers: a line for each iteration, newest first, and in it each run's."""
    sampled = [{label_of(row): row for row in rows if row["samples"]} for rows in runs.values()]
    saves = [row for of_run in sampled for row in of_run.values()]
    labels = dict.fromkeys(map(label_of, sorted(saves, key=lambda row: -(row["iteration"] or 0))))
    lines = [[of_run.get(label) for of_run in sampled] for label in labels]
    return [
        (
            _as_text(sample["prompt"]),
            [[(row, _answer(row["samples"][i])) if row else None for row in it] for it in lines],
        )
        for i, sample in enumerate(saves[0]["samples"] if saves else ())
    ]


def _as_text(prompt: Any) -> str:
    if isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt):
        return "\n".join(f"{each.get('role')}: {_as_text(each.get('content'))}" for each in prompt)
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)


def _answer(sample: dict[str, Any]) -> str:
    is_of_ids = not sample["text"] and not isinstance(sample["prompt"], str)
    return json.dumps(sample["token_ids"]) if is_of_ids else str(sample["text"])


def require_writer() -> None:
    if not find_spec("tensorboardX"):
        raise OptionError("--tensorboard needs an extra; add it with: pip install 'megarun[eval]'")


def write_events(folder: Path, rows: list[Row]) -> None:
    """Replaces earlier ones, so that no save has two points."""
    from tensorboardX import SummaryWriter

    for old in folder.glob(f"*/events.out.tfevents.*{_SUFFIX}"):
        old.unlink()
    metrics = metrics_of(rows, ("loss", "perplexity", "bits_per_byte"))
    for name, own_rows in by_run(rows).items():
        place = folder / re.sub(r"[^\w.=+-]", "_", name)
        with SummaryWriter(str(place), filename_suffix=_SUFFIX) as writer:
            for row in own_rows:
                for metric in metrics:
                    if (value := metric.of(row)) is not None:
                        tag = re.sub(r"[^\w./-]", "_", f"{metric.name}/{metric.field}")
                        writer.add_scalar(tag, value, row["iteration"] or 0)
