"""What a request of any protocol becomes, and the steps that protocols share."""

import re
import reprlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from megarun.engine.frontend.prompts import Prompt, as_prompts, bounded_token_ids, check_prompt
from megarun.engine.frontend.tasks import Task
from megarun.engine.scheduler.messages import Request
from megarun.engine.scheduler.sequence import derive_seed
from megarun.errors import OptionError, PromptError
from megarun.llm import LLM
from megarun.options import Options
from megarun.results import Result
from megarun.text.chat import render_chat

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_VALUES = 2**22 + 2**16
MAX_JSON_STRINGS_AND_CONTAINERS = 2**19
MAX_JSON_BRACKETS = 2**20
MAX_PROMPTS = 1024
MAX_CHOICES = 256
MAX_BEAMS = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 4096
MAX_ALTERNATIVES = 128
MAX_REPLY_ALTERNATIVES = 2**22
MAX_ECHOED_TOKENS = 2**23
MAX_REPLY_VOCABULARY_VALUES = 2**25
MAX_TOKENIZE_CHARACTERS = 2**22

T = TypeVar("T", covariant=True)
U = TypeVar("U")


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise OptionError(f"{what} is {count}, and the limit is {limit}")


def check_options(options: Options) -> None:
    check_limit("n", options.n, MAX_CHOICES)
    check_limit("num_beams", options.num_beams, MAX_BEAMS)
    check_limit("the number of stop strings", len(options.stop), MAX_STOPS)
    longest_stop = max(map(len, options.stop), default=0)
    check_limit("the length of a stop string", longest_stop, MAX_STOP_CHARACTERS)
    check_limit("the size of logit_bias", len(options.logit_bias or ()), MAX_LISTED_TOKENS)
    check_limit("the size of stop_token_ids", len(options.stop_token_ids), MAX_LISTED_TOKENS)
    check_limit("logprobs", options.logprobs or 0, MAX_ALTERNATIVES)
    check_limit("prompt_logprobs", options.prompt_logprobs or 0, MAX_ALTERNATIVES)
    check_limit("the size of bad_words", len(options.bad_words), MAX_LISTED_TOKENS)


def count_sequences(request: Request) -> int:
    return max(request.params.n, request.params.num_beams)


def most_tokens_to_report(options: Options) -> int:
    """For a default length, which must not be the reason for a refusal."""
    per_token = (options.logprobs or 0) * max(options.n, options.num_beams)
    return MAX_REPLY_ALTERNATIVES // max(1, per_token)


def check_reply_size(tasks: Sequence[Task[Any]], vocab_size: int) -> None:
    """The most that the reply could hold, since it is built in memory."""
    check_limit(
        "the number of alternatives (tokens times logprobs)",
        sum(map(_count_alternatives, tasks)),
        MAX_REPLY_ALTERNATIVES,
    )
    # Every row of such a reply is padded to the longest.
    longest = max(map(_count_whole_rows, tasks))
    check_limit(
        "the size of all_probs (rows times the longest row's tokens times vocabulary)",
        len(tasks) * longest * vocab_size,
        MAX_REPLY_VOCABULARY_VALUES,
    )


def _count_alternatives(task: Task[Any]) -> int:
    request = task.request
    in_prompt = len(request.prompt_rows) * request.prompt_report.num_top
    # A default length is not the client's choice, and is too short to matter.
    num_tokens = 0 if task.options.max_tokens is None else request.max_tokens
    in_answer = num_tokens * request.report.num_top if request.report else 0
    return (in_prompt + in_answer) * count_sequences(request)


def _count_whole_rows(task: Task[Any]) -> int:
    request = task.request
    return len(request.prompt_rows) + request.max_tokens if task.options.full_logprobs else 0


@dataclass(frozen=True)
class Translation(Generic[T]):
    """Rows to generate, and the way from their results to the protocol's reply."""

    prompts: list[list[int]]
    options: list[Options]
    reply: Callable[[list[Result]], T]
    field_names: Mapping[str, str] = field(default_factory=dict)  # by the name of their option

    def then(self, convert: Callable[[T], U]) -> "Translation[U]":
        return Translation(
            self.prompts,
            self.options,
            lambda results: convert(self.reply(results)),
            self.field_names,
        )

    def run(self, llm: LLM) -> T:
        """The reply, for a caller that has no server."""
        with named_as(self.field_names):
            return self.reply(llm.generate(self.prompts, self.options))


@contextmanager
def named_as(field_names: Mapping[str, str]) -> Generator[None]:
    """Make errors call each option by the name that the client knows."""
    try:
        yield
    except (OptionError, PromptError) as error:
        # A plain word only where it is a name, and nothing that is quoted as the client sent it.
        pattern = r"`[\w.]+`|\b\w+_\w+|\b\w+(?= must|=| is \d)|^(?:regex|grammar)\b"
        error.args = (re.sub(pattern, lambda word: field_names.get(word[0], word[0]), str(error)),)
        raise


def split_prompts(value: str | list[Any]) -> list[Prompt]:
    """One prompt or a list of them, as a list."""
    prompts = as_prompts(value)
    if not prompts:
        raise PromptError("the list of prompts is empty")
    check_limit("the number of prompts", len(prompts), MAX_PROMPTS)
    return prompts


def encode(llm: LLM, prompt: Prompt, add_bos: bool | None) -> list[int]:
    token_ids = bounded_token_ids(llm.tokenizer, prompt, add_bos, llm.max_length)
    check_prompt(token_ids, llm.frontend.limits)
    return token_ids


def encode_chat(llm: LLM, messages: Any, variables: Mapping[str, Any] = {}) -> list[int]:
    return encode(llm, render_chat(llm.tokenizer, messages, **variables), add_bos=False)


def joined_text(content: Any, what: str) -> str:
    """Of text, or of a list of parts that each hold some."""
    parts = content if isinstance(content, list) else [{"text": content}]
    for part in parts:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise PromptError(f"{what} can hold only text, not {reprlib.repr(part)}")
    return "".join(part["text"] for part in parts)


def function_tool(fields: Mapping[str, Any]) -> dict[str, Any]:
    """In the form of OpenAI's chat, which templates expect."""
    names = ("name", "description", "parameters", "strict")
    function = {name: fields[name] for name in names if fields.get(name) is not None}
    return {"type": "function", "function": function}


def assistant_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def fit_default(llm: LLM, prompt: Sequence[int], default_max_tokens: int) -> int:
    """A length that the client did not choose shrinks to what the context leaves."""
    return max(1, min(default_max_tokens, llm.max_length - len(prompt)))


def seed_of_row(seed: int | None, row: int) -> int | None:
    """Where one seed covers many rows. A row alone samples as it does in any other protocol."""
    return derive_seed(seed, row) if row and seed is not None else seed


def end_string_options(end_strings: Iterable[str]) -> dict[str, Any]:
    """NeMo's stops, which match only at a token's end and stay in the text."""
    # That literal stands for the end token, which always stops.
    stops = tuple(text for text in end_strings if text != "<|endoftext|>")
    if not stops:
        return {}
    return {
        "stop": stops,
        "stop_at_token_end": True,
        "keep_stop": True,
        "keep_special_tokens": True,  # an end string is often a special token
    }
