"""What goes into an engine and what comes out: plain data that can cross to another process."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from megarun.options import Options
from megarun.results import Alternatives, FinishReason


@dataclass(frozen=True)
class LogprobsSpec:
    """What to say about a row of logits, beyond the log-prob of the token that follows."""

    num_top: int = 0
    token_ids: tuple[int, ...] = ()  # the log-probs of these
    vocabulary: Literal["logprobs", "logits"] | None = None  # the whole row
    temperature: float = 1.0  # divides the logits first
    ranks: bool = False  # the token's place in the vocabulary
    # In place of anything about logits: the final hidden state, or what the head makes of it.
    output: Literal["hidden", "head"] | None = None


@dataclass(frozen=True)
class LogprobRow:
    """The answer to a `LogprobsSpec`: of the raw logits, unless `sampled_logprobs` is set."""

    logprob: float
    top: Alternatives
    picked: list[float]  # for `LogprobsSpec.token_ids`
    vocabulary: NDArray[np.float32] | None  # or the `output` that was asked for
    rank: int | None = None  # how many tokens are at least as likely


class Constraint(Protocol):
    """Which tokens may follow those of one answer so far. Any member may raise OptionError."""

    @property
    def is_complete(self) -> bool:
        """The answer is whole, and nothing but an end token could follow."""

    def mask(self) -> bytes:
        """A bit for each token, little-endian. A set bit allows it; a missing one does not."""

    def accept(self, token_id: int) -> None:
        """Never given one of the request's `stop_ids`."""

    def fork(self) -> "Constraint": ...


@runtime_checkable
class ConstraintRecipe(Protocol):
    def start(self) -> Constraint:
        """Called on another thread than the step loop's, so it may be slow."""


@dataclass(frozen=True)
class SamplingParams:
    """Those of a request's `Options` that the engine reads."""

    n: int
    min_tokens: int
    is_greedy: bool
    temperature: float
    top_k: int
    top_p: float
    top_p_decay: float
    top_p_floor: float
    min_p: float
    repetition_penalty: float
    divide_only_penalty: bool
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float] | None
    num_beams: int
    sample_beams: bool
    length_penalty: float
    sampled_logprobs: bool
    expert_routes: bool
    priority: int
    stop_digest: int  # of the stop strings, on which the processes of a job must agree

    @classmethod
    def of(cls, options: Options) -> "SamplingParams":
        values = {name: getattr(options, name) for name in _FROM_OPTIONS}
        values["top_k"] = min(options.top_k, 2**31 - 1)
        values["logit_bias"] = dict(options.logit_bias) if options.logit_bias else None
        return cls(**values, stop_digest=zlib.crc32(ascii(options.stop).encode()))


_FROM_OPTIONS = [each.name for each in fields(SamplingParams) if each.name != "stop_digest"]


@dataclass
class Request:
    """A prompt to continue or score. It has been checked: the engine trusts every field."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    seed: int
    stop_ids: frozenset[int] = frozenset()
    never_after: tuple[int, int] | None = None  # (a, b): do not sample b straight after a
    report: LogprobsSpec | None = None  # for each new token
    prompt_rows: Sequence[int] = ()  # rising positions, whose logits predict the token after
    prompt_report: LogprobsSpec = LogprobsSpec()
    salt: bytes = b""  # only requests with the same salt share cached prefixes
    constraint: ConstraintRecipe | None = None
    adapter: int = 0  # 0 is none; the others count up as they are loaded, and are never reused
    caller: int | None = None  # requests with the same one get a single share of the engine
    streams: bool = False  # each token is wanted at once; otherwise they may come in runs


@dataclass
class Update:
    """What one choice of a request has gained since its last."""

    request_id: int
    choice: int
    token_ids: list[int] = field(default_factory=list)
    logprob_rows: list[LogprobRow] = field(default_factory=list)  # one for each token, if reported
    # For the next of `Request.prompt_rows`.
    prompt_logprob_rows: list[LogprobRow] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    score: float | None = None  # of a beam
    error: str | None = None  # ends the whole request
    blames_model: bool = False  # for the error: the request was sound
    # [tokens, layers with experts, top_k], for the choice's next tokens that went through the
    # model. They start with the prompt's, and the last token that is sampled has none.
    expert_routes: NDArray[np.int32] | None = None
    # Both only in a request's first update.
    num_cached_tokens: int = 0  # of the prompt
    queue_seconds: float | None = None  # until its first step was planned
    # Alone in its update: the weights behind all that follows, in every choice. A request that has
    # reported no token begins again.
    version: str | None = None


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_length: int  # of a prompt and its answer together
    max_batch_size: int  # of each replica
    num_replicas: int = 1
    has_experts: bool = False
    adapters: tuple[str, ...] = ()


@dataclass
class Stats:
    num_blocks: int = 0
    num_used_blocks: int = 0
    num_running: int = 0
    num_waiting: int = 0
    num_steps: int = 0
    num_preemptions: int = 0
    num_prompt_tokens: int = 0
    num_cache_hit_tokens: int = 0
    num_new_tokens: int = 0
    num_drafted_tokens: int = 0
    num_accepted_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Command:
    """Work for every rank, done between the same two steps on each."""

    salt: bytes | None = None  # later requests find only the prefixes cached under this


@dataclass(frozen=True)
class Hold(Command):
    """While it is on, no step is launched. Requests are still taken, and keep their cache."""

    is_on: bool


@dataclass(frozen=True)
class Abort(Command):
    """These requests end with the tokens that they have."""

    request_ids: list[int]


@dataclass(frozen=True)
class Renew(Command):
    """The weights or the cache have been replaced under requests that were held."""

    version: str
    keeps_cache: bool  # of running sequences, though other weights computed it


class Engine(Protocol):
    """Anything that runs requests, on one device or on many. One thread uses it at a time."""

    @property
    def limits(self) -> Limits: ...

    @property
    def stats(self) -> Stats: ...

    @property
    def is_idle(self) -> bool:
        """Whether a step would have nothing to do. Paused requests may not count."""

    def submit(self, request: Request) -> None: ...

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        """End a request, or one of its choices. What has already ended is ignored."""

    def pause(self, request_id: int, is_paused: bool = True) -> None:
        """Hold a request back, or let it go on. Meanwhile others may take its cache."""

    def step(self) -> list[Update]:
        """Make some progress. If this raises, every pending request has been dropped."""

    def control(self, command: Command) -> None:
        """Waits for every rank, and raises the first error. Requests carry on afterwards."""

    def close(self) -> None: ...
