"""What the server knows of each request while it lasts, and the access log."""

import logging
import re
import select
import time
import uuid
from contextvars import ContextVar

from megarun.server.budget import Lease

logger = logging.getLogger("megarun.access")

_STDERR = 2
_CLIENTS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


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
