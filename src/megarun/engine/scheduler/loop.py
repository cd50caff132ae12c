"""The step loop: plan, launch, and commit what comes back."""

import math
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from megarun.engine.scheduler.beams import BeamSearch
from megarun.engine.scheduler.messages import (
    Abort,
    Command,
    Constraint,
    Hold,
    Limits,
    LogprobRow,
    Renew,
    Request,
    Stats,
    Update,
)
from megarun.engine.scheduler.plan import ALL_BANNED, Executor, PlanResult, SampleResult
from megarun.engine.scheduler.scheduler import PlannedStep, Scheduler
from megarun.engine.scheduler.sequence import Next, Scheduled, Sequence
from megarun.engine.scheduler.speculation import Speculator
from megarun.errors import OptionError

_NOT_FINITE = (
    "the model's logits were not finite: its weights may have diverged in training, "
    "or it overflows float16 and needs dtype='bfloat16'"
)
_ALL_BANNED = "no token could be drawn, since the options banned every token"
_COMPILING_THREADS = 4
_COMPILING_WAIT_SECONDS = 0.02  # callers submit between steps, so one must not keep them for long


@dataclass
class _RequestState:
    """The live sequences of one request."""

    request: Request
    sequences: dict[Sequence, None]
    beams: BeamSearch | None
    submitted_at: float = field(default_factory=time.monotonic)
    start: tuple[int, float] | None = None  # its cached tokens, and its seconds in the queue
    has_reported: bool = False


