"""Tries the usual causes of a gap on a sample: each is fitted, and gives the error that is left."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarun.jobs.audit.rollouts import Scored, error_of

_MOST_K = 1024
_USUAL_KS = (5, 10, 20, 40, 50, 64, 100)
_PS = (*(percent / 100 for percent in range(5, 100)), 0.995, 0.999)


class Trial(NamedTuple):
    cause: str
    detail: str
    error: float


class Sample:
    """Scored tokens, end to end, with the distributions that they were read from."""

    def __init__(self, scored: Sequence[Scored]) -> None:
        self._scored = scored
        self._rows = torch.cat(
            [each.distributions for each in scored if each.distributions is not None]
        )
        self._targets = torch.tensor([[i] for each in scored for i in each.rollout.token_ids])
        self._temperatures = torch.tensor(
            [[each.rollout.temperature] for each in scored for _ in each.rollout.token_ids]
        )
        self._theirs = np.concatenate([each.rollout.logprobs for each in scored])
        self._gaps = np.concatenate([each.gaps for each in scored])
        self.error = error_of(self._gaps)

    def trials(self) -> list[Trial]:
        groups = [self._temperature()], [*self._shifts()], [*self._filters()]
        # Of equals, the first is the simplest.
        best = (min(group, key=lambda trial: round(trial.error, 4)) for group in groups)
        return [trial for trial in best if math.isfinite(trial.error)]  # one token cannot shift

    def _temperature(self) -> Trial:
        def error_at(temperature: float) -> float:
            rows = self._rows / temperature
            logprobs = rows.gather(1, self._targets)[:, 0] - rows.logsumexp(1)
            return error_of(self._theirs - logprobs.double().numpy())

        best, spread = 1.0, 3.0
        for _ in range(7):  # ever finer grids, from 0.05 to 20
            best = min((best * math.exp(spread * i / 4) for i in range(-4, 5)), key=error_at)
            spread /= 4
        best = min(round(best, 2) or best, best, key=lambda each: round(error_at(each), 4))
        return Trial(
            "temperature", f"the log-probs are those of temperature {best:.3g}", error_at(best)
        )

    def _shifts(self) -> Iterator[Trial]:
        for name, theirs, ours in (
            ("before", slice(1, None), slice(None, -1)),
            ("after", slice(None, -1), slice(1, None)),
        ):
            gaps = [each.rollout.logprobs[theirs] - each.logprobs[ours] for each in self._scored]
            detail = f"each log-prob belongs to the token {name}"
            yield Trial("shifted", detail, error_of(np.concatenate(gaps)))
            gaps = [_gaps_across_rows(each, theirs, ours) for each in self._scored]
            detail = f"each log-prob is read from the logits of the position {name}"
            yield Trial("shifted", detail, error_of(np.concatenate(gaps)))

    def _filters(self) -> Iterator[Trial]:
        """Renormalising raises each log-prob by the log of the probability that was kept."""
        ranked = (self._rows / self._temperatures).softmax(1).sort(descending=True).values
        masses = ranked.cumsum(1)  # [tokens, vocabulary]

        def trial(what: str, kept: Tensor) -> Trial:
            error = error_of(self._gaps + kept.double().log().numpy())
            return Trial("filtered", f"the log-probs are renormalised after {what}", error)

        def nucleus(p: float, total: Tensor) -> Tensor:
            last = torch.searchsorted(masses, p * total).clamp(max=masses.shape[1] - 1)
            return masses.gather(1, last)[:, 0]

        for k in range(1, min(_MOST_K + 1, masses.shape[1])):
            yield trial(f"top-k {k}", masses[:, k - 1])
        for p in _PS:
            yield trial(f"top-p {p}", nucleus(p, masses[:, -1:]))
        for k in (k for k in _USUAL_KS if k < masses.shape[1]):
            for p in _PS:
                yield trial(f"top-k {k} and top-p {p}", nucleus(p, masses[:, k - 1 : k]))


def _gaps_across_rows(scored: Scored, theirs: slice, ours: slice) -> np.ndarray:
    assert scored.distributions is not None
    rollout = scored.rollout
    rows = (scored.distributions[ours] / rollout.temperature).log_softmax(1)
    targets = torch.tensor(rollout.token_ids)[theirs, None]
    return np.asarray(rollout.logprobs[theirs] - rows.gather(1, targets)[:, 0].numpy())
