"""Which tokens of a rendered conversation are the assistant's."""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from megarun.errors import PromptError
from megarun.text.chat import render_chat
from megarun.text.special import SpecialTokens
from megarun.text.tokenizer import Tokenizer


def assistant_positions(
    tokenizer: Tokenizer,
    conversation: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    text: str,
    token_ids: list[int],
) -> list[int]:
    """`text` and `token_ids` are the whole conversation's. A turn runs from the end of the
    template's prompt for it through whatever closes it."""

    def render(count: int, prompts: bool = False) -> str:
        given = {**variables, "add_generation_prompt": prompts}
        return render_chat(tokenizer, conversation[:count], **given) if count else ""

    def tokens_before(offset: int) -> int:
        return len(commonprefix([tokenizer.encode(text[:offset]), token_ids]))

    positions: list[int] = []
    end = 0
    for index, message in enumerate(conversation):
        if message["role"] != "assistant":
            continue
        content = message.get("content")
        said = content.rpartition("</think>")[2].strip() if isinstance(content, str) else ""
        before, prompt, through = render(index), render(index, True), render(index + 1)
        # Some templates rewrite a turn once others follow it, as by dropping its reasoning.
        if index and text.startswith(before):
            start = len(commonprefix([prompt, text]))
        else:
            header = prompt[len(commonprefix([before, prompt])) :]
            start = _find(text, header.partition("<think>")[0] if index else said, end, index)
            start += len(commonprefix([header, text[start : start + len(header)]]))
        if text.startswith(through):
            end = len(through)
        else:
            end = _end_of_turn(
                tokenizer, text, _find(text, said, start, index) + len(said), through
            )
        positions += range(max(1, tokens_before(start)), tokens_before(end))
    if not positions:
        raise PromptError("the conversation has no turn of the assistant's to score")
    return positions


def _find(text: str, part: str, start: int, index: int) -> int:
    if (found := text.find(part, start)) < 0:
        raise PromptError(f"the chat template rewrites message {index}, so it cannot be found")
    return found


def _end_of_turn(tokenizer: Tokenizer, text: str, after: int, alone: str) -> int:
    """Where a turn ends in `text`, given how it ends when it is `alone` at the end."""
    pattern, trimmed = SpecialTokens(tokenizer).pattern, alone.rstrip()
    if not (following := pattern.search(text, after)):
        raise PromptError("the chat template rewrites earlier turns, and no special token ends one")
    *_, closing, rest = ["", *pattern.split(trimmed)]
    if rest:  # as in GLM, nothing closes a turn but the next one's header
        return following.start()
    # gpt-oss closes the last turn with a token of its own.
    found = text.find(closing, after) if text.count(closing) > 1 else -1
    end, space = following.end() if found < 0 else found + len(closing), alone[len(trimmed) :]
    return end + len(space) * text.startswith(space, end)
