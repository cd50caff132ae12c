"""Scores and step rewards, as `LLM.score` and `LLM.step_rewards` give them."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from megarun.errors import OptionError, PromptError
from megarun.frontend.tasks import Task
from megarun.options import Options
from megarun.protocols.limits import MAX_ALTERNATIVES, MAX_STOP_CHARACTERS, check_limit
from megarun.protocols.translation import split_prompts
from megarun.protocols.wire import Wire
from megarun.results import Score
from megarun.server.routes.shared import documented, parse, reply_with, service_of

router = APIRouter(tags=["Scoring"])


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
