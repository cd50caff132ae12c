"""Runs tasks on an engine, in the caller's own thread."""

import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any, TypeVar

from megarun.engine.frontend.tasks import Task
from megarun.engine.scheduler.loop import StepLoop
from megarun.engine.scheduler.messages import Abort, Command, Engine, Hold, Renew
from megarun.errors import EngineError, OptionError
from megarun.results import Delta
from megarun.util import interrupt_deferred

AnyTask = TypeVar("AnyTask", bound=Task[Any])
# Gets each of a task's deltas, then None once the task is done or has failed.
Listener = Callable[[Delta | None], None]

# Enough batches in hand that one long answer does not leave the engine idle behind it.
_WINDOW_BATCHES = 8
PAUSED_SECONDS = 0.02  # between looks at whether another thread has ended a pause, or a task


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
        self.is_asleep = False  # and nothing else is behind the refusal
        self.is_paused = False
        self.dropped_adapters: set[int] = set()
        self._is_held = False  # as the engine was last told
        self._num_aborts = 0  # of everything
        self._process_id = os.getpid()
        self._paused: set[int] = set()
        self._lock = _FairLock()
        self._changing = threading.RLock()  # held from when `exclusive` is asked for
        self._holds_changed, self._num_holds = threading.Condition(), 0
        self._pending: dict[int, tuple[Task[Any], Listener]] = {}
        self._abandoned: deque[int] = deque()
        self._is_stepping = self._is_closed = False

    @property
    def is_stopped(self) -> bool:
        """Whether pending tasks must wait for another call, such as `resume`."""
        return self._is_held

    def run(self, tasks: Iterable[AnyTask]) -> Generator[AnyTask]:
        """Each task once it is done, in order. Only a bounded number are taken ahead."""
        limits = self.engine.limits
        window_size = _WINDOW_BATCHES * limits.max_batch_size * limits.num_replicas
        remaining, window = iter(tasks), deque[AnyTask]()
        first, num_aborts = None, self._num_aborts
        try:
            while True:
                taken = []
                for task in islice(remaining, window_size - len(window)):
                    first = first or task
                    task.share_turns_with(first)
                    window.append(task)
                    taken.append(task)
                    self.submit(task)
                if self._num_aborts != num_aborts:  # which is also for those not yet taken
                    self.abort(taken)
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
            if task.request.adapter in self.dropped_adapters:
                raise OptionError("the request's adapter has been unloaded")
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

    def pause_all(self, is_paused: bool = True) -> None:
        """Pending tasks hold their place, and new ones queue behind them; or all go on."""
        self._refuse_fork()
        with self._lock:
            self.is_paused = is_paused
            self._hold(is_paused or self.is_asleep)
        with self._holds_changed:
            self._holds_changed.notify_all()

    def abort(self, tasks: Iterable[Task[Any]] | None = None) -> None:
        """They, or else all that are pending, end with what they have."""
        self._refuse_fork()
        with self._lock:
            if tasks is None:
                self._num_aborts += 1
                tasks = [task for task, _ in self._pending.values()]
            if ids := [task.request.id for task in tasks if task.request.id in self._pending]:
                self.control(Abort(ids))
            while not self._pending.keys().isdisjoint(ids):
                self.step()

    def forget_prefixes(self) -> None:
        """Later tasks find nothing that has been cached so far."""
        self._refuse_fork()
        with self._lock:
            self.control(Hold(self._is_held, salt=secrets.token_bytes(16)))

    @contextmanager
    def adapters_in_use(self) -> Iterator[set[int]]:
        """No task is submitted until the end."""
        self._refuse_fork()
        with self._lock:
            yield {task.request.adapter for task, _ in self._pending.values()}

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
    def exclusive(self, waits: bool = True, keeps_cache: bool = False) -> Iterator[None]:
        """For replacing the weights or the cache. No task runs or is admitted until the end.

        Pending tasks finish first if it `waits`, unless all are paused. Otherwise they go on after.
        """
        self._refuse_fork()
        with self._changing:
            with self._holds_changed:
                self._holds_changed.wait_for(lambda: not self._num_holds or self.is_paused)
                if self._num_holds:
                    raise EngineError(
                        "the model is paused in the middle of a text that is scored in windows, "
                        "which must all have the same weights; resume or abort it first"
                    )
            with self._lock:
                self._refuse_closed()
                if waits and not self._is_held:
                    while self._paused:
                        self.engine.pause(self._paused.pop(), False)
                    while self._pending:
                        self.step()
                if self._pending:
                    self._hold(True)
                try:
                    yield
                finally:
                    self._carry_on(keeps_cache)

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

    def _hold(self, is_on: bool) -> None:
        if is_on != self._is_held:
            self.control(Hold(is_on))
            self._is_held = is_on

    def _carry_on(self, keeps_cache: bool) -> None:
        if self._pending and self.refusal and not self.is_asleep:  # the weights are half written
            self._abandoned += self._pending
            self._fail_all(EngineError(self.refusal))
            self.cancel([])
        elif self._pending:
            self.control(Renew(self.version, keeps_cache))
        self._hold(self.is_paused or (self.is_asleep and bool(self._pending)))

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
            if self._is_held and not is_ready():
                time.sleep(PAUSED_SECONDS)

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
