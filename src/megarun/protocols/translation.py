"""What a request of any protocol becomes, and the steps that protocols share."""

import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from megarun.errors import OptionError, PromptError
from megarun.frontend.prompts import Prompt, as_prompts, check_prompt, to_token_ids
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols.limits import MAX_CHARACTERS_PER_TOKEN, MAX_PROMPTS, check_limit
from megarun.results import Result
from megarun.scheduling.draws import derive_seed
from megarun.text.chat import render_chat

T = TypeVar("T", covariant=True)
U = TypeVar("U")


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
        pattern = r"\b\w+_\w+|\b\w+(?= must|=| is \d)"  # a plain word only where it is a name
        message = re.sub(pattern, lambda word: field_names.get(word[0], word[0]), str(error))
        raise type(error)(message) from None


def check_raw_length(llm: LLM, prompt: Prompt) -> None:
    """Refuses a prompt that is far too long, without the cost of reading it."""
    if isinstance(prompt, str | list) and len(prompt) > MAX_CHARACTERS_PER_TOKEN * llm.max_length:
        unit = "characters" if isinstance(prompt, str) else "tokens"
        raise PromptError(
            f"the prompt has {len(prompt)} {unit}, but the context holds {llm.max_length} tokens"
        )


def split_prompts(llm: LLM, value: str | list[Any]) -> list[Prompt]:
    """One prompt or a list of them, as a list."""
    prompts = as_prompts(value)
    if not prompts:
        raise PromptError("the list of prompts is empty")
    check_limit("the number of prompts", len(prompts), MAX_PROMPTS)
    for prompt in prompts:
        check_raw_length(llm, prompt)
    return prompts


def encode(llm: LLM, prompt: Prompt, add_bos: bool | None) -> list[int]:
    check_raw_length(llm, prompt)
    token_ids = to_token_ids(llm.tokenizer, prompt, add_bos)
    check_prompt(token_ids, llm.frontend.limits)
    return token_ids


def encode_chat(llm: LLM, messages: Any, variables: Mapping[str, Any] = {}) -> list[int]:
    return encode(llm, render_chat(llm.tokenizer, messages, **variables), add_bos=False)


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
