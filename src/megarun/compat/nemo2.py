"""NeMo's deployable model: what a Triton server wraps."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, fields
from enum import Enum
from functools import partial
from itertools import islice
from threading import Thread
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from megarun.checkpoint.loader import PathLike
from megarun.compat.shared import (
    Hardware,
    broadcast_signal,
    is_rank_0,
    load_on,
    preview,
    seed_stream,
)
from megarun.distributed.layout import Layout
from megarun.engine.frontend.prompts import for_each_prompt
from megarun.errors import OptionError, PromptError, summarize
from megarun.llm import LLM
from megarun.loader import follow
from megarun.options import Options
from megarun.protocols import triton
from megarun.protocols.replies import Speller, by_label, finite_values
from megarun.protocols.translation import encode, fit_default, named_as
from megarun.results import Alternatives, Result
from megarun.text.chat import render_chat

logger = logging.getLogger(__name__)

_FIELD_NAMES = {
    "max_tokens": "num_tokens_to_generate",
    "add_bos": "add_BOS",
    "logprobs": "top_n_logprobs",
}

MAX_SEQUENCE_LENGTH = 4096

_DTYPES = {"BYTES": np.bytes_, "INT64": np.int64, "FP32": np.float32, "BOOL": np.bool_}
_NUM_DECLARED_INPUTS = list(triton.INPUTS).index("echo") + 1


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


@dataclass(frozen=True)
class Tensor:
    """With the fields of PyTriton's."""

    shape: tuple[int, ...]
    dtype: type
    name: str
    optional: bool = False


def dict_to_str(messages: Any) -> str:
    return json.dumps(messages)


def load_for_serving(hardware: Hardware, path: PathLike, max_length: int, **settings: Any) -> LLM:
    """`max_length` may pass the length of training, as in NeMo, but not a table of positions."""
    model = preview(path).config
    if model.learned_positions:
        max_length = min(max_length, model.context_length)
    return load_on(hardware, path, max_length=max_length, **settings)


class MegatronLLMDeployableNemo2:
    def __init__(
        self,
        nemo_checkpoint_filepath: PathLike | None = None,
        num_devices: int = 1,
        num_nodes: int = 1,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        context_parallel_size: int = 1,
        expert_model_parallel_size: int = 1,
        expert_tensor_parallel_size: int = 1,
        params_dtype: torch.dtype = torch.bfloat16,
        inference_batch_times_seqlen_threshold: int = 1000,
        inference_max_seq_length: int = MAX_SEQUENCE_LENGTH,
        max_batch_size: int = 32,
        random_seed: int | None = None,
        enable_flash_decode: bool = True,
        legacy_ckpt: bool = False,
    ) -> None:
        if nemo_checkpoint_filepath is None:
            raise OptionError("nemo_checkpoint_filepath is required")
        layout = Layout(
            tp=tensor_model_parallel_size,
            pp=pipeline_model_parallel_size,
            ep=expert_model_parallel_size,
            cp=context_parallel_size,
        )
        self.nemo_checkpoint_filepath = nemo_checkpoint_filepath
        self.random_seed = random_seed
        self.llm = load_for_serving(
            Hardware(layout=layout, num_devices=num_devices * num_nodes, dtype=params_dtype),
            nemo_checkpoint_filepath,
            inference_max_seq_length,
            max_batch_size=max_batch_size,
        )
        self._seeds = seed_stream(random_seed)

    @property
    def get_triton_input(self) -> tuple[Tensor, ...]:
        declared = islice(triton.INPUTS.items(), _NUM_DECLARED_INPUTS)
        return tuple(
            Tensor((-1,), _DTYPES[kind], name, optional=name != "prompts")
            for name, kind in declared
        )

    @property
    def get_triton_output(self) -> tuple[Tensor, ...]:
        return tuple(Tensor((-1,), _DTYPES[kind], name) for name, kind in triton.OUTPUTS.items())

    def generate(
        self, prompts: Sequence[str], inference_params: SamplingParams | None = None
    ) -> list[InferenceRequest]:
        params, fits_context = inference_params or SamplingParams(), inference_params is None
        return run_requests(self.llm, prompts, params, self._seeds, fits_context=fits_context)

    def generate_other_ranks(self) -> None:
        """Works for rank 0 until it broadcasts a non-zero int64, or exits."""
        if is_rank_0():
            return
        following = Future[bool]()

        def work() -> None:
            try:
                following.set_result(follow(self.llm))
            except Exception as error:
                following.set_exception(error)

        Thread(target=work, name="megarun-follow", daemon=True).start()
        with suppress(RuntimeError):  # rank 0 has gone; `follow` knows whether it meant to
            while not broadcast_signal():
                pass
            return
        following.result()

    def triton_infer_fn(
        self, requests: Iterable[Mapping[str, NDArray[Any]]]
    ) -> list[dict[str, NDArray[Any]]]:
        """The requests run together, but each row has its own options."""
        translations = [triton.translate(self.llm, dict(each.items())) for each in requests]
        prompts = [prompt for each in translations for prompt in each.prompts]
        options = [
            row if row.seed is not None else row.replace(seed=next(self._seeds))
            for each in translations
            for row in each.options
        ]
        with named_as(translations[0].field_names if translations else {}):
            results = iter(self.llm.generate(prompts, options))
        replies = (each.reply(list(islice(results, len(each.prompts)))) for each in translations)
        return [{name: _as_declared(array) for name, array in each.items()} for each in replies]

    def apply_chat_template(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True
    ) -> str:
        tokenizer = self.llm.tokenizer
        return render_chat(tokenizer, messages, add_generation_prompt=add_generation_prompt)

    def remove_eos_token(self, text: Iterable[str]) -> list[str]:
        """Cuts each text at its last end token."""
        tokenizer = self.llm.tokenizer
        if tokenizer.eos_id is None:
            return list(text)
        return [each.rsplit(tokenizer.decode([tokenizer.eos_id]), 1)[0] for each in text]

    def str_to_dict(self, json_str: str) -> Any:
        return json.loads(json_str)


class MegatronLLMDeploy:
    @staticmethod
    def get_deployable(
        nemo_checkpoint_filepath: PathLike,
        num_devices: int = 1,
        num_nodes: int = 1,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        context_parallel_size: int = 1,
        max_batch_size: int = 32,
        random_seed: int | None = None,
        enable_flash_decode: bool = False,
        legacy_ckpt: bool = False,
        *,
        expert_model_parallel_size: int = 1,
    ) -> MegatronLLMDeployableNemo2:
        return MegatronLLMDeployableNemo2(
            nemo_checkpoint_filepath,
            num_devices,
            num_nodes,
            tensor_model_parallel_size,
            pipeline_model_parallel_size,
            context_parallel_size,
            expert_model_parallel_size,
            max_batch_size=max_batch_size,
            random_seed=random_seed,
        )


def _as_declared(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.bytes_) if array.dtype == object else array
