"""Sequences that only decode, kept in arrays so that a step runs no Python for each.

A sequence joins while there is nothing to decide for it: its blocks have room, and its tokens are
sampled plainly, with at most their own log-probs reported. Its `Sequence` is out of date until it
leaves, which it does at the end of its block, and before anything else happens to it.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarun.engine.scheduler.kv_cache_groups import CacheGroups
from megarun.engine.scheduler.messages import LogprobRow, LogprobsSpec, Update
from megarun.engine.scheduler.plan import (
    NO_LOGPROB,
    RAW_LOGPROB,
    SAMPLED_LOGPROB,
    Decodes,
    Plan,
    PlanResult,
    token_in_flight,
)
from megarun.engine.scheduler.sequence import (
    Next,
    Scheduled,
    Sequence,
    filters_of,
    noise_keys,
    penalty_at,
)

_MAX_STOP_IDS = 8
_TOKEN_ALONE = LogprobsSpec()
_TOKEN, _POSITION, _TABLE, _ADAPTER = range(4)
_FILTERS, _BLOCKS = slice(4, 8), slice(8, None)
_FILTER_TYPES = np.dtype("f4, i4, f4, f4")


class _InFlight(NamedTuple):
    """The batch's part in a step that has not been committed."""

    tables: NDArray[np.int32]  # rising
    positions: NDArray[np.int32]
    has_stayed: NDArray[np.bool_]
    first_row: int
    first_sample: int
    others: dict[Sequence, Scheduled]  # the rest of the step, which one that leaves is added to


