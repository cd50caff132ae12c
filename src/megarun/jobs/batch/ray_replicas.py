"""Deals rows out to copies of a model that run as Ray actors, and puts the answers in order."""

import logging
import math
import os
import socket
import sys
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError

from megarun.distributed.layout import Layout
from megarun.engine.launch.environment import STANDALONE
from megarun.errors import EngineError, MegarunError, OptionError
from megarun.jobs.batch.answers import Answerer, LocalAnswerer, Origin
from megarun.jobs.batch.output import Line
from megarun.jobs.batch.rows import Row, size_of
from megarun.jobs.batch.spec import BatchSpec
from megarun.loader import load
from megarun.settings import Settings

# A replica works on two chunks at once, so that the end of one overlaps the start of the next.
CHUNKS_AT_ONCE = 2
_CHUNKS_AHEAD = 8  # for each replica, beyond the oldest chunk that is not written
_CHUNK_CHARACTERS = 1 << 23
_MAX_RESTARTS = 5  # of one replica: a row that kills every process it meets must end the job
_CONNECT_SECONDS = 10

logger = logging.getLogger(__name__)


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


def check_cluster(address: str, settings: Settings) -> None:
    """What can be refused without Ray's help, which retries a wrong address for minutes."""
    if ":" in settings.device:
        raise OptionError("with --ray, the cluster chooses the GPUs; pass --device cuda")
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    # Given `local` or nothing, Ray would start a cluster of its own.
    if not (host and port):
        raise OptionError(
            f"--ray takes a running cluster's HOST:PORT, or auto, not {address!r}; "
            "megarun does not start one"
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise MegarunError(f"no Ray cluster answers at {address}: {error}") from error


@contextmanager
def on_cluster(
    address: str,
    model: str,
    keywords: dict[str, Any],
    settings: Settings,
    num_replicas: int | None,
    num_rows: int,
    record_version: int,
) -> Iterator[Answerer]:
    """`keywords` are those of `open_checkpoint`. With no `num_replicas`, it fills the cluster."""
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ImportError) as error:
        raise MegarunError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        listed = ray.nodes()  # type: ignore[no-untyped-call]
        nodes = [node["Resources"] for node in listed if node["Alive"]]
        count, needs = plan_replicas(nodes, settings, num_replicas)
        logger.info("Asking Ray for %d x %s.", count, needs)
        actor = ray.remote(Replica).options(
            **needs,
            scheduling_strategy="SPREAD",
            max_concurrency=CHUNKS_AT_ONCE,
            max_restarts=_MAX_RESTARTS,
            # A finite number would be spent before Ray has noticed that a node is gone.
            max_task_retries=-1,
        )
        settings = settings.replace(dp=1, device="cuda" if "num_gpus" in needs else "cpu")
        adapters = {name: _absolute(path) for name, path in (settings.adapters or {}).items()}
        settings = settings.replace(adapters=adapters)
        if settings.speculate not in ("auto", "off", "ngram", "mtp"):
            settings = settings.replace(speculate=_absolute(settings.speculate))
        keywords = {name: _absolute(value) for name, value in keywords.items()}
        replicas = [
            actor.remote(_absolute(model), keywords, settings, record_version) for _ in range(count)
        ]
        share = math.ceil(num_rows / (count * CHUNKS_AT_ONCE))
        with redirect_stdout(sys.stderr):  # where Ray's news of lost workers belongs
            yield ClusterAnswerer(replicas, max(1, min(settings.max_batch_size, share)))
    finally:
        ray.shutdown()


def plan_replicas(
    nodes: list[dict[str, float]], settings: Settings, count: int | None
) -> tuple[int, dict[str, float]]:
    """How many replicas to run, and what each reserves. A replica's ranks share one node."""
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    if settings.device == "cuda" or (settings.device == "auto" and any(gpus)):
        num_ranks = Layout.of(settings).replica_size
        num_fitting = sum(num_gpus // num_ranks for num_gpus in gpus)
        if not (count or num_fitting):
            raise OptionError(
                f"a replica needs {num_ranks} GPUs on one node, but no node has more than "
                f"{max(gpus)}; if the cluster scales up on demand, pass --dp"
            )
        return count or num_fitting, {"num_gpus": num_ranks, "num_cpus": 0}
    cpus = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    count = count or len(cpus)
    share = min(cpus) / math.ceil(count / len(cpus))
    # Ray takes a whole number of CPUs, or a part of one.
    return count, {"num_cpus": math.floor(share) or math.floor(share * 1000) / 1000}


def _absolute(value: Any) -> Any:
    """Workers have another working folder. What is not a path here may be a hub id."""
    if isinstance(value, str):
        # Unlike Path's, these do not raise on a template's text, which is too long to be a name.
        path = os.path.expanduser(value)  # noqa: PTH111
        return str(Path(path).absolute()) if os.path.exists(path) else value  # noqa: PTH110
    if isinstance(value, list):
        return list(map(_absolute, value))
    return value
