"""Checks what a caller asks for, so that bad input fails alone and before it reaches an engine."""

import hashlib
import itertools
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megarun.engine.frontend.prompts import (
    Prompt,
    bounded_token_ids,
    check_prompt,
    check_token_ids,
    end_of_text,
    refuse_huge_text,
    to_token_ids,
)
from megarun.engine.frontend.rewards import (
    Token,
    checked_marker,
    reward_rows,
    to_reward_ids,
    to_rewards,
)
from megarun.engine.frontend.tasks import (
    Generation,
    LogprobsTask,
    Task,
    Windows,
    stack_rows,
    to_partial_score,
)
from megarun.engine.scheduler.messages import Limits, LogprobsSpec, Request, SamplingParams
from megarun.errors import ContextLengthError, OptionError, refuse_unknown
from megarun.fields import flag, integer
from megarun.model.head import Head
from megarun.options import DEFAULT_MAX_TOKENS, Options
from megarun.results import Score
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

if TYPE_CHECKING:
    from megarun.engine.frontend.chat import Replies, Reply

_DEFAULTS = Options()


class Frontend:
    """Makes tasks for one model. Any thread may call it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: Limits,
        default_options: Mapping[str, Any] = {},  # for those that a request does not give
    ) -> None:
        self._default_options = default_options
        self.tokenizer = tokenizer
        self.limits = limits
        self.may_sample_padding = False
        self.head: Head | None = None
        # Replaced whole when it changes, since any thread may be reading it.
        self.adapter_numbers = {name: 1 + index for index, name in enumerate(limits.adapters)}
        self._ids = itertools.count()

    @property
    def adapters(self) -> tuple[str, ...]:
        return tuple(self.adapter_numbers)

    def generate(self, prompt: Prompt, options: Options) -> Generation:
        options = self._completed(options)
        if options.thinking_token_budget is not None:
            raise OptionError("thinking_token_budget is for a chat, and this prompt is plain text")
        token_ids = self._prompt_ids(prompt, options, options.add_bos)
        has_mask = options.constraint_name or options.allowed_token_ids or options.bad_words
        return self._generation(
            token_ids, options, self._replies.of_text(options) if has_mask else None
        )

    def chat(
        self,
        conversation: Any,
        options: Options,
        /,
        *,
        tools: Any = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        split_reasoning: bool = True,
        **template_variables: Any,
    ) -> Generation:
        """Tools and constraints split the reasoning out, whatever `split_reasoning` says."""
        from megarun.engine.frontend.chat import Turn
        from megarun.text.chat import render_chat, template_of  # Jinja is slow to import

        options = self._completed(options)
        text = render_chat(self.tokenizer, conversation, tools=tools, **template_variables)
        token_ids = self._prompt_ids(text, options, bool(options.add_bos))
        turn = Turn(
            template_of(self.tokenizer, has_tools=tools is not None),
            text,
            bool(template_variables.get("continue_final_message")),
            tools,
            tool_choice or "auto",
            flag("parallel_tool_calls", parallel_tool_calls),
            split_reasoning,
        )
        return self._generation(token_ids, options, self._replies.of_turn(turn, options))

    def score_chat(self, conversation: Any, options: Options, /, **variables: Any) -> Task[Score]:
        """Tokens outside the assistant's turns have no log-prob."""
        from megarun.engine.frontend.chat import assistant_positions
        from megarun.text.chat import render_chat

        text = render_chat(
            self.tokenizer, conversation, **variables | {"add_generation_prompt": False}
        )
        plain = bounded_token_ids(self.tokenizer, text, False, self.limits.max_length)
        token_ids = to_token_ids(self.tokenizer, plain, options.add_bos)
        check_prompt(token_ids, self.limits)
        positions = assistant_positions(self.tokenizer, conversation, variables, text, plain)
        positions = [position + len(token_ids) - len(plain) for position in positions]
        report = _report(options.prompt_logprobs, options)
        request = self.reading(token_ids, [i - 1 for i in positions], report, options)
        return LogprobsTask(request, partial(to_partial_score, report, token_ids, positions))

    def score(self, prompt: Prompt, context: Prompt | None, options: Options) -> Task[Score]:
        """Of `options`, this reads those of log-probs, `add_bos`, and those that `reading` does."""
        (task,) = self.score_windows(prompt, context, options, stride=None)
        return task

    def score_windows(
        self, prompt: Prompt, context: Prompt | None, options: Options, stride: int | None
    ) -> Windows:
        """With a `stride`, the text may be longer than the context."""
        length = self.limits.max_length
        for text in (prompt, context) if stride is None else ():
            refuse_huge_text(self.tokenizer, text, length)
        token_ids, start = self._after_context(prompt, context, options.add_bos)
        if stride is None or len(token_ids) <= length:
            check_prompt(token_ids, self.limits)
        else:
            check_token_ids("the prompt", token_ids, self.limits)
        stride = length if stride is None else integer(1, length - 1)("stride", stride)
        self._adapter_number(options)  # windows are made later, and this must fail now
        report = _report(options.prompt_logprobs, options)
        make_request = partial(self.reading, report=report, options=options)
        return Windows(token_ids, start, length, stride, self.tokenizer.bos_id, make_request)

    def step_rewards(
        self,
        prompt: Prompt,
        marker: Token,
        reward_tokens: Sequence[Token],
        add_bos: bool | None = None,
    ) -> Task[list[float]]:
        """A fault in `marker` or `reward_tokens` is an OptionError, whatever the prompt."""
        report = LogprobsSpec(token_ids=to_reward_ids(self.tokenizer, reward_tokens))
        marker = checked_marker(marker, self.limits.vocab_size)
        token_ids = bounded_token_ids(self.tokenizer, prompt, add_bos, self.limits.max_length)
        check_prompt(token_ids, self.limits)
        rows = reward_rows(self.tokenizer, prompt, token_ids, marker)
        return LogprobsTask(self.reading(token_ids, rows, report), to_rewards)

    def logits(self, prompt: Prompt) -> Task[NDArray[np.float32]]:
        token_ids = bounded_token_ids(self.tokenizer, prompt, None, self.limits.max_length)
        request = self.reading(token_ids, range(len(token_ids)), LogprobsSpec(vocabulary="logits"))
        return LogprobsTask(request, stack_rows)

    def reading(
        self,
        token_ids: list[int],
        rows: Sequence[int],
        report: LogprobsSpec,
        options: Options = _DEFAULTS,
    ) -> Request:
        """A request that generates nothing, and reports on the logits at `rows`.

        Of `options`, this reads `adapter`, `priority` and `cache_salt`.
        """
        check_prompt(token_ids, self.limits)
        if self.head and not report.output:
            raise OptionError(self.head.refusal)
        check_token_ids("the tokens to read", report.token_ids, self.limits)
        return Request(
            next(self._ids),
            token_ids,
            SamplingParams.of(
                Options(priority=options.priority) if options.priority else _DEFAULTS
            ),
            max_tokens=0,
            seed=0,
            prompt_rows=rows,
            prompt_report=report,
            salt=_salt(options),
            adapter=self._adapter_number(options),
        )

    @cached_property
    def _replies(self) -> "Replies":
        from megarun.engine.frontend.chat import Replies

        return Replies(self.tokenizer, self.limits.vocab_size)

    def _completed(self, options: Options) -> Options:
        if not self._default_options:
            return options
        return Options(**{**self._default_options, **options.given()})

    def _prompt_ids(self, prompt: Prompt, options: Options, add_bos: bool | None) -> list[int]:
        length, kept = self.limits.max_length, options.truncate_prompt_tokens
        if kept == -1:
            wanted = None if options.clamp_max_tokens else options.max_tokens
            kept = max(1, length - (max(1, options.min_tokens) if wanted is None else wanted))
        if kept and isinstance(prompt, str):
            prompt = end_of_text(self.tokenizer, prompt, kept)
        if kept and kept <= length:
            token_ids = to_token_ids(self.tokenizer, prompt, add_bos)
        else:
            token_ids = bounded_token_ids(self.tokenizer, prompt, add_bos, length)
        token_ids = token_ids[-kept:] if kept else token_ids
        check_prompt(token_ids, self.limits)
        return token_ids

    def _generation(
        self, token_ids: list[int], options: Options, reply: "Reply | None"
    ) -> Generation:
        self._check_options(options)
        if self.may_sample_padding and options.max_tokens != 0 and not options.allowed_token_ids:
            size = self.limits.vocab_size
            raise OptionError(
                f"without its tokenizer, nothing says which of the model's {size} ids are padding, "
                "which must never be sampled. Add one of:\n  --tokenizer PATH\n"
                f"  --set vocab_size=N  with the number of real tokens, or {size} if all are"
            )
        stop_ids = self._stop_ids(options)
        is_reported = (
            options.logprobs is not None or options.full_logprobs or options.sampled_logprobs
        )
        max_tokens = self._max_tokens(len(token_ids), options)
        request = Request(
            next(self._ids),
            token_ids,
            SamplingParams.of(options),
            max_tokens,
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            stop_ids=stop_ids,
            never_after=self._colon_and_newline() if options.no_newline_after_colon else None,
            report=_report(options.logprobs, options) if is_reported else None,
            prompt_rows=() if options.prompt_logprobs is None else range(len(token_ids) - 1),
            prompt_report=_report(options.prompt_logprobs, options),
            salt=_salt(options),
            constraint=self._replies.constraint(reply, options, stop_ids, max_tokens)
            if reply
            else None,
            adapter=self._adapter_number(options),
            streams=bool(options.stop),
        )
        return Generation(request, options, self.tokenizer, reply)

    def _adapter_number(self, options: Options) -> int:
        if options.adapter is None:
            return 0
        if not (numbers := self.adapter_numbers):
            raise OptionError("adapter is set, but the model was loaded without adapters")
        refuse_unknown("adapter", [options.adapter[:200]], numbers)
        return numbers[options.adapter]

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
        if self.head:
            raise OptionError(self.head.refusal)
        check_token_ids("stop_token_ids", options.stop_token_ids, self.limits)
        check_token_ids("logit_bias", options.logit_bias or (), self.limits)
        check_token_ids("allowed_token_ids", options.allowed_token_ids, self.limits)
        if options.expert_routes and not self.limits.has_experts:
            raise OptionError("expert_routes is set, but the model has no experts")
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
        if needed is None or (options.clamp_max_tokens and needed > room):
            name, needed = "min_tokens", options.min_tokens
        if needed > room or (room == 0 and name == "min_tokens"):
            wanted = f"{name}={needed}" if needed else "an answer"
            raise ContextLengthError(
                f"a prompt of {prompt_length} tokens leaves room for {room} more in a context "
                f"of {self.limits.max_length}, which is too few for {wanted}",
                prompt_length,
                self.limits.max_length,
                max(needed, 1),
            )
        most = DEFAULT_MAX_TOKENS if options.max_tokens is None else options.max_tokens
        return min(room, max(needed, most))

    def _colon_and_newline(self) -> tuple[int, int]:
        # The last id, since SentencePiece may put a space before either.
        colon, newline = (self.tokenizer.encode(text)[-1:] for text in (":", "\n"))
        if not colon or not newline:
            raise OptionError("no_newline_after_colon needs a tokenizer that has both as tokens")
        return colon[0], newline[0]


def _salt(options: Options) -> bytes:
    text = options.cache_salt
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest() if text else b""


def _report(num_top: int | None, options: Options) -> LogprobsSpec:
    return LogprobsSpec(num_top or 0, vocabulary="logprobs" if options.full_logprobs else None)
