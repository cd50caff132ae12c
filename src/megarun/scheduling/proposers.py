"""Where guesses of a sequence's next tokens come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from megarun.scheduling.plan import Executor
from megarun.scheduling.scheduler import Scheduler
from megarun.scheduling.sequence import Next, Sequence

_INDEXED_AT_ONCE = 4096  # tokens, so that a long prompt does not hold up one step
_LONGEST_MATCH = 16  # that is worth telling from a longer one


class Guesses(NamedTuple):
    token_ids: tuple[int, ...] = ()
    match_length: int = 0  # of the n-gram that they followed before; 0 for a model's


class Proposer:
    """As it is, it stands for the model's own prediction layers, whose guesses come with draws."""

    def __init__(self, num_ahead: int = 0, cost: float = 0.0) -> None:
        self.num_ahead = num_ahead  # see `Sequence.num_guesses`; 0 if no model guesses
        self.cost = cost  # of a guess, in steps

    def guess(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, Guesses]:
        """Up to so many of the tokens that follow each sequence's `token_ids`."""
        return {}

    def forget(self, sequence: Sequence) -> None:
        """It has ended."""

    def reset(self) -> None:
        """Forget all that is cached."""


@dataclass(slots=True)
class _Index:
    ends: dict[int, int] = field(default_factory=dict)  # where each hashed n-gram last ended
    num_indexed: int = 4
    lag: int = 0  # how far back the text that it is repeating lies


class Ngrams(Proposer):
    """Guesses that the text goes on as it did where its last few tokens came before."""

    def __init__(self) -> None:
        super().__init__()
        self._indices: dict[Sequence, _Index] = {}

    def guess(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, Guesses]:
        return {sequence: self._guess(sequence, count) for sequence, count in wanted.items()}

    def forget(self, sequence: Sequence) -> None:
        self._indices.pop(sequence, None)

    def reset(self) -> None:
        self._indices.clear()

    def _guess(self, sequence: Sequence, count: int) -> Guesses:
        if (index := self._indices.get(sequence)) is None:
            index = self._indices[sequence] = _Index()
        tokens, ends = sequence.token_ids, index.ends
        length = len(tokens)
        for end in range(index.num_indexed, min(length, index.num_indexed + _INDEXED_AT_ONCE)):
            gram = tuple(tokens[end - 4 : end])
            ends[hash(gram)] = ends[hash(gram[2:])] = end
            index.num_indexed = end + 1
        # The text that it was following wins a tie, which keeps a long copy on its course.
        best = _match_length(tokens, index.lag) if index.lag else 0
        for size in (4, 2):
            end = ends.get(hash(tuple(tokens[-size:])), 0) if best < _LONGEST_MATCH else 0
            if end and (found := _match_length(tokens, length - end)) > best:
                best, index.lag = found, length - end
        if best < 2:
            return Guesses()
        start = length - index.lag
        return Guesses(tuple(tokens[start + at % index.lag] for at in range(count)), best)


def _match_length(tokens: list[int], lag: int) -> int:
    most = min(_LONGEST_MATCH, len(tokens) - lag)
    return next((n for n in range(most) if tokens[-1 - n] != tokens[-1 - n - lag]), most)


class DraftModel(Proposer):
    """A smaller model with a scheduler and a cache of its own, which draws with the same noise.

    It follows each sequence with one that shares its list of tokens. Its guesses so far are that
    one's drafts, and are never accepted, so there is nothing to take back when they prove wrong.
    """

    def __init__(
        self, scheduler: Scheduler, executor: Executor, max_length: int, cost: float
    ) -> None:
        super().__init__(1, cost)
        self.scheduler, self._executor, self._max_length = scheduler, executor, max_length
        self._followers: dict[Sequence, Sequence] = {}

    def guess(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, Guesses]:
        counts = {}
        for sequence, count in wanted.items():
            if (count := min(count, self._max_length - len(sequence.token_ids))) > 0:
                counts[self._follower(sequence)] = count
        found: dict[Sequence, list[int]] = {follower: [] for follower in counts}
        for depth in range(max(counts.values(), default=0)):
            self._guess_next({f: found[f] for f in counts if len(found[f]) == depth < counts[f]})
        guessed = (sequence for sequence in wanted if self._followers.get(sequence) in found)
        return {sequence: Guesses(tuple(found[self._followers[sequence]])) for sequence in guessed}

    def forget(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self.scheduler.remove(follower)

    def reset(self) -> None:
        self._followers.clear()
        self.scheduler.reset()

    def _follower(self, sequence: Sequence) -> Sequence:
        if sequence not in self._followers:
            request = replace(sequence.request, report=None, prompt_rows=(), adapter=0)
            follower = Sequence(request, sequence.token_ids, sequence.choice, next=Next.AWAITED)
            self._followers[sequence] = follower
            self.scheduler.add(follower)
        self._followers[sequence].masks = sequence.masks[:1]
        return self._followers[sequence]

    def _guess_next(self, found: dict[Sequence, list[int]]) -> None:
        """One step, which a follower that is far behind spends on catching up."""
        for follower, token_ids in found.items():
            follower.drafts, follower.next = list(token_ids), Next.KNOWN
        if step := self.scheduler.schedule(device_is_idle=True):
            all_draws = iter(self._executor.launch(step.plan)().draws)
            for follower, scheduled in step.sequences.items():
                draws = list(islice(all_draws, scheduled.num_draws))
                if draws and scheduled.drafts == found[follower] and draws[-1].token_id >= 0:
                    found[follower].append(draws[-1].token_id)
                follower.num_drawing = 0
                self.scheduler.cache.settle_drafts(follower, 0)
        for follower in found:
            follower.drafts, follower.next = [], Next.AWAITED
