"""One step's work, as flat and self-contained data, and what came of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from megarun.engine.messages import Reading, Report

NO_TOKEN = -1  # drawn from logits that were not finite


def token_in_flight(draw_index: int) -> int:
    """Stands for the token of a draw in the step before, which the host has not seen yet."""
    return -1 - draw_index


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    position: int  # of the first
    token_ids: list[int]  # the last may be a `token_in_flight`
    blocks: list[int]  # from the start of the sequence


class Edit(NamedTuple):
    """`logit / (if_positive or if_negative) + shift`, for one token."""

    if_positive: float = 1.0
    if_negative: float = 1.0
    shift: float = 0.0


class Draw(NamedTuple):
    """A request for the next token, from the logits of one row."""

    row: int  # among all the plan's tokens
    temperature: float = 0.0  # 0 skips the filters
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0  # 64 bits; 0 takes the largest logit
    edits: dict[int, Edit] | None = None
    report: Report | None = None
    num_candidates: int = 0  # for a beam: give this many tokens instead of one


class Readout(NamedTuple):
    """A request for a report on a row whose next token is known."""

    row: int
    token_id: int
    report: Report


@dataclass
class Plan:
    copies: list[tuple[int, int]] = field(default_factory=list)  # blocks: from, to; done first
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    readouts: list[Readout] = field(default_factory=list)
    num_tokens: int = 0


class Candidate(NamedTuple):
    """A token that a beam could take."""

    token_id: int
    logprob: float  # after the edits, temperature and filters
    noisy_logprob: float  # the same with the draw's noise, if it has any
    raw_logprob: float


class Drawn(NamedTuple):
    token_id: int
    reading: Reading | None = None
    candidates: tuple[Candidate, ...] = ()


class Outcome(NamedTuple):
    draws: list[Drawn]
    readouts: list[Reading]


class Executor(Protocol):
    """Runs plans, in the order that it is given them."""

    @property
    def depth(self) -> int:
        """How many steps should be in flight to keep it busy."""

    @property
    def resolves_tokens(self) -> bool:
        """Whether a plan may hold a `token_in_flight`."""

    def launch(self, plan: Plan) -> Callable[[], Outcome]:
        """Start a step. The result waits for its outcome."""

    def close(self) -> None: ...
