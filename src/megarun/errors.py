"""Errors, and the wording that their messages share."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class MegarunError(Exception):
    """The base of every error caused by input. Its message names the cause."""


class CheckpointError(MegarunError):
    """A checkpoint or tokenizer is missing, damaged, or not supported."""


class OptionError(MegarunError, ValueError):
    """An option or setting is unknown, out of range, or cannot be honoured."""


class PromptError(MegarunError, ValueError):
    """A prompt is malformed, or does not fit the model."""


class ContextLengthError(PromptError):
    """A prompt, or a prompt and its answer, is longer than the context.

    `prompt_tokens` is a lower bound if the prompt was too long to be worth tokenising whole.
    """

    def __init__(
        self, message: str, prompt_tokens: int = 0, max_length: int = 0, max_tokens: int = 0
    ) -> None:
        super().__init__(message)
        self.prompt_tokens, self.max_length, self.max_tokens = prompt_tokens, max_length, max_tokens


class EngineError(RuntimeError):
    """The engine failed for a reason other than its input."""


class DivergedError(CheckpointError, EngineError):
    """The model's logits are not finite. The fault is in the weights, not in the request."""


def summarize(names: Iterable[object], limit: int = 5) -> str:
    """`a, b, c and 12 more`."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def refuse_unknown(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise OptionError(f"unknown {kind} {name!r}; {hint}")
