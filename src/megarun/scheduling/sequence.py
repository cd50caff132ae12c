"""One line of tokens, and how far the model has got along it."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from megarun.scheduling.blocks import block_key
from megarun.scheduling.messages import Reading, Request


class Next(Enum):
    """Where a sequence's next token stands."""

    KNOWN = auto()  # the host has every token that there is to compute
    ON_DEVICE = auto()  # being drawn by the step in flight, and usable by the next one
    AWAITED = auto()  # nothing can be done until the host has seen a result


@dataclass(eq=False)
class Sequence:
    request: Request
    token_ids: list[int]
    choice: int = 0
    num_computed: int = 0  # tokens in the cache, or on their way there
    num_drawing: int = 0  # draws in flight
    num_rows_read: int = 0  # of `request.prompt_rows`, counting those in flight
    draw_index: int = 0  # in the plan that last drew for it
    next: Next = Next.KNOWN
    is_finished: bool = False
    blocks: list[int] = field(default_factory=list)
    num_published: int = 0  # leading blocks that the prefix cache knows of
    block_keys: list[bytes] = field(default_factory=list)
    salt: bytes = b""  # what the first block's key follows
    table: int = -1  # that last listed its blocks
    num_listed: int = 0  # leading blocks that it has right
    # A beam is reported only when its search ends.
    total_logprob: float = 0.0
    readings: list[Reading] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        """Counting those still being drawn."""
        return len(self.token_ids) + self.num_drawing

    @property
    def num_new_tokens(self) -> int:
        return self.num_tokens - len(self.request.prompt)

    def key_of_block(self, index: int, block_size: int) -> bytes:
        keys = self.block_keys
        while len(keys) <= index:
            tokens = self.token_ids[len(keys) * block_size : (len(keys) + 1) * block_size]
            keys.append(block_key(keys[-1] if keys else self.salt, tokens))
        return keys[index]

    def copy(self, choice: int, blocks: list[int]) -> "Sequence":
        return replace(
            self,
            choice=choice,
            blocks=blocks,
            token_ids=list(self.token_ids),
            block_keys=list(self.block_keys),
            readings=list(self.readings),
        )
