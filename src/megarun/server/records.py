"""What the server knows of each request while it lasts, and the access log."""

import logging
import re
import select
import time
import uuid
from contextvars import ContextVar

from megarun.protocols.wire import Refusal

# A body is held as bytes, then as parsed values, then as token ids.
BYTES_PER_BODY_BYTE = 8
# A request may hold this many times what it leaves free, so there is always room for smaller ones.
_MOST_PER_FREE_BYTE = 4

logger = logging.getLogger("megarun.access")

_STDERR = 2
_CLIENTS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Budget:
    """Only the event loop uses it. Sizes are estimates."""

    def __init__(self, num_bytes: int) -> None:
        self.num_bytes = num_bytes
        self.num_used_bytes = 0


class Lease:
    """What one request holds of a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.num_bytes = 0

    def check_room(self, num_bytes: int) -> None:
        budget, held = self._budget, self.num_bytes + num_bytes
        if held <= _MOST_PER_FREE_BYTE * (budget.num_bytes - budget.num_used_bytes - num_bytes):
            return
        limit = f"the server's {budget.num_bytes // 2**20} MiB for requests (--request-memory)"
        if held > _MOST_PER_FREE_BYTE * (budget.num_bytes - held):
            raise Refusal(413, f"this request and its reply need too much of {limit}")
        raise Refusal(429, f"{limit} are full; try again soon")

    def grow(self, num_bytes: int) -> None:
        self.check_room(num_bytes)
        self.num_bytes += num_bytes
        self._budget.num_used_bytes += num_bytes

    def shrink(self, num_bytes: int) -> None:
        self.num_bytes -= num_bytes
        self._budget.num_used_bytes -= num_bytes

    def end(self) -> None:
        self.shrink(self.num_bytes)


class RequestRecord:
    def __init__(self, lease: Lease, clients_id: str = "") -> None:
        self.id = clients_id if _CLIENTS_ID.fullmatch(clients_id) else uuid.uuid4().hex
        self.lease = lease
        self.start = self.arrival = time.monotonic()  # of its head, and of its whole body
        self.num_prompt_tokens = self.num_new_tokens = 0
        self.weights_version: str | None = None

    def log(self, client: str, route: str, status: int, is_routine: bool = False) -> None:
        """Nothing of a body or a query is logged."""
        level = logging.DEBUG if is_routine else logging.INFO
        if logger.isEnabledFor(level) and _can_write_at_once():
            logger.log(
                level,
                "%s %s %s %d %.3fs prompt_tokens=%d new_tokens=%d",
                *(self.id, client, route[:256], status, time.monotonic() - self.start),
                *(self.num_prompt_tokens, self.num_new_tokens),
            )


current_record: ContextVar[RequestRecord] = ContextVar("current_record")


def _can_write_at_once() -> bool:
    """A pipe that nobody reads would otherwise stop the server."""
    poll = select.poll()
    poll.register(_STDERR, select.POLLOUT)
    return bool(poll.poll(0))
