"""Steps the model's driver in a thread, for callers in an event loop."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from megarun.engine.frontend.driver import Driver
from megarun.engine.frontend.tasks import Task
from megarun.engine.scheduler.messages import LogprobsSpec
from megarun.errors import EngineError, MegarunError
from megarun.protocols.wire import Refusal
from megarun.results import Delta
from megarun.server.metrics import Metrics, Stopwatch
from megarun.server.records import RequestRecord

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How soon an idle engine's death is noticed.
_IDLE_SECONDS = 0.25
# Estimates of what Python holds.
_TOKEN_BYTES, _LOGPROB_ROW_BYTES, _ALTERNATIVE_BYTES, _DELTA_BYTES = 128, 256, 128, 1024
_MAX_UNREAD_BYTES = 2**21  # past this, a stream is paused

# A delta, with the place of its task in its call.
RowDelta = tuple[int, Delta]


class Call:
    """The tasks of one request, and those of their deltas that have not been read."""

    def __init__(
        self, tasks: Sequence[Task[Any]], record: RequestRecord, streams: bool, pump: "Pump"
    ) -> None:
        self.tasks = tasks
        self.is_paused = False
        self._record = record
        self._streams = streams
        self._pump = pump
        self._stopwatch = Stopwatch(pump.metrics, record.arrival)
        self._unread: list[RowDelta] = []
        self._num_unread_bytes = 0
        self._num_open = len(tasks)
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        for task in tasks:
            # Together they get one share of the batch, however many they are.
            task.request = request = replace(task.request, caller=tasks[0].request.id)
            record.lease.grow(len(request.prompt_rows) * self._size_of(request.prompt_report))
            record.num_prompt_tokens += len(request.prompt)

    @property
    def is_open(self) -> bool:
        return self._num_open > 0

    @property
    def is_backed_up(self) -> bool:
        return self._num_unread_bytes > _MAX_UNREAD_BYTES

    async def batches(self) -> AsyncIterator[list[RowDelta]]:
        """All the deltas that have come since the last batch, until the call is done."""
        while self._unread or self._num_open:
            if self._unread:
                batch, self._unread = self._unread, []
                num_bytes, self._num_unread_bytes = self._num_unread_bytes, 0
                if self.is_paused:
                    self._pump.wake()
                yield batch
                self._record.lease.shrink(num_bytes)
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._error:
            raise self._error

    def take(self, row: int, delta: Delta | None) -> None:
        """None says that the task is done."""
        task = self.tasks[row]
        if not self.is_open:
            return
        if delta is not None:
            try:
                self._keep(row, delta)
            except Refusal as refusal:
                self.fail(refusal)
        elif task.error:
            self.fail(task.error)
        else:
            if task.queue_seconds is not None:
                self._pump.metrics.queue_seconds.observe(task.queue_seconds)
            self._record.weights_version = task.version
            self._num_open -= 1
            self._changed.set()

    def fail(self, error: BaseException) -> None:
        if self._num_open:
            self._error, self._num_open = error, 0
            self._changed.set()

    def _keep(self, row: int, delta: Delta) -> None:
        self._stopwatch.tick(row, delta)
        self._record.num_new_tokens += len(delta.token_ids)
        size = len(delta.token_ids) * self._size_of(self.tasks[row].request.report)
        self._record.lease.grow(size)  # the task keeps its whole answer, even if it is streamed
        if self._streams:
            self._record.lease.grow(size + _DELTA_BYTES)
            self._num_unread_bytes += size + _DELTA_BYTES
            self._unread.append((row, delta))
            self._changed.set()

    def _size_of(self, report: LogprobsSpec | None) -> int:
        """Of one token, with what is reported about it."""
        if report is None:
            return _TOKEN_BYTES
        whole_row = 8 * self._pump.vocab_size if report.vocabulary else 0
        return _LOGPROB_ROW_BYTES + _ALTERNATIVE_BYTES * report.num_top + whole_row


class Pump:
    """Only its own thread calls the driver, so the event loop never waits for a step."""

    def __init__(self, driver: Driver) -> None:
        self.stats = driver.engine.stats
        self.vocab_size = driver.engine.limits.vocab_size
        self.metrics = Metrics(lambda: self.stats)
        self.failure: EngineError | None = None
        self._driver = driver
        self._arrivals: dict[Call, None] = {}  # in order
        self._running: set[Call] = set()
        self._departures: list[Call] = []
        self._events: deque[tuple[Call, int, Delta | None]] = deque()
        self._changes: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._has_work = asyncio.Event()

    def start(self, tasks: Sequence[Task[Any]], record: RequestRecord, streams: bool) -> Call:
        if self.failure:
            raise EngineError(self.failure)
        call = Call(tasks, record, streams, self)
        self._arrivals[call] = None
        self.wake()
        return call

    def end(self, call: Call) -> None:
        """Whatever is left of it is cancelled."""
        call.fail(EngineError("the request was cancelled"))
        self._arrivals.pop(call, None)
        if call in self._running:
            self._running.remove(call)
            self._departures.append(call)
            self.wake()

    async def run_between_calls(self, change: Callable[[], T]) -> T:
        """Running calls finish first, and new ones wait until it has returned."""
        if self.failure:
            raise EngineError(self.failure)
        outcome: Future[T] = Future()
        self._changes.append((change, outcome))
        self.wake()
        return await asyncio.wrap_future(outcome)

    def wake(self) -> None:
        self._has_work.set()

    def fail(self, error: EngineError) -> None:
        """Ends every call, and takes no more."""
        self.failure = self.failure or error
        for call in (*self._arrivals, *self._running):
            call.fail(EngineError(self.failure))
        while self._changes:
            _, outcome = self._changes.popleft()
            if outcome.set_running_or_notify_cancel():
                outcome.set_exception(EngineError(self.failure))

    async def run(self) -> None:
        """Until it is cancelled, or the engine fails."""
        with ThreadPoolExecutor(1, "megarun-pump") as thread:
            try:
                while True:
                    await self._turn(partial(asyncio.get_running_loop().run_in_executor, thread))
            except Exception as error:
                # The cause may hold a traceback, which is not for clients.
                logger.error("The engine failed: %s", error)
                self.fail(EngineError("the engine has stopped; the server's log has the cause"))
            finally:
                # The model may outlive this server.
                calls = (*self._running, *self._departures)
                thread.submit(self._driver.cancel, [task for call in calls for task in call.tasks])

    async def _turn(self, in_thread: Callable[..., asyncio.Future[None]]) -> None:
        if may_change := bool(self._changes) and not (self._running or self._departures):
            await in_thread(_settle, *self._changes.popleft())
        elif not (self._departures or self._to_toggle() or self._has_calls_to_step()):
            self._has_work.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._has_work.wait()
        # Those that waited for one change go before the next, or a run of them would starve all.
        arrivals: dict[Call, None] = {}
        if may_change or not self._changes:
            arrivals, self._arrivals = self._arrivals, {}
        self._running.update(arrivals)
        departures, self._departures = self._departures, []
        toggled = self._to_toggle()
        for call in toggled:
            call.is_paused = not call.is_paused
        await in_thread(self._step, list(arrivals), departures, toggled)
        while self._events:
            call, row, delta = self._events.popleft()
            call.take(row, delta)
            if not call.is_open:
                self.end(call)

    def _has_calls_to_step(self) -> bool:
        return bool(self._arrivals) or not all(call.is_paused for call in self._running)

    def _to_toggle(self) -> list[Call]:
        # A change waits for every running call, so meanwhile none may wait for its reader.
        may_pause = not self._changes
        return [c for c in self._running if c.is_paused != (may_pause and c.is_backed_up)]

    def _step(self, arrivals: list[Call], departures: list[Call], toggled: list[Call]) -> None:
        for call in arrivals:
            for row, task in enumerate(call.tasks):
                try:
                    self._driver.submit(task, partial(self._hear, call, row))
                except (MegarunError, EngineError) as error:  # as while the weights are unusable
                    task.error = error
                    self._hear(call, row, None)
        self._driver.cancel(task for call in departures for task in call.tasks)
        for call in toggled:
            for task in call.tasks:
                self._driver.pause(task, call.is_paused)
        self._driver.step()
        self.stats = self._driver.engine.stats

    def _hear(self, call: Call, row: int, delta: Delta | None) -> None:
        self._events.append((call, row, delta))


def _settle(change: Callable[[], T], outcome: Future[T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(change())
        except Exception as error:
            outcome.set_exception(error)
