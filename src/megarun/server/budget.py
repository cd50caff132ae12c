"""One budget for the memory that requests hold: their bodies, their tokens and their replies."""

from megarun.protocols.errors import Refusal

# A body is held as bytes, then as parsed values, then as token ids.
BYTES_PER_BODY_BYTE = 8
# A request may hold this many times what it leaves free, so there is always room for smaller ones.
_MOST_PER_FREE_BYTE = 4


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
