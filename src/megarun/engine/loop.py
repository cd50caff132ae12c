"""The step loop: plan, launch, and commit what comes back."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from megarun.engine.beams import BeamSearch
from megarun.engine.messages import Limits, Request, Stats, Update
from megarun.engine.plan import NO_TOKEN, Drawn, Executor, Outcome
from megarun.engine.scheduler import Scheduler, Step
from megarun.engine.sequence import Next, Sequence

_NOT_FINITE = (
    "no token could be drawn: the logits were not finite, or the options banned every token "
    "(a model that overflows float16 needs dtype='bfloat16')"
)


@dataclass
class _Family:
    """The live sequences of one request."""

    sequences: list[Sequence]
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
        self._in_flight: deque[tuple[Step, Callable[[], Outcome]]] = deque()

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
        self._families[request.id] = _Family([sequence], beams)
        self.scheduler.add(sequence)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        if family := self._families.get(request_id):
            for sequence in list(family.sequences):
                if choice in (None, sequence.choice):
                    self._remove(sequence)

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

    def _commit(self, step: Step, outcome: Outcome) -> list[Update]:
        updates: list[Update] = []
        all_draws, all_readouts = iter(outcome.draws), iter(outcome.readouts)
        for sequence, num_draws, num_readouts, ends_input in step.shares:
            draws = list(islice(all_draws, num_draws))
            readings = list(islice(all_readouts, num_readouts))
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

    def _commit_draws(self, sequence: Sequence, draws: list[Drawn]) -> list[Update]:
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
        forks = [self._fork(sequence, choice) for choice in reversed(range(1, len(draws)))]
        return list(map(self._extend, [sequence, *reversed(forks)], draws))

    def _extend(self, sequence: Sequence, drawn: Drawn) -> Update:
        request = sequence.request
        sequence.append(drawn.token_id)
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
        parents, extensions = list(family.sequences), search.advance()
        for choice, (parent, token_id, total_logprob, readings) in enumerate(extensions):
            beam = self._fork(parent, choice)
            beam.append(token_id)
            beam.total_logprob, beam.next = total_logprob, Next.KNOWN
            beam.readings += readings
        for parent in parents:
            self._remove(parent)
        self.scheduler.stats.num_new_tokens += len(extensions)
        return [] if extensions else search.results()

    def _fork(self, parent: Sequence, choice: int) -> Sequence:
        child = self.scheduler.fork(parent, choice)
        self._families[parent.request.id].sequences.append(child)
        return child

    def _remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        family = self._families[sequence.request.id]
        family.sequences.remove(sequence)
        if not family.sequences:
            del self._families[sequence.request.id]
