"""Steps a driver in a thread, for callers in an event loop: the server's, and `LLM`'s own."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from megarun.engine.frontend.driver import PAUSED_SECONDS, Driver
from megarun.engine.frontend.tasks import Task
from megarun.errors import EngineError, MegarunError
from megarun.results import Delta

logger = logging.getLogger(__name__)
T = TypeVar("T")
_IDLE_SECONDS = 0.25  # how soon an idle engine's death is noticed
# A delta, with the place of its task in its call.
RowDelta = tuple[int, Delta]
_Change = tuple[Callable[[], Any], Future[Any]]


class Call:
    """The tasks of one request, and those of their deltas that have not been read."""

    def __init__(self, tasks: Sequence[Task[Any]], streams: bool) -> None:
        self.tasks, self.streams = tasks, streams
        self.is_paused = False
        self.wake_engine: Callable[[], None] = lambda: None
        self._unread: list[RowDelta] = []
        self._num_open = len(tasks)
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        for task in tasks:
            task.share_turns_with(tasks[0])
            task.request.streams |= streams

    @property
    def is_open(self) -> bool:
        return self._num_open > 0

    @property
    def is_backed_up(self) -> bool:
        """Whether it should wait for its reader."""
        return False

    async def batches(self) -> AsyncGenerator[list[RowDelta]]:
        """All the deltas that have come since the last batch, until the call is done."""
        while self._unread or self._num_open:
            if self._unread:
                batch, self._unread = self._unread, []
                if self.is_paused:
                    self.wake_engine()
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._error:
            raise self._error

    def take(self, row: int, delta: Delta | None) -> None:
        """None says that the task is done."""
        if not self.is_open:
            return
        if delta is None and (error := self.tasks[row].error):
            self.fail(error)
        elif delta is None:
            self._num_open -= 1
            self._changed.set()
        elif self.streams:
            self._unread.append((row, delta))
            self._changed.set()

    def fail(self, error: BaseException) -> None:
        if self._num_open:
            self._error, self._num_open = error, 0
            self._changed.set()


class AsyncEngine:
    """Only its own thread calls the driver, so the event loop never waits for a step."""

    def __init__(self, driver: Driver, hides_cause: bool = False) -> None:
        """The cause of a failure may hold a traceback, which is not for a server's clients."""
        self.stats = driver.engine.stats
        self._hides_cause = hides_cause
        self.failure: EngineError | None = None
        self._driver = driver
        self._arrivals: dict[Call, None] = {}  # in order
        self._running: set[Call] = set()
        self._departures: list[Call] = []
        self._events: deque[tuple[Call, int, Delta | None]] = deque()
        self._changes: deque[_Change] = deque()
        self._urgent_changes: deque[_Change] = deque()
        self._has_work = asyncio.Event()

    @property
    def has_calls(self) -> bool:
        return bool(self._arrivals or self._running)

    def start(self, call: Call) -> None:
        if self.failure:
            raise EngineError(self.failure)
        call.wake_engine = self.wake
        self._arrivals[call] = None
        self.wake()

    def end(self, call: Call) -> None:
        """Whatever is left of it is cancelled."""
        call.fail(EngineError("the request was cancelled"))
        self._arrivals.pop(call, None)
        if call in self._running:
            self._running.remove(call)
            self._departures.append(call)
            self.wake()

    async def run_between_calls(self, change: Callable[[], T]) -> T:
        """Running calls finish first, unless all are paused. New ones wait until it returns."""
        return await self._enqueue(self._changes, change)

    async def run_between_steps(self, change: Callable[[], T]) -> T:
        return await self._enqueue(self._urgent_changes, change)

    def wake(self) -> None:
        self._has_work.set()

    def fail(self, error: EngineError) -> None:
        """Ends every call, and takes no more."""
        self.failure = self.failure or error
        for call in (*self._arrivals, *self._running):
            call.fail(EngineError(self.failure))
        while changes := self._changes or self._urgent_changes:
            _, outcome = changes.popleft()
            if outcome.set_running_or_notify_cancel():
                outcome.set_exception(EngineError(self.failure))

    async def run(self) -> None:
        """Until it is cancelled, or the engine fails."""
        thread = ThreadPoolExecutor(1, "megarun-async")
        try:
            while True:
                await self._turn(partial(asyncio.get_running_loop().run_in_executor, thread))
        except Exception as error:
            cause = f"a step failed: {error!r}"
            if self._hides_cause:
                logger.error("The engine failed: %s", error)
                cause = "the engine has stopped; the server's log has the cause"
            self.fail(EngineError(cause))
        finally:
            # The model outlives this loop.
            calls = (*self._running, *self._departures)
            thread.submit(self._driver.cancel, [task for call in calls for task in call.tasks])
            # Joining it would freeze the event loop while another thread holds the driver.
            thread.shutdown(wait=False)

    async def _enqueue(self, changes: deque[_Change], change: Callable[[], T]) -> T:
        if self.failure:
            raise EngineError(self.failure)
        outcome: Future[T] = Future()
        changes.append((change, outcome))
        self.wake()
        return await asyncio.wrap_future(outcome)

    async def _turn(self, in_thread: Callable[..., asyncio.Future[None]]) -> None:
        is_stopped = self._driver.is_stopped
        is_quiet = is_stopped or not (self._running or self._departures)
        if may_change := bool(self._changes) and is_quiet:
            await in_thread(_settle, *self._changes.popleft())
        elif not self._has_work_now():
            self._has_work.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(PAUSED_SECONDS if is_stopped else _IDLE_SECONDS):
                    await self._has_work.wait()
        # Those that waited for one change go before the next, or a run of them would starve all.
        arrivals: dict[Call, None] = {}
        if may_change or not self._changes:
            arrivals, self._arrivals = self._arrivals, {}
        self._running.update(arrivals)
        departures = list(self._departures)
        toggled = self._to_toggle()
        for call in toggled:
            call.is_paused = not call.is_paused
        await in_thread(self._step, list(arrivals), departures, toggled)
        del self._departures[: len(departures)]  # only now, in case this turn is cancelled
        while self._urgent_changes:
            await in_thread(_settle, *self._urgent_changes.popleft())
        while self._events:
            call, row, delta = self._events.popleft()
            call.take(row, delta)
            if not call.is_open:
                self.end(call)

    def _has_work_now(self) -> bool:
        if self._arrivals or self._departures or self._urgent_changes or self._to_toggle():
            return True
        return not (self._driver.is_stopped or all(call.is_paused for call in self._running))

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


