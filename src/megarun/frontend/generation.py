"""The task of continuing a prompt. Streamed and whole answers are made by the same code."""

import math
from typing import Any

from megarun.frontend.scoring import to_score
from megarun.frontend.tasks import Task, stack_rows
from megarun.results import Choice, Delta, FinishReason, Result, Score
from megarun.scheduling.messages import Reading, Request, Update
from megarun.text.detokenizer import Detokenizer
from megarun.text.stops import StopMatcher
from megarun.text.tokenizer import MissingTokenizer, Tokenizer


class Generation(Task[Result]):
    def __init__(self, request: Request, tokenizer: Tokenizer, version: str) -> None:
        super().__init__(request)
        self._version = version
        self._tokenizer = tokenizer
        self._drafts: dict[int, _Draft] = {}

    def prompt_score(self) -> Score | None:
        """Complete by the time of the first delta."""
        if self.request.options.prompt_logprobs is None:
            return None
        return to_score(self.request.prompt_report, self.request.prompt, self.prompt_readings)

    def _extend(self, update: Update) -> Delta:
        if update.choice not in self._drafts:
            self._drafts[update.choice] = _Draft(self.request, self._tokenizer, update.choice)
        return self._drafts[update.choice].extend(update)

    def _result(self) -> Result:
        choices = [self._drafts[index].to_choice() for index in sorted(self._drafts)]
        found = [choice for choice in choices if choice.score != -math.inf]
        return Result(self.request.prompt, found, self.prompt_score(), self._version)


class _Draft:
    """One choice, while it grows."""

    def __init__(self, request: Request, tokenizer: Tokenizer, index: int) -> None:
        self._request = request
        self._index = index
        self._stops = StopMatcher(request.options)
        self._detokenizer = None
        if not isinstance(tokenizer, MissingTokenizer):
            keep_special = request.options.keep_special_tokens
            self._detokenizer = Detokenizer(tokenizer, request.prompt, keep_special)
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._readings: list[Reading] = []
        self._finish_reason: FinishReason | None = None
        self._score: float | None = None

    def extend(self, update: Update) -> Delta:
        self._token_ids += update.token_ids
        self._readings += update.readings
        text = self._new_text(update, self._detokenizer) if self._detokenizer else ""
        self._texts.append(text)
        self._finish_reason = "stop" if self._stops.has_stopped else update.finish_reason
        self._score = update.score
        return Delta(
            self._index,
            text,
            update.token_ids,
            finish_reason=self._finish_reason,
            content=text,
            **self._reported(update.readings),
        )

    def to_choice(self) -> Choice:
        assert self._finish_reason
        return Choice(
            self._index,
            "".join(self._texts),
            self._token_ids,
            self._finish_reason,
            score=self._score,
            content="".join(self._texts),
            **self._reported(self._readings),
        )

    def _new_text(self, update: Update, detokenizer: Detokenizer) -> str:
        options = self._request.options
        hides_last = update.finish_reason == "stop" and not options.keep_stop
        text = "".join(map(detokenizer.add, update.token_ids[: -1 if hides_last else None]))
        if update.finish_reason:
            text += detokenizer.finish()
        # NeMo's end strings, which these stand for, are not held back by a least length.
        may_stop = options.stop_at_token_end or len(self._token_ids) > options.min_tokens
        text = self._stops.add(text, may_stop)
        return text + self._stops.finish() if update.finish_reason else text

    def _reported(self, readings: list[Reading]) -> dict[str, Any]:
        if (report := self._request.report) is None:
            return {}
        return {
            "logprobs": [reading.logprob for reading in readings],
            "top_logprobs": [reading.top for reading in readings],
            "full_logprobs": stack_rows(readings) if report.vocabulary else None,
        }
