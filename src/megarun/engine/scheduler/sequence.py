"""One line of tokens, and how far the model has got along it."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarun.engine.scheduler.block_pool import block_key
from megarun.engine.scheduler.messages import Constraint, LogprobRow, Request, SamplingParams
from megarun.engine.scheduler.plan import Penalty, Sample


class Next(Enum):
    """Where a sequence's next token stands."""

    KNOWN = auto()  # the host has every token that there is to compute
    ON_DEVICE = auto()  # being sampled by the step in flight, and usable by the next one
    AWAITED = auto()  # nothing can be done until the host has seen a result


@dataclass(slots=True)
class SequenceBlocks:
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
    num_sampling: int = 0  # steps in flight that sample for it
    num_rows_read: int = 0  # of `request.prompt_rows`, counting those in flight
    num_unreported: int = 0  # of its last tokens, which a steady batch sampled
    sample_index: int = 0  # in the plan that last sampled for it
    next: Next = Next.KNOWN
    is_finished: bool = False
    was_preempted: bool = False
    is_long: bool = False  # its keys rotate by LongRoPE's long factors
    kv_blocks: list[SequenceBlocks] = field(default_factory=list)  # one a group, while it runs
    block_keys: list[bytes] = field(default_factory=list)
    salt: bytes = b""  # what the first block's key follows
    table: int = -1  # that last listed its blocks
    constraint: Constraint | None = None
    masks: list[bytes] = field(default_factory=list)  # for the next token, then after each draft
    # Kept out of `token_ids`, so that nothing is published under a token that was never sampled.
    drafts: list[int] = field(default_factory=list)
    num_proposed: int = 0  # that a model should make after its next sample
    num_routed: int | None = None  # tokens whose expert routes have come back, if any are wanted
    routes: list[NDArray[np.int32]] = field(default_factory=list)  # not yet reported
    total_logprob: float = 0.0  # of a beam
    # Not yet reported: those from a steady batch, or all of a beam's.
    logprob_rows: list[LogprobRow] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        """Counting those still being sampled."""
        return len(self.token_ids) + self.num_sampling

    @property
    def num_new_tokens(self) -> int:
        return len(self.token_ids) + self.num_sampling - len(self.request.prompt)

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) + self.num_sampling - self.num_computed

    def key_at(self, length: int, block_size: int) -> bytes:
        """Names its first `length` tokens, which are whole blocks of the first group."""
        keys = self.block_keys
        while len(keys) * block_size < length:
            tokens = self.token_ids[len(keys) * block_size : (len(keys) + 1) * block_size]
            keys.append(block_key(keys[-1] if keys else self.salt, tokens))
        return keys[length // block_size - 1]

    def joined_routes(self) -> NDArray[np.int32] | None:
        return np.concatenate(self.routes) if self.routes else None

    def copy(self, choice: int, kv_blocks: list[SequenceBlocks]) -> Sequence:
        return replace(
            self,
            choice=choice,
            kv_blocks=kv_blocks,
            token_ids=list(self.token_ids),
            block_keys=list(self.block_keys),
            masks=list(self.masks),
            drafts=[],
            routes=list(self.routes),
            logprob_rows=list(self.logprob_rows),
        )


class Scheduled(NamedTuple):
    """A sequence's part in a plan."""

    positions: range  # without drafts
    first_row: int
    drafts: list[int]
    samples: range  # which of the plan's
    rows_to_read: range
    ends_input: bool  # it computes the last token that the sequence had


def derive_seed(*parts: int) -> int:
    """64 bits that depend on `parts` alone, and are never all zero."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), "little") or 1


def noise_keys(seed: int, choice: int, positions: range) -> bytes:
    """For each position of an answer, the bytes of `derive_seed(seed, choice, position)`."""
    start = f"({seed}, {choice}, ".encode()
    return b"".join([blake2b(b"%b%d)" % (start, at), digest_size=8).digest() for at in positions])


def filters_of(params: SamplingParams, position: int) -> tuple[float, int, float, float]:
    """A `Sample`'s temperature, top-k, top-p and min-p."""
    if params.is_greedy:
        return 0.0, 0, 1.0, 0.0
    top_p = params.top_p or 1.0
    if position:
        top_p = max(top_p * params.top_p_decay**position, params.top_p_floor)
    return params.temperature, params.top_k, top_p, params.min_p


def samples_at(sequence: Sequence, length: int, row: int) -> list[Sample]:
    """For the token after `length` others: one; or, straight after the prompt, one a choice."""
    request, params = sequence.request, sequence.request.params
    position, is_beam = length - len(request.prompt), params.num_beams > 1
    num_drafts, is_greedy = length - sequence.num_tokens, params.is_greedy
    reports_sampled = bool(params.sampled_logprobs and request.report)
    filters = filters_of(params, position)
    if is_greedy and reports_sampled and not is_beam:  # it samples from its likeliest token alone
        filters = 1.0, 1, 1.0, 0.0
    penalty, report = penalty_at(sequence, length), request.report
    # Enough that all the next beams can come from this one, even if every stop ranks first.
    num_candidates = params.num_beams + len(request.stop_ids) if is_beam else 0
    mask = sequence.masks[num_drafts] if num_drafts < len(sequence.masks) else None
    is_noisy = not is_greedy and (params.sample_beams or not is_beam)
    samples, positions = [], range(position, position + 1 + sequence.num_proposed)
    for choice in range(params.n) if position == 0 and not is_beam else (sequence.choice,):
        data = noise_keys(request.seed, choice, positions) if is_noisy else bytes(8)
        key, *later = struct.unpack(f"<{len(data) // 8}Q", data)
        samples.append(
            Sample(
                row, *filters, key, penalty, report, num_candidates, mask, reports_sampled, later
            )
        )
    return samples


def penalty_at(sequence: Sequence, end: int) -> Penalty | None:
    request, params = sequence.request, sequence.request.params
    biases, position = params.logit_bias or {}, end - len(request.prompt)
    # Beams skip early stops when they are ranked, which leaves their scores as the model's own.
    if position < params.min_tokens and params.num_beams == 1:
        biases = {**biases, **dict.fromkeys(request.stop_ids, -math.inf)}
    divisor = params.repetition_penalty
    shifts = params.presence_penalty, params.frequency_penalty
    if divisor == 1 and not (any(shifts) or biases or request.never_after):
        return None
    start, if_negative = end if divisor == 1 else 0, 1 / divisor
    if params.divide_only_penalty:
        # As in NeMo 1 and Pai: the first new token is exempt, and the row's first is never counted.
        start, if_negative = 1 if position else end, divisor
    span, amounts = (start, len(request.prompt), end), (divisor, if_negative, *shifts)
    return Penalty(sequence.table, span, request.never_after or (-1, 0), amounts, biases)
