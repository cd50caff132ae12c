"""Beam search, with Megatron-LM's scoring and stopping rule."""

import math
from bisect import insort
from collections.abc import Iterator
from dataclasses import replace
from heapq import merge
from itertools import starmap
from typing import NamedTuple

from megarun.engine.scheduler.messages import LogprobRow, Request, Update
from megarun.engine.scheduler.plan import SampleResult
from megarun.engine.scheduler.sequence import Sequence
from megarun.results import FinishReason


class Extension(NamedTuple):
    """A beam, and a token to add to it."""

    beam: Sequence
    token_id: int
    total_logprob: float
    logprob_rows: list[LogprobRow]  # none, or the token's


class BeamSearch:
    """Collects each live beam's candidates, then says which go on."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._width = request.params.num_beams
        self._offers: list[tuple[Sequence, SampleResult]] = []
        self._num_live = 1
        self._finished: list[Update] = []

    def offer(self, beam: Sequence, sampled_token: SampleResult) -> bool:
        """Returns whether every live beam has now made its offer."""
        self._offers.append((beam, sampled_token))
        return len(self._offers) == self._num_live

    def advance(self) -> list[Extension]:
        """The next live beams, or none if the search is over."""
        length = self._offers[0][0].num_new_tokens + 1
        best_total = max(
            beam.total_logprob + float(sampled_token.candidates.logprobs.max())
            for beam, sampled_token in self._offers
            if sampled_token.candidates
        )
        may_stop = length > self._request.params.min_tokens
        live: list[Extension] = []
        for rank, extension in enumerate(self._rank_extensions()):
            if extension.token_id not in self._request.stop_ids:
                live.append(extension)
            elif may_stop and rank < self._width:
                self._finish(extension, length, "stop")
            if len(live) == self._width:
                break
        self._offers.clear()
        self._num_live = len(live)

        is_full = len(self._finished) == self._width
        if is_full and _score_of(self._finished[-1]) >= self._score(best_total, length):
            return []
        if length < self._request.max_tokens:
            return live
        for extension in live:
            self._finish(extension, length, "length")
        return []

    def results(self) -> list[Update]:
        """Best first. If fewer than `n` texts are possible, the rest are empty and score -inf."""
        request = self._request
        if not self._finished:
            return [Update(request.id, 0, error="the options leave no token for a beam to take")]
        impossible = Update(request.id, 0, finish_reason="length", score=-math.inf)
        ranked = self._finished + [impossible] * request.params.n
        return [replace(ranked[rank], choice=rank) for rank in range(request.params.n)]

    def _rank_extensions(self) -> Iterator[Extension]:
        # Offers arrive in an order that depends on the batch, which must not settle ties.
        offers = sorted(self._offers, key=lambda offer: offer[0].choice)
        ranked = merge(*starmap(_extensions_of, offers), key=lambda entry: -entry[0])
        return (extension for _, extension in ranked)

    def _finish(self, extension: Extension, length: int, reason: FinishReason) -> None:
        beam = extension.beam
        hypothesis = Update(
            self._request.id,
            choice=0,
            token_ids=[*beam.token_ids[len(self._request.prompt) :], extension.token_id],
            logprob_rows=beam.logprob_rows + extension.logprob_rows,
            finish_reason=reason,
            score=self._score(extension.total_logprob, length),
            expert_routes=beam.joined_routes(),
        )
        insort(self._finished, hypothesis, key=lambda other: -_score_of(other))
        del self._finished[self._width :]

    def _score(self, total_logprob: float, length: int) -> float:
        return total_logprob / math.pow(length, self._request.params.length_penalty)


def _extensions_of(
    beam: Sequence, sampled_token: SampleResult
) -> Iterator[tuple[float, Extension]]:
    """Best first, each with what it is ranked by. Gumbel noise makes that ranking a sample."""
    assert sampled_token.candidates
    for candidate in zip(*sampled_token.candidates, strict=True):
        token_id, logprob, noisy_logprob, raw_logprob = (value.item() for value in candidate)
        if not logprob > -math.inf:
            continue
        logprob_rows = (
            [replace(sampled_token.logprob_row, logprob=raw_logprob)]
            if sampled_token.logprob_row
            else []
        )
        extension = Extension(beam, token_id, beam.total_logprob + logprob, logprob_rows)
        yield beam.total_logprob + noisy_logprob, extension


def _score_of(hypothesis: Update) -> float:
    assert hypothesis.score is not None
    return hypothesis.score
