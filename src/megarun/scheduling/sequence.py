"""One line of tokens, and how far the model has got along it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from megarun.scheduling.blocks import block_key
from megarun.scheduling.messages import Constraint, Reading, Request


class Next(Enum):
    """Where a sequence's next token stands."""

    KNOWN = auto()  # the host has every token that there is to compute
    ON_DEVICE = auto()  # being drawn by the step in flight, and usable by the next one
    AWAITED = auto()  # nothing can be done until the host has seen a result


@dataclass(slots=True)
class Holding:
    """A sequence's blocks in one cache group. Each count is of leading blocks."""

    blocks: list[int]
    num_dropped: int = 0  # out of reach, and -1 in `blocks`
    num_published: int = 0  # that the prefix cache knows of
    num_listed: int = 0  # that the executor's table has been given
    num_cleared: int = 0  # that it knows to be dropped

    @property
    def held(self) -> list[int]:
        return self.blocks[self.num_dropped :]


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    token_ids: list[int]
    choice: int = 0
    num_computed: int = 0  # tokens in the cache, or on their way there
    num_drawing: int = 0  # steps in flight that draw for it
    num_rows_read: int = 0  # of `request.prompt_rows`, counting those in flight
    draw_index: int = 0  # in the plan that last drew for it
    next: Next = Next.KNOWN
    is_finished: bool = False
    was_preempted: bool = False
    holdings: list[Holding] = field(default_factory=list)  # one a group while it runs, else none
    block_keys: list[bytes] = field(default_factory=list)
    salt: bytes = b""  # what the first block's key follows
    table: int = -1  # that last listed its blocks
    constraint: Constraint | None = None
    masks: list[bytes] = field(default_factory=list)  # for the next token, then after each draft
    # Kept out of `token_ids`, so that nothing is published under a token that was never drawn.
    drafts: list[int] = field(default_factory=list)
    num_guesses: int = 0  # that a model should make after its next draw
    num_routed: int | None = None  # tokens whose expert routes have come back, if any are wanted
    routes: list[NDArray[np.int32]] = field(default_factory=list)  # not yet reported
    # A beam is reported only when its search ends.
    total_logprob: float = 0.0
    readings: list[Reading] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        """Counting those still being drawn."""
        return len(self.token_ids) + self.num_drawing

    @property
    def num_new_tokens(self) -> int:
        return len(self.token_ids) + self.num_drawing - len(self.request.prompt)

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) + self.num_drawing - self.num_computed

    def key_at(self, length: int, block_size: int) -> bytes:
        """Names its first `length` tokens, which are whole blocks of the first group."""
        keys = self.block_keys
        while len(keys) * block_size < length:
            tokens = self.token_ids[len(keys) * block_size : (len(keys) + 1) * block_size]
            keys.append(block_key(keys[-1] if keys else self.salt, tokens))
        return keys[length // block_size - 1]

    def joined_routes(self) -> NDArray[np.int32] | None:
        return np.concatenate(self.routes) if self.routes else None

    def copy(self, choice: int, holdings: list[Holding]) -> Sequence:
        return replace(
            self,
            choice=choice,
            holdings=holdings,
            token_ids=list(self.token_ids),
            block_keys=list(self.block_keys),
            masks=list(self.masks),
            drafts=[],
            routes=list(self.routes),
            readings=list(self.readings),
        )
