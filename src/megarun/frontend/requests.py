"""Checks what a caller asks for, so that bad input fails alone and before it reaches an engine."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarun.errors import OptionError, PromptError
from megarun.frontend.generation import Generation
from megarun.frontend.prompts import Prompt, check_prompt, check_token_ids, to_token_ids
from megarun.frontend.rewards import Token, checked_marker, reward_rows, to_reward_ids, to_rewards
from megarun.frontend.scoring import Windows
from megarun.frontend.tasks import ReadingTask, Task, stack_rows
from megarun.options import DEFAULT_MAX_TOKENS, Options
from megarun.results import Score
from megarun.scheduling.messages import Limits, ReadingSpec, Request
from megarun.text.tokenizer import MissingTokenizer, Tokenizer
from megarun.util.fields import integer


class Frontend:
    """Makes tasks for one model. Any thread may call it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: Limits,
        version: str = "",
        default_options: Mapping[str, Any] = {},  # for those that a request does not give
    ) -> None:
        self.version = version
        self._default_options = default_options
        self.tokenizer = tokenizer
        self.limits = limits
        self._ids = itertools.count()

    def generate(self, prompt: Prompt, options: Options) -> Generation:
        if self._default_options:
            options = Options(**{**self._default_options, **options.given()})
        token_ids = to_token_ids(self.tokenizer, prompt, options.add_bos)
        check_prompt(token_ids, self.limits)
        self._check_options(options)
        is_reported = options.logprobs is not None or options.full_logprobs
        request = Request(
            next(self._ids),
            token_ids,
            options,
            self._max_tokens(len(token_ids), options),
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            stop_ids=self._stop_ids(options),
            never_after=self._colon_and_newline() if options.no_newline_after_colon else None,
            report=_report(options.logprobs, options) if is_reported else None,
            prompt_rows=() if options.prompt_logprobs is None else range(len(token_ids) - 1),
            prompt_report=_report(options.prompt_logprobs, options),
        )
        return Generation(request, self.tokenizer, self.version)

    def chat(
        self,
        conversation: Any,
        options: Options,
        /,
        *,
        tools: Any = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        split_reasoning: bool = True,  # else it stays in `content`, with its markup
        **template_variables: Any,
    ) -> Generation:
        from megarun.text.chat import render_chat  # Jinja is slow to import

        text = render_chat(self.tokenizer, conversation, tools=tools, **template_variables)
        return self.generate(self.tokenizer.encode(text), options)

    def score(self, prompt: Prompt, context: Prompt | None, options: Options) -> Task[Score]:
        """Of `options`, this reads `add_bos`, `prompt_logprobs` and `full_logprobs`."""
        (task,) = self.score_windows(prompt, context, options, stride=None)
        return task

    def score_windows(
        self, prompt: Prompt, context: Prompt | None, options: Options, stride: int | None
    ) -> Windows:
        """With a `stride`, the text may be longer than the context."""
        token_ids, start = self._after_context(prompt, context, options.add_bos)
        length = self.limits.max_length
        if stride is None or len(token_ids) <= length:
            check_prompt(token_ids, self.limits)
        else:
            check_token_ids("the prompt", token_ids, self.limits)
        stride = length if stride is None else integer(1, length - 1)("stride", stride)
        make_request = partial(self.reading, report=_report(options.prompt_logprobs, options))
        return Windows(token_ids, start, length, stride, self.tokenizer.bos_id, make_request)

    def step_rewards(
        self,
        prompt: Prompt,
        marker: Token,
        reward_tokens: Sequence[Token],
        add_bos: bool | None = None,
    ) -> Task[list[float]]:
        """A fault in `marker` or `reward_tokens` is an OptionError, whatever the prompt."""
        report = ReadingSpec(token_ids=to_reward_ids(self.tokenizer, reward_tokens))
        marker = checked_marker(marker, self.limits.vocab_size)
        token_ids = to_token_ids(self.tokenizer, prompt, add_bos)
        check_prompt(token_ids, self.limits)
        rows = reward_rows(self.tokenizer, prompt, token_ids, marker)
        return ReadingTask(self.reading(token_ids, rows, report), to_rewards)

    def logits(self, prompt: Prompt) -> Task[NDArray[np.float32]]:
        token_ids = to_token_ids(self.tokenizer, prompt, add_bos=None)
        request = self.reading(token_ids, range(len(token_ids)), ReadingSpec(vocabulary="logits"))
        return ReadingTask(request, stack_rows)

    def reading(self, token_ids: list[int], rows: Sequence[int], report: ReadingSpec) -> Request:
        """A request that generates nothing, and reports on the logits at `rows`."""
        check_prompt(token_ids, self.limits)
        check_token_ids("the tokens to read", report.token_ids, self.limits)
        return Request(
            next(self._ids), token_ids, Options(), 0, seed=0, prompt_rows=rows, prompt_report=report
        )

    def _after_context(
        self, prompt: Prompt, context: Prompt | None, add_bos: bool | None
    ) -> tuple[list[int], int]:
        """All the tokens, and the index of the prompt's first."""
        if context is None:
            return to_token_ids(self.tokenizer, prompt, add_bos), 0
        before = to_token_ids(self.tokenizer, context, add_bos)
        if not (isinstance(prompt, str) and isinstance(context, str)):
            return before + to_token_ids(self.tokenizer, prompt, add_bos=False), len(before)
        # The model sees the text as it would whole. A token across the seam is the prompt's.
        whole = to_token_ids(self.tokenizer, context + prompt, add_bos)
        return whole, len(commonprefix([before, whole]))

    def _check_options(self, options: Options) -> None:
        check_token_ids("stop_token_ids", options.stop_token_ids, self.limits)
        check_token_ids("logit_bias", options.logit_bias or (), self.limits)
        if options.stop and isinstance(self.tokenizer, MissingTokenizer):
            raise OptionError(f"stop strings need text, but there is {self.tokenizer.problem}")

    def _stop_ids(self, options: Options) -> frozenset[int]:
        tokenizer = self.tokenizer
        stop_ids = {*options.stop_token_ids, *(() if options.ignore_eos else tokenizer.end_ids)}
        # Special tokens are left out of the text, where the stop matcher would never see them.
        for stop in options.stop:
            token_ids = tokenizer.encode(stop)
            if len(token_ids) == 1 and tokenizer.decode(token_ids) == stop:
                stop_ids |= tokenizer.special_ids.intersection(token_ids)
        return frozenset(i for i in stop_ids if 0 <= i < self.limits.vocab_size)

    def _max_tokens(self, prompt_length: int, options: Options) -> int:
        room = self.limits.max_length - prompt_length
        name, needed = "max_tokens", options.max_tokens
        if needed is None:
            name, needed = "min_tokens", options.min_tokens
        if needed > room or (room == 0 and options.max_tokens is None):
            wanted = f"{name}={needed}" if needed else "an answer"
            raise PromptError(
                f"a prompt of {prompt_length} tokens leaves room for {room} more in a context "
                f"of {self.limits.max_length}, which is too few for {wanted}"
            )
        return needed if name == "max_tokens" else min(room, max(needed, DEFAULT_MAX_TOKENS))

    def _colon_and_newline(self) -> tuple[int, int]:
        # The last id, since SentencePiece may put a space before either.
        colon, newline = (self.tokenizer.encode(text)[-1:] for text in (":", "\n"))
        if not colon or not newline:
            raise OptionError("no_newline_after_colon needs a tokenizer that has both as tokens")
        return colon[0], newline[0]


def _report(num_top: int | None, options: Options) -> ReadingSpec:
    return ReadingSpec(num_top or 0, vocabulary="logprobs" if options.full_logprobs else None)
