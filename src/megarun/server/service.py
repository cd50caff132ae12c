"""Admits the requests of every protocol to one model."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from megarun.engine.frontend.async_engine import AsyncEngine, Call, RowDelta
from megarun.engine.frontend.tasks import Generation, Task
from megarun.engine.scheduler.messages import LogprobsSpec
from megarun.errors import EngineError, OptionError
from megarun.llm import LLM
from megarun.protocols.kserve import ServedModel
from megarun.protocols.replies import Served
from megarun.protocols.translation import (
    Translation,
    check_limit,
    check_options,
    check_reply_size,
    count_sequences,
    named_as,
)
from megarun.protocols.wire import Refusal
from megarun.results import Delta
from megarun.server import records
from megarun.server.connections import Connections
from megarun.server.metrics import Metrics, Stopwatch
from megarun.server.records import Budget
from megarun.server.settings import ServerSettings

T = TypeVar("T")
# Estimates of what Python holds.
_TOKEN_BYTES, _LOGPROB_ROW_BYTES, _ALTERNATIVE_BYTES, _DELTA_BYTES = 128, 256, 128, 1024
_MAX_UNREAD_BYTES = 2**21  # past this, a stream is paused
SHUT_DOWN = "the server shut down before the request had finished"

# Parsing and tokenising briefly need many times a request's lease. So the larger the lease, the
# fewer run at once, and large ones never keep small ones waiting.
_THREADS_BY_LEASE_BYTES = {2**18: 16, 2**22: 2, math.inf: 1}

current_service: "ContextVar[Service]" = ContextVar("current_service")


class Workers:
    def __init__(self) -> None:
        self._pools = {
            most: ThreadPoolExecutor(count, "megarun-text")
            for most, count in _THREADS_BY_LEASE_BYTES.items()
        }
        self._is_closed = False

    async def run(self, work: Callable[[], T], lease_bytes: int) -> T:
        if self._is_closed:
            raise EngineError(SHUT_DOWN)
        pool = next(pool for most, pool in self._pools.items() if lease_bytes <= most)
        outcome = asyncio.wrap_future(pool.submit(work))
        try:
            await asyncio.wait([outcome])
        finally:
            outcome.cancel()
        if outcome.cancelled():
            raise EngineError(SHUT_DOWN)
        try:
            return outcome.result()
        finally:
            del outcome  # or an error's traceback would keep the body until the next collection

    def close(self) -> None:
        """Work that has not begun fails."""
        self._is_closed = True
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class _Served(Served):
    unloaded: set[str] = field(default_factory=set)  # names of adapters

    def adapter_named(self, model: str) -> str | None:
        """Once the last adapter has gone, its name must not come to stand for the plain model."""
        if model in self.unloaded and model not in self.adapters:
            raise Refusal(404, f"the adapter {model[:64]!r} has been unloaded")
        return super().adapter_named(model)


class _MeteredCall(Call):
    """Its tokens are timed, and the memory that it holds is counted against the server's budget."""

    def __init__(
        self,
        tasks: Sequence[Task[Any]],
        streams: bool,
        tells_abort: bool,
        metrics: Metrics,
        vocab_size: int,
    ) -> None:
        super().__init__(tasks, streams)
        self._record = record = records.current_record.get()
        self._metrics, self._vocab_size = metrics, vocab_size
        self._stopwatch = Stopwatch(metrics, record.arrival)
        self._num_unread_bytes = 0
        self._tells_abort = tells_abort  # whether its protocol has a word for it
        for request in (task.request for task in tasks):
            record.lease.grow(len(request.prompt_rows) * self._size_of(request.prompt_report))
            record.num_prompt_tokens += len(request.prompt)

    @property
    def is_backed_up(self) -> bool:
        return self._num_unread_bytes > _MAX_UNREAD_BYTES

    async def batches(self) -> AsyncGenerator[list[RowDelta]]:
        async for batch in super().batches():
            num_bytes, self._num_unread_bytes = self._num_unread_bytes, 0
            yield batch
            self._record.lease.shrink(num_bytes)

    def take(self, row: int, delta: Delta | None) -> None:
        task = self.tasks[row]
        if delta and delta.finish_reason == "abort" and not self._tells_abort:
            self.fail(EngineError("the request was aborted"))
        elif self.is_open and delta is not None:
            try:
                self._count(row, delta)
            except Refusal as refusal:
                self.fail(refusal)
        elif self.is_open and not task.error:
            if task.queue_seconds is not None:
                self._metrics.queue_seconds.observe(task.queue_seconds)
            self._record.weights_version = task.version
        super().take(row, delta)

    def _count(self, row: int, delta: Delta) -> None:
        self._stopwatch.tick(row, delta)
        self._record.num_new_tokens += len(delta.token_ids)
        size = len(delta.token_ids) * self._size_of(self.tasks[row].request.report)
        self._record.lease.grow(size)  # the task keeps its whole answer, even if it is streamed
        if self.streams:
            self._record.lease.grow(size + _DELTA_BYTES)
            self._num_unread_bytes += size + _DELTA_BYTES

    def _size_of(self, report: LogprobsSpec | None) -> int:
        """Of one token, with what is reported about it."""
        if report is None:
            return _TOKEN_BYTES
        whole_row = 8 * self._vocab_size if report.vocabulary else 0
        return _LOGPROB_ROW_BYTES + _ALTERNATIVE_BYTES * report.num_top + whole_row