class StepLoop:
    """The `Engine` that schedules. Its executor may be one device or many."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        limits: Limits,
        speculator: Speculator | None = None,
    ) -> None:
        # A token in flight is named by its place in the previous step, and no further back.
        assert executor.depth <= 2 or not scheduler.policy.run_ahead
        self.scheduler, self.executor, self.limits = scheduler, executor, limits
        self.speculator = speculator
        self._requests: dict[int, _RequestState] = {}
        self._paused: set[int] = set()
        self._is_held = False
        self._unsent: list[Update] = []  # that commands have made
        self._in_flight: deque[tuple[PlannedStep, Callable[[], PlanResult]]] = deque()
        self._compiling: dict[Sequence, futures.Future[tuple[Constraint, bytes]]] = {}

    @property
    def is_idle(self) -> bool:
        is_stopped = self._is_held or len(self._requests) == len(self._paused)
        return is_stopped and not (self._in_flight or self._unsent)

    @property
    def stats(self) -> Stats:
        scheduler, pool = self.scheduler, self.scheduler.cache.pools[0]
        return replace(
            scheduler.stats,
            num_used_blocks=pool.num_blocks - pool.num_free,
            num_running=len(scheduler.queue.running),
            num_waiting=scheduler.queue.num_waiting,
        )

    def submit(self, request: Request) -> None:
        assert request.id not in self._requests
        sequence = Sequence(request, list(request.prompt))
        if request.params.expert_routes:
            sequence.num_routed = 0
        if request.constraint:
            sequence.next = Next.AWAITED
            self._compiling[sequence] = _compiler(os.getpid()).submit(_start_constraint, request)
        beams = BeamSearch(request) if request.params.num_beams > 1 else None
        self._requests[request.id] = _RequestState(request, {sequence: None}, beams)
        self.scheduler.add(sequence)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        if state := self._requests.get(request_id):
            for sequence in list(state.sequences):
                if choice in (None, sequence.choice):
                    self._remove(sequence)

    def pause(self, request_id: int, is_paused: bool = True) -> None:
        if state := self._requests.get(request_id):
            (self._paused.add if is_paused else self._paused.discard)(request_id)
            for sequence in state.sequences:
                self.scheduler.pause(sequence, is_paused)

    def step(self) -> list[Update]:
        if self._unsent or self._is_held:
            updates, self._unsent = self._unsent, []
            return updates
        try:
            updates = self._take_constraints()
            self._launch_steps()
            if self._in_flight:
                step, wait = self._in_flight.popleft()
                return updates + self._commit(step, wait())
            if self._compiling and not updates:
                pending = self._compiling.values()
                futures.wait(pending, _COMPILING_WAIT_SECONDS, futures.FIRST_COMPLETED)
            return updates
        except BaseException:
            for collection in (self._requests, self._paused, self._in_flight, self._compiling):
                collection.clear()
            self.scheduler.reset()
            if self.speculator:
                self.speculator.reset()
            raise

    def control(self, command: Command) -> None:
        while self._in_flight:
            step, wait = self._in_flight[0]
            self._unsent += self._commit(step, wait())
            self._in_flight.popleft()
        match command:
            case Hold(is_on):
                self._is_held = is_on
            case Abort(request_ids):
                for state in filter(None, map(self._requests.get, request_ids)):
                    self._unsent += self._abort(state)
            case Renew(version, keeps_cache):
                for state in list(self._requests.values()):
                    self._unsent += self._renew(state, keeps_cache)
                    self._unsent.append(Update(state.request.id, 0, version=version))
            case _:
                self.executor.control(command)
        if command.salt is not None:
            self.scheduler.salt = command.salt
            if self.speculator:
                self.speculator.reset()

    def close(self) -> None:
        self._in_flight.clear()
        for compiling in self._compiling.values():
            compiling.cancel()
        self.executor.close()

    def _abort(self, state: _RequestState) -> list[Update]:
        request, first = state.request, next(iter(state.sequences))
        endings = {each.choice: self._report(each) for each in state.sequences}
        choices = list(endings)
        if state.beams or not first.num_new_tokens:  # its sequences are not yet its choices
            choices = list(range(request.params.n))
        for beam in state.sequences if state.beams else ():
            endings[beam.choice].token_ids = beam.token_ids[len(request.prompt) :]
        self.cancel(request.id)
        updates = (endings.get(choice, Update(request.id, choice)) for choice in choices)
        return [replace(update, finish_reason="abort") for update in updates]

    def _renew(self, state: _RequestState, keeps_cache: bool) -> list[Update]:
        """Gives what the old weights have made and that has not been reported."""
        request, first = state.request, next(iter(state.sequences))
        has_begun = first.kv_blocks or first.was_preempted
        # Neither a search nor a prompt's log-probs would mean anything if two versions shared it.
        if state.beams or (has_begun and not first.num_new_tokens):
            is_paused = request.id in self._paused
            self.cancel(request.id)
            self.submit(request)
            self.pause(request.id, is_paused)
            return []
        updates = [self._report(sequence) for sequence in state.sequences]
        # Last first, since each goes to the front of the queue.
        for sequence in reversed(state.sequences):
            self.scheduler.renew(sequence, keeps_cache)
        return [update for update in updates if update.token_ids]

    def _report(self, sequence: Sequence) -> Update:
        """Of the tokens that a steady batch has kept to itself."""
        self.scheduler.steady.leave(sequence)
        token_ids = sequence.token_ids[len(sequence.token_ids) - sequence.num_unreported :]
        update = Update(sequence.request.id, sequence.choice, token_ids, sequence.logprob_rows)
        sequence.num_unreported, sequence.logprob_rows = 0, []
        return update

    def _take_constraints(self) -> list[Update]:
        updates = []
        for sequence in [s for s, future in self._compiling.items() if future.done()]:
            try:
                sequence.constraint, mask = self._compiling.pop(sequence).result()
                sequence.masks, sequence.next = [mask], Next.KNOWN
            except OptionError as error:
                updates.append(self._fail(sequence, str(error)))
        return updates

    def _launch_steps(self) -> None:
        propose = self.speculator.propose if self.speculator else None
        while len(self._in_flight) < self.executor.depth:
            step = self.scheduler.schedule(device_is_idle=not self._in_flight, propose=propose)
            if step is None:
                return
            self._in_flight.append((step, self.executor.launch(step.plan)))
            for sequence, scheduled in step.sequences.items():
                if (state := self._requests[sequence.request.id]).start is None:
                    state.start = scheduled.positions.start, time.monotonic() - state.submitted_at

    def _commit(self, step: PlannedStep, result: PlanResult) -> list[Update]:
        updates: list[Update] = []
        if step.plan.decodes:  # first, since any that leave the steady batch join the others
            num_kept, updates = self.scheduler.steady.commit(result)
            self.scheduler.stats.num_new_tokens += num_kept
        for sequence, scheduled in step.sequences.items():
            if sequence.is_finished:
                continue
            samples = list(map(result.sample, scheduled.samples))
            logprob_rows = [result.logprob_rows[index] for index in scheduled.rows_to_read]
            state = self._requests[sequence.request.id]
            try:
                own = self._commit_chunk(sequence, scheduled, samples, logprob_rows, result.routes)
            except OptionError as error:  # from its constraint
                own = [self._fail(sequence, str(error))]
            if own and state.start and not state.has_reported:
                own[0].num_cached_tokens, own[0].queue_seconds = state.start
                state.has_reported = True
            updates += own
        return updates

    def _commit_chunk(
        self,
        sequence: Sequence,
        scheduled: Scheduled,
        samples: list[SampleResult],
        logprob_rows: list[LogprobRow],
        routes: Any,
    ) -> list[Update]:
        request, updates = sequence.request, []
        if logprob_rows:
            # The logits themselves are how one would look into such a fault.
            is_checked = request.prompt_report.vocabulary != "logits"
            if is_checked and not all(
                math.isfinite(logprob_row.logprob) for logprob_row in logprob_rows
            ):
                return [self._fail(sequence, _NOT_FINITE, blames_model=True)]
            updates.append(Update(request.id, 0, prompt_logprob_rows=logprob_rows))
        _take_routes(sequence, scheduled, routes, scheduled.positions.stop)
        if samples:
            sequence.num_sampling -= 1
            if sequence.num_sampling == 0 and request.params.num_beams == 1:
                sequence.next = Next.KNOWN
            if scheduled.drafts:
                return updates + self._commit_drafts(sequence, scheduled, samples, routes)
            return updates + self._commit_samples(sequence, samples)
        if scheduled.ends_input:
            self._remove(sequence)
            ending = Update(request.id, 0, finish_reason="length")
            ending.expert_routes = sequence.joined_routes()
            updates += [replace(ending, choice=choice) for choice in range(request.params.n)]
        return updates

    def _commit_drafts(
        self, sequence: Sequence, scheduled: Scheduled, samples: list[SampleResult], routes: Any
    ) -> list[Update]:
        """An update for each token, or a stop string would keep the tokens after it."""
        updates, num_accepted = self._commit_samples(sequence, samples[:1]), 0
        for draft, sampled_token in zip(scheduled.drafts, samples[1:], strict=True):
            if sequence.is_finished or draft != sequence.token_ids[-1]:
                break
            num_accepted += 1
            _take_routes(sequence, scheduled, routes, len(sequence.token_ids))
            updates += self._commit_samples(sequence, [sampled_token])
        self.scheduler.cache.settle_drafts(sequence, num_accepted)
        self.scheduler.stats.num_drafted_tokens += len(scheduled.drafts)
        self.scheduler.stats.num_accepted_tokens += num_accepted
        return updates

    def _commit_samples(self, sequence: Sequence, samples: list[SampleResult]) -> list[Update]:
        """Of one position: several are the first tokens of a request's choices."""
        for sampled_token in samples:
            if sampled_token.token_id == ALL_BANNED:
                return [self._fail(sequence, _ALL_BANNED)]
            if sampled_token.token_id < 0 or (
                sampled_token.logprob_row and math.isnan(sampled_token.logprob_row.logprob)
            ):
                return [self._fail(sequence, _NOT_FINITE, blames_model=True)]
        state = self._requests[sequence.request.id]
        if state.beams:
            is_complete = state.beams.offer(sequence, samples[0])
            return self._advance_beams(state, state.beams) if is_complete else []
        if len(samples) == 1:
            return [self._extend(sequence, samples[0])]
        forks = [self._fork(sequence, choice) for choice in range(1, len(samples))]
        return list(map(self._extend, [sequence, *forks], samples))

    def _extend(self, sequence: Sequence, sampled_token: SampleResult) -> Update:
        request, constraint = sequence.request, sequence.constraint
        sequence.token_ids.append(sampled_token.token_id)
        self.scheduler.stats.num_new_tokens += 1
        if self.speculator:
            self.speculator.observe(sequence, sampled_token)
        logprob_rows, sequence.logprob_rows = sequence.logprob_rows, []
        if request.report and sampled_token.logprob_row:
            logprob_rows.append(sampled_token.logprob_row)
        token_ids, sequence.num_unreported = sequence.token_ids[-1 - sequence.num_unreported :], 0
        update = Update(request.id, sequence.choice, token_ids, logprob_rows)
        if sequence.routes:
            update.expert_routes, sequence.routes = sequence.joined_routes(), []
        is_stop = sampled_token.token_id in request.stop_ids
        if constraint and not is_stop:
            constraint.accept(sampled_token.token_id)
            is_stop = constraint.is_complete
        if is_stop or len(sequence.token_ids) - len(request.prompt) == request.max_tokens:
            update.finish_reason = "stop" if is_stop else "length"
            self._remove(sequence)
        elif constraint:
            sequence.masks = [constraint.mask()]
        return update

    def _advance_beams(self, state: _RequestState, search: BeamSearch) -> list[Update]:
        unextended, extensions = dict(state.sequences), search.advance()
        beams = []
        for parent, *_ in extensions:
            # A beam's first extension takes its place, which saves copying it.
            beams.append(parent if parent in unextended else self._fork(parent, 0))
            unextended.pop(parent, None)
        for choice, (beam, extension) in enumerate(zip(beams, extensions, strict=True)):
            beam.token_ids.append(extension.token_id)
            beam.choice, beam.total_logprob, beam.next = choice, extension.total_logprob, Next.KNOWN
            beam.logprob_rows += extension.logprob_rows
        for parent in unextended:
            self._remove(parent)
        self.scheduler.stats.num_new_tokens += len(extensions)
        return [] if extensions else search.results()

    def _fork(self, parent: Sequence, choice: int) -> Sequence:
        child = self.scheduler.fork(parent, choice)
        self._requests[parent.request.id].sequences[child] = None
        if parent.constraint:
            child.constraint = parent.constraint.fork()
        return child

    def _fail(self, sequence: Sequence, error: str, blames_model: bool = False) -> Update:
        self.cancel(sequence.request.id)
        return Update(sequence.request.id, sequence.choice, error=error, blames_model=blames_model)

    def _remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.forget(sequence)
        if compiling := self._compiling.pop(sequence, None):
            compiling.cancel()
        state = self._requests[sequence.request.id]
        del state.sequences[sequence]
        if not state.sequences:
            del self._requests[sequence.request.id]
            self._paused.discard(sequence.request.id)


@cache
def _compiler(process_id: int) -> futures.ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return futures.ThreadPoolExecutor(_COMPILING_THREADS, "megarun-constraint")


def _start_constraint(request: Request) -> tuple[Constraint, bytes]:
    assert request.constraint
    constraint = request.constraint.start()
    return constraint, constraint.mask()


def _take_routes(sequence: Sequence, scheduled: Scheduled, routes: Any, end: int) -> None:
    """Up to position `end`, leaving out what was only computed again."""
    if sequence.num_routed is not None and sequence.num_routed < end:
        offset = scheduled.first_row - scheduled.positions.start
        sequence.routes.append(routes[offset + sequence.num_routed : offset + end].copy())
        sequence.num_routed = end
