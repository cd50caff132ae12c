"""The web page, scores and step rewards, and the routes that deal in token ids."""

from collections.abc import Mapping, Sequence
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from megarun.engine.frontend.tasks import Task
from megarun.errors import OptionError, PromptError
from megarun.jobs.inspect import summarize_checkpoint
from megarun.options import Options
from megarun.protocols.openai import ChatFields
from megarun.protocols.translation import (
    MAX_ALTERNATIVES,
    MAX_STOP_CHARACTERS,
    MAX_TOKENIZE_CHARACTERS,
    check_limit,
    split_prompts,
)
from megarun.protocols.vllm_tokens import TokensReply, TokensRequest
from megarun.protocols.wire import Refusal, Wire
from megarun.results import Score
from megarun.server.routes.shared import answer, documented, parse, reply_with, service_of
from megarun.text.long_texts import encode_in_parts

router = APIRouter(tags=["Model"])

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Nothing from other hosts, no inline script, and no framing by another site.
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/", include_in_schema=False)
@router.get("/index.html", include_in_schema=False)
async def index() -> Response:
    return await asset("index.html")


@router.get("/web/{name}", include_in_schema=False)
async def asset(name: str) -> Response:
    if name not in _read_assets():
        raise Refusal(404, "Not Found")
    media_type = _TYPES.get(name.rpartition(".")[2])
    return Response(_read_assets()[name], headers=_HEADERS, media_type=media_type)


@router.get("/info")
async def info(request: Request) -> Response:
    """The served model, with the `megarun inspect --json` summary of the save first loaded."""
    service = service_of(request)

    def describe() -> dict[str, Any]:
        return {
            "name": service.model.name,
            "version": service.llm.version,
            "path": str(service.llm.path),
            "adapters": list(service.llm.frontend.adapters),
            "max_length": service.llm.max_length,
            "page": service.settings.page,
            "summary": summarize_checkpoint(service.llm.checkpoint),
        }

    return await reply_with(describe)


def refusal_page(status: int, message: str, headers: Mapping[str, str] | None) -> Response:
    """For a person who opened the page and was turned away, as by cancelling its login."""
    if status == 401:
        message = "This page needs a login: a name and password, or any name with the API key"
    body = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>megarun</title>'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" '
        f'content="light dark"><h1>megarun</h1><p>{escape(message[:1].upper() + message[1:])}.</p>'
        '<p><a href="">Try again</a></p></html>'
    )
    return Response(body, status, {**_HEADERS, **(headers or {})}, "text/html")


@cache
def _read_assets() -> dict[str, bytes]:
    return {each.name: each.read_bytes() for each in (files("megarun.server") / "web").iterdir()}


class _Prompts(Wire):
    model: str = ""
    prompt: str | list[Any] = Field(description="Text or a list of ids, or a list of those.")
    add_bos: bool | None = None


class ScoreRequest(_Prompts):
    context: str | list[Any] | None = Field(None, description="One, or one for each prompt.")
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)


class StepRewardsRequest(_Prompts):
    marker: str | int = Field(description="The token that ends each step.")
    reward_tokens: list[str | int] = Field(
        max_length=MAX_ALTERNATIVES, description="The good one first."
    )


@router.post("/v1/score", openapi_extra=documented(ScoreRequest))
async def score(request: Request) -> Response:
    service = service_of(request)

    def prepare() -> list[Task[Score]]:
        body, llm = parse(ScoreRequest, request), service.llm
        prompts = split_prompts(body.prompt)
        contexts: list[Any] = [None] if body.context is None else split_prompts(body.context)
        if len(contexts) not in (1, len(prompts)):
            raise PromptError(f"context has {len(contexts)} entries for {len(prompts)} prompts")
        adapter = service.served.adapter_named(body.model)
        options = Options(prompt_logprobs=body.top_logprobs, add_bos=body.add_bos, adapter=adapter)
        pairs = zip(prompts, contexts * (len(prompts) // len(contexts)), strict=True)
        return [llm.frontend.score(prompt, context, options) for prompt, context in pairs]

    tasks = await service.prepare(prepare)
    await service.finish(tasks)
    return await reply_with(
        lambda: _versioned(tasks, scores=[task.result().to_json() for task in tasks])
    )


@router.post("/v1/step_rewards", openapi_extra=documented(StepRewardsRequest))
async def step_rewards(request: Request) -> Response:
    service = service_of(request)

    def prepare() -> list[Task[list[float]]]:
        body, llm = parse(StepRewardsRequest, request), service.llm
        if service.served.adapter_named(body.model):
            raise OptionError("step rewards do not work with an adapter as the model")
        for token in (body.marker, *body.reward_tokens):
            check_limit("the length of a marker or reward", len(str(token)), MAX_STOP_CHARACTERS)
        return [
            llm.frontend.step_rewards(prompt, body.marker, body.reward_tokens, body.add_bos)
            for prompt in split_prompts(body.prompt)
        ]

    tasks = await service.prepare(prepare)
    await service.finish(tasks)
    return await reply_with(lambda: _versioned(tasks, rewards=[task.result() for task in tasks]))


def _versioned(tasks: Sequence[Task[Any]], **fields: Any) -> dict[str, Any]:
    return fields | {"weights_version": tasks[0].version}


@router.post("/inference/v1/generate", openapi_extra=documented(TokensRequest))
async def generate_tokens(request: Request) -> Response:
    served = service_of(request).served
    return await answer(request, lambda: TokensReply(served, parse(TokensRequest, request)))


class TokenizeRequest(ChatFields):
    model: str = ""
    prompt: str | None = Field(None, max_length=MAX_TOKENIZE_CHARACTERS)
    messages: list[dict[str, Any]] = Field([], fail_fast=True, description="In place of prompt.")
    add_special_tokens: bool = False
    return_token_strs: bool = False


class DetokenizeRequest(Wire):
    model: str = ""
    tokens: list[int] = Field(max_length=MAX_TOKENIZE_CHARACTERS, fail_fast=True)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> dict[str, Any]:
    tokenizer = service_of(request).llm.tokenizer
    ids = {"eos_token": tokenizer.eos_id, "bos_token": tokenizer.bos_id}
    return {
        "pad_token": tokenizer.template_tokens.get("pad_token"),
        **{role: None if i is None else tokenizer.decode([i]) for role, i in ids.items()},
        "chat_template": tokenizer.chat_template,
    }


@router.post("/tokenize", openapi_extra=documented(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    llm = service_of(request).llm

    def work() -> dict[str, Any]:
        body = parse(TokenizeRequest, request)
        if (body.prompt is None) != bool(body.messages):
            raise OptionError("either prompt or messages is required, and not both")
        if body.prompt is None:
            tokens = body.token_ids(llm.tokenizer, body.add_special_tokens)
        else:
            tokens = encode_in_parts(llm.tokenizer, body.prompt, body.add_special_tokens)
        fields = {"tokens": tokens, "count": len(tokens), "max_model_len": llm.max_length}
        if body.return_token_strs:
            pieces = {token_id: llm.tokenizer.piece(token_id) for token_id in set(tokens)}
            fields["token_strs"] = [pieces[token_id] for token_id in tokens]
        return fields

    return await reply_with(work)


@router.post("/detokenize", openapi_extra=documented(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    decode = service_of(request).llm.tokenizer.decode
    return await reply_with(lambda: {"prompt": decode(parse(DetokenizeRequest, request).tokens)})