class Service:
    """Work that grows with a request runs in a thread, so that a large one holds up no other."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.model = ServedModel(settings.name, str(settings.version))
        self.served = _Served(llm, settings.name, settings.split_reasoning)
        if settings.name in self.served.adapters:
            raise OptionError(f"the model and an adapter are both named {settings.name!r}")
        self.engine = AsyncEngine(llm.driver, hides_cause=True)
        self.metrics = metrics = Metrics(lambda: self.engine.stats)
        self.budget = Budget(settings.request_memory * 2**20)
        self.connections = Connections(settings)
        self.workers = Workers()
        self.is_draining = False
        self.num_sequences = 0  # running or waiting
        self.tasks_by_rid = WeakValueDictionary[str, Task[Any]]()  # SGLang's ids of requests
        metrics.admitted.set_function(lambda: self.num_sequences)
        metrics.request_bytes.set_function(lambda: self.budget.num_used_bytes)
        metrics.connections.set_function(lambda: len(self.connections))

    @property
    def is_ready(self) -> bool:
        return not (self.engine.failure or self.is_draining or self.llm.driver.refusal)

    async def prepare(self, work: Callable[[], T]) -> T:
        """Parse and tokenise, unless the queue is full already."""
        self._check_room(1)
        return await self.work(work)

    async def work(self, work: Callable[[], T]) -> T:
        return await self.workers.run(work, records.current_record.get().lease.num_bytes)

    def note_end(
        self, record: records.RequestRecord, client: str, route: str, status: int, is_routine: bool
    ) -> None:
        record.lease.end()
        self.metrics.requests.labels(status).inc()
        if record.num_prompt_tokens:
            self.metrics.request_seconds.observe(time.monotonic() - record.arrival)
        if self.settings.access_log:
            record.log(client, route, status, is_routine)

    @contextmanager
    def admit(
        self, tasks: Sequence[Task[Any]], streams: bool = False, tells_abort: bool = False
    ) -> Generator[Call]:
        """Leaving the block cancels the tasks, and frees their places in the queue."""
        requests = [task.request for task in tasks]
        count = sum(map(count_sequences, requests))
        check_limit("the number of sequences (prompts times n)", count, self.settings.max_queue)
        check_reply_size(tasks, self.llm.vocab_size)
        self._check_room(count)
        call = _MeteredCall(tasks, streams, tells_abort, self.metrics, self.llm.vocab_size)
        if self.settings.logprobs_mode == "processed_logprobs":
            for request in (each for each in requests if each.report):
                request.params = replace(request.params, sampled_logprobs=True)
                request.report = request.report and replace(request.report, temperature=1.0)
        self.engine.start(call)
        self.num_sequences += count
        try:
            yield call
        finally:
            self.num_sequences -= count
            self.engine.end(call)

    async def finish(self, tasks: Sequence[Task[Any]], tells_abort: bool = False) -> None:
        with self.admit(tasks, tells_abort=tells_abort) as call:
            async for _ in call.batches():
                pass

    async def answer(self, translate: Callable[[], Translation[T]]) -> T:
        def prepare() -> tuple[Translation[T], list[Generation]]:
            translation = translate()
            with named_as(translation.field_names):
                for options in translation.options:
                    check_options(options)
                generate = self.llm.frontend.generate
                return translation, list(map(generate, translation.prompts, translation.options))

        translation, tasks = await self.prepare(prepare)
        await self.finish(tasks)
        return await self.work(lambda: translation.reply([task.result() for task in tasks]))

    def _check_room(self, count: int) -> None:
        if self.num_sequences + count > (limit := self.settings.max_queue):
            raise Refusal(429, f"the queue of {limit} sequences is full; try again soon")
