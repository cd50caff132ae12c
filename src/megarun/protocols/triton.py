"""NeMo's Triton deployable: named arrays in, named arrays out, with options for each row."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from megarun.errors import OptionError, PromptError, refuse_unknown
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols.replies import LEAST_LOGPROB, Speller, by_label, finite_values
from megarun.protocols.translation import (
    Translation,
    encode,
    encode_chat,
    end_string_options,
    named_as,
)
from megarun.results import Result

Arrays = Mapping[str, NDArray[Any]]

# The order gives positional arguments their names. Those after `echo` are sent by NeMo's client,
# though its deployable does not declare them.
INPUTS = {
    "prompts": "BYTES",
    "max_length": "INT64",
    "max_batch_size": "INT64",
    "top_k": "INT64",
    "top_p": "FP32",
    "temperature": "FP32",
    "random_seed": "INT64",
    "compute_logprob": "BOOL",
    "apply_chat_template": "BOOL",
    "n_top_logprobs": "INT64",
    "echo": "BOOL",
    "use_greedy": "BOOL",
    "add_BOS": "BOOL",
    "all_probs": "BOOL",
    "repetition_penalty": "FP32",
    "min_length": "INT64",
    "end_strings": "BYTES",
}
OUTPUTS = {"sentences": "BYTES", "log_probs": "FP32", "top_logprobs": "BYTES"}
# The answer to `all_probs`. Declaring it would change what NeMo's clients ask for.
WHOLE_VOCABULARY_OUTPUT = "full_log_probs"

_NUMPY_KINDS = {"BYTES": "OSU", "INT64": "iu", "FP32": "fiu", "BOOL": "b"}
_FIELD_NAMES = {
    "max_tokens": "max_length",
    "min_tokens": "min_length",
    "add_bos": "add_BOS",
    "seed": "random_seed",
    "stop": "end_strings",
    "logprobs": "n_top_logprobs",
}


def translate(llm: LLM, inputs: Arrays) -> Translation[Arrays]:
    """Inputs are [rows, 1] or [rows]. Text in the outputs is UTF-8 bytes."""
    refuse_unknown("input", inputs, INPUTS)
    columns = {name: _column(name, array) for name, array in inputs.items()}
    end_strings = columns.pop("end_strings", [])  # one list for all the rows
    num_rows = len(columns.get("prompts", ()))
    if not num_rows:
        raise PromptError("the input prompts is required, with at least one row")
    for name, column in columns.items():
        if len(column) != num_rows:
            raise OptionError(f"{name} has {len(column)} rows, but prompts has {num_rows}")
    rows = [{name: column[i] for name, column in columns.items()} for i in range(num_rows)]
    with named_as(_FIELD_NAMES):
        prompts = [_encode(llm, row) for row in rows]
        options = [_options(row, end_strings) for row in rows]
    return Translation(prompts, options, partial(_reply, llm, rows), _FIELD_NAMES)


def _column(name: str, array: NDArray[Any]) -> list[Any]:
    datatype = INPUTS[name]
    if array.dtype.kind not in _NUMPY_KINDS[datatype]:
        raise OptionError(f"the input {name} must be {datatype}")
    if array.shape[1:] not in ((), (1,)) and name != "end_strings":
        raise OptionError(f"the input {name} must have shape [rows, 1], not {list(array.shape)}")
    if datatype == "FP32":
        # The shortest decimal, so that 0.9 in 32 bits means what it does in JSON.
        return [float(str(value)) for value in array.flat]
    values: list[Any] = array.reshape(-1).tolist()
    try:
        return [value.decode() if isinstance(value, bytes) else value for value in values]
    except UnicodeDecodeError:
        raise PromptError(f"the input {name} must be UTF-8 text") from None


def _encode(llm: LLM, row: dict[str, Any]) -> list[int]:
    add_bos = row.get("add_BOS", False)
    if not row.get("apply_chat_template"):
        return encode(llm, row["prompts"], add_bos)
    try:
        messages = from_json(row["prompts"])
    except (ValueError, TypeError):
        raise PromptError(
            "with apply_chat_template, each prompt is a message list in JSON"
        ) from None
    return encode(llm, encode_chat(llm, messages), add_bos)


def _options(row: dict[str, Any], end_strings: list[str]) -> Options:
    asks_to_sample = row.get("top_p", 0) > 0 or row.get("use_greedy") is False
    num_top = row.get("n_top_logprobs", 0)
    is_reported = row.get("compute_logprob") or row.get("all_probs") or num_top
    return Options(
        max_tokens=row.get("max_length"),
        min_tokens=row.get("min_length"),
        temperature=0 if row.get("use_greedy") else row.get("temperature"),
        top_k=row.get("top_k", 0 if asks_to_sample else 1),
        top_p=row.get("top_p"),
        repetition_penalty=row.get("repetition_penalty"),
        seed=row.get("random_seed"),
        logprobs=num_top if is_reported else None,
        prompt_logprobs=num_top if is_reported and row.get("echo") else None,
        full_logprobs=row.get("all_probs"),
        **end_string_options(end_strings),
    )


def _reply(llm: LLM, rows: list[dict[str, Any]], results: list[Result]) -> Arrays:
    tokenizer = llm.tokenizer
    sentences, logprobs, alternatives, whole = [], [], [], []
    for row, result in zip(rows, results, strict=True):
        (choice,), prompt, score = result.choices, result.prompt_token_ids, result.prompt_score
        has_ended = choice.finish_reason == "stop" and choice.token_ids[-1] in tokenizer.end_ids
        kept = slice(len(choice.token_ids) - has_ended)
        before, shown = ([], prompt) if row.get("echo") else (prompt, [])
        sentences.append("".join(Speller(tokenizer, before).spell(shown + choice.token_ids[kept])))
        values = finite_values(result.prompt_logprobs) + finite_values(choice.logprobs)[kept]
        logprobs.append(np.array(values if row.get("compute_logprob") else [], np.float32))
        tops = ((score and score.top_logprobs) or []) + (choice.top_logprobs or [])[kept]
        alternatives.append(json.dumps([by_label(tokenizer, top) for top in tops if top]))
        parts = [score.full_logprobs if score else None, choice.full_logprobs]
        filled = [part for part in parts if part is not None and len(part)]
        full = np.concatenate([np.empty((0, llm.vocab_size), np.float32), *filled])
        whole.append(np.maximum(full[: len(values)], LEAST_LOGPROB))

    outputs = {"sentences": _text_column(sentences)}
    if any(row.get("compute_logprob") for row in rows):
        outputs["log_probs"] = _stack_padded(logprobs)
    if any(row.get("n_top_logprobs") for row in rows):
        outputs["top_logprobs"] = _text_column(alternatives)
    if any(row.get("all_probs") for row in rows):
        outputs[WHOLE_VOCABULARY_OUTPUT] = _stack_padded(whole)
    return outputs


def _text_column(texts: list[str]) -> NDArray[Any]:
    return np.array([[text.encode()] for text in texts], object)


def _stack_padded(rows: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Zeros fill each row to the longest, and to at least one entry."""
    stacked = np.zeros((len(rows), max(1, *map(len, rows)), *rows[0].shape[1:]), np.float32)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return stacked
