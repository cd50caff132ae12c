"""What a model gives back."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort"]
# Token ids and their log-probs, likeliest first.
Alternatives = dict[int, float]


class _EqualByValue:
    """A dataclass's own comparison raises if a field is an array."""

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        names = vars(self).keys() - {"version", "versions"}  # as in `Result`, names do not count
        return all(_to_list(vars(self)[name]) == _to_list(vars(other)[name]) for name in names)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallPiece:
    """More of a call's arguments, as JSON text. A call that breaks off has no last piece."""

    index: int  # among the calls that its choice has begun
    name: str
    text: str
    is_last: bool


@dataclass(frozen=True, eq=False)
class Choice(_EqualByValue):
    """One continuation of a prompt. A field that was not asked for is None."""

    index: int
    text: str  # the continuation alone, without what stopped it
    token_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    top_logprobs: list[Alternatives] | None = None
    full_logprobs: NDArray[np.float32] | None = None  # [tokens, vocabulary]
    score: float | None = None  # a beam's: its summed log-prob after the length penalty
    content: str = ""  # `text` without a chat's reasoning and tool calls
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_reason: str | int | None = None  # the stop string, or the id of the token, that ended it
    expert_routes: list[list[list[int]]] | None = None  # [token][layer with experts][choice]
    # The weights that sampled its tokens, each with the index of the first.
    versions: list[tuple[int, str]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """With `versions` only if there are several."""
        versions = list(map(list, self.versions)) if len(self.versions) > 1 else None
        calls = list(map(vars, self.tool_calls))
        return _json_fields(vars(self) | {"tool_calls": calls, "versions": versions})

    def to_message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            # Mistral's templates want ids of nine letters or digits.
            message["tool_calls"] = [
                {"id": f"call{number:05}", "type": "function", "function": dict(vars(call))}
                for number, call in enumerate(self.tool_calls)
            ]
        return message


@dataclass(frozen=True, eq=False)
class Score(_EqualByValue):
    """How likely a text is. The first token has no log-prob unless a context precedes it."""

    token_ids: list[int]
    logprobs: list[float | None]
    top_logprobs: list[Alternatives | None] | None = None
    # One row for each log-prob that is not None: the distribution that it was read from.
    full_logprobs: NDArray[np.float32] | None = None

    @property
    def log_likelihood(self) -> float:
        return math.fsum(value for value in self.logprobs if value is not None)

    @property
    def perplexity(self) -> float:
        """NaN if no token has a log-prob."""
        num_scored = sum(value is not None for value in self.logprobs)
        mean_loss = -self.log_likelihood / num_scored if num_scored else math.nan
        return math.inf if mean_loss > 709 else math.exp(mean_loss)

    def to_json(self) -> dict[str, Any]:
        totals = {"perplexity": self.perplexity, "log_likelihood": self.log_likelihood}
        return _json_fields(totals | vars(self))


@dataclass(frozen=True)
class Result:
    """The answer to one prompt. The shortcuts read its first, and best, choice."""

    prompt_token_ids: list[int]
    choices: list[Choice]
    prompt_score: Score | None = None  # with the option `prompt_logprobs`
    version: str | None = field(default=None, compare=False)  # the last weights that it ran on
    num_cached_tokens: int = field(default=0, compare=False)  # of the prompt, from the prefix cache

    def __repr__(self) -> str:
        """Without the ids and log-probs, which can run to pages."""
        more = f", and {len(self.choices) - 1} more choices" if len(self.choices) > 1 else ""
        shown, count = self.text or self.token_ids, len(self.token_ids)
        return f"<Result {shown!r}: {count} token{'s' * (count != 1)}, {self.finish_reason}{more}>"

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def content(self) -> str:
        return self.choices[0].content

    @property
    def reasoning(self) -> str | None:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def stop_reason(self) -> str | int | None:
        return self.choices[0].stop_reason

    @property
    def expert_routes(self) -> list[list[list[int]]] | None:
        return self.choices[0].expert_routes

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def logprobs(self) -> list[float] | None:
        return self.choices[0].logprobs

    @property
    def top_logprobs(self) -> list[Alternatives] | None:
        return self.choices[0].top_logprobs

    @property
    def prompt_logprobs(self) -> list[float | None] | None:
        return self.prompt_score.logprobs if self.prompt_score else None

    def to_json(self) -> dict[str, Any]:
        """The first choice's fields and the prompt's, and `choices` if there are several."""
        fields = self.choices[0].to_json()
        del fields["index"]
        prompt = vars(self.prompt_score) if self.prompt_score else {}
        for name, value in _json_fields(prompt | {"token_ids": self.prompt_token_ids}).items():
            fields[f"prompt_{name}"] = value
        if len(self.choices) > 1:
            fields["choices"] = [choice.to_json() for choice in self.choices]
        return fields | _json_fields({"version": self.version})


@dataclass(frozen=True, eq=False)
class Delta(_EqualByValue):
    """What one choice gained since its last delta. The last one has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[Alternatives] | None = None
    full_logprobs: NDArray[np.float32] | None = None
    finish_reason: FinishReason | None = None
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each comes whole
    stop_reason: str | int | None = None
    version: str | None = None  # of the weights that sampled its tokens
    call_pieces: list[CallPiece] = field(default_factory=list)  # the same calls, as they grow


def _json_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Without those that were not asked for."""
    return {name: _json_value(value) for name, value in fields.items() if value is not None}


def _json_value(value: Any) -> Any:
    """JSON has no arrays, integer keys, NaN or infinity. The last two become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): _json_value(item) for key, item in value.items()}
    value = _to_list(value)
    return list(map(_json_value, value)) if isinstance(value, list) else value


def _to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
