"""Parquet tables as input and output. Only this module needs pyarrow."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from megarun.errors import MegarunError
from megarun.jobs.batch.rows import Fields, kept_name

_BATCH_ROWS = 64
_GROUP_BYTES = 1 << 26
_SCALARS = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_SURROGATE = re.compile("[\ud800-\udfff]")

# A row's own fields, and its answer.
Pair = tuple[Fields, Fields]
# How deep a value lies in lists, and its type.
_Kind = tuple[int, type]


def read_parquet(path: Path) -> Iterator[Fields]:
    """As JSON would hold it: a time or a decimal is text, and bytes are base64."""
    for batch in _batches(path):
        columns = [(_without_times(column)).to_pylist() for column in batch.columns]
        for values in zip(*columns, strict=True):
            yield dict(zip(batch.schema.names, map(_plain, values), strict=True))


def _batches(path: Path) -> Iterator[Any]:
    with _reading(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
        if len(set(names := table.schema_arrow.names)) < len(names):
            raise MegarunError(f"{path} has two columns of one name")
        yield from table.iter_batches(_BATCH_ROWS, use_threads=False)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise MegarunError(f"{path} is not a whole Parquet file: {error}") from error


def _without_times(column: Any) -> Any:
    """Python's own times cannot hold nanoseconds."""
    return column.cast(pa.string()) if pa.types.is_temporal(column.type) else column


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        # A struct has every key that any row has, and chat templates test for keys.
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or type(value) in _SCALARS else str(value)


def write_parquet(file: BinaryIO, pairs: Callable[[], Iterable[Pair]], table: Path | None) -> None:
    """`pairs` is read twice, first for the columns' types. Those of an input `table` are kept."""
    own: dict[str, set[_Kind]] = {}
    answered: dict[str, set[_Kind]] = {"index": {(0, int)}}
    for pair in map(_with_typed_top, pairs()):
        for kinds, fields in zip((own, answered), pair, strict=True):
            for name, value in fields.items():
                kinds.setdefault(name, set()).update(_kinds_of(value))
    answered.setdefault("error", set())
    names = [*(_as_text(kept_name(name, own, answered)) for name in own), *answered]
    originals = _batches(table) if table else None

    def tables() -> Iterator[Any]:
        remaining = map(_with_typed_top, pairs())
        while True:
            original = next(originals, None) if originals else None
            chunk = list(islice(remaining, original.num_rows if original else _BATCH_ROWS))
            if not chunk:
                return
            columns = original.columns if original else _columns(own, [p[0] for p in chunk])
            yield pa.table([*columns, *_columns(answered, [p[1] for p in chunk])], names)

    parts = tables()
    first = next(parts, None) or pa.table(_columns(answered, []), names)
    with pq.ParquetWriter(file, first.schema) as writer:
        group, size = [first], first.nbytes
        for part in parts:
            if size > _GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
            group.append(part)
            size += part.nbytes
        writer.write_table(pa.concat_tables(group))


class _TopIds(list[Any]):
    """[tokens, alternatives]. A token that was not scored has None."""


class _TopLogprobs(list[Any]):
    """The same."""


_TYPED = {_TopIds: pa.int32(), _TopLogprobs: pa.float32()}


def _with_typed_top(pair: Pair) -> Pair:
    """A score's alternatives as two arrays, which a student's data loader can take as they are."""
    own, answer = pair
    if "log_likelihood" not in answer or "top_logprobs" not in answer:
        return pair
    tops = answer["top_logprobs"]
    return own, answer | {
        "top_logprobs": _TopLogprobs(top and list(top.values()) for top in tops),
        "top_token_ids": _TopIds(top and list(map(int, top)) for top in tops),
    }


def _kinds_of(value: Any, depth: int = 0) -> set[_Kind]:
    if type(value) in _TYPED:
        return {(depth, type(value))}
    if isinstance(value, list):
        return {(depth, list)}.union(*(_kinds_of(item, depth + 1) for item in value))
    # Such an integer would not survive in a column of floats.
    is_long = type(value) is int and abs(value) > 2**53
    if is_long and abs(value) < 2**63:
        return {(depth, int), (-1, int)}
    is_odd = is_long or (isinstance(value, str) and _SURROGATE.search(value))
    return set() if value is None else {(depth, object if is_odd else type(value))}


def _type_of(kinds: set[_Kind]) -> Any:
    """Of a column of scalars, or of lists of them. None for any other."""
    if typed := [_TYPED[kind] for _, kind in kinds if kind in _TYPED]:
        return pa.list_(pa.list_(typed[0]))
    depth = max((depth + (kind is list) for depth, kind in kinds), default=0)
    leaves = {(depth, kind) for depth, kind in kinds if kind is not list and depth >= 0}
    if leaves == {(depth, int), (depth, float)} and (-1, int) not in kinds:
        leaves = {(depth, float)}
    (leaf_depth, leaf), *others = leaves or [(depth, str)]
    if others or leaf_depth != depth or leaf not in _SCALARS:
        return None
    column_type = _SCALARS[leaf]
    for _ in range(depth):
        column_type = pa.list_(column_type)
    return column_type


def _columns(kinds: dict[str, set[_Kind]], rows: list[Fields]) -> list[Any]:
    columns = []
    for name, column_kinds in kinds.items():
        values = [row.get(name) for row in rows]
        if (column_type := _type_of(column_kinds)) is None:
            values = [None if value is None else _as_text(value) for value in values]
        columns.append(pa.array(values, pa.string() if column_type is None else column_type))
    return columns


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()
