"""Steps the model's driver in a thread, for callers in an event loop."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from megarun.errors import EngineError
from megarun.frontend.driver import Driver
from megarun.frontend.tasks import Task
from megarun.results import Delta
from megarun.server.metrics import Metrics, Stopwatch

logger = logging.getLogger(__name__)

# How soon an idle engine's death is noticed.
_IDLE_SECONDS = 0.25

# A delta, with the place of its task in its job.
RowDelta = tuple[int, Delta]


class Call:
    """The tasks of one request. Nothing waits for its reader: unread deltas pile up here."""

    def __init__(self, tasks: Sequence[Task[Any]], stopwatch: Stopwatch, streams: bool) -> None:
        self.tasks = tasks
        self._stopwatch = stopwatch
        self._streams = streams
        self._unread: list[RowDelta] = []
        self._num_open = len(tasks)
        self._error: BaseException | None = None
        self._changed = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._num_open > 0

    async def batches(self) -> AsyncIterator[list[RowDelta]]:
        """All the deltas that have come since the last batch, until the job is done."""
        while self._unread or self._num_open:
            if self._unread:
                batch, self._unread = self._unread, []
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._error:
            raise self._error

    def take(self, row: int, delta: Delta | None) -> None:
        """None says that the task is done."""
        if delta is not None:
            self._stopwatch.tick(row, delta)
            if self._streams:
                self._unread.append((row, delta))
                self._changed.set()
        elif error := self.tasks[row].error:
            self.fail(error)
        elif self._num_open:
            self._num_open -= 1
            self._changed.set()

    def fail(self, error: BaseException) -> None:
        if self._num_open:
            self._error, self._num_open = error, 0
            self._changed.set()


class Pump:
    """Only its own thread calls the driver, so the event loop never waits for a step."""

    def __init__(self, driver: Driver) -> None:
        self.stats = driver.engine.stats
        self.metrics = Metrics(lambda: self.stats)
        self.failure: EngineError | None = None
        self._driver = driver
        self._jobs: set[Call] = set()
        self._arrivals: list[Call] = []
        self._departures: list[Call] = []
        self._events: deque[tuple[Call, int, Delta | None]] = deque()
        self._has_work = asyncio.Event()

    def start(self, tasks: Sequence[Task[Any]], since: float, streams: bool) -> Call:
        if self.failure:
            raise EngineError(self.failure)
        job = Call(tasks, Stopwatch(self.metrics, since), streams)
        self._jobs.add(job)
        self._arrivals.append(job)
        self._has_work.set()
        return job

    def end(self, job: Call) -> None:
        """Whatever is left of it is cancelled."""
        self._jobs.remove(job)
        self._departures.append(job)
        self._has_work.set()

    def fail(self, error: EngineError) -> None:
        """Ends every job, and takes no more."""
        self.failure = self.failure or error
        for job in self._jobs:
            job.fail(EngineError(self.failure))

    async def run(self) -> None:
        """Until it is cancelled, or the engine fails."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1, "megarun-pump") as thread:
            try:
                while True:
                    await self._wait_for_work()
                    arrivals, self._arrivals = self._arrivals, []
                    departures, self._departures = self._departures, []
                    await loop.run_in_executor(thread, self._step, arrivals, departures)
                    while self._events:
                        job, row, delta = self._events.popleft()
                        job.take(row, delta)
            except Exception as error:
                # The cause may hold a traceback, which is not for clients.
                logger.error("The engine failed: %s", error)
                self.fail(EngineError("the engine has stopped; the server's log has the cause"))
            finally:
                # The model may outlive this server.
                tasks = [task for job in (*self._jobs, *self._departures) for task in job.tasks]
                thread.submit(self._driver.cancel, tasks)

    async def _wait_for_work(self) -> None:
        if not (self._departures or any(job.is_open for job in self._jobs)):
            self._has_work.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._has_work.wait()

    def _step(self, arrivals: list[Call], departures: list[Call]) -> None:
        for job in arrivals:
            for row, task in enumerate(job.tasks):
                self._driver.submit(task, partial(self._hear, job, row))
        self._driver.cancel(task for job in departures for task in job.tasks)
        self._driver.step()
        self.stats = self._driver.engine.stats

    def _hear(self, job: Call, row: int, delta: Delta | None) -> None:
        self._events.append((job, row, delta))
