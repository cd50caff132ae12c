"""results.jsonl: one object for each save, rewritten whole so that a kill never tears it."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from megarun import __version__
from megarun.checkpoint.types import run_name
from megarun.errors import MegarunError
from megarun.jobs.batch.record import replacing

FORMAT_VERSION = 1
JUMP = 0.02  # a rise of the loss by this share, from one save to the next

Row = dict[str, Any]
_HIGHER_IS_BETTER = ("acc", "exact_match", "f1", "pass@")
_KINDS = {"run": str, "path": str, "data": dict, "samples": list, "tasks": dict, "inputs": dict}


class Metric(NamedTuple):
    """One number that saves may have: a set's loss, say."""

    section: str  # "data" or "tasks"
    name: str
    field: str

    def of(self, row: Row) -> float | None:
        value = row[self.section].get(self.name, {}).get(self.field)
        return value if isinstance(value, int | float) else None


def new_row(run: Path, path: Path, iteration: int | None, stamp: str) -> Row:
    return {
        "format_version": FORMAT_VERSION,
        "run": str(run),
        "iteration": iteration,
        "path": str(path),
        "consumed_tokens": None,
        "data": {},
        "samples": [],
        "tasks": {},
        "stamp": stamp,
        "inputs": {},
        "megarun": __version__,
    }


def set_aside(row: Row, key: str) -> None:
    """Moves a measurement to `earlier`, where it stays until its inputs come back."""
    if key not in row["inputs"]:
        return
    section, _, name = key.partition("/")
    if section == "samples":
        value, row["samples"] = row["samples"], []
    elif section == "tasks":
        members = row.get("members", {})
        value = {task: row["tasks"].get(task) for task in members.pop(key, ())}
        shared = {task for tasks in members.values() for task in tasks}  # with another group
        row["tasks"] = {t: v for t, v in row["tasks"].items() if t not in value or t in shared}
    else:
        value = row["data"].pop(name, None)
    entry = {"key": key, "inputs": row["inputs"].pop(key), "stamp": row.get("stamp")}
    row.setdefault("earlier", []).append(entry | {"value": value})


def take_back(row: Row, key: str, digest: str) -> bool:
    """Whether `set_aside` had kept this very measurement."""
    for entry in row.get("earlier", ()):
        if (entry["key"], entry["inputs"], entry["stamp"]) == (key, digest, row.get("stamp")):
            row["earlier"].remove(entry)
            put_measurement(row, key, digest, entry["value"])
            return True
    return False


def put_measurement(row: Row, key: str, digest: str, value: Any) -> None:
    set_aside(row, key)
    section, _, name = key.partition("/")
    if section == "samples":
        row["samples"] = value
    elif section == "tasks":
        row["tasks"] |= value
        row.setdefault("members", {})[key] = list(value)
    else:
        row["data"][name] = value
    row["inputs"][key] = digest


def _key_of(row: Row) -> tuple[str, str | None]:
    return row["path"], row.get("average")