class OnDemand:
    """An `AsyncEngine` for each event loop, for as long as that loop has calls."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._runs: dict[asyncio.AbstractEventLoop, tuple[AsyncEngine, asyncio.Task[None]]] = {}

    async def results(self, make_tasks: Callable[[], Sequence[Task[T]]]) -> list[T]:
        tasks = await asyncio.to_thread(make_tasks)  # tokenising and compiling take time
        async for _ in self._run(Call(tasks, streams=False)):
            pass
        return [task.result() for task in tasks]

    async def deltas(self, make_task: Callable[[], Task[Any]]) -> AsyncGenerator[Delta]:
        task = await asyncio.to_thread(make_task)
        async with aclosing(self._run(Call([task], streams=True))) as deltas:
            async for delta in deltas:
                yield delta

    async def _run(self, call: Call) -> AsyncGenerator[Delta]:
        """Leaving it cancels the call."""
        loop = asyncio.get_running_loop()
        if loop not in self._runs or self._runs[loop][1].done():
            engine = AsyncEngine(self._driver)
            self._runs[loop] = engine, loop.create_task(engine.run())
        engine, stepping = run = self._runs[loop]
        engine.start(call)
        try:
            async for batch in call.batches():
                for _, delta in batch:
                    yield delta
        finally:
            engine.end(call)
            if not engine.has_calls and self._runs.get(loop) is run:
                del self._runs[loop]
                stepping.cancel()
                await asyncio.wait([stepping])
