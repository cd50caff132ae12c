"""Threads for the work that grows with a request: parsing, tokenising, and writing its reply."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from megarun.errors import EngineError

T = TypeVar("T")

# Such work briefly needs many times its request's lease. So the larger the lease, the fewer run
# at once, and large ones never keep small ones waiting.
_THREADS_BY_LEASE_BYTES = {2**18: 16, 2**22: 2, math.inf: 1}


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
