"""From prompts, as callers give them, to token ids that fit the model."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

from megarun.engine.scheduler.messages import Limits
from megarun.errors import ContextLengthError, OptionError, PromptError
from megarun.text.tokenizer import Tokenizer, check_text

T = TypeVar("T")
Prompt = str | Sequence[int]

# A tokenizer takes hundreds of bytes a character, so a longer text is first counted in parts.
_PART_LENGTH = 2**15
_TOKENS_AT_A_CUT = 32  # more than cutting a text in two could add or change


def as_prompts(prompts: Any) -> list[Prompt]:
    """A bare prompt counts as a list of one. Arrays and tensors count as lists."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]  # type: ignore[list-item]
    items: list[Any] = list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def for_each_prompt(
    make: Callable[..., T], prompts: Sequence[Any], *others: Sequence[Any]
) -> list[T]:
    """Everything is checked before anything runs, and an error says which prompt it is about."""
    made = []
    for index, arguments in enumerate(zip(prompts, *others, strict=True)):
        try:
            made.append(make(*arguments))
        except PromptError as error:
            if len(prompts) == 1:
                raise
            error.args = (f"at index {index} of {len(prompts)} prompts: {error}",)
            raise
    return made


def to_token_ids(tokenizer: Tokenizer, prompt: Any, add_bos: bool | None) -> list[int]:
    bos = tokenizer.bos_id
    if isinstance(prompt, str):
        token_ids = tokenizer.encode(prompt, add_special_tokens=add_bos is None)
        is_doubled = add_bos is None and token_ids[:2] == [bos, bos]
        if is_doubled and tokenizer.encode(prompt)[:1] == [bos]:
            del token_ids[0]  # the text had its own, as a rendered chat does
    else:
        token_ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        is_list = isinstance(token_ids, list | tuple | range)
        if not is_list or not all(type(i) is int or _is_integer(i) for i in token_ids):
            raise PromptError(f"a prompt is text or a list of ids, not {reprlib.repr(prompt)}")
        token_ids = list(map(int, token_ids))
    if not add_bos:
        return token_ids
    if bos is None:
        raise OptionError("add_bos is set, but the tokenizer has no BOS token")
    return token_ids if token_ids[:1] == [bos] else [bos, *token_ids]


def bounded_token_ids(
    tokenizer: Tokenizer, prompt: Any, add_bos: bool | None, max_length: int
) -> list[int]:
    """A text that is far longer than the context is refused before it is tokenised whole."""
    refuse_huge_text(tokenizer, prompt, max_length)
    return to_token_ids(tokenizer, prompt, add_bos)


def refuse_huge_text(tokenizer: Tokenizer, text: Any, max_length: int) -> None:
    if not isinstance(text, str) or len(text) <= _PART_LENGTH:
        return
    check_text(text)
    count = 0
    for start in range(0, len(text), _PART_LENGTH):
        count += max(
            0, len(tokenizer.encode(text[start : start + _PART_LENGTH])) - _TOKENS_AT_A_CUT
        )
        if count > max_length:
            raise ContextLengthError(
                f"the prompt has {len(text)} characters and at least {count} tokens, but the "
                f"context holds {max_length} tokens",
                count,
                max_length,
            )


def end_of_text(tokenizer: Tokenizer, text: str, num_tokens: int) -> str:
    """Enough of it that its last `num_tokens` tokens are those of the whole."""
    check_text(text)
    start, count = len(text), 0
    while start > 0 and count < num_tokens + _TOKENS_AT_A_CUT:
        start, end = max(0, start - _PART_LENGTH), start
        count += max(0, len(tokenizer.encode(text[start:end])) - _TOKENS_AT_A_CUT)
    return text[start:]


def check_token_ids(what: str, token_ids: Iterable[int], limits: Limits) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < limits.vocab_size:
            raise PromptError(
                f"token id {token_id} in {what} is out of range: "
                f"the vocabulary runs from 0 to {limits.vocab_size - 1}"
            )


def check_prompt(token_ids: list[int], limits: Limits) -> None:
    if not token_ids:
        raise PromptError("the prompt is empty; give some text, or set add_bos")
    if len(token_ids) > limits.max_length:
        raise ContextLengthError(
            f"the prompt has {len(token_ids)} tokens, but the context holds {limits.max_length}",
            len(token_ids),
            limits.max_length,
        )
    check_token_ids("the prompt", token_ids, limits)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