class SteadyBatch:
    """Each array has a place for each of the executor's tables of blocks."""

    def __init__(self, cache: CacheGroups, num_tables: int, run_ahead: bool) -> None:
        self.members: dict[Sequence, int] = {}  # the position at which each joined
        self._cache, self._run_ahead, self._size = cache, run_ahead, cache.block_size
        self._by_table: dict[int, Sequence] = {}
        self._in_flight = deque[_InFlight]()
        self._inputs = np.zeros((8 + len(cache.pools), num_tables), np.int32)
        self._ends = np.zeros(num_tables, np.int32)  # the position at which each must leave; or 0
        self._streams = np.zeros(num_tables, bool)
        self._reports = np.zeros(num_tables, np.int32)
        self._stop_ids = np.zeros((num_tables, _MAX_STOP_IDS), np.int32)
        # By a position's offset in its block: its sample's noise, and the token that this gave.
        self._noise_keys = np.zeros((num_tables, self._size), np.uint64)
        self._sampled = np.zeros((num_tables, self._size), np.int32)
        self._logprobs = np.zeros((num_tables, self._size), np.float32)

    def __len__(self) -> int:
        return len(self.members)

    def join(self, sequence: Sequence) -> bool:
        """Unless there is something to decide for its next tokens."""
        request, start, table = sequence.request, sequence.num_computed, sequence.table
        # Its last token is left to the scheduler, which ends it.
        last = len(request.prompt) + request.max_tokens - 2
        end = min(last, start + -start % self._size)
        if end <= start or not _samples_plainly(sequence):
            return False
        if (blocks := self._cache.pin(sequence)) is None:
            return False

        token = sequence.token_ids[-1]
        if sequence.num_sampling:
            token = token_in_flight(sequence.sample_index)
        first = start + 1 - len(request.prompt)  # of the answer
        filters = np.array([filters_of(request.params, first)], _FILTER_TYPES).view(np.int32)
        self._inputs[:, table] = token, start, table, request.adapter, *filters.tolist(), *blocks
        self._ends[table], self._streams[table] = end, request.streams
        kind = SAMPLED_LOGPROB if request.params.sampled_logprobs else RAW_LOGPROB
        self._reports[table] = kind if request.report else NO_LOGPROB
        self._stop_ids[table] = [*request.stop_ids, *[-1] * (_MAX_STOP_IDS - len(request.stop_ids))]
        keys = self._noise_keys[table, start % self._size :][: end - start]
        if request.params.is_greedy:
            keys[:] = 0
        else:
            positions = range(first, first + end - start)
            keys[:] = np.frombuffer(noise_keys(request.seed, sequence.choice, positions), "<u8")
        self.members[sequence], self._by_table[table] = start, sequence
        return True

    def leave(self, sequence: Sequence) -> None:
        """Brings it up to date, and hands its steps in flight to the scheduler."""
        if (start := self.members.pop(sequence, None)) is None:
            return
        table = sequence.table
        del self._by_table[table]
        self._ends[table] = 0
        sequence.num_computed = int(self._inputs[_POSITION, table])
        num_sampled = sequence.num_computed - start
        for step in self._in_flight:
            index = int(step.tables.searchsorted(table))
            if index < len(step.tables) and step.tables[index] == table and step.has_stayed[index]:
                self._hand_over(sequence, step, index)
                num_sampled -= 1
        sequence.token_ids += self._sampled[table, start % self._size :][:num_sampled].tolist()
        if not sequence.request.streams:
            sequence.num_unreported += num_sampled
            if sequence.request.report:
                logprobs = self._logprobs[table, start % self._size :][:num_sampled]
                sequence.logprob_rows += map(_logprob_row, logprobs.tolist())
        self._cache.unpin(sequence)

    def leave_at_ends(self) -> None:
        is_due = (self._inputs[_POSITION] == self._ends) & (self._ends > 0)
        for table in np.flatnonzero(is_due).tolist():
            self.leave(self._by_table[table])

    def plan(self, plan: Plan, others: dict[Sequence, Scheduled]) -> None:
        """Adds a token of each member, after all else in `plan`."""
        if not self.members or (self._in_flight and not self._run_ahead):
            return
        tables = np.flatnonzero(self._ends)
        inputs = self._inputs[:, tables]
        keys = self._noise_keys[tables, inputs[_POSITION] % self._size]
        token_ids, positions, _, adapters = inputs[:4]
        plan.decodes = decodes = Decodes(
            token_ids,
            positions,
            inputs[_TABLE],
            adapters,
            inputs[_BLOCKS],
            inputs[_FILTERS],
            keys,
            self._reports[tables],
        )
        first_sample, has_stayed = len(plan.samples), np.ones(len(tables), bool)
        self._in_flight.append(
            _InFlight(
                decodes.tables, decodes.positions, has_stayed, plan.num_tokens, first_sample, others
            )
        )
        plan.num_tokens += len(tables)
        self._inputs[_POSITION, tables] += 1
        if self._run_ahead:
            self._inputs[_TOKEN, tables] = token_in_flight(first_sample) - np.arange(len(tables))

    def commit(self, result: PlanResult) -> tuple[int, list[Update]]:
        """Of the oldest step in flight: how many tokens were kept, and those that are streamed.

        A sequence that has sampled a stop, or no token at all, leaves with it.
        """
        step, token_ids, logprobs = self._in_flight[0], result.decoded, result.decoded_logprobs
        if logprobs is None:
            logprobs = np.zeros(len(token_ids), np.float32)
        has_failed = (token_ids < 0) | np.isnan(logprobs)
        is_stop = (self._stop_ids[step.tables] == token_ids[:, None]).any(axis=1)
        for table in step.tables[step.has_stayed & (is_stop | has_failed)].tolist():
            self.leave(self._by_table[table])
        self._in_flight.popleft()

        tables, token_ids = step.tables[step.has_stayed], token_ids[step.has_stayed]
        offsets, logprobs = step.positions[step.has_stayed] % self._size, logprobs[step.has_stayed]
        self._sampled[tables, offsets], self._logprobs[tables, offsets] = token_ids, logprobs
        if not self._run_ahead:
            self._inputs[_TOKEN, tables] = token_ids
        streams = self._streams[tables]
        sequences = map(self._by_table.__getitem__, tables[streams].tolist())
        news = token_ids[streams].tolist(), logprobs[streams].tolist()
        return len(tables), list(map(_streamed, sequences, *news))

    def _hand_over(self, sequence: Sequence, step: _InFlight, index: int) -> None:
        step.has_stayed[index] = False
        position, sample = int(step.positions[index]), step.first_sample + index
        step.others[sequence] = Scheduled(
            positions=range(position, position + 1),
            first_row=step.first_row + index,
            drafts=[],
            samples=range(sample, sample + 1),
            rows_to_read=range(0),
            ends_input=True,
        )
        sequence.num_sampling += 1
        sequence.sample_index = sample
        sequence.next = Next.ON_DEVICE if self._run_ahead else Next.AWAITED


def _logprob_row(logprob: float) -> LogprobRow:
    return LogprobRow(logprob, {}, [], None)


def _streamed(sequence: Sequence, token_id: int, logprob: float) -> Update:
    rows = [_logprob_row(logprob)] if sequence.request.report else []
    return Update(sequence.request.id, sequence.choice, [token_id], rows)


def _samples_plainly(sequence: Sequence) -> bool:
    request, params = sequence.request, sequence.request.params
    is_decoding = sequence.num_pending == 1 and sequence.num_new_tokens > 0
    is_speculating = sequence.drafts or sequence.num_proposed
    has_reports = request.report not in (None, _TOKEN_ALONE) or params.expert_routes
    has_reports |= params.sampled_logprobs and params.is_greedy  # which takes other filters
    needs_host = request.constraint or params.num_beams > 1 or len(request.stop_ids) > _MAX_STOP_IDS
    if not is_decoding or is_speculating or has_reports or needs_host:
        return False
    return params.top_p_decay == 1 and not penalty_at(sequence, sequence.num_tokens)
