"""Runs tasks on an engine, in the caller's own thread."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any, TypeVar

from megarun.engine.frontend.tasks import Task
from megarun.engine.scheduler.loop import StepLoop
from megarun.engine.scheduler.messages import Command, Engine
from megarun.errors import EngineError
from megarun.results import Delta
from megarun.util import interrupt_deferred

AnyTask = TypeVar("AnyTask", bound=Task[Any])
# Gets each of a task's deltas, then None once the task is done or has failed.
Listener = Callable[[Delta | None], None]

# Enough batches in hand that one long answer does not leave the engine idle behind it.
_WINDOW_BATCHES = 8


class _FairLock:
    """Re-entrant, since an abandoned stream can be collected in mid-step.

    A plain lock goes back to the thread that is stepping, and keeps the others out until it has
    finished. Here that thread must queue behind one that is already waiting.
    """

    def __init__(self) -> None:
        self._lock, self._next_in_line = threading.RLock(), threading.RLock()
        self._held = threading.local()

    def __enter__(self) -> None:
        depth = getattr(self._held, "depth", 0)
        with nullcontext() if depth else self._next_in_line:
            self._lock.acquire()
            self._held.depth = depth + 1

    def __exit__(self, *exception: object) -> None:
        self._held.depth -= 1
        self._lock.release()


class Driver:
    """Whichever thread is waiting steps the engine, so the tasks of all threads share batches."""

    def __init__(self, engine: Engine, version: str = "") -> None:
        self.engine = engine
        self.version = version  # of the weights
        self.refusal: str | None = None  # why no task can be taken now
        self._process_id = os.getpid()
        self._paused: set[int] = set()
        self._lock = _FairLock()
        self._changing = threading.RLock()  # held from when `exclusive` is asked for
        self._holds_changed, self._num_holds = threading.Condition(), 0
        self._pending: dict[int, tuple[Task[Any], Listener]] = {}
        self._abandoned: deque[int] = deque()
        self._is_stepping = self._is_closed = False

    def run(self, tasks: Iterable[AnyTask]) -> Generator[AnyTask]:
        """Each task once it is done, in order. Only a bounded number are taken ahead."""
        limits = self.engine.limits
        window_size = _WINDOW_BATCHES * limits.max_batch_size * limits.num_replicas
        remaining, window = iter(tasks), deque[AnyTask]()
        first = None
        try:
            while True:
                for task in islice(remaining, window_size - len(window)):
                    first = first or task
                    task.share_turns_with(first)
                    window.append(task)
                    self.submit(task)
                if not window:
                    return
                self._step_until(lambda: window[0].is_done)
                yield window.popleft()
        finally:
            self.cancel(window)

    def stream(self, task: Task[Any]) -> Generator[Delta]:
        """Leaving it cancels the task."""
        deltas = deque[Delta | None]()
        task.request.streams = True
        try:
            self.submit(task, deltas.append)
            while True:
                self._step_until(lambda: bool(deltas))
                if (delta := deltas.popleft()) is None:
                    break
                yield delta
            if task.error:
                raise task.error
        finally:
            self.cancel([task])

    def submit(self, task: Task[Any], listener: Listener | None = None) -> None:
        self._refuse_fork()
        with self._lock:
            self._refuse_closed()
            if self.refusal:
                raise EngineError(self.refusal)
            task.version = self.version
            self._pending[task.request.id] = task, listener or (lambda _: None)
            self.engine.submit(task.request)

    def step(self) -> None:
        """If this raises anything but a first Ctrl-C, every pending task has failed."""
        self._refuse_fork()
        with self._lock, interrupt_deferred():
            if self._is_closed:
                return
            self._is_stepping = True
            try:
                self._step_engine()
            except BaseException as error:
                self._abandoned += self._pending
                self._fail_all(EngineError(f"a step failed: {error!r}"))
                raise
            finally:
                self._is_stepping = False
            self.cancel([])

    def cancel(self, tasks: Iterable[Task[Any]]) -> None:
        """Their listeners hear no more."""
        if self._is_forked:
            return
        with self._lock:
            self._abandoned += [task.request.id for task in tasks if not task.is_done]
            while self._abandoned and not (self._is_stepping or self._is_closed):
                request_id = self._abandoned.popleft()
                self._pending.pop(request_id, None)
                self._paused.discard(request_id)
                self.engine.cancel(request_id)

    def pause(self, task: Task[Any], is_paused: bool = True) -> None:
        """Hold a task back while nobody reads its deltas, or let it go on."""
        with self._lock:
            if (request_id := task.request.id) in self._pending:
                (self._paused.add if is_paused else self._paused.discard)(request_id)
                self.engine.pause(request_id, is_paused)

    @contextmanager
    def same_weights(self) -> Iterator[None]:
        """Keeps `exclusive` waiting, for tasks that are submitted in turn and make one result."""
        self._refuse_fork()
        with self._changing, self._holds_changed:
            self._num_holds += 1
        try:
            yield
        finally:
            with self._holds_changed:
                self._num_holds -= 1
                self._holds_changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Finishes every pending task, and admits no other until the end."""
        self._refuse_fork()
        with self._changing:
            with self._holds_changed:
                self._holds_changed.wait_for(lambda: not self._num_holds)
            with self._lock:
                self._refuse_closed()
                while self._paused:
                    self.engine.pause(self._paused.pop(), False)
                while self._pending:
                    self.step()
                yield

    def control(self, command: Command) -> None:
        self._refuse_fork()
        with self._lock:
            self._refuse_closed()
            self.engine.control(command)

    def close(self) -> None:
        if self._is_forked:
            return
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._fail_all(EngineError("the model has been closed"))
                self.engine.close()

    @property
    def _is_forked(self) -> bool:
        """A child has its own copy of a step loop, but ranks stay its parent's."""
        return os.getpid() != self._process_id and not isinstance(self.engine, StepLoop)

    def _refuse_fork(self) -> None:
        if self._is_forked:
            raise EngineError(
                "this model's ranks belong to the process that loaded it, and a forked child "
                "cannot use them; load the model in the child, or use threads"
            )

    def _refuse_closed(self) -> None:
        if self._is_closed:
            raise EngineError("the model has been closed")

    def _step_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            self._refuse_fork()
            with self._lock:
                if not is_ready():  # another thread may have done the work meanwhile
                    self.step()

    def _step_engine(self) -> None:
        for update in self.engine.step():
            if update.request_id not in self._pending:
                continue
            task, listener = self._pending[update.request_id]
            if delta := task.feed(update):
                listener(delta)
                if delta.finish_reason and not update.finish_reason:
                    self.engine.cancel(update.request_id, update.choice)
            if task.is_done:
                del self._pending[update.request_id]
                self._paused.discard(update.request_id)
                listener(None)

    def _fail_all(self, error: EngineError) -> None:
        failed, self._pending = self._pending, {}
        for task, listener in failed.values():
            task.error = error
            listener(None)
