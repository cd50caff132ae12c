"""OpenAI's batch format: a row is a request, and its line holds the reply."""

import hashlib
import json
from typing import TYPE_CHECKING, Any

from megarun.errors import OptionError, PromptError, summarize
from megarun.jobs.batch.rows import PROMPT_FIELDS, Fields, Row, find_field, given_values, structured
from megarun.options import CONSTRAINTS, Options

if TYPE_CHECKING:
    from megarun.llm import LLM
    from megarun.protocols.replies import Reply

_ROUTES = ("/v1/chat/completions", "/v1/completions")
# A flag's option, and the fields that say the same thing in other words.
_ALSO_SET_BY = {
    "max_tokens": ("max_completion_tokens",),
    **dict.fromkeys(CONSTRAINTS, (*CONSTRAINTS, "response_format", "structured_outputs")),
}


def is_request(fields: Fields) -> bool:
    is_like_one = "body" in fields and "custom_id" in fields
    return is_like_one and not find_field(fields, PROMPT_FIELDS)


def start_request(llm: "LLM", fields: Fields, defaults: Options, splits_reasoning: bool) -> "Reply":
    """`defaults` hold where the body is silent."""
    from megarun.protocols.openai_replies import start_reply
    from megarun.protocols.replies import Served

    body = structured(fields, "body")
    if not isinstance(body, dict):
        raise PromptError("'body' must be the request's JSON object")
    route = fields.get("url") or _ROUTES["messages" not in body]
    if route not in _ROUTES or str(fields.get("method") or "POST").upper() != "POST":
        raise OptionError(f"a request must be a POST to {' or '.join(_ROUTES)}")
    if defaults.asks_for_logprobs:
        raise OptionError("in OpenAI's batch format, ask for log-probs in a request's body")
    body = given_values(body)
    unsaid = {
        name: value
        for name, value in defaults.given().items()
        if not any(other in body for other in _ALSO_SET_BY.get(name, ()))
    }
    model = str(body.get("model", "model"))
    if "model" in body:
        _check_model(llm, model)
    return start_reply(
        Served(llm, model, splits_reasoning), route, json.loads(json.dumps(unsaid)) | body
    )


def _check_model(llm: "LLM", name: str) -> None:
    """Any name will do, but another save's or a misspelt adapter's."""
    from megarun.checkpoint.runs import names_another_save

    if name not in llm.frontend.adapters and names_another_save(name, llm.version):
        raise OptionError(f"model is {name[:64]!r}, but the save that answers is {llm.version}")
    adapters, folders = llm.frontend.adapters, llm.checkpoint.path.parts
    is_own = name.rpartition("/")[2] in folders or f"models--{name.replace('/', '--')}" in folders
    if adapters and name and name not in adapters and not is_own:
        raise OptionError(
            f"model is {name[:64]!r}, which is neither this model's folder nor one of the adapters "
            f"({summarize(adapters)}); leave it out for the model itself"
        )


def request_id(row: Row) -> str:
    """Ties a line to the request that it answers, which the line does not repeat."""
    digest = hashlib.sha256(json.dumps([row.position, row.fields]).encode())
    return f"batch_req_{digest.hexdigest()[:32]}"


def reply_fields(row: Row, answer: Fields) -> Fields:
    """`answer` is a reply, or holds `error`. Nothing that varies between runs is kept."""
    identity, message = request_id(row), answer.get("error")
    error = None if message is None else {"code": "invalid_request_error", "message": message}
    body = {"error": error} if error else _repeatable(answer, identity.rpartition("_")[2])
    response = {"status_code": 400 if error else 200, "request_id": identity, "body": body}
    head = {"index": row.position, "id": identity, "custom_id": row.fields["custom_id"]}
    return head | {"response": response, "error": error}


def _repeatable(reply: Fields, digest: str) -> Fields:
    reply = reply | {"id": f"{reply['id'].partition('-')[0]}-{digest}", "created": 0}
    reply.pop("weights_version", None)
    reply["usage"].pop("prompt_tokens_details", None)
    messages: list[Any] = [choice.get("message", {}) for choice in reply["choices"]]
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    for number, call in enumerate(calls):
        # Nine letters or digits, as Mistral's templates want.
        call["id"] = hashlib.sha256(f"{digest}{number}".encode()).hexdigest()[:9]
    return reply
