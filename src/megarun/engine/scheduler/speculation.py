"""Speculative decoding: where drafts come from, and how many each sequence gets.

A draft is right if it equals the token that is sampled in its place, so none can change an answer.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from megarun.engine.scheduler.plan import Executor, SampleResult
from megarun.engine.scheduler.scheduler import Scheduler
from megarun.engine.scheduler.sequence import Next, Sequence
from megarun.errors import OptionError

_INDEXED_AT_ONCE = 4096  # tokens, so that a long prompt does not hold up one step
_LONGEST_MATCH = 16  # that is worth telling from a longer one

MAX_DRAFTS = 7
_MAX_PENDING = 4  # accepted tokens that a recurrent state may lag behind by
_HOPELESS = 0.85  # no time is spent on proposing when a draft must be likelier than this
_LEAST_CHANCE = 0.15
_MOST_ASKED_OF_NAMED = 0.8
_PROBE_TOKENS = 32  # how often a sequence that has backed off tries a model's proposals again
# The chance that a proposal is right, until a sequence's own record says otherwise. The first is
# for a model's; the others are by the bit length of the match that an n-gram's continues.
_FIRST_CHANCES = (0.7, 0.1, 0.12, 0.5, 0.8, 0.93)
_LEARNING_RATE = 0.125


class Proposal(NamedTuple):
    token_ids: tuple[int, ...] = ()
    match_length: int = 0  # of the n-gram that they followed before; 0 for a model's


class Proposer:
    """As it is, it stands for the model's own MTP layers, whose proposals come with samples."""

    def __init__(self, num_ahead: int = 0, cost: float = 0.0) -> None:
        self.num_ahead = num_ahead  # see `Sequence.num_proposed`; 0 if no model proposes
        self.cost = cost  # of a proposal, in steps

    def propose(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, Proposal]:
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
    """Proposes that the text goes on as it did where its last few tokens came before."""

    def __init__(self) -> None:
        super().__init__()
        self._indices: dict[Sequence, _Index] = {}

    def propose(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, Proposal]:
        return {sequence: self._propose(sequence, count) for sequence, count in wanted.items()}

    def forget(self, sequence: Sequence) -> None:
        self._indices.pop(sequence, None)

    def reset(self) -> None:
        self._indices.clear()

    def _propose(self, sequence: Sequence, count: int) -> Proposal:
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
            return Proposal()
        start = length - index.lag
        return Proposal(tuple(tokens[start + at % index.lag] for at in range(count)), best)


def _match_length(tokens: list[int], lag: int) -> int:
    most = min(_LONGEST_MATCH, len(tokens) - lag)
    return next((n for n in range(most) if tokens[-1 - n] != tokens[-1 - n - lag]), most)


class DraftModel(Proposer):
    """A smaller model with a scheduler and a cache of its own, which samples with the same noise.

    It follows each sequence with one that shares its list of tokens. Its proposals so far are that
    one's drafts, and are never accepted, so there is nothing to take back when they prove wrong.
    """

    def __init__(
        self, scheduler: Scheduler, executor: Executor, max_length: int, cost: float
    ) -> None:
        super().__init__(1, cost)
        assert scheduler.policy.min_steady_batch is None  # its samples are never committed
        self.scheduler, self._executor, self._max_length = scheduler, executor, max_length
        self._followers: dict[Sequence, Sequence] = {}

    def propose(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, Proposal]:
        counts = {}
        for sequence, count in wanted.items():
            if (count := min(count, self._max_length - len(sequence.token_ids))) > 0:
                counts[self._follower(sequence)] = count
        found: dict[Sequence, list[int]] = {follower: [] for follower in counts}
        for depth in range(max(counts.values(), default=0)):
            self._propose_next({f: found[f] for f in counts if len(found[f]) == depth < counts[f]})
        proposed = (sequence for sequence in wanted if self._followers.get(sequence) in found)
        return {
            sequence: Proposal(tuple(found[self._followers[sequence]])) for sequence in proposed
        }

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

    def _propose_next(self, found: dict[Sequence, list[int]]) -> None:
        """One step, which a follower that is far behind spends on catching up."""
        for follower, token_ids in found.items():
            follower.drafts, follower.next = list(token_ids), Next.KNOWN
        if step := self.scheduler.schedule(device_is_idle=True):
            result = self._executor.launch(step.plan)()
            for follower, scheduled in step.sequences.items():
                samples = list(map(result.sample, scheduled.samples))
                if samples and scheduled.drafts == found[follower] and samples[-1].token_id >= 0:
                    found[follower].append(samples[-1].token_id)
                follower.num_sampling = 0
                self.scheduler.cache.settle_drafts(follower, 0)
        for follower in found:
            follower.drafts, follower.next = [], Next.AWAITED


@dataclass(slots=True)
class _Record:
    chances: list[float] = field(default_factory=lambda: list(_FIRST_CHANCES))
    proposal: Proposal = field(default_factory=Proposal)  # of what follows the host's tokens


