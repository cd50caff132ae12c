"""Runs tasks on an engine, in the caller's own thread."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

from megarun.engine.messages import Engine
from megarun.errors import EngineError
from megarun.frontend.tasks import Task
from megarun.results import Delta

AnyTask = TypeVar("AnyTask", bound=Task[Any])

# Enough batches in hand that one long answer does not leave the engine idle behind it.
_WINDOW_BATCHES = 8


class Driver:
    """Whichever thread is waiting steps the engine, so the tasks of all threads share batches."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._lock = threading.RLock()  # an abandoned stream can be collected in mid-step
        self._tasks: dict[int, Task[Any]] = {}
        self._streams: dict[int, deque[Delta]] = {}
        self._abandoned: deque[int] = deque()
        self._is_stepping = self._is_closed = False

    def run(self, tasks: Iterable[AnyTask]) -> Generator[AnyTask]:
        """Each task once it is done, in order. Only a bounded number are taken ahead."""
        window_size = _WINDOW_BATCHES * self.engine.limits.max_batch_size
        remaining, window = iter(tasks), deque[AnyTask]()
        try:
            while True:
                for task in islice(remaining, window_size - len(window)):
                    window.append(task)
                    self._submit(task)
                if not window:
                    return
                while not window[0].is_done:
                    self._step()
                yield window.popleft()
        finally:
            self._abandon(window)

    def stream(self, task: Task[Any]) -> Generator[Delta]:
        """Leaving it cancels the task."""
        deltas = self._streams[task.request.id] = deque[Delta]()
        try:
            self._submit(task)
            while True:
                with self._lock:
                    if not deltas and task.is_done:
                        break
                    if not deltas:
                        self._step()
                while deltas:
                    yield deltas.popleft()
            if task.error:
                raise task.error
        finally:
            del self._streams[task.request.id]
            self._abandon([task])

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._fail_all(EngineError("the model has been closed"))
                self.engine.close()

    def _submit(self, task: Task[Any]) -> None:
        with self._lock:
            if self._is_closed:
                raise EngineError("the model has been closed")
            self._tasks[task.request.id] = task
            self.engine.submit(task.request)

    def _step(self) -> None:
        with self._lock:
            if not self._tasks:
                return
            self._is_stepping = True
            try:
                self._step_engine()
            except BaseException as error:
                self._abandoned += self._tasks
                self._fail_all(EngineError(f"a step failed: {error!r}"))
                raise
            finally:
                self._is_stepping = False
            self._abandon([])

    def _step_engine(self) -> None:
        for update in self.engine.step():
            if (task := self._tasks.get(update.request_id)) is None:
                continue
            delta = task.feed(update)
            if delta and update.request_id in self._streams:
                self._streams[update.request_id].append(delta)
            if delta and delta.finish_reason and not update.finish_reason:
                self.engine.cancel(update.request_id, update.choice)
            if task.is_done:
                del self._tasks[update.request_id]

    def _abandon(self, tasks: Iterable[Task[Any]]) -> None:
        with self._lock:
            self._abandoned += [task.request.id for task in tasks if not task.is_done]
            while self._abandoned and not (self._is_stepping or self._is_closed):
                request_id = self._abandoned.popleft()
                self._tasks.pop(request_id, None)
                self.engine.cancel(request_id)

    def _fail_all(self, error: EngineError) -> None:
        for task in self._tasks.values():
            task.error = error
        self._tasks.clear()
