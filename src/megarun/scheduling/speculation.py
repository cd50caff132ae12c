"""How many drafts each sequence gets: those whose chance of being right repays their cost.

A draft is right if it equals the token that is drawn in its place, so none can change an answer.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from megarun.errors import OptionError
from megarun.scheduling.plan import DrawResult
from megarun.scheduling.proposers import Guesses, Proposer
from megarun.scheduling.sequence import Sequence

MAX_DRAFTS = 7
_MAX_PENDING = 4  # accepted tokens that a recurrent state may lag behind by
_HOPELESS = 0.85  # no time is spent on guessing when a draft must be likelier than this
_LEAST_CHANCE = 0.15
_MOST_ASKED_OF_NAMED = 0.8
_PROBE_TOKENS = 32  # how often a sequence that has backed off tries a model's guesses again
# The chance that a guess is right, until a sequence's own record says otherwise. The first is for
# a model's; the others are by the bit length of the match that an n-gram's continues.
_FIRST_CHANCES = (0.7, 0.1, 0.12, 0.5, 0.8, 0.93)
_LEARNING_RATE = 0.125


@dataclass(slots=True)
class _Record:
    chances: list[float] = field(default_factory=lambda: list(_FIRST_CHANCES))
    guesses: Guesses = field(default_factory=Guesses)  # of what follows the host's tokens


def _kind(match_length: int) -> int:
    return min(match_length.bit_length(), len(_FIRST_CHANCES) - 1)


class Speculator:
    def __init__(self, proposer: Proposer, token_cost: float, is_named: bool = False) -> None:
        """A step of n tokens takes about `1 + n * token_cost`.

        A proposer that was asked for by name gets at least one draft whenever it has a guess.
        """
        self.proposer, self._token_cost, self._is_named = proposer, token_cost, is_named
        self._records: dict[Sequence, _Record] = {}

    def propose(self, ready: list[Sequence], budget: int) -> None:
        num_tokens = sum(sequence.num_pending for sequence in ready)
        if self.proposer.num_ahead:
            self._ask_for_guesses(ready)
        least, spare = self._least_chance(num_tokens), budget - num_tokens
        if least > _HOPELESS or spare <= 0:
            return
        records = {s: self._record(s) for s in islice(filter(_is_decoding, ready), spare)}
        wanted = {}
        for sequence, record in records.items():
            if not self.proposer.num_ahead:
                wanted[sequence] = MAX_DRAFTS + sequence.num_drawing
            elif not (record.guesses.token_ids or sequence.num_drawing):
                wanted[sequence] = self._num_worthwhile(sequence, 0, least)
        for sequence, guesses in self.proposer.guess(wanted).items():
            records[sequence].guesses = guesses
        for sequence, record in records.items():
            if token_ids := record.guesses.token_ids[sequence.num_drawing :]:
                count = self._num_worthwhile(sequence, record.guesses.match_length, least)
                sequence.drafts = _allowed(sequence, token_ids[: min(count, spare)])
                spare -= len(sequence.drafts)

    def observe(self, sequence: Sequence, drawn: DrawResult) -> None:
        """Every guess is scored, whether or not it was a draft, so backing off costs no news."""
        if (record := self._records.get(sequence)) is None:
            return
        token_ids, match_length = record.guesses
        if token_ids:
            is_right, kind = token_ids[0] == drawn.token_id, _kind(match_length)
            record.chances[kind] += _LEARNING_RATE * (is_right - record.chances[kind])
            record.guesses = Guesses(token_ids[1:] * is_right, match_length and match_length + 1)
        if drawn.guesses:
            record.guesses = Guesses(drawn.guesses)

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

    def _ask_for_guesses(self, ready: list[Sequence]) -> None:
        least = self._least_chance(len(ready))
        for sequence in ready:
            request, is_wanted = sequence.request, False
            if least <= _HOPELESS and request.options.num_beams == 1 and request.max_tokens > 2:
                is_probe = sequence.num_new_tokens % _PROBE_TOKENS == 0
                is_wanted = self._is_named or is_probe or self._record(sequence).chances[0] > least
            sequence.num_guesses = self.proposer.num_ahead * is_wanted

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
    has_started = bool(sequence.holdings) and sequence.num_new_tokens > 0
    is_beam = sequence.request.options.num_beams > 1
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
