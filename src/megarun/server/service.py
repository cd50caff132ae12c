"""Admits the requests of every protocol to one model."""

import asyncio
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from megarun.frontend.generation import Generation
from megarun.frontend.tasks import Task
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols import limits
from megarun.protocols.errors import Refusal
from megarun.protocols.kserve import ServedModel
from megarun.protocols.translation import Translation, named_as
from megarun.server.pump import Call, Pump
from megarun.server.settings import ServerSettings

T = TypeVar("T")

_arrival: ContextVar[float] = ContextVar("arrival")


class Service:
    """Work that grows with a request runs in a thread, so that a large one holds up no other."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.model = ServedModel(settings.name, str(settings.version))
        self.pump = Pump(llm.driver)
        self.is_draining = False
        self._num_sequences = 0
        self.pump.metrics.admitted.set_function(lambda: self._num_sequences)

    @property
    def is_ready(self) -> bool:
        return not (self.pump.failure or self.is_draining)

    async def prepare(self, work: Callable[[], T]) -> T:
        """Parse and tokenise, unless the queue is full already."""
        _arrival.set(time.monotonic())
        self._check_room(1)
        return await asyncio.to_thread(work)

    def generations(
        self, prompts: Sequence[list[int]], options: Sequence[Options]
    ) -> list[Generation]:
        for each in options:
            limits.check_options(each)
        return list(map(self.llm.frontend.generate, prompts, options))

    @contextmanager
    def admit(self, tasks: Sequence[Task[Any]], streams: bool = False) -> Generator[Call]:
        """Leaving the block cancels the tasks, and frees their places in the queue."""
        requests = [task.request for task in tasks]
        count = sum(map(limits.count_sequences, requests))
        limits.check_limit(
            "the number of sequences (prompts times n)", count, self.settings.max_queue
        )
        limits.check_reply_size(requests, self.llm.vocab_size)
        self._check_room(count)
        job = self.pump.start(tasks, _arrival.get(), streams)
        self._num_sequences += count
        try:
            yield job
        finally:
            self._num_sequences -= count
            self.pump.end(job)

    async def finish(self, tasks: Sequence[Task[Any]]) -> None:
        with self.admit(tasks) as job:
            async for _ in job.batches():
                pass

    async def answer(self, translate: Callable[[], Translation[T]]) -> T:
        def prepare() -> tuple[Translation[T], list[Generation]]:
            translation = translate()
            with named_as(translation.field_names):
                return translation, self.generations(translation.prompts, translation.options)

        translation, tasks = await self.prepare(prepare)
        await self.finish(tasks)
        return await asyncio.to_thread(lambda: translation.reply([t.result() for t in tasks]))

    def _check_room(self, count: int) -> None:
        if self._num_sequences + count > (limit := self.settings.max_queue):
            raise Refusal(429, f"the queue of {limit} sequences is full; try again soon")
