"""The step loop: plan, launch, and commit what comes back."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any

from megarun.scheduling.beams import BeamSearch
from megarun.scheduling.messages import Command, Limits, Request, Stats, Update, raise_first_error
from megarun.scheduling.plan import NO_TOKEN, DrawResult, Executor, PlanResult
from megarun.scheduling.scheduler import PlannedStep, Scheduler
from megarun.scheduling.sequence import Next, Sequence

_NOT_FINITE = (
    "no token could be drawn: the logits were not finite, or the options banned every token "
    "(a model that overflows float16 needs dtype='bfloat16')"
)


@dataclass
class _Family:
    """The live sequences of one request."""

    sequences: dict[Sequence, None]
    beams: BeamSearch | None


class StepLoop:
    """The `Engine` that schedules. Its executor may be one device or many."""

    def __init__(self, scheduler: Scheduler, executor: Executor, limits: Limits) -> None:
        # A token in flight is named by its place in the previous step, and no further back.
        assert executor.depth <= 2 or not scheduler.policy.run_ahead
        self.scheduler = scheduler
        self.executor = executor
        self.limits = limits
        self._families: dict[int, _Family] = {}
        self._in_flight: deque[tuple[PlannedStep, Callable[[], PlanResult]]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._families and not self._in_flight

    @property
    def stats(self) -> Stats:
        scheduler = self.scheduler
        return replace(
            scheduler.stats,
            num_used_blocks=scheduler.pool.num_blocks - scheduler.pool.num_free,
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
        )

    def submit(self, request: Request) -> None:
        assert request.id not in self._families
        sequence = Sequence(request, list(request.prompt))
        beams = BeamSearch(request) if request.options.num_beams > 1 else None
        self._families[request.id] = _Family({sequence: None}, beams)
        self.scheduler.add(sequence)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        if family := self._families.get(request_id):
            for sequence in list(family.sequences):
                if choice in (None, sequence.choice):
                    self._remove(sequence)

    def pause(self, request_id: int, is_paused: bool = True) -> None:
        raise NotImplementedError

    def step(self) -> list[Update]:
        try:
            self._launch_steps()
            if not self._in_flight:
                return []
            step, wait = self._in_flight.popleft()
            return self._commit(step, wait())
        except BaseException:
            self._families.clear()
            self._in_flight.clear()
            self.scheduler.reset()
            raise

    def control(self, command: Command) -> list[Any]:
        for index, (step, wait) in enumerate(list(self._in_flight)):
            self._in_flight[index] = step, repeat(wait()).__next__
        results = raise_first_error(self.executor.control(command))
        if command.salt is not None:
            self.scheduler.salt = command.salt
        return results

    def close(self) -> None:
        self._in_flight.clear()
        self.executor.close()

    def _launch_steps(self) -> None:
        while len(self._in_flight) < self.executor.depth:
            step = self.scheduler.schedule(device_is_idle=not self._in_flight)
            if step is None:
                return
            self._in_flight.append((step, self.executor.launch(step.plan)))
            self.scheduler.stats.num_steps += 1

    def _commit(self, step: PlannedStep, result: PlanResult) -> list[Update]:
        updates: list[Update] = []
        all_draws, all_readings = iter(result.draws), iter(result.readings)
        for sequence, num_draws, num_readings, ends_input in step.sequences:
            draws = list(islice(all_draws, num_draws))
            readings = list(islice(all_readings, num_readings))
            request = sequence.request
            if sequence.is_finished:
                continue
            if readings:
                updates.append(Update(request.id, 0, prompt_readings=readings))
            if draws:
                updates += self._commit_draws(sequence, draws)
            elif ends_input:
                self._remove(sequence)
                choices = range(request.options.n)
                updates += [Update(request.id, c, finish_reason="length") for c in choices]
        return updates

    def _commit_draws(self, sequence: Sequence, draws: list[DrawResult]) -> list[Update]:
        request_id = sequence.request.id
        sequence.num_drawing -= 1
        if any(drawn.token_id == NO_TOKEN for drawn in draws):
            self.cancel(request_id)
            return [Update(request_id, sequence.choice, error=_NOT_FINITE)]
        family = self._families[request_id]
        if family.beams:
            is_complete = family.beams.offer(sequence, draws[0])
            return self._advance_beams(family, family.beams) if is_complete else []
        if sequence.num_drawing == 0:
            sequence.next = Next.KNOWN
        forks = [self._fork(sequence, choice) for choice in range(1, len(draws))]
        return list(map(self._extend, [sequence, *forks], draws))

    def _extend(self, sequence: Sequence, drawn: DrawResult) -> Update:
        request = sequence.request
        sequence.token_ids.append(drawn.token_id)
        self.scheduler.stats.num_new_tokens += 1
        readings = [drawn.reading] if drawn.reading else []
        update = Update(request.id, sequence.choice, [drawn.token_id], readings)
        if drawn.token_id in request.stop_ids:
            update.finish_reason = "stop"
        elif len(sequence.token_ids) - len(request.prompt) == request.max_tokens:
            update.finish_reason = "length"
        if update.finish_reason:
            self._remove(sequence)
        return update

    def _advance_beams(self, family: _Family, search: BeamSearch) -> list[Update]:
        unextended, extensions = dict(family.sequences), search.advance()
        beams = []
        for parent, *_ in extensions:
            # A beam's first extension takes its place, which saves copying it.
            beams.append(parent if parent in unextended else self._fork(parent, 0))
            unextended.pop(parent, None)
        for choice, (beam, extension) in enumerate(zip(beams, extensions, strict=True)):
            beam.token_ids.append(extension.token_id)
            beam.choice, beam.total_logprob, beam.next = choice, extension.total_logprob, Next.KNOWN
            beam.readings += extension.readings
        for parent in unextended:
            self._remove(parent)
        self.scheduler.stats.num_new_tokens += len(extensions)
        return [] if extensions else search.results()

    def _fork(self, parent: Sequence, choice: int) -> Sequence:
        child = self.scheduler.fork(parent, choice)
        self._families[parent.request.id].sequences[child] = None
        return child

    def _remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        family = self._families[sequence.request.id]
        del family.sequences[sequence]
        if not family.sequences:
            del self._families[sequence.request.id]
