"""Admits the requests of every protocol to one model."""

import asyncio
import math
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from megarun.engine.frontend.tasks import Generation, Task
from megarun.errors import EngineError, OptionError
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols import translation as limits
from megarun.protocols.kserve import ServedModel
from megarun.protocols.replies import Served
from megarun.protocols.translation import Translation, named_as
from megarun.protocols.wire import Refusal
from megarun.server import records
from megarun.server.connections import Connections
from megarun.server.pump import Call, Pump
from megarun.server.records import Budget
from megarun.server.settings import ServerSettings

T = TypeVar("T")

# Such work briefly needs many times its request's lease. So the larger the lease, the fewer run
# at once, and large ones never keep small ones waiting.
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
        closed = "the server shut down before the request had finished"
        if self._is_closed:
            raise EngineError(closed)
        pool = next(pool for most, pool in self._pools.items() if lease_bytes <= most)
        outcome = asyncio.wrap_future(pool.submit(work))
        try:
            await asyncio.wait([outcome])
        finally:
            outcome.cancel()
        if outcome.cancelled():
            raise EngineError(closed)
        try:
            return outcome.result()
        finally:
            del outcome  # or an error's traceback would keep the body until the next collection

    def close(self) -> None:
        """Work that has not begun fails."""
        self._is_closed = True
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)


class Service:
    """Work that grows with a request runs in a thread, so that a large one holds up no other."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.model = ServedModel(settings.name, str(settings.version))
        self.served = Served(llm, settings.name, settings.split_reasoning)
        if settings.name in self.served.adapters:
            raise OptionError(f"the model and an adapter are both named {settings.name!r}")
        self.pump = Pump(llm.driver)
        self.budget = Budget(settings.request_memory * 2**20)
        self.connections = Connections(settings)
        self.workers = Workers()
        self.is_draining = False
        self._num_sequences = 0
        metrics = self.pump.metrics
        metrics.admitted.set_function(lambda: self._num_sequences)
        metrics.request_bytes.set_function(lambda: self.budget.num_used_bytes)
        metrics.connections.set_function(lambda: len(self.connections))

    @property
    def is_ready(self) -> bool:
        return not (self.pump.failure or self.is_draining or self.llm.driver.refusal)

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
        self.pump.metrics.requests.labels(status).inc()
        if record.num_prompt_tokens:
            self.pump.metrics.request_seconds.observe(time.monotonic() - record.arrival)
        if self.settings.access_log:
            record.log(client, route, status, is_routine)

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
        call = self.pump.start(tasks, records.current_record.get(), streams)
        self._num_sequences += count
        try:
            yield call
        finally:
            self._num_sequences -= count
            self.pump.end(call)

    async def finish(self, tasks: Sequence[Task[Any]]) -> None:
        with self.admit(tasks) as call:
            async for _ in call.batches():
                pass

    async def answer(self, translate: Callable[[], Translation[T]]) -> T:
        def prepare() -> tuple[Translation[T], list[Generation]]:
            translation = translate()
            with named_as(translation.field_names):
                return translation, self.generations(translation.prompts, translation.options)

        translation, tasks = await self.prepare(prepare)
        await self.finish(tasks)
        return await self.work(lambda: translation.reply([task.result() for task in tasks]))

    def _check_room(self, count: int) -> None:
        if self._num_sequences + count > (limit := self.settings.max_queue):
            raise Refusal(429, f"the queue of {limit} sequences is full; try again soon")
