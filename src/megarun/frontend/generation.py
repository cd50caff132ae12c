"""The task of continuing a prompt. Streamed and whole answers are made by the same code."""

import math
from collections import deque
from typing import TYPE_CHECKING, Any

from megarun.frontend.scoring import to_score
from megarun.frontend.tasks import Task, stack_rows
from megarun.results import Choice, Delta, Result, Score, ToolCall
from megarun.scheduling.messages import Reading, Request, Update
from megarun.text.detokenizer import ByteDetokenizer, Detokenizer
from megarun.text.stops import StopMatcher
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

if TYPE_CHECKING:
    from megarun.frontend.replies import Reply


class Generation(Task[Result]):
    def __init__(self, request: Request, tokenizer: Tokenizer, reply: "Reply | None") -> None:
        super().__init__(request)
        self._tokenizer, self._reply = tokenizer, reply
        self._drafts: dict[int, _Draft] = {}

    def prompt_score(self) -> Score | None:
        """Complete by the time of the first delta."""
        if self.request.options.prompt_logprobs is None:
            return None
        return to_score(self.request.prompt_report, self.request.prompt, self.prompt_readings)

    def _extend(self, update: Update) -> Delta:
        if update.choice not in self._drafts:
            self._drafts[update.choice] = _Draft(self.request, self._tokenizer, self._reply)
        return self._drafts[update.choice].extend(update)

    def _result(self) -> Result:
        choices = [self._drafts[i].to_choice(i, self._routes(i)) for i in sorted(self._drafts)]
        found = [choice for choice in choices if choice.score != -math.inf]
        prompt_score = self.prompt_score()
        return Result(
            self.request.prompt, found, prompt_score, self.version, self.num_cached_tokens
        )

    def _routes(self, choice: int) -> list[list[list[int]]] | None:
        if not self.request.options.expert_routes:
            return None
        return [token for rows in self.expert_routes.get(choice, []) for token in rows.tolist()]


class _Draft:
    """One choice, while it grows."""

    def __init__(self, request: Request, tokenizer: Tokenizer, reply: "Reply | None") -> None:
        self._request = request
        self._stops = StopMatcher(request.options)
        keep_special = request.options.keep_special_tokens
        self._detokenizer: Detokenizer | ByteDetokenizer | None = None
        if reply and reply.grammar:
            self._detokenizer = ByteDetokenizer(tokenizer, keep_special)
        elif not isinstance(tokenizer, MissingTokenizer):
            self._detokenizer = Detokenizer(tokenizer, request.prompt, keep_special)
        self._parser = reply.parser() if reply else None
        self._markers = reply.markers if reply else {}
        # Markup that the text leaves out but the parser needs, each with its place in the text.
        self._unshown: deque[tuple[int, str]] = deque()
        self._num_decoded = self._num_shown = 0  # characters
        self._token_ids: list[int] = []
        self._readings: list[Reading] = []
        self._texts: list[tuple[str, str, str]] = []  # each piece, its content and its reasoning
        self._tool_calls: list[ToolCall] = []
        self._finish_reason: Any = None
        self._stop_reason: str | int | None = None
        self._score: float | None = None

    def extend(self, update: Update) -> Delta:
        self._token_ids += update.token_ids
        self._readings += update.readings
        stop_id = None
        if update.finish_reason == "stop":
            stop_id = next((i for i in self._token_ids[-1:] if i in self._request.stop_ids), None)
        text = self._new_text(update, stop_id is not None)
        self._finish_reason = "stop" if self._stops.has_stopped else update.finish_reason
        self._stop_reason, self._score = self._stops.matched or stop_id, update.score
        if self._parser:
            parts = self._parser.add(self._with_markers(text), bool(self._finish_reason))
            content, reasoning, calls = parts.content, parts.reasoning, parts.tool_calls
            self._tool_calls += calls
        else:
            content, reasoning, calls = text, "", []
        self._texts.append((text, content, reasoning))
        return Delta(
            update.choice,
            text,
            update.token_ids,
            finish_reason=self._finish_reason,
            content=content,
            reasoning=reasoning,
            tool_calls=calls,
            stop_reason=self._stop_reason,
            **self._reported(update.readings),
        )

    def to_choice(self, index: int, expert_routes: list[list[list[int]]] | None) -> Choice:
        text, content, reasoning = map("".join, zip(*self._texts, strict=True))
        return Choice(
            index,
            text,
            self._token_ids,
            content=content,
            reasoning=reasoning or None,
            expert_routes=expert_routes,
            tool_calls=self._tool_calls,
            score=self._score,
            finish_reason=self._finish_reason,
            stop_reason=self._stop_reason,
            **self._reported(self._readings),
        )

    def _new_text(self, update: Update, ends_with_stop: bool) -> str:
        if self._detokenizer is None:
            return ""
        options, text = self._request.options, ""
        for count, token_id in enumerate(update.token_ids, 1):
            is_hidden = ends_with_stop and count == len(update.token_ids) and not options.keep_stop
            text += "" if is_hidden else self._detokenizer.add(token_id)
            if token_id in self._markers and (is_hidden or not options.keep_special_tokens):
                self._unshown.append((self._num_decoded + len(text), self._markers[token_id]))
        if update.finish_reason:
            text += self._detokenizer.finish()
        self._num_decoded += len(text)
        # NeMo's end strings, which these stand for, are not held back by a least length.
        may_stop = options.stop_at_token_end or len(self._token_ids) > options.min_tokens
        text = self._stops.add(text, may_stop)
        return text + self._stops.finish() if update.finish_reason else text

    def _with_markers(self, text: str) -> str:
        start, end = self._num_shown, self._num_shown + len(text)
        marked, taken, self._num_shown = "", 0, end
        while self._unshown and self._unshown[0][0] <= end:
            place, marker = self._unshown.popleft()
            marked, taken = marked + text[taken : place - start] + marker, place - start
        return marked + text[taken:]

    def _reported(self, readings: list[Reading]) -> dict[str, Any]:
        if (report := self._request.report) is None:
            return {}
        return {
            "logprobs": [reading.logprob for reading in readings],
            "top_logprobs": [reading.top for reading in readings],
            "full_logprobs": stack_rows(readings) if report.vocabulary else None,
        }
