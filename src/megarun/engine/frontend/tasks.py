"""A request on its way through an engine, and what has come back so far."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from megarun.engine.scheduler.messages import LogprobRow, LogprobsSpec, Request, Update
from megarun.errors import DivergedError, EngineError, OptionError
from megarun.options import Options
from megarun.results import Alternatives, Choice, Delta, Result, Score, ToolCall
from megarun.text.detokenizer import ByteDetokenizer, Detokenizer, StopMatcher
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

if TYPE_CHECKING:
    from megarun.engine.frontend.chat import Reply

T = TypeVar("T", covariant=True)
_DEFAULTS = Options()


class Task(ABC, Generic[T]):
    def __init__(self, request: Request, options: Options = _DEFAULTS) -> None:
        self.request, self.options = request, options
        self.prompt_logprob_rows: list[LogprobRow] = []
        self.expert_routes: dict[int, list[NDArray[np.int32]]] = {}  # by choice
        self.error: BaseException | None = None
        self.version: str | None = None  # of the weights that it is running on
        self.num_cached_tokens = 0
        self.queue_seconds: float | None = None
        self._open_choices = set(range(request.params.n))
        self._has_tokens = False

    @property
    def is_done(self) -> bool:
        return self.error is not None or not self._open_choices

    def share_turns_with(self, first: "Task[Any]") -> None:
        """The tasks of one call get one share of the engine, however many they are."""
        self.request.caller = first.request.id

    def feed(self, update: Update) -> Delta | None:
        """When a delta has a `finish_reason`, cancel its choice: the engine may not know of it."""
        if update.error:
            self.error = (DivergedError if update.blames_model else OptionError)(update.error)
        if update.version is not None:
            self.version = update.version
            if not self._has_tokens:  # so it begins again
                self._forget_prompt_rows()
        if update.queue_seconds is not None:
            self.queue_seconds = update.queue_seconds
        self.num_cached_tokens = max(self.num_cached_tokens, update.num_cached_tokens)
        # With steps in flight, a choice that a stop string ended can run on for a moment.
        if self.is_done or update.choice not in self._open_choices:
            return None
        self._take_prompt_rows(update.prompt_logprob_rows)
        if update.expert_routes is not None:
            self.expert_routes.setdefault(update.choice, []).append(update.expert_routes)
        if not update.token_ids and not update.finish_reason:
            return None
        self._has_tokens = True
        delta = self._extend(update)
        if delta.finish_reason:
            self._open_choices.remove(update.choice)
        return delta

    def result(self) -> T:
        """The result of a task that is done, or its error."""
        if self.error:
            raise self.error
        assert self.is_done
        return self._result()

    def _take_prompt_rows(self, rows: list[LogprobRow]) -> None:
        self.prompt_logprob_rows += rows

    def _forget_prompt_rows(self) -> None:
        self.prompt_logprob_rows = []

    def _extend(self, update: Update) -> Delta:
        if update.finish_reason == "abort":
            self.error = EngineError("the request was aborted before its whole prompt was read")
        return Delta(update.choice, "", [], finish_reason=update.finish_reason)

    @abstractmethod
    def _result(self) -> T: ...


class LogprobsTask(Task[T]):
    """Generates nothing: its result is a function of the log-prob rows of its prompt."""

    def __init__(self, request: Request, finish: Callable[[list[LogprobRow]], T]) -> None:
        super().__init__(request)
        self._finish = finish

    def _result(self) -> T:
        return self._finish(self.prompt_logprob_rows)


def stack_rows(logprob_rows: Sequence[LogprobRow]) -> NDArray[np.float32]:
    rows = [
        logprob_row.vocabulary for logprob_row in logprob_rows if logprob_row.vocabulary is not None
    ]
    return np.stack(rows) if rows else np.empty((0, 0), np.float32)


@dataclass(frozen=True)
class Windows:
    """A task for each window, made only when it is wanted.

    Windows begin `stride` tokens apart, and each scores the tokens that the last did not reach.
    """

    token_ids: list[int]
    start: int  # tokens before this are context
    length: int
    stride: int
    bos_id: int | None
    make_request: Callable[[list[int], range], Request]

    def __len__(self) -> int:
        return len(self._begins())

    def __iter__(self) -> Iterator[Task[Score]]:
        first = self.start
        for begin in self._begins():
            window = self.token_ids[begin : begin + self.length]
            # A model that was trained with BOS does badly on a window without it.
            if self.token_ids[0] == self.bos_id:
                window[0] = self.token_ids[0]
            request = self.make_request(window, range(max(first - begin, 1) - 1, len(window) - 1))
            scored = window[first - begin :]
            yield LogprobsTask(request, partial(to_score, request.prompt_report, scored))
            first = begin + len(window)

    def _begins(self) -> range:
        first, last = map(self._first_to_reach, (self.start, len(self.token_ids)))
        return range(first, last + 1, self.stride)

    def _first_to_reach(self, index: int) -> int:
        beyond = min(index + 1, len(self.token_ids)) - self.length
        return max(0, -(-beyond // self.stride)) * self.stride


def to_score(
    report: LogprobsSpec, token_ids: list[int], logprob_rows: Sequence[LogprobRow]
) -> Score:
    """The log-prob rows are of the last of `token_ids`: all of them, or all but the first."""
    unread = [None] * (len(token_ids) - len(logprob_rows))
    top: list[Alternatives | None] = [*unread, *(logprob_row.top for logprob_row in logprob_rows)]
    return Score(
        token_ids,
        [*unread, *(logprob_row.logprob for logprob_row in logprob_rows)],
        top if report.num_top else None,
        stack_rows(logprob_rows) if report.vocabulary else None,
    )


def to_partial_score(
    report: LogprobsSpec,
    token_ids: list[int],
    positions: list[int],
    logprob_rows: Sequence[LogprobRow],
) -> Score:
    """The log-prob rows are of the tokens at `positions`."""
    by_position = dict(zip(positions, logprob_rows, strict=True))
    each = list(map(by_position.get, range(len(token_ids))))
    return Score(
        token_ids,
        [logprob_row.logprob if logprob_row else None for logprob_row in each],
        [logprob_row.top if logprob_row else None for logprob_row in each]
        if report.num_top
        else None,
        stack_rows(logprob_rows) if report.vocabulary else None,
    )


def join_scores(parts: Sequence[Score]) -> Score:
    if len(parts) == 1:
        return parts[0]
    tops = [part.top_logprobs for part in parts if part.top_logprobs is not None]
    rows = [part.full_logprobs for part in parts if part.full_logprobs is not None]
    return Score(
        [token_id for part in parts for token_id in part.token_ids],
        [logprob for part in parts for logprob in part.logprobs],
        list(chain(*tops)) if tops else None,
        np.concatenate(rows) if rows else None,
    )


class Generation(Task[Result]):
    """Continues a prompt. Streamed and whole answers are made by the same code."""

    def __init__(
        self, request: Request, options: Options, tokenizer: Tokenizer, reply: "Reply | None"
    ) -> None:
        super().__init__(request, options)
        self._tokenizer, self._reply = tokenizer, reply
        self._choices: dict[int, _GrowingChoice] = {}

    def prompt_score(self) -> Score | None:
        """Complete by the time of the first delta. None if the request was aborted sooner."""
        is_whole = len(self.prompt_logprob_rows) == len(self.request.prompt_rows)
        if self.options.prompt_logprobs is None or not is_whole:
            return None
        return to_score(self.request.prompt_report, self.request.prompt, self.prompt_logprob_rows)

    def _extend(self, update: Update) -> Delta:
        if update.choice not in self._choices:
            self._choices[update.choice] = _GrowingChoice(
                self.request, self.options, self._tokenizer, self._reply
            )
        return self._choices[update.choice].extend(update, self.version or "")

    def _result(self) -> Result:
        choices = [self._choices[i].to_choice(i, self._routes(i)) for i in sorted(self._choices)]
        found = [choice for choice in choices if choice.score != -math.inf]
        prompt_score = self.prompt_score()
        return Result(
            self.request.prompt, found, prompt_score, self.version, self.num_cached_tokens
        )

    def _routes(self, choice: int) -> list[list[list[int]]] | None:
        if not self.options.expert_routes:
            return None
        return [token for rows in self.expert_routes.get(choice, []) for token in rows.tolist()]


class _GrowingChoice:
    """One choice, while it grows."""

    def __init__(
        self, request: Request, options: Options, tokenizer: Tokenizer, reply: "Reply | None"
    ) -> None:
        self._request, self._options = request, options
        self._stops = StopMatcher(options)
        keep_special = options.keep_special_tokens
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
        self._num_tokens_decoded = 0
        self._token_ids: list[int] = []
        self._versions: list[tuple[int, str]] = []
        self._logprob_rows: list[LogprobRow] = []
        self._texts: list[tuple[str, str, str]] = []  # each piece, its content and its reasoning
        self._tool_calls: list[ToolCall] = []
        self._finish_reason: Any = None
        self._stop_reason: str | int | None = None
        self._score: float | None = None

    def extend(self, update: Update, version: str) -> Delta:
        if update.token_ids and not (self._versions and self._versions[-1][1] == version):
            self._versions.append((len(self._token_ids), version))
        self._token_ids += update.token_ids
        self._logprob_rows += update.logprob_rows
        if not (self._request.streams or update.finish_reason):  # nobody needs its text yet
            return Delta(update.choice, "", update.token_ids)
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
            pieces = parts.call_pieces
        else:
            content, reasoning, calls, pieces = text, "", [], []
        self._texts.append((text, content, reasoning))
        return Delta(
            update.choice,
            text,
            update.token_ids,
            finish_reason=self._finish_reason,
            content=content,
            reasoning=reasoning,
            tool_calls=calls,
            call_pieces=pieces,
            stop_reason=self._stop_reason,
            version=version,
            **self._reported(update.logprob_rows),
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
            versions=self._versions,
            **self._reported(self._logprob_rows),
        )

    def _new_text(self, update: Update, ends_with_stop: bool) -> str:
        if self._detokenizer is None:
            return ""
        options, text = self._options, ""
        start, end = self._num_tokens_decoded, len(self._token_ids)
        hides_last = ends_with_stop and not options.keep_stop
        marked = (at for at in range(start, end) if self._token_ids[at] in self._markers)
        for at in marked if self._markers else ():
            is_hidden = hides_last and at == end - 1
            text += self._detokenizer.extend(self._token_ids[start : at + (not is_hidden)])
            start = at + 1
            if is_hidden or not options.keep_special_tokens:
                marker = self._markers[self._token_ids[at]]
                self._unshown.append((self._num_decoded + len(text), marker))
        rest = self._token_ids[start : end - hides_last]
        text += self._detokenizer.extend(rest, is_last=bool(update.finish_reason))
        self._num_tokens_decoded = end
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

    def _reported(self, logprob_rows: list[LogprobRow]) -> dict[str, Any]:
        if (report := self._request.report) is None:
            return {}
        return {
            "logprobs": [logprob_row.logprob for logprob_row in logprob_rows],
            "top_logprobs": [logprob_row.top for logprob_row in logprob_rows],
            "full_logprobs": stack_rows(logprob_rows) if report.vocabulary else None,
        }
