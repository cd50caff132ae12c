"""Runs tasks for coroutines, on one thread that steps while any of them is waiting."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from megarun.engine.frontend.driver import Driver
from megarun.engine.frontend.tasks import Task
from megarun.results import Delta

T = TypeVar("T")


class Background:
    """The event loop never takes the driver's lock, so it never waits for a step."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._thread = ThreadPoolExecutor(1, "megarun-async")
        # Only that thread touches these.
        self._open: set[Task[Any]] = set()
        self._is_step_queued = False

    async def results(self, make_tasks: Callable[[], Sequence[Task[T]]]) -> list[T]:
        tasks = await asyncio.to_thread(make_tasks)  # tokenising and compiling take time
        async for _ in self._run(tasks, streams=False):
            pass
        return [task.result() for task in tasks]

    async def deltas(self, make_task: Callable[[], Task[Any]]) -> AsyncGenerator[Delta]:
        task = await asyncio.to_thread(make_task)
        async with aclosing(self._run([task], streams=True)) as deltas:
            async for delta in deltas:
                yield delta

    async def _run(self, tasks: Sequence[Task[Any]], streams: bool) -> AsyncGenerator[Delta]:
        """Ends when all are done, or raises when one fails. Leaving it cancels them."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[tuple[Task[Any], Delta | None]]()

        def start(task: Task[Any]) -> None:
            def hear(delta: Delta | None) -> None:
                if streams or delta is None:
                    with suppress(RuntimeError):  # the loop has closed
                        loop.call_soon_threadsafe(events.put_nowait, (task, delta))

            try:
                task.share_turns_with(tasks[0])
                self._driver.submit(task, hear)
            except Exception as error:
                task.error = error
                hear(None)
            self._open.add(task)
            self._queue_step()

        try:
            self._thread.submit(lambda: list(map(start, tasks)))
            num_open = len(tasks)
            while num_open:
                task, delta = await events.get()
                if delta is not None:
                    yield delta
                elif task.error:
                    raise task.error
                else:
                    num_open -= 1
        finally:
            with suppress(RuntimeError):  # the interpreter is exiting
                self._thread.submit(self._end, tasks)

    def _end(self, tasks: Sequence[Task[Any]]) -> None:
        self._open.difference_update(tasks)
        self._driver.cancel(tasks)

    def _queue_step(self) -> None:
        """A step at a time, so that arrivals and departures get in between."""
        if not self._is_step_queued and not all(task.is_done for task in self._open):
            self._is_step_queued = True
            self._thread.submit(self._step)

    def _step(self) -> None:
        self._is_step_queued = False
        with suppress(Exception):  # each task has been told
            self._driver.step()
        self._open = {task for task in self._open if not task.is_done}
        self._queue_step()
