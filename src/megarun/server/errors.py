"""Errors that carry an HTTP status."""

from megarun.errors import EngineError, MegarunError


class Refusal(MegarunError):
    """A request that gets a status other than 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: MegarunError | EngineError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return 503 if isinstance(error, EngineError) else 400


def openai_error(status: int, message: str) -> dict[str, object]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
