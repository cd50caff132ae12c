"""Errors that carry an HTTP status."""

import logging
from typing import NamedTuple

from megarun.errors import ContextLengthError, DivergedError, EngineError, MegarunError

logger = logging.getLogger(__name__)


CLIENT_LEFT = 499  # the status in the metrics of a request whose reply was never finished
_MAX_MESSAGE_CHARACTERS = 1000  # a message can quote its request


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
