"""Megatron Core's inference parameters and results, which NeMo 2 hands to its callers."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import Enum
from functools import partial
from typing import Any

import torch

from megarun.errors import PromptError, summarize
from megarun.frontend.prompts import for_each_prompt
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols.tokens import Speller, by_label, finite_values
from megarun.protocols.translation import encode, fit_default, named_as
from megarun.results import Alternatives, Result

logger = logging.getLogger(__name__)

_FIELD_NAMES = {
    "max_tokens": "num_tokens_to_generate",
    "add_bos": "add_BOS",
    "logprobs": "top_n_logprobs",
}


@dataclass
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    return_log_probs: bool = False
    return_segments: bool = False
    num_tokens_to_generate: int = 30
    top_n_logprobs: int = 0
    return_prompt_top_n_logprobs: bool = False

    def add_attributes(self, attribute_value_pair: Mapping[str, Any]) -> None:
        vars(self).update(attribute_value_pair)


CommonInferenceParams = SamplingParams


class Status(Enum):
    COMPLETED = 4


@dataclass
class InferenceRequest:
    """No field holds the end token. One that was not asked for is None."""

    request_id: str
    prompt: str
    prompt_tokens: list[int]
    sampling_params: SamplingParams
    arrival_time: float
    generated_text: str
    text: str
    generated_tokens: torch.Tensor
    generated_length: int
    prompt_log_probs: list[float] | None
    generated_log_probs: list[float] | None
    prompt_top_n_logprobs: list[dict[str, float]] | None
    generated_top_n_logprobs: list[dict[str, float]] | None
    segments: list[str] | None
    status: Status = Status.COMPLETED


def to_options(params: SamplingParams) -> Options:
    if others := vars(params).keys() - {field.name for field in fields(SamplingParams)}:
        logger.warning("No effect, as in Megatron Core: %s.", summarize(sorted(others)))
    top_k, num_top = params.top_k, params.top_n_logprobs
    reports_prompt = params.return_log_probs or params.return_prompt_top_n_logprobs
    with named_as(_FIELD_NAMES):
        return Options(
            max_tokens=params.num_tokens_to_generate,
            temperature=params.temperature,
            top_k=int(top_k) if isinstance(top_k, float) and top_k % 1 == 0 else top_k,
            top_p=params.top_p,
            keep_special_tokens=True,
            logprobs=num_top if params.return_log_probs or num_top else None,
            prompt_logprobs=num_top if reports_prompt else None,
        )


def run_requests(
    llm: LLM,
    prompts: Sequence[str],
    params: SamplingParams,
    seeds: Iterator[int | None],
    *,
    add_bos: bool = False,
    fits_context: bool = False,
) -> list[InferenceRequest]:
    """`fits_context` is for a length that the caller did not choose."""
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
        raise PromptError("prompts must be a list of strings")
    shared, arrival_time = to_options(params), time.time()
    with named_as(_FIELD_NAMES):
        rows = for_each_prompt(partial(encode, llm, add_bos=add_bos), prompts)
        options = [shared.replace(seed=next(seeds)) for _ in rows]
        if fits_context:
            lengths = (fit_default(llm, row, params.num_tokens_to_generate) for row in rows)
            options = [each.replace(max_tokens=n) for each, n in zip(options, lengths, strict=True)]
        results = llm.generate(rows, options)
    return [
        InferenceRequest(
            str(index), prompt, row, params, arrival_time, **_outputs(llm, prompt, params, result)
        )
        for index, (prompt, row, result) in enumerate(zip(prompts, rows, results, strict=True))
    ]


def _outputs(llm: LLM, prompt: str, params: SamplingParams, result: Result) -> dict[str, Any]:
    def labelled(rows: Sequence[Alternatives | None] | None) -> list[dict[str, float]]:
        return [by_label(llm.tokenizer, row) for row in rows or () if row]

    length = len(result.token_ids) - (result.finish_reason == "stop")
    new_ids, score = result.token_ids[:length], result.prompt_score
    has_logprobs, has_top = params.return_log_probs, params.top_n_logprobs > 0
    has_prompt_top = has_top and params.return_prompt_top_n_logprobs
    return {
        "generated_text": result.text,
        "text": prompt + result.text,
        "generated_tokens": torch.tensor(new_ids, dtype=torch.int64),
        "generated_length": length,
        "prompt_log_probs": finite_values(result.prompt_logprobs) if has_logprobs else None,
        "generated_log_probs": finite_values(result.logprobs)[:length] if has_logprobs else None,
        "prompt_top_n_logprobs": labelled(score.top_logprobs) if score and has_prompt_top else None,
        "generated_top_n_logprobs": labelled(result.top_logprobs)[:length] if has_top else None,
        "segments": Speller(llm.tokenizer).spell(result.prompt_token_ids + new_ids)
        if params.return_segments
        else None,
    }
