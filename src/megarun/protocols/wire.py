"""Request bodies, checked field by field, and errors that carry an HTTP status."""

import logging
import re
import reprlib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from megarun.errors import (
    ContextLengthError,
    DivergedError,
    EngineError,
    MegarunError,
    OptionError,
    refuse_unknown,
    summarize,
)
from megarun.options import Options

logger = logging.getLogger(__name__)


# What other protocols and servers call their decoding options.
_FOREIGN_OPTIONS = (
    *Options.__dataclass_fields__,
    *("add_BOS", "all_probs", "bad_words", "beam_width", "best_of", "do_sample", "echo"),
    *("end_strings", "greedy", "max_length", "max_new_tokens", "min_tokens_to_generate"),
    *("no_repeat_ngram_size", "random_seed", "stop_on_eol", "stop_words_list", "stream"),
    *("typical_p", "prevent_newline_after_colon", "top_p_bound"),
)


_LIKE_AN_OPTION = re.compile(
    r"beam|bias|constrain|decod|eos|format|grammar|guided|length|logit|logprob|lora|penalt|prob"
    r"|prompt|reason|regex|repeat|sampl|schema|seed|stop|struct|temp|think|tokens|tool|top_|words",
    re.IGNORECASE,
)

# A translation sets these whatever the client sent.
_IMPLIED = (
    "include_reasoning",
    "clamp_max_tokens",
    "continue_final_message",
    "parallel_tool_calls",
)

CLIENT_LEFT = 499  # the status in the metrics of a request whose reply was never finished
_MAX_MESSAGE_CHARACTERS = 1000  # a message can quote its request


class Wire(BaseModel):
    """A request, or a part of one. Null stands for a field's default."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)
    # Clients of a server that ignored unknown fields may send some.
    ignores_strangers: ClassVar[bool] = False

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Raises OptionError, naming the field at fault."""
        if not isinstance(values, Mapping):
            raise OptionError(f"the request must be a JSON object, not {reprlib.repr(values)}")
        given = without_nulls(values)
        if cls.model_config.get("extra") != "allow":
            known = {field.alias or name for name, field in cls.model_fields.items()}
            cls._check_unknown([name[:64] for name in given if name not in known])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise OptionError(_describe(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _take_null_as_default(cls, values: Any) -> Any:
        """A nested part does not go through `parse`."""
        return without_nulls(values) if isinstance(values, dict) else values

    @classmethod
    def _check_unknown(cls, names: list[str]) -> None:
        options = (*cls.model_fields, *_FOREIGN_OPTIONS)
        for index, name in enumerate(names):
            is_option = _LIKE_AN_OPTION.search(name) or get_close_matches(name, options, cutoff=0.8)
            is_stranger = index < 32 and not is_option
            if not (cls.ignores_strangers and is_stranger):
                refuse_unknown("field", [name], cls.model_fields)
        if names:
            logger.warning("Ignoring the unknown request fields %s.", summarize(map(repr, names)))


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def without_idle_fields(
    values: Mapping[str, Any],
    bookkeeping: Collection[str],
    only_when_off: Mapping[str, Collection[Any]],  # the values that turn each feature off
) -> dict[str, Any]:
    """Drops the fields that cannot change the answer, and refuses features that are turned on."""
    for name in values.keys() & only_when_off.keys():
        if values[name] is not None and values[name] not in only_when_off[name]:
            raise OptionError(f"{name}={reprlib.repr(values[name])} is not supported")
    return {n: value for n, value in values.items() if n not in (*bookkeeping, *only_when_off)}


def with_extras(translated: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """A protocol's own fields under a chat's names, and those that came under a chat's already."""
    for name in translated.keys() & extra.keys():
        if translated[name] and translated[name] != extra[name] and name not in _IMPLIED:
            raise OptionError(f"{name} differs from the field that this protocol has for it")
    return {**translated, **extra}


def _describe(error: ValidationError) -> str:
    problems = error.errors(include_url=False)
    first = problems[0]
    # A union reports once for each of its members, and names that member in the path.
    is_union = len(problems) > 1 and problems[1]["loc"][:1] == first["loc"][:1]
    path = ".".join(map(str, first["loc"][:1] if is_union else first["loc"]))
    if first["type"] == "missing":
        return f"{'.'.join(map(str, first['loc']))} is required"
    return f"{path}: {first['msg'].lower()}, not {reprlib.repr(first['input'])}"


class Refusal(MegarunError):
    """A request that gets a status other than 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Problem(NamedTuple):
    """An error, as a client is told of it."""

    status: int
    message: str
    overflow: ContextLengthError | None = None

    def for_openai(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else self._kind
        error = {"message": self.message, "type": kind, "param": None, "code": None}
        if overflow := self.overflow:
            # Clients look for these words and the code in the message, and read its numbers.
            prompt, answer = overflow.prompt_tokens, overflow.max_tokens
            error["code"] = "context_length_exceeded"
            error["message"] = (
                f"This model's maximum context length is {overflow.max_length} tokens. However, "
                f"you requested {prompt + answer} tokens ({prompt} in the messages, {answer} in "
                f"the completion). context_length_exceeded: {self.message}"
            )
        return {"error": error}

    def for_anthropic(self) -> dict[str, object]:
        kinds = {404: "not_found_error", 413: "request_too_large"}
        kind = "api_error" if self.status >= 500 else kinds.get(self.status, self._kind)
        message = self.message
        if overflow := self.overflow:
            sizes = f"{overflow.prompt_tokens} tokens > {overflow.max_length - 1} maximum"
            message = f"prompt is too long: {sizes}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    @property
    def _kind(self) -> str:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        return kinds.get(self.status, "invalid_request_error")


def explain(error: Exception) -> Problem:
    """A fault of the server's own goes only to the log."""
    message = str(error)[:_MAX_MESSAGE_CHARACTERS]
    match error:
        case Refusal():
            return Problem(error.status, message)
        case ContextLengthError():
            return Problem(400, message, error)
        case DivergedError():
            return Problem(500, message)
        case MegarunError():
            return Problem(400, message)
        case EngineError():
            return Problem(503, message)
    logger.error("A request failed.", exc_info=error)
    return Problem(500, "the server failed; its log has the cause")
