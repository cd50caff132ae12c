"""Megatron-LM's generation: the body of `PUT /api`, and its ragged reply."""

from functools import partial
from typing import Annotated, Any

from pydantic import Field

from megarun.errors import OptionError, PromptError
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols.replies import Speller, finite_values
from megarun.protocols.translation import (
    Translation,
    encode,
    fit_default,
    named_as,
    seed_of_row,
)
from megarun.protocols.wire import Wire
from megarun.results import Choice, Result
from megarun.text.tokenizer import Tokenizer

_FIELD_NAMES = {
    "max_tokens": "tokens_to_generate",
    "add_bos": "add_BOS",
    "seed": "random_seed",
    "num_beams": "beam_width",
    "n": "beam_width",
    "stop_token_ids": "stop_token",
    "no_newline_after_colon": "prevent_newline_after_colon",
}


class MegatronRequest(Wire):
    """What Megatron-LM's own functions take."""

    prompts: list[str] = Field(min_length=1)
    tokens_to_generate: int = Field(64, ge=0)
    logprobs: bool = False
    temperature: float = Field(1.0, ge=0)
    top_k: int = Field(0, ge=0)
    top_p: float = Field(0.0, ge=0, le=1)
    top_p_decay: float = Field(0.0, ge=0, le=1)
    top_p_bound: float = Field(0.0, ge=0, le=1)
    add_BOS: bool = Field(False, description="Prepends the end-of-document token.")
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    prevent_newline_after_colon: bool = False
    random_seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    beam_width: Annotated[int, Field(ge=1)] | None = None
    stop_token: int | None = Field(None, description="For beams. Default: the end tokens.")
    length_penalty: float = 1.0


class MegatronBody(MegatronRequest):
    """What its server takes, which is narrower."""

    ignores_strangers = True

    prompts: list[str] = Field(min_length=1, max_length=128)
    temperature: float = Field(1.0, gt=0, le=100)
    top_k: int = Field(0, ge=0, le=1000)
    no_log: bool = Field(False, description="No effect: requests are never logged.")
    sentences: None = Field(None, description="Replaced by prompts.")
    max_len: None = Field(None, description="Replaced by tokens_to_generate.")

    def model_post_init(self, context: Any) -> None:
        if self.tokens_to_generate == 0 and not self.logprobs:
            raise OptionError("tokens_to_generate=0 scores the prompts, and needs logprobs")
        if self.top_k and self.top_p:
            raise OptionError("top_k and top_p cannot both be set")
        if self.top_p_decay and not self.top_p:
            raise OptionError("top_p_decay needs top_p")
        if self.top_p_bound > self.top_p:
            raise OptionError("top_p_bound needs a top_p that is at least as large")


def translate(llm: LLM, request: MegatronRequest) -> Translation[dict[str, Any]]:
    if request.beam_width and len(request.prompts) > 1:
        raise PromptError("beam_width takes exactly one prompt")
    with named_as(_FIELD_NAMES):
        prompts = [_encode(llm, text, request.add_BOS) for text in request.prompts]
        options = [_options(llm, request, prompt, row) for row, prompt in enumerate(prompts)]
    if request.beam_width:
        reply = partial(beam_reply, llm.tokenizer, request, options[0].max_tokens or 0)
    else:
        reply = partial(sampling_reply, llm.tokenizer, request)
    return Translation(prompts, options, reply, _FIELD_NAMES)


def sampling_reply(
    tokenizer: Tokenizer, request: MegatronRequest, results: list[Result]
) -> dict[str, Any]:
    rows = [result.prompt_token_ids + result.token_ids for result in results]
    logprobs = [_logprobs(result, result.choices[0]) for result in results]
    return _spell(tokenizer, rows) | {"logprobs": logprobs if request.logprobs else None}


def beam_reply(
    tokenizer: Tokenizer, request: MegatronRequest, max_tokens: int, results: list[Result]
) -> dict[str, Any]:
    """Best first. End-of-document tokens replace the stop token and fill each row."""
    (result,) = results
    padding = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    rows, scores = [], []
    for choice in result.choices:
        kept = choice.token_ids[: -1 if choice.finish_reason == "stop" else None]
        rows.append(result.prompt_token_ids + kept + padding * (max_tokens - len(kept)))
        # A search of width 1 runs as greedy decoding, which has no score of its own.
        total, length = sum(finite_values(choice.logprobs)), max(1, len(choice.token_ids))
        is_greedy = choice.score is None
        scores.append(total / length**request.length_penalty if is_greedy else choice.score)
    fields = _spell(tokenizer, rows) | {"scores": scores}
    if request.logprobs:
        fields["logprobs"] = [_logprobs(result, choice) for choice in result.choices]
    return fields


def _encode(llm: LLM, text: str, add_bos: bool) -> list[int]:
    if not text and not add_bos:
        raise PromptError("an empty prompt needs add_BOS")
    if not add_bos:
        return encode(llm, text, add_bos=None)
    if llm.tokenizer.eos_id is None:
        raise OptionError("add_BOS is set, but the tokenizer has no end-of-document token")
    if text:
        encode(llm, text, add_bos=False)  # refuses a huge text before it is tokenised whole
    token_ids = llm.tokenizer.encode(text, add_special_tokens=True)
    return encode(llm, [llm.tokenizer.eos_id, *token_ids], add_bos=None)


def _options(llm: LLM, request: MegatronRequest, prompt: list[int], row: int) -> Options:
    max_tokens = request.tokens_to_generate
    if "tokens_to_generate" not in request.model_fields_set:
        max_tokens = fit_default(llm, prompt, max_tokens)
    stops = ["\n"] * request.stop_on_eol + ["\n\n"] * request.stop_on_double_eol
    options = Options(
        max_tokens=max_tokens,
        no_newline_after_colon=request.prevent_newline_after_colon,
        logprobs=0 if request.logprobs or request.beam_width == 1 else None,
        prompt_logprobs=0 if request.logprobs else None,
    )
    if not request.beam_width:
        return options.replace(
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=request.top_p,
            top_p_decay=request.top_p_decay or None,
            top_p_floor=request.top_p_bound,
            seed=seed_of_row(request.random_seed, row),
            stop=stops,
        )
    if stops:
        raise OptionError("stop_on_eol and stop_on_double_eol do not work with beam_width")
    return options.replace(
        temperature=0,
        num_beams=request.beam_width,
        n=request.beam_width,
        length_penalty=request.length_penalty,
        stop_token_ids=None if request.stop_token is None else [request.stop_token],
        ignore_eos=request.stop_token is not None,
    )


def _logprobs(result: Result, choice: Choice) -> list[float]:
    return finite_values(result.prompt_logprobs) + finite_values(choice.logprobs)


def _spell(tokenizer: Tokenizer, rows: list[list[int]]) -> dict[str, Any]:
    prints_special = tokenizer.kind != "SentencePiece"
    segments = [Speller(tokenizer, special=prints_special).spell(row) for row in rows]
    return {"text": ["".join(row) for row in segments], "segments": segments, "tokens": rows}
