"""One step's work, as flat data, and what came of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from megarun.engine.scheduler.messages import Command, LogprobRow, LogprobsSpec

# Logits that the model did not keep finite give the token -1.
ALL_BANNED = -2  # sampled from sound logits, of which the request's options left none

NO_LOGPROB, RAW_LOGPROB, SAMPLED_LOGPROB = range(3)  # in `Decodes.reports`


class CacheGroup(NamedTuple):
    """Sublayers whose blocks are taken and freed together. The first group holds every token."""

    num_blocks: int
    block_size: int  # in tokens; a multiple of the first group's
    window: int = 0  # how many tokens a query sees, its own included; 0 is all
    is_recurrent: bool = False  # a block is a state; one may be kept for the end of each span
    max_idle: int | None = None  # see `BlockPool`


def token_in_flight(sample_index: int) -> int:
    """Stands for the token of a sample in the step before, which the host has not seen yet."""
    return -1 - sample_index


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    position: int  # of the first
    token_ids: list[int]  # the first may be a `token_in_flight`, and the last ones drafts
    table: int  # which of the executor's tables lists the sequence's blocks
    # In each group, those that hold these tokens; or the state to start from, and that to leave.
    blocks: list[list[int]]
    adapter: int = 0
    following: int = 0  # the sequence's next token, if it is known
    is_long: bool = False  # the sequence takes LongRoPE's long factors


class TableWrite(NamedTuple):
    """Executors remember each table, so that a plan's size does not grow with the context."""

    group: int
    table: int
    start: int
    blocks: list[int]


class Penalty(NamedTuple):
    """What a sample does to its logits first. The fields are those of `ops.types.Penalties`."""

    table: int
    span: tuple[int, int, int]
    never_after: tuple[int, int]
    amounts: tuple[float, float, float, float]
    biases: Mapping[int, float]


class Sample(NamedTuple):
    """A request for the next token, from the logits of one row."""

    row: int  # among all the plan's tokens
    temperature: float = 0.0  # 0 skips the filters
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0  # 64 bits; 0 takes the largest logit
    penalty: Penalty | None = None
    report: LogprobsSpec | None = None
    num_candidates: int = 0  # for a beam: give this many tokens instead of one
    mask: bytes | None = None  # see `Constraint.mask`
    reports_sampled: bool = False  # report on the logits after the filters
    later_keys: Sequence[int] = ()  # the noise of the tokens after this, for proposing them


class RowToRead(NamedTuple):
    """A request for a report on a row whose next token is known."""

    row: int
    token_id: int
    report: LogprobsSpec


class Decodes(NamedTuple):
    """Sequences that each compute one token and sample the next plainly, as [sequences] arrays.

    Their rows follow those of a plan's chunks, and their samples follow its others.
    """

    token_ids: NDArray[np.int32]  # each may be a `token_in_flight`
    positions: NDArray[np.int32]
    tables: NDArray[np.int32]
    adapters: NDArray[np.int32]
    blocks: NDArray[np.int32]  # [groups, sequences]: that hold the token, or the state
    filters: NDArray[np.int32]  # [4, sequences]: the bits of a `Sample`'s four, in its order
    noise_keys: NDArray[np.uint64]
    reports: NDArray[np.int32]  # which log-prob of its token each wants, if any


@dataclass
class Plan:
    copies: list[tuple[int, int, int]] = field(default_factory=list)  # group, from, to; done first
    table_writes: list[TableWrite] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    rows_to_read: list[RowToRead] = field(default_factory=list)
    decodes: Decodes | None = None
    num_tokens: int = 0  # of the chunks and the decodes
    wants_routes: bool = False
    wants_mtp: bool = False  # from the model's multi-token prediction layers

    @property
    def num_decodes(self) -> int:
        return len(self.decodes.tables) if self.decodes else 0

    @property
    def num_samples(self) -> int:
        return len(self.samples) + self.num_decodes


class Candidates(NamedTuple):
    """The tokens that a beam could take, best first. Arrays, since a search reads few of them."""

    token_ids: Any
    logprobs: Any  # after the penalties, temperature and filters
    noisy_logprobs: Any  # the same with the sample's noise, if it has any
    raw_logprobs: Any


class SampleResult(NamedTuple):
    token_id: int
    logprob_row: LogprobRow | None = None
    candidates: Candidates | None = None
    proposal: tuple[int, ...] = ()  # of the tokens after it


class PlanResult(NamedTuple):
    samples: list[SampleResult]
    logprob_rows: list[LogprobRow]
    routes: Any = None  # an int32 array, [tokens, layers with experts, top_k]
    decoded: Any = None  # an int32 array: the token that each of `Plan.decodes` sampled
    decoded_logprobs: Any = None  # a float32 array, if any of them reports; 0 for the others

    def sample(self, index: int) -> SampleResult:
        if index < len(self.samples):
            return self.samples[index]
        index, logprobs = index - len(self.samples), self.decoded_logprobs
        row = None if logprobs is None else LogprobRow(float(logprobs[index]), {}, [], None)
        return SampleResult(int(self.decoded[index]), row)


class Executor(Protocol):
    """Runs plans, in the order that it is given them."""

    @property
    def depth(self) -> int:
        """How many steps should be in flight to keep it busy."""

    @property
    def resolves_tokens(self) -> bool:
        """Whether a plan may hold a `token_in_flight`."""

    def launch(self, plan: Plan) -> Callable[[], PlanResult]:
        """Start a step. The result waits for its outcome."""

    def control(self, command: Command) -> None:
        """Raises the first rank's error. Every step so far must have been waited for."""

    def close(self) -> None: ...
