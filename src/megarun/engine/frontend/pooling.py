"""Tasks that give a prompt's final hidden states, or what the model's head makes of them."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from megarun.engine.frontend.prompts import bounded_token_ids, check_prompt
from megarun.engine.frontend.requests import Frontend
from megarun.engine.frontend.tasks import Task, stack_rows
from megarun.engine.scheduler.messages import LogprobRow, LogprobsSpec, Request
from megarun.errors import OptionError
from megarun.fields import flag, invalid
from megarun.options import Options

Pooling = Literal["last", "mean", "all"]


class PoolingTask(Task[NDArray[np.float32]]):
    """[width], or for the pooling `all`, [tokens, width]."""

    def __init__(self, request: Request, pooling: Pooling, normalize: bool) -> None:
        super().__init__(request)
        self.pooling, self._normalize = pooling, normalize
        self._total: Any = 0.0

    def _take_prompt_rows(self, rows: list[LogprobRow]) -> None:
        if self.pooling != "mean":
            super()._take_prompt_rows(rows)
            return
        # One at a time, so that neither memory nor the sum's bits depend on the prompt's chunks.
        for row in stack_rows(rows):
            self._total = self._total + row.astype(np.float64)

    def _forget_prompt_rows(self) -> None:
        super()._forget_prompt_rows()
        self._total = 0.0

    def _result(self) -> NDArray[np.float32]:
        if self.pooling == "mean":
            values = self._total / len(self.request.prompt)
        else:
            values = stack_rows(self.prompt_logprob_rows)
            values = values[0] if self.pooling == "last" else values
        if self._normalize:
            lengths = np.linalg.norm(values.astype(np.float64), axis=-1, keepdims=True)
            values = values / np.maximum(lengths, 1e-12)
        return np.asarray(values, np.float32)


def embed(
    frontend: Frontend,
    prompt: Any,
    pooling: Pooling,
    normalize: bool,
    options: Options,
    variables: Mapping[str, Any] = {},  # of a conversation's template
) -> PoolingTask:
    token_ids = _token_ids(frontend, prompt, options, variables)
    rows = _rows(pooling, len(token_ids), last=len(token_ids) - 1)
    request = frontend.reading(token_ids, rows, LogprobsSpec(output="hidden"), options)
    return PoolingTask(request, pooling, flag("normalize", normalize))


def classify(
    frontend: Frontend,
    prompt: Any,
    pooling: Pooling,
    options: Options,
    variables: Mapping[str, Any] = {},
) -> PoolingTask:
    if not (frontend.head and frontend.head.labels):
        raise OptionError("this model has no reward, value or classifier head to classify with")
    token_ids = _token_ids(frontend, prompt, options, variables)
    real = (at for at in reversed(range(len(token_ids))) if token_ids[at] != frontend.head.pad_id)
    rows = _rows(pooling, len(token_ids), last=next(real, 0))
    request = frontend.reading(token_ids, rows, LogprobsSpec(output="head"), options)
    return PoolingTask(request, pooling, normalize=False)


def _rows(pooling: Pooling, length: int, last: int) -> range:
    if pooling not in ("last", "mean", "all"):
        raise invalid("pooling", pooling, "'last', 'mean' or 'all'")
    return range(last, last + 1) if pooling == "last" else range(length)


def _token_ids(
    frontend: Frontend, prompt: Any, options: Options, variables: Mapping[str, Any]
) -> list[int]:
    tokenizer, add_bos = frontend.tokenizer, options.add_bos
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        from megarun.text.chat import render_chat  # Jinja is slow to import

        prompt = render_chat(tokenizer, prompt, **{"add_generation_prompt": False, **variables})
        add_bos = bool(add_bos)
    token_ids = bounded_token_ids(tokenizer, prompt, add_bos, frontend.limits.max_length)
    check_prompt(token_ids, frontend.limits)
    return token_ids
