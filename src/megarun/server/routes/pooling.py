"""Embeddings, classes and rewards, in the shapes of OpenAI and vLLM."""

import base64
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import Field

from megarun.checkpoint.types import Checkpoint
from megarun.engine.frontend import pooling
from megarun.engine.frontend.pooling import Pooling, PoolingTask
from megarun.errors import OptionError
from megarun.model.head import HEAD_WEIGHT, Head
from megarun.options import Options
from megarun.protocols.replies import Json
from megarun.protocols.translation import MAX_REPLY_VOCABULARY_VALUES, check_limit, split_prompts
from megarun.protocols.wire import Wire
from megarun.server.records import current_record
from megarun.server.routes.shared import documented, parse, reply_with, service_of
from megarun.server.service import Service

router = APIRouter(tags=["Embeddings and rewards"])

Values = NDArray[np.float32]

_VALUE_BYTES = 28  # in its row, in the result, and as JSON


class _Inputs(Wire):
    model: str = ""
    input: str | list[Any] | None = Field(None, description="Text or ids, or a list of those.")
    messages: list[dict[str, Any]] = Field([], fail_fast=True, description="In place of input.")
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = False
    add_special_tokens: bool | None = None
    priority: int = 0
    user: str = ""

    def tasks(
        self, service: Service, uses_head: bool, how: Pooling, normalize: bool = False
    ) -> list[PoolingTask]:
        if (self.input is None) != bool(self.messages):
            raise OptionError("either input or messages is required, and not both")
        options = Options(
            add_bos=False if self.add_special_tokens is False else None,
            adapter=service.served.adapter_named(self.model),
            priority=self.priority,
        )
        variables = {"add_generation_prompt": self.add_generation_prompt}
        make = pooling.classify if uses_head else partial(pooling.embed, normalize=normalize)
        prompts: list[Any] = [self.messages] if self.input is None else split_prompts(self.input)
        return [
            make(
                service.llm.frontend,
                prompt,
                pooling=how,
                options=options,
                variables=variables | self.chat_template_kwargs,
            )
            for prompt in prompts
        ]


class _Encoded(_Inputs):
    encoding_format: Literal["float", "base64"] = "float"

    def encode(self, values: Values) -> Values | str:
        if self.encoding_format == "float":
            return values
        return base64.b64encode(values.astype("<f4").tobytes()).decode()


class EmbeddingRequest(_Encoded):
    pooling: Literal["last", "mean"] = "last"
    normalize: bool = True
    use_activation: bool = Field(True, description="vLLM's newer name for normalize.")


class ClassifyRequest(_Inputs):
    use_activation: bool = Field(True, description="False gives the head's raw outputs.")


class PoolingRequest(_Encoded):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = Field(
        None, description="Default: token_classify if the model has a head, else token_embed."
    )
    use_activation: bool = Field(False, description="Probabilities, or vectors of length 1.")


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingRequest))
async def embeddings(request: Request) -> Response:
    service = service_of(request)
    body = await service.prepare(partial(parse, EmbeddingRequest, request))
    normalize = body.normalize and body.use_activation
    return await _answer(
        service,
        body,
        partial(body.tasks, service, False, body.pooling, normalize),
        lambda values: {"object": "embedding", "embedding": body.encode(values)},
    )


@router.post("/classify", openapi_extra=documented(ClassifyRequest))
async def classify(request: Request) -> Response:
    service = service_of(request)
    body = await service.prepare(partial(parse, ClassifyRequest, request))

    def describe(values: Values) -> Json:
        head = service.llm.frontend.head
        assert head
        probs = _activated(head, values) if body.use_activation else values
        return {"label": head.labels[values.argmax()], "probs": probs, "num_classes": len(probs)}

    return await _answer(service, body, partial(body.tasks, service, True, "last"), describe)


@router.post("/pooling", openapi_extra=documented(PoolingRequest))
async def pool(request: Request) -> Response:
    service, head = service_of(request), service_of(request).llm.frontend.head
    body = await service.prepare(partial(parse, PoolingRequest, request))
    task = body.task or ("token_classify" if head and head.labels else "token_embed")
    uses_head = task.endswith("classify")
    how: Pooling = "all" if task.startswith("token_") else "last"

    def describe(values: Values) -> Json:
        if head and uses_head and body.use_activation:
            values = _activated(head, values)
        return {"object": "pooling", "data": body.encode(values)}

    make_tasks = partial(body.tasks, service, uses_head, how, body.use_activation)
    return await _answer(service, body, make_tasks, describe)


async def _answer(
    service: Service,
    body: _Inputs,
    make_tasks: Callable[[], list[PoolingTask]],
    describe: Callable[[Values], Json],
) -> Response:
    tasks = await service.work(make_tasks)
    num_values = sum(_count_values(service.llm.checkpoint, task) for task in tasks)
    check_limit("the number of values in the reply", num_values, MAX_REPLY_VOCABULARY_VALUES)
    current_record.get().lease.grow(_VALUE_BYTES * num_values)
    await service.finish(tasks)

    def reply() -> Json:
        num_tokens = sum(len(task.request.prompt) for task in tasks)
        return {
            "id": f"pool-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": body.model if tasks[0].request.adapter else service.model.name,
            "data": [{"index": i} | describe(task.result()) for i, task in enumerate(tasks)],
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            "weights_version": tasks[0].version,
        }

    return await reply_with(reply)


def _count_values(checkpoint: Checkpoint, task: PoolingTask) -> int:
    uses_head = task.request.prompt_report.output == "head"
    width = checkpoint.weights[HEAD_WEIGHT].shape[0] if uses_head else checkpoint.config.hidden_size
    return width * (len(task.request.prompt) if task.pooling == "all" else 1)


def _activated(head: Head, values: Values) -> Values:
    """As the loss that it was trained on sees them."""
    if head.problem_type == "regression":
        return values
    if len(head.labels) == 1 or head.problem_type == "multi_label_classification":
        totals = np.logaddexp(values, 0)  # a sigmoid
    else:
        totals = np.logaddexp.reduce(values, axis=-1, keepdims=True)
    return np.asarray(np.exp(values - totals), np.float32)
