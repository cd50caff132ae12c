"""Errors that carry an HTTP status."""

import logging

from megarun.errors import EngineError, MegarunError

logger = logging.getLogger(__name__)


CLIENT_LEFT = 499  # the status in the metrics of a request whose reply was never finished
_MAX_MESSAGE_CHARACTERS = 1000  # a message can quote its request


class Refusal(MegarunError):
    """A request that gets a status other than 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def explain(error: Exception) -> tuple[int, str]:
    """The status and message for a client. A fault of the server's own goes only to the log."""
    message = str(error)[:_MAX_MESSAGE_CHARACTERS]
    if isinstance(error, MegarunError):
        return error.status if isinstance(error, Refusal) else 400, message
    if isinstance(error, EngineError):
        return 503, message
    logger.error("A request failed.", exc_info=error)
    return 500, "the server failed; its log has the cause"


def openai_error(status: int, message: str) -> dict[str, object]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
