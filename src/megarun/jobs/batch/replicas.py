"""Deals rows out to copies of a model that run as Ray actors, and puts the answers in order."""

import os
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from megarun.errors import EngineError, MegarunError
from megarun.jobs.batch.answers import LocalAnswerer, Origin
from megarun.jobs.batch.lines import Line
from megarun.jobs.batch.rows import Row, size_of
from megarun.jobs.batch.spec import BatchSpec
from megarun.launch.cluster.environment import STANDALONE
from megarun.loading import load
from megarun.settings import Settings

# A replica works on two chunks at once, so that the end of one overlaps the start of the next.
CHUNKS_AT_ONCE = 2
_CHUNKS_AHEAD = 8  # for each replica, beyond the oldest chunk that is not written
_CHUNK_CHARACTERS = 1 << 23


class Replica:
    """A Ray actor. After a restart it loads the model again."""

    def __init__(
        self, model: str, keywords: dict[str, Any], settings: Settings, record_version: int
    ) -> None:
        os.environ[STANDALONE] = "1"  # Ray's nodes are often the tasks of a Slurm job
        self._answerer: LocalAnswerer | MegarunError
        try:
            llm = load(model, progress=False, **keywords | settings.changed())
            self._answerer = LocalAnswerer(llm, settings)
            self._origin = self._answerer.origin(record_version)
        except MegarunError as error:
            self._answerer = error  # raised from here, it would only make Ray try again

    def origin(self) -> Origin:
        self._loaded()
        return self._origin

    def check(self, job: BatchSpec) -> None:
        self._loaded().check(job)

    def answer(self, job: BatchSpec, rows: list[Row], origin: Origin) -> list[Line]:
        if (self.origin().model, self.origin().settings) != (origin.model, origin.settings):
            raise MegarunError("the model's path leads to different models on different nodes")
        return list(self._loaded().answer(job, rows))

    def _loaded(self) -> LocalAnswerer:
        if isinstance(self._answerer, MegarunError):
            raise self._answerer
        return self._answerer


@dataclass(eq=False)
class _Chunk:
    rows: list[Row]
    lines: list[Line] | None = None


class ClusterAnswerer:
    def __init__(self, replicas: list[Any], chunk_size: int) -> None:
        self._replicas = replicas
        self._chunk_size = chunk_size
        # A replica gets rows only once it has loaded: some may wait for a node for ever.
        self._loading = {replica.origin.remote(): replica for replica in replicas}
        first = _first_done(self._loading)
        self._first_replica = self._loading[first]
        self._origin: Origin = _get(first)

    def origin(self, record_version: int) -> Origin:
        """The replicas were told the version as they started."""
        return self._origin

    def check(self, job: BatchSpec) -> None:
        _get(self._first_replica.check.remote(job))

    def answer(self, job: BatchSpec, rows: Iterable[Row]) -> Generator[Line]:
        remaining, window = iter(rows), deque[_Chunk]()
        loading, free = dict(self._loading), deque[Any]()
        running: dict[Any, tuple[Any, _Chunk]] = {}
        while True:
            while len(window) < _CHUNKS_AHEAD * len(self._replicas):
                if not (taken := _take_chunk(remaining, self._chunk_size)):
                    break
                window.append(_Chunk(taken))
            if not window:
                return
            for replica in list(free):
                if chunk := _next_chunk(replica, window, running.values()):
                    running[replica.answer.remote(job, chunk.rows, self._origin)] = replica, chunk
                    free.remove(replica)
            done = _first_done([*loading, *running])
            if done in loading:
                _get(done)
                free += [loading.pop(done)] * CHUNKS_AT_ONCE
            else:
                replica, chunk = running.pop(done)
                chunk.lines = chunk.lines or _get(done)
                free.append(replica)
            while window and (lines := window[0].lines):
                window.popleft()
                yield from lines


def _take_chunk(rows: Iterator[Row], num_rows: int) -> list[Row]:
    taken, size = list[Row](), 0
    while len(taken) < num_rows and size < _CHUNK_CHARACTERS and (row := next(rows, None)):
        taken.append(row)
        size += size_of(row)
    return taken


def _next_chunk(
    replica: Any, window: Iterable[_Chunk], running: Iterable[tuple[Any, _Chunk]]
) -> _Chunk | None:
    """The oldest that nobody has. Failing that, an idle replica repeats another's.

    Ray restarts a lost replica only when there is room, and its chunks would wait until then.
    """
    running = list(running)
    copies = Counter(chunk for _, chunk in running)
    unfinished = (chunk for chunk in window if chunk.lines is None)
    chunk = min(unfinished, key=copies.__getitem__, default=None)
    is_busy = any(holder is replica for holder, _ in running)
    return None if chunk and copies[chunk] and is_busy else chunk


def _first_done(calls: Iterable[Any]) -> Any:
    (done,), _ = ray.wait(list(calls))
    return done


def _get(call: Any) -> Any:
    try:
        return ray.get(call)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, MegarunError):
            raise error.cause from None
        raise EngineError(f"a replica failed; run again to resume. Ray says: {error}") from error
