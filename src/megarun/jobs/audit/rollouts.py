"""Reads another engine's rollouts, and scores them with the trainer's save."""

import math
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from megarun.errors import DivergedError, PromptError
from megarun.frontend.prompts import check_token_ids
from megarun.frontend.tasks import ReadingTask
from megarun.jobs.batch.rows import Row
from megarun.llm import LLM
from megarun.results import Delta
from megarun.scheduling.messages import Limits, Reading, ReadingSpec, Update

Floats = NDArray[np.float64]


class Rollout(NamedTuple):
    number: int  # of its row, from 1
    prompt: list[int]
    token_ids: list[int]
    logprobs: Floats  # as the other engine gave them
    temperature: float  # by which the trainer divides the logits

    def cut(self, length: int) -> "Rollout":
        return self._replace(token_ids=self.token_ids[:length], logprobs=self.logprobs[:length])


@dataclass(frozen=True)
class Scored:
    rollout: Rollout
    logprobs: Floats
    distributions: torch.Tensor | None  # [tokens, vocabulary], as log-probs at temperature 1

    @property
    def gaps(self) -> Floats:
        return self.rollout.logprobs - self.logprobs


def to_rollout(row: Row, limits: Limits, temperature: float | None) -> Rollout:
    """`temperature` overrules the row's."""
    if row.problem:
        raise PromptError(row.problem)
    prompt, token_ids = (_numbers(row, name, True) for name in ("prompt_token_ids", "token_ids"))
    logprobs = _numbers(row, "logprobs", False)
    if len(logprobs) != len(token_ids):
        raise PromptError(f"it has {len(token_ids)} token_ids, but {len(logprobs)} logprobs")
    check_token_ids("the row", prompt + token_ids, limits)
    if (length := len(prompt) + len(token_ids)) > limits.max_length + 1:
        raise PromptError(f"it has {length} tokens, but the context holds {limits.max_length}")
    given = row.fields.get("temperature") if temperature is None else temperature
    if given is not None and not (_is_number(given) and given >= 0):
        raise PromptError(f"temperature must be a number from 0, not {reprlib.repr(given)}")
    # Greedy decoding has no distribution of its own, so engines report the raw one.
    divisor = given if given and given >= 1e-6 else 1.0
    return Rollout(row.position + 1, prompt, token_ids, np.array(logprobs, np.float64), divisor)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _numbers(row: Row, name: str, is_whole: bool) -> list[Any]:
    if name not in row.fields:
        raise PromptError(f"it has no {name}")
    values, kind = row.fields[name], "token ids" if is_whole else "finite numbers"
    if not isinstance(values, list) or not values:
        raise PromptError(f"{name} must be a list of {kind}, not {reprlib.repr(values)}")
    for value in values:
        if not _is_number(value) or (is_whole and value != int(value)):
            raise PromptError(f"{name} must be a list of {kind}, and has {reprlib.repr(value)}")
    return list(map(int, values)) if is_whole else values


def score(
    llm: LLM, rollouts: Iterable[Rollout], keeps_distributions: bool = False
) -> Iterator[Scored]:
    tasks = (_Scoring(llm, rollout, keeps_distributions) for rollout in rollouts)
    with closing(llm.driver.run(tasks)) as finished:
        yield from (task.result() for task in finished)


class _Scoring(ReadingTask[Scored]):
    """A temperature needs whole distributions. Each is reduced as it arrives: they are large."""

    def __init__(self, llm: LLM, rollout: Rollout, keeps_distributions: bool) -> None:
        self._rollout, self._keeps_distributions = rollout, keeps_distributions
        *inputs, last = rollout.prompt + rollout.token_ids
        is_whole = keeps_distributions or rollout.temperature != 1
        report = ReadingSpec(token_ids=(last,), vocabulary="logprobs" if is_whole else None)
        rows = range(len(rollout.prompt) - 1, len(inputs))
        super().__init__(llm.frontend.reading(inputs, rows, report), self._to_scored)

    def feed(self, update: Update) -> Delta | None:
        targets = self._rollout.token_ids[len(self.prompt_readings) :]
        readings = list(map(self._reduced, update.prompt_readings, targets))
        return super().feed(replace(update, prompt_readings=readings))

    def _reduced(self, reading: Reading, target: int) -> Reading:
        if reading.vocabulary is None:
            return reading
        row = torch.from_numpy(reading.vocabulary) / self._rollout.temperature
        logprob = float(row[target] - row.logsumexp(0))
        kept = reading.vocabulary if self._keeps_distributions else None
        return Reading(logprob, {}, [logprob], kept)

    def _to_scored(self, readings: list[Reading]) -> Scored:
        logprobs = [*(reading.logprob for reading in readings[:-1]), readings[-1].picked[0]]
        if not all(map(math.isfinite, logprobs)):
            raise DivergedError("the model has diverged: a log-prob is not a finite number")
        rows = [reading.vocabulary for reading in readings if reading.vocabulary is not None]
        distributions = torch.from_numpy(np.stack(rows)) if rows else None
        return Scored(self._rollout, np.array(logprobs), distributions)


def error_of(gaps: Floats) -> float:
    """The mean factor by which two probabilities differ."""
    return float(np.exp(np.minimum(np.abs(gaps), 600)).mean()) if len(gaps) else math.inf
