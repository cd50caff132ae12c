"""Process rewards: where a prompt's steps end, and what the model thought of each."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from megarun.engine.scheduler.messages import LogprobRow
from megarun.errors import OptionError, PromptError
from megarun.fields import integer, invalid
from megarun.text.detokenizer import token_texts
from megarun.text.tokenizer import Tokenizer

# A string, or a token id.
Token = str | int

_token_id = integer(0)


def to_reward_ids(tokenizer: Tokenizer, reward_tokens: Any) -> tuple[int, ...]:
    if not isinstance(reward_tokens, list | tuple) or len(reward_tokens) < 2:
        raise invalid("reward_tokens", reward_tokens, "a list of two or more, the good one first")
    token_ids = tuple(_to_reward_id(tokenizer, token) for token in reward_tokens)
    if len(set(token_ids)) < len(token_ids):
        raise OptionError(f"reward_tokens must differ, but {reward_tokens} are ids {token_ids}")
    return token_ids


def _to_reward_id(tokenizer: Tokenizer, token: Any) -> int:
    if not isinstance(token, str):
        return int(_token_id("each of reward_tokens that is not text", token))
    token_ids = tokenizer.encode(token)
    # SentencePiece starts any text with a space, which may be a token of its own.
    if len(token_ids) == 2 and not tokenizer.decode(token_ids[:1]):
        del token_ids[0]
    if len(token_ids) != 1:
        raise OptionError(
            f"the reward token {token!r} is {len(token_ids)} tokens, {token_ids}; "
            "give a string that is one token, or a token id"
        )
    return token_ids[0]


def checked_marker(marker: Any, vocab_size: int) -> Token:
    if marker == "":
        raise OptionError("the marker is empty")
    if isinstance(marker, str):
        return marker
    return int(integer(0, vocab_size - 1)("a marker that is not text", marker))


def reward_rows(
    tokenizer: Tokenizer, prompt: Any, token_ids: list[int], marker: Token
) -> list[int]:
    """The position before each marker. A prompt with no marker is one step."""
    if isinstance(marker, str):
        starts = _find_in_text(tokenizer, token_ids, marker)
        if isinstance(prompt, str) and len(starts) != prompt.count(marker):
            raise PromptError(
                f"the prompt has the marker {marker!r} {prompt.count(marker)} times, but its "
                f"tokens spell it {len(starts)} times; choose one that the tokenizer keeps"
            )
    else:
        starts = [index for index, token_id in enumerate(token_ids) if token_id == marker]
    if starts[:1] == [0]:
        raise PromptError(f"the prompt starts with the marker {marker!r}, so no step precedes it")
    return [start - 1 for start in starts or [len(token_ids)]]


def _find_in_text(tokenizer: Tokenizer, token_ids: list[int], marker: str) -> list[int]:
    """The token at which each marker starts. Its id varies with what stands around it."""
    texts = token_texts(tokenizer, token_ids)
    ends = list(accumulate(map(len, texts)))
    starts: list[int] = []
    for match in re.finditer(re.escape(marker), "".join(texts)):
        index = bisect_right(ends, match.start())
        shared = texts[index]
        before = shared[: match.start() - (ends[index] - len(shared))]
        while index and not texts[index - 1]:  # back to the first byte of a split character
            index -= 1
        if before.strip() or starts[-1:] == [index]:
            raise PromptError(
                f"the marker {marker!r} after step {len(starts) + 1} merges with the text before "
                f"it into the token {shared!r}; put a space between them, or use another marker"
            )
        starts.append(index)
    return starts


def to_rewards(logprob_rows: Sequence[LogprobRow]) -> list[float]:
    """The first reward token's share of the probability that they all have."""
    logprobs = np.array([logprob_row.picked for logprob_row in logprob_rows])
    return list(map(float, np.exp(logprobs[:, 0] - np.logaddexp.reduce(logprobs, axis=1))))
