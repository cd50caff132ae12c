"""NeMo 1's generation: the body of `PUT /generate`, and its rectangular reply."""

from functools import partial
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from megarun.errors import OptionError, PromptError
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols.replies import LEAST_LOGPROB, Speller, finite_values, token_bytes
from megarun.protocols.translation import (
    Translation,
    encode,
    encode_chat,
    end_string_options,
    fit_default,
    named_as,
    seed_of_row,
)
from megarun.protocols.wire import Wire
from megarun.results import Result
from megarun.text.tokenizer import Tokenizer

MAX_SENTENCES = 128
_FIELD_NAMES = {
    "max_tokens": "tokens_to_generate",
    "min_tokens": "min_tokens_to_generate",
    "add_bos": "add_BOS",
    "seed": "random_seed",
    "stop": "end_strings",
}


class NemoRequest(Wire):
    """What NeMo's own functions take."""

    sentences: list[Any] = Field(
        min_length=1,
        description="Texts, lists of ids, a conversation, a list of conversations, or turns "
        "that each hold a list of roles and a list of contents.",
    )
    tokens_to_generate: int = Field(64, ge=0)
    min_tokens_to_generate: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_k: float = Field(0, ge=0)
    top_p: float = Field(0.9, ge=0, le=1)
    greedy: bool = False
    add_BOS: bool = False
    all_probs: bool = False
    repetition_penalty: float = Field(1.2, gt=0)
    end_strings: list[str] = Field(["<|endoftext|>"], fail_fast=True)
    compute_logprob: bool = True
    random_seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None


class NemoBody(NemoRequest):
    """What its server takes, which is narrower."""

    ignores_strangers = True

    tokens_to_generate: int = Field(64, ge=1)
    temperature: float = Field(1.0, gt=0, le=100)
    repetition_penalty: float = Field(1.2, ge=1)
    neighbors: int = Field(0, ge=0, description="For RETRO models only, so it has no effect.")
    task_ids: None = Field(None, description="Prompt-tuning tasks are not supported.")


def translate(llm: LLM, request: NemoRequest) -> Translation[dict[str, Any]]:
    rows = _split_rows(request.sentences)
    if isinstance(request, NemoBody) and len(rows) > MAX_SENTENCES:
        raise PromptError(f"sentences has {len(rows)} rows, and the limit is {MAX_SENTENCES}")
    with named_as(_FIELD_NAMES):
        prompts = [
            encode_chat(llm, row) if _is_conversation(row) else encode(llm, row, request.add_BOS)
            for row in rows
        ]
        options = [_options(llm, request, prompt, row) for row, prompt in enumerate(prompts)]
    return Translation(prompts, options, partial(reply, llm, request), _FIELD_NAMES)


def reply(llm: LLM, request: NemoRequest, results: list[Result]) -> dict[str, Any]:
    """Rows are padded with the end token, as if it were certain. `full_logprob` is an array."""
    tokenizer = llm.tokenizer
    pad_id = tokenizer.eos_id or 0
    rows = [result.prompt_token_ids + result.token_ids for result in results]
    width = max(map(len, rows))
    texts = [Speller(tokenizer, special=False).spell(row) for row in rows]
    token_ids = [_pad(row, width, pad_id) for row in rows]
    logprobs = [finite_values(r.prompt_logprobs) + finite_values(r.logprobs) for r in results]
    fields: dict[str, Any] = {
        "sentences": ["".join(row) for row in texts],
        "tokens": [[_token(tokenizer, token_id) for token_id in row] for row in token_ids],
        "logprob": [_pad(row, width - 1, 0.0) for row in logprobs],
        "token_ids": token_ids,
        "offsets": [[0, *accumulate(map(len, _pad(row, width, "")[:-1]))] for row in texts],
    }
    if not request.compute_logprob:
        fields["logprob"] = None
    if request.all_probs:
        fields["full_logprob"] = _full_logprob(llm, results, width, pad_id)
    return fields


def _options(llm: LLM, request: NemoRequest, prompt: list[int], row: int) -> Options:
    if request.top_k % 1:
        raise OptionError(f"top_k must be a whole number, not {request.top_k}")
    max_tokens = request.tokens_to_generate
    if "tokens_to_generate" not in request.model_fields_set:
        max_tokens = fit_default(llm, prompt, max_tokens)
    num_top = 0 if request.compute_logprob or request.all_probs else None
    return Options(
        max_tokens=max_tokens,
        min_tokens=request.min_tokens_to_generate,
        temperature=0 if request.greedy else request.temperature,
        top_k=int(request.top_k),
        top_p=request.top_p,
        repetition_penalty=1 if request.greedy else request.repetition_penalty,
        divide_only_penalty=True,
        seed=seed_of_row(request.random_seed, row),
        logprobs=num_top,
        prompt_logprobs=num_top,
        full_logprobs=request.all_probs,
        **end_string_options(request.end_strings),
    )


def _split_rows(sentences: list[Any]) -> list[Any]:
    if not _is_conversation(sentences):
        return sentences
    if not isinstance(sentences[0].get("role"), list):
        return [sentences]
    # NeMo 2's form: each field of a turn holds one value for each row.
    num_rows = len(sentences[0]["role"])
    columns = (column for turn in sentences for column in turn.values())
    if not num_rows or not all(isinstance(c, list) and len(c) == num_rows for c in columns):
        raise PromptError("sentences: every role and content must list one value for each row")
    return [
        [{key: column[row] for key, column in turn.items()} for turn in sentences]
        for row in range(num_rows)
    ]


def _is_conversation(row: Any) -> bool:
    return isinstance(row, list) and bool(row) and all(isinstance(turn, dict) for turn in row)


def _token(tokenizer: Tokenizer, token_id: int) -> str:
    # NeMo decodes the pieces of a byte-level vocabulary only where it has GPT-2's two files.
    if tokenizer.kind in ("GPT-2 BPE", "none"):
        return token_bytes(tokenizer, token_id).decode(errors="replace")
    return tokenizer.piece(token_id)


def _full_logprob(llm: LLM, results: list[Result], width: int, pad_id: int) -> NDArray[np.float32]:
    full = np.full((len(results), width - 1, llm.vocab_size), LEAST_LOGPROB, np.float32)
    full[:, :, pad_id] = 0
    for row, result in zip(full, results, strict=True):
        assert result.prompt_score
        parts = (result.prompt_score.full_logprobs, result.choices[0].full_logprobs)
        if filled := [part for part in parts if part is not None and len(part)]:
            np.concatenate(filled, out=row[: sum(map(len, filled))])
    return np.maximum(full, LEAST_LOGPROB, out=full)


def _pad(row: list[Any], width: int, filler: Any) -> list[Any]:
    return row + [filler] * (width - len(row))
