"""A request on its way through an engine, and what has come back so far."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from megarun.errors import DivergedError, OptionError
from megarun.results import Delta
from megarun.scheduling.messages import Reading, Request, Update

T = TypeVar("T", covariant=True)


class Task(ABC, Generic[T]):
    def __init__(self, request: Request) -> None:
        self.request = request
        self.prompt_readings: list[Reading] = []
        self.expert_routes: dict[int, list[NDArray[np.int32]]] = {}  # by choice
        self.error: BaseException | None = None
        self.version: str | None = None  # of the weights, from when it is submitted
        self.num_cached_tokens = 0
        self.queue_seconds: float | None = None
        self._open_choices = set(range(request.options.n))

    @property
    def is_done(self) -> bool:
        return self.error is not None or not self._open_choices

    def share_turns_with(self, first: "Task[Any]") -> None:
        """The tasks of one call get one share of the engine, however many they are."""
        self.request = replace(self.request, caller=first.request.id)

    def feed(self, update: Update) -> Delta | None:
        """When a delta has a `finish_reason`, cancel its choice: the engine may not know of it."""
        if update.error:
            self.error = (DivergedError if update.blames_model else OptionError)(update.error)
        if update.queue_seconds is not None:
            self.queue_seconds = update.queue_seconds
        self.num_cached_tokens = max(self.num_cached_tokens, update.num_cached_tokens)
        # With steps in flight, a choice that a stop string ended can run on for a moment.
        if self.is_done or update.choice not in self._open_choices:
            return None
        self.prompt_readings += update.prompt_readings
        if update.expert_routes is not None:
            self.expert_routes.setdefault(update.choice, []).append(update.expert_routes)
        if not update.token_ids and not update.finish_reason:
            return None
        delta = self._extend(update)
        if delta.finish_reason:
            self._open_choices.remove(update.choice)
        return delta

    def result(self) -> T:
        """The result of a task that is done, or its error."""
        if self.error:
            raise self.error
        assert self.is_done
        return self._result()

    def _extend(self, update: Update) -> Delta:
        return Delta(update.choice, "", [], finish_reason=update.finish_reason)

    @abstractmethod
    def _result(self) -> T: ...


class ReadingTask(Task[T]):
    """Generates nothing: its result is a function of the readings of its prompt."""

    def __init__(self, request: Request, finish: Callable[[list[Reading]], T]) -> None:
        super().__init__(request)
        self._finish = finish

    def _result(self) -> T:
        return self._finish(self.prompt_readings)


def stack_rows(readings: Sequence[Reading]) -> NDArray[np.float32]:
    rows = [reading.vocabulary for reading in readings if reading.vocabulary is not None]
    return np.stack(rows) if rows else np.empty((0, 0), np.float32)
