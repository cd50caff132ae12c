"""Beam search, with Megatron-LM's scoring and stopping rule."""

import math
from dataclasses import replace
from typing import NamedTuple

from megarun.engine.messages import Reading, Request, Update
from megarun.engine.plan import Drawn
from megarun.engine.sequence import Sequence
from megarun.results import FinishReason


class Extension(NamedTuple):
    """A beam, and a token to add to it."""

    beam: Sequence
    token_id: int
    total_logprob: float
    readings: list[Reading]  # none, or the token's


class BeamSearch:
    """Collects each live beam's candidates, then says which go on."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._width = request.options.num_beams
        self._offers: list[tuple[Sequence, Drawn]] = []
        self._num_live = 1
        self._finished: list[Update] = []

    def offer(self, beam: Sequence, drawn: Drawn) -> bool:
        """Returns whether every live beam has now made its offer."""
        self._offers.append((beam, drawn))
        return len(self._offers) == self._num_live

    def advance(self) -> list[Extension]:
        """The next live beams, or none if the search is over."""
        length = self._offers[0][0].num_new_tokens + 1
        ranked = self._rank_extensions()
        self._offers.clear()
        may_stop = length > self._request.options.min_tokens
        live: list[Extension] = []
        for rank, extension in enumerate(ranked):
            if extension.token_id not in self._request.stop_ids:
                live.append(extension)
            elif may_stop and rank < self._width:
                self._finish(extension, length, "stop")
            if len(live) == self._width:
                break
        self._num_live = len(live)

        best_total = max((extension.total_logprob for extension in ranked), default=-math.inf)
        is_full = len(self._finished) == self._width
        if is_full and _score_of(self._finished[-1]) >= self._score(best_total, length):
            return []
        if length < self._request.max_tokens:
            return live
        for extension in live:
            self._finish(extension, length, "length")
        return []

    def results(self) -> list[Update]:
        wanted = self._request.options.n
        if len(self._finished) < wanted:
            problem = f"the options leave only {len(self._finished)} beams, fewer than n={wanted}"
            return [Update(self._request.id, 0, error=problem)]
        return [replace(best, choice=rank) for rank, best in enumerate(self._finished[:wanted])]

    def _rank_extensions(self) -> list[Extension]:
        ranked = []
        # Offers arrive in an order that depends on the batch, which must not settle ties.
        for beam, drawn in sorted(self._offers, key=lambda offer: offer[0].choice):
            for token_id, logprob, noisy_logprob, raw_logprob in drawn.candidates:
                readings = [replace(drawn.reading, logprob=raw_logprob)] if drawn.reading else []
                extension = Extension(beam, token_id, beam.total_logprob + logprob, readings)
                ranked.append((beam.total_logprob + noisy_logprob, extension))
        ranked.sort(key=lambda entry: -entry[0])
        return [extension for _, extension in ranked]

    def _finish(self, extension: Extension, length: int, reason: FinishReason) -> None:
        beam = extension.beam
        hypothesis = Update(
            self._request.id,
            choice=0,
            token_ids=[*beam.token_ids[len(self._request.prompt) :], extension.token_id],
            readings=beam.readings + extension.readings,
            finish_reason=reason,
            score=self._score(extension.total_logprob, length),
        )
        ranked = sorted([*self._finished, hypothesis], key=_score_of, reverse=True)
        self._finished = ranked[: self._width]

    def _score(self, total_logprob: float, length: int) -> float:
        return total_logprob / math.pow(length, self._request.options.length_penalty)


def _score_of(hypothesis: Update) -> float:
    assert hypothesis.score is not None
    return hypothesis.score