def _kind(match_length: int) -> int:
    return min(match_length.bit_length(), len(_FIRST_CHANCES) - 1)


class Speculator:
    def __init__(self, proposer: Proposer, token_cost: float, is_named: bool = False) -> None:
        """A step of n tokens takes about `1 + n * token_cost`.

        A proposer that was asked for by name gets at least one draft whenever it has a proposal.
        """
        self.proposer, self._token_cost, self._is_named = proposer, token_cost, is_named
        self._records: dict[Sequence, _Record] = {}

    def propose(self, ready: list[Sequence], budget: int, num_steady: int) -> None:
        num_tokens = num_steady + sum(sequence.num_pending for sequence in ready)
        if self.proposer.num_ahead:
            self._ask_for_proposals(ready, num_steady)
        least, spare = self._least_chance(num_tokens), budget - num_tokens
        if least > _HOPELESS or spare <= 0:
            return
        records = {s: self._record(s) for s in islice(filter(_is_decoding, ready), spare)}
        wanted = {}
        for sequence, record in records.items():
            if not self.proposer.num_ahead:
                wanted[sequence] = MAX_DRAFTS + sequence.num_sampling
            elif not (record.proposal.token_ids or sequence.num_sampling):
                wanted[sequence] = self._num_worthwhile(sequence, 0, least)
        for sequence, proposal in self.proposer.propose(wanted).items():
            records[sequence].proposal = proposal
        for sequence, record in records.items():
            if token_ids := record.proposal.token_ids[sequence.num_sampling :]:
                count = self._num_worthwhile(sequence, record.proposal.match_length, least)
                sequence.drafts = _allowed(sequence, token_ids[: min(count, spare)])
                spare -= len(sequence.drafts)

    def observe(self, sequence: Sequence, sampled_token: SampleResult) -> None:
        """Every proposal is scored, whether or not it was a draft, so backing off costs no news."""
        if (record := self._records.get(sequence)) is None:
            return
        token_ids, match_length = record.proposal
        if token_ids:
            is_right, kind = token_ids[0] == sampled_token.token_id, _kind(match_length)
            record.chances[kind] += _LEARNING_RATE * (is_right - record.chances[kind])
            record.proposal = Proposal(token_ids[1:] * is_right, match_length and match_length + 1)
        if sampled_token.proposal:
            record.proposal = Proposal(sampled_token.proposal)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.proposer.forget(sequence)

    def reset(self) -> None:
        self._records.clear()
        self.proposer.reset()

    def _record(self, sequence: Sequence) -> _Record:
        if sequence not in self._records:
            self._records[sequence] = _Record()
        return self._records[sequence]

    def _least_chance(self, num_tokens: int) -> float:
        """A right draft saves the time that a step takes for each of its tokens."""
        cost = num_tokens * self._token_cost
        least = max(_LEAST_CHANCE, (cost + self.proposer.cost) / (1 + cost))
        return min(least, _MOST_ASKED_OF_NAMED) if self._is_named else least

    def _ask_for_proposals(self, ready: list[Sequence], num_steady: int) -> None:
        least = self._least_chance(len(ready) + num_steady)
        for sequence in ready:
            request, is_wanted = sequence.request, False
            if least <= _HOPELESS and request.params.num_beams == 1 and request.max_tokens > 2:
                is_probe = sequence.num_new_tokens % _PROBE_TOKENS == 0
                is_wanted = self._is_named or is_probe or self._record(sequence).chances[0] > least
            sequence.num_proposed = self.proposer.num_ahead * is_wanted

    def _num_worthwhile(self, sequence: Sequence, match_length: int, least: float) -> int:
        most = min(MAX_DRAFTS, sequence.request.max_tokens - sequence.num_new_tokens - 1)
        chances, chance, count = self._records[sequence].chances, 1.0, 0
        while count < most:
            chance *= chances[_kind(match_length and match_length + count)]
            if chance < least and (count or not self._is_named):
                break
            count += 1
        return count


def _is_decoding(sequence: Sequence) -> bool:
    has_started = bool(sequence.kv_blocks) and sequence.num_new_tokens > 0
    is_beam = sequence.request.params.num_beams > 1
    return has_started and sequence.num_pending <= _MAX_PENDING and not is_beam


def _allowed(sequence: Sequence, token_ids: tuple[int, ...]) -> list[int]:
    """The first of them, after which the answer could go on. Leaves a mask for each."""
    drafts: list[int] = []
    del sequence.masks[1:]
    with suppress(OptionError):  # which the request will meet if it really gets that far
        constraint = sequence.constraint.fork() if sequence.constraint and token_ids else None
        for token_id in token_ids:
            if token_id < 0 or token_id in sequence.request.stop_ids:
                break
            if constraint:
                byte = sequence.masks[-1][token_id // 8 : token_id // 8 + 1]
                if not int.from_bytes(byte) >> token_id % 8 & 1:
                    break
                constraint.accept(token_id)
                if constraint.is_complete:
                    break
                sequence.masks.append(constraint.mask())
            drafts.append(token_id)
    return drafts
