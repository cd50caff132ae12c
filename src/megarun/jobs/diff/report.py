"""Diffs as text, as JSON, and as one HTML file that draws layers against saves."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from megarun.errors import MegarunError
from megarun.jobs.diff.changes import (
    GROWTH,
    Change,
    Diff,
    by_kind,
    by_layer,
    by_matrix,
    relative_change,
)
from megarun.jobs.eval.results import replace_file

_MAX_LINES = 8  # of one section
_SIGNATURE = " · megarun diff</title>".encode()


def as_data(diff: Diff) -> dict[str, Any]:
    tensors = [
        {
            "name": each.name,
            "rms": each.rms,
            "max_abs": each.sums.max_abs,
            "non_finite": each.sums.non_finite,
            # JSON has no infinity, which is the change of a tensor that began as zeros.
            "relative_change": each.relative if math.isfinite(each.relative) else None,
            "growth": each.growth,
        }
        for each in diff.ranked()
    ]
    return {"versions": [diff.before, diff.after], "tensors": tensors, "notes": diff.notes}


def as_lines(diff: Diff, is_alone: bool) -> Iterator[str]:
    """One of a run's many gets only its largest change, and what looks wrong."""
    total = _percent(relative_change(diff.changes))
    yield f"{diff.before} to {diff.after}: the weights changed by {total}"
    yield from (f"  {note}" for note in diff.notes)
    broken = [each for each in diff.changes if each.sums.non_finite]
    finite = [each for each in diff.ranked() if not each.sums.non_finite]
    grown = sorted((it for it in finite if it.growth >= GROWTH), key=lambda it: -it.growth)
    moved = [*by_matrix(it for it in finite if it.has_moved).items()]
    yield from _section(
        "Not finite", by_matrix(broken), lambda it: f"{it.sums.non_finite:,} of {it.numel:,} values"
    )
    yield from _section(
        "Grew", by_matrix(grown), lambda it: f"{it.growth:.3g} times, up to {it.sums.max_abs:.3g}"
    )
    largest = dict(moved[: _MAX_LINES if is_alone else 1])
    yield from _section("Changed most", largest, lambda it: _percent(it.relative))


def unmoved_lines(diffs: Sequence[Diff]) -> Iterator[str]:
    moved = {each.name for diff in diffs for each in diff.changes if each.has_moved}
    still = by_kind(each for each in diffs[-1].changes if each.name not in moved)
    if moved:
        yield from _section("Never moved", still, lambda _: "", indent="")


def _section(
    title: str,
    groups: Mapping[str, Sequence[Change]],
    describe: Callable[[Change], str],
    indent: str = "  ",
) -> Iterator[str]:
    """A group is shown by its first member."""
    if groups:
        yield f"{indent}{title}"
    shown = list(groups.items())[:_MAX_LINES]
    width = max((len(first.name) for _, (first, *_) in shown), default=0)
    for pattern, (first, *others) in shown:
        rest = f"(and {len(others):,} more of {pattern})" if others else ""
        parts = filter(None, [f"{first.name:{width}}", describe(first), rest])
        yield f"{indent}  {'  '.join(parts)}".rstrip()
    if hidden := sum(map(len, list(groups.values())[_MAX_LINES:])):
        yield f"{indent}  and {hidden:,} more"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if math.isfinite(share) else "all, from zeros"


class _Cell(NamedTuple):
    change: float
    kind: str  # "broken", "grown", "still" or none
    tip: str


def report_path(out: Path) -> Path:
    """`out` is the file, or a folder for it. Only an earlier diff is replaced."""
    path = out if out.suffix == ".html" else out / "report.html"
    if path.exists() and not (path.is_file() and _SIGNATURE in path.read_bytes()):
        raise MegarunError(f"{path} is not a report of diff's; move it, or use another --out")
    return path


def write_report(path: Path, diffs: Sequence[Diff]) -> None:
    columns = [{name: _cell(own) for name, own in by_layer(d.changes).items()} for d in diffs]
    changes = [it.change for column in columns for it in column.values()]
    shaded = [change for change in changes if 0 < change < math.inf] or [1.0]
    least, most = min(shaded), max(shaded)

    def shade(change: float) -> int:
        """In percent, on a log scale."""
        steps = math.log(min(max(change, least), most) / least)
        return round(10 + 90 * steps / (math.log(most / least) or 1))

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"shade": shade, "percent": _percent}
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    findings = [line for diff in diffs for line in as_lines(diff, len(diffs) == 1)]
    text = environment.from_string(template).render(
        diffs=diffs,
        columns=columns,
        layers=list(dict.fromkeys(name for column in columns for name in column)),
        least=least,
        most=most,
        findings="\n".join([*findings, *unmoved_lines(diffs)]),
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, text)
    except OSError as error:
        raise MegarunError(f"cannot write {path}: {error.strerror}") from error


def _cell(changes: Sequence[Change]) -> _Cell:
    change = relative_change(changes)
    if broken := next((each for each in changes if each.sums.non_finite), None):
        return _Cell(change, "broken", f"{broken.name} is not finite")
    if (grown := max(changes, key=lambda each: each.growth)).growth >= GROWTH:
        return _Cell(change, "grown", f"{grown.name} grew {grown.growth:.3g} times")
    if not change:
        return _Cell(change, "still", "did not move")
    most = max(changes, key=lambda each: each.relative)
    return _Cell(change, "", f"{_percent(change)}; most in {most.name}, {_percent(most.relative)}")
