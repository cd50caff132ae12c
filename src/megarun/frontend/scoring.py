"""Scoring a text, in overlapping windows if it is longer than the context."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from megarun.frontend.tasks import ReadingTask, Task, stack_rows
from megarun.results import Alternatives, Score
from megarun.scheduling.messages import Reading, ReadingSpec, Request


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
            yield ReadingTask(request, partial(to_score, request.prompt_report, scored))
            first = begin + len(window)

    def _begins(self) -> range:
        first, last = map(self._first_to_reach, (self.start, len(self.token_ids)))
        return range(first, last + 1, self.stride)

    def _first_to_reach(self, index: int) -> int:
        beyond = min(index + 1, len(self.token_ids)) - self.length
        return max(0, -(-beyond // self.stride)) * self.stride


def to_score(report: ReadingSpec, token_ids: list[int], readings: Sequence[Reading]) -> Score:
    """The readings are of the last of `token_ids`: all of them, or all but the first."""
    unread = [None] * (len(token_ids) - len(readings))
    top: list[Alternatives | None] = [*unread, *(reading.top for reading in readings)]
    return Score(
        token_ids,
        [*unread, *(reading.logprob for reading in readings)],
        top if report.num_top else None,
        stack_rows(readings) if report.vocabulary else None,
    )


def to_partial_score(
    report: ReadingSpec, token_ids: list[int], positions: list[int], readings: Sequence[Reading]
) -> Score:
    """The readings are of the tokens at `positions`."""
    by_position = dict(zip(positions, readings, strict=True))
    each = list(map(by_position.get, range(len(token_ids))))
    return Score(
        token_ids,
        [reading.logprob if reading else None for reading in each],
        [reading.top if reading else None for reading in each] if report.num_top else None,
        stack_rows(readings) if report.vocabulary else None,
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