class Results:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "results.jsonl"
        self._rows = {_key_of(row): row for row in self._read()} if self.path.exists() else {}

    def get(self, path: Path, average: str | None = None) -> Row | None:
        return self._rows.get((str(path), average))

    def put(self, row: Row) -> None:
        self._rows[_key_of(row)] = row
        lines = (json.dumps(each, allow_nan=False) + "\n" for each in self.rows())
        replace_file(self.path, "".join(lines))

    def rows(self) -> list[Row]:
        return sorted(self._rows.values(), key=lambda row: (row["run"], row["iteration"] or 0))

    def comparable_rows(self, inputs: Mapping[str, str], runs: Iterable[Path]) -> list[Row]:
        """Without what was measured on other data or settings, as a deleted save's may be.

        Nor is a run there of which nothing was ever measured, unless it is among `runs`.
        """
        shown = {*map(str, runs), *(row["run"] for row in self.rows() if row["inputs"])}
        rows = [row for row in self.rows() if row["run"] in shown]
        wanted = {key: digest for row in rows for key, digest in row["inputs"].items()} | {**inputs}

        def comparable(row: Row) -> Row:
            kept = {key for key, digest in row["inputs"].items() if wanted[key] == digest}
            origins = {name: key for key in kept for name in row.get("members", {}).get(key, ())}
            if average := row.get("average"):  # a curve of its own
                row = row | {"run": f"{row['run']}/{average}", "path": f"{row['path']} ({average})"}
            return row | {
                "data": {k: v for k, v in row["data"].items() if f"data/{k}" in kept},
                "tasks": {k: v for k, v in row["tasks"].items() if k in origins},
                "samples": row["samples"] if "samples" in kept else [],
            }

        return list(map(comparable, rows))

    def _read(self) -> Iterator[Row]:
        try:
            lines = self.path.read_bytes().splitlines()
        except OSError as error:
            raise MegarunError(f"cannot read {self.path}: {error.strerror}") from error
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield self._parse(line, f"{self.path}, line {number}")

    def _parse(self, line: bytes, where: str) -> Row:
        try:
            row = json.loads(line)
            version = row["format_version"]
            is_whole = "iteration" in row and all(type(row.get(k)) is v for k, v in _KINDS.items())
        except (ValueError, KeyError, TypeError):
            row, version, is_whole = {}, FORMAT_VERSION, False
        if version != FORMAT_VERSION:
            raise MegarunError(
                f"{where} has format version {version}, and this megarun reads {FORMAT_VERSION}"
            )
        if not is_whole:
            raise MegarunError(f"{where} is not a result of eval; delete it, or use another --out")
        return dict(row)


def by_run(rows: list[Row]) -> dict[str, list[Row]]:
    """Under the shortest ends of their paths that tell the runs apart and say something."""
    parts = {row["run"]: Path(row["run"]).parts for row in rows}
    for run, names in parts.items():
        is_generic = names[-1] in ("checkpoint", "checkpoints", "ckpt") and len(names) > 2
        parts[run] = names[:-1] if is_generic else names
        if names[-2:-1] == ("snapshots",):  # the hub's cache names the folder after a commit
            parts[run] = (run_name(Path(run)),)
    count = 1
    if len(set(parts.values())) < len(parts):
        parts, count = {run: Path(run).parts for run in parts}, 2
    while len({names[-count:] for names in parts.values()}) < len(parts):
        count += 1
    return {
        str(Path(*names[-count:])): [row for row in rows if row["run"] == run]
        for run, names in parts.items()
    }


def metrics_of(rows: list[Row], data_fields: tuple[str, ...] = ("loss",)) -> list[Metric]:
    losses = [Metric("data", name, f) for row in rows for name in row["data"] for f in data_fields]
    scores = [
        Metric("tasks", name, field)
        for row in rows
        for name, values in row["tasks"].items()
        for field in values
        if "_stderr" not in field
    ]
    return [m for m in dict.fromkeys(losses + scores) if any(m.of(r) is not None for r in rows)]


def jumps(rows: list[Row], metric: Metric) -> dict[str, float]:
    """Of one run's saves, by path: the share by which the loss rose, where that is a jump."""
    found, before = {}, None
    for row in rows if metric.section == "data" else ():
        if (value := metric.of(row)) is not None:
            if before and value > before * (1 + JUMP):
                found[row["path"]] = value / before - 1
            before = value
    return found


def best(rows: list[Row], metric: Metric) -> Row | None:
    """The save with the lowest loss, or the highest accuracy. Other metrics may run either way."""
    measured = [(value, row) for row in rows if (value := metric.of(row)) is not None]
    if metric.section == "data" or metric.field.startswith(_HIGHER_IS_BETTER):
        choose = min if metric.section == "data" else max
        return choose(measured, key=itemgetter(0), default=(0, None))[1]
    return None


def label_of(row: Row) -> str:
    return Path(row["path"]).name if row["iteration"] is None else f"{row['iteration']:,}"


def replace_file(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise MegarunError(f"cannot write into {folder}: {error.strerror}") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MegarunError(f"another eval is writing {folder}") from None
        except OSError:
            pass  # cluster file systems are often mounted without locks
        yield
    finally:
        os.close(descriptor)
