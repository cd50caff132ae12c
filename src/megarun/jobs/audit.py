"""Scores another engine's rollouts with the trainer's save, and looks for the cause of a gap."""

import heapq
import logging
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarun.checkpoint.loader import Save
from megarun.engine.frontend.prompts import check_token_ids
from megarun.engine.frontend.tasks import LogprobsTask
from megarun.engine.scheduler.messages import Limits, LogprobRow, LogprobsSpec, Update
from megarun.errors import DivergedError, MegarunError, PromptError
from megarun.jobs.batch.readers import read_rows
from megarun.jobs.batch.rows import Row
from megarun.llm import LLM
from megarun.results import Delta
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

Floats = NDArray[np.float64]

_MOST_K = 1024
_USUAL_KS = (5, 10, 20, 40, 50, 64, 100)
_PS = (*(percent / 100 for percent in range(5, 100)), 0.995, 0.999)
_NUM_WORST = 10
_CONTEXT_TOKENS = 12
_SAMPLE_ROLLOUTS = 16
_SAMPLE_TOKENS = 2048
_SAMPLE_FLOATS = 1 << 25

logger = logging.getLogger(__name__)


class Rollout(NamedTuple):
    number: int  # of its row, from 1
    prompt: list[int]
    token_ids: list[int]
    logprobs: Floats  # as the other engine gave them
    temperature: float  # by which the trainer divides the logits

    def cut(self, length: int) -> "Rollout":
        return self._replace(token_ids=self.token_ids[:length], logprobs=self.logprobs[:length])


@dataclass(frozen=True)
class Scored:
    rollout: Rollout
    logprobs: Floats
    distributions: torch.Tensor | None  # [tokens, vocabulary], as log-probs at temperature 1

    @property
    def gaps(self) -> Floats:
        return self.rollout.logprobs - self.logprobs


def to_rollout(row: Row, limits: Limits, temperature: float | None) -> Rollout:
    """`temperature` overrules the row's."""
    if row.problem:
        raise PromptError(row.problem)
    prompt, token_ids = (_numbers(row, name, True) for name in ("prompt_token_ids", "token_ids"))
    logprobs = _numbers(row, "logprobs", False)
    if len(logprobs) != len(token_ids):
        raise PromptError(f"it has {len(token_ids)} token_ids, but {len(logprobs)} logprobs")
    check_token_ids("the row", prompt + token_ids, limits)
    if (length := len(prompt) + len(token_ids)) > limits.max_length + 1:
        raise PromptError(f"it has {length} tokens, but the context holds {limits.max_length}")
    given = row.fields.get("temperature") if temperature is None else temperature
    if given is not None and not (_is_number(given) and given >= 0):
        raise PromptError(f"temperature must be a number from 0, not {reprlib.repr(given)}")
    # Greedy decoding has no distribution of its own, so engines report the raw one.
    divisor = given if given and given >= 1e-6 else 1.0
    return Rollout(row.position + 1, prompt, token_ids, np.array(logprobs, np.float64), divisor)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _numbers(row: Row, name: str, is_whole: bool) -> list[Any]:
    if name not in row.fields:
        raise PromptError(f"it has no {name}")
    values, kind = row.fields[name], "token ids" if is_whole else "finite numbers"
    if not isinstance(values, list) or not values:
        raise PromptError(f"{name} must be a list of {kind}, not {reprlib.repr(values)}")
    for value in values:
        if not _is_number(value) or (is_whole and value != int(value)):
            raise PromptError(f"{name} must be a list of {kind}, and has {reprlib.repr(value)}")
    return list(map(int, values)) if is_whole else values


def score(
    llm: LLM, rollouts: Iterable[Rollout], keeps_distributions: bool = False
) -> Iterator[Scored]:
    tasks = (_Scoring(llm, rollout, keeps_distributions) for rollout in rollouts)
    with closing(llm.driver.run(tasks)) as finished:
        yield from (task.result() for task in finished)


class _Scoring(LogprobsTask[Scored]):
    """A temperature needs whole distributions. Each is reduced as it arrives: they are large."""

    def __init__(self, llm: LLM, rollout: Rollout, keeps_distributions: bool) -> None:
        self._rollout, self._keeps_distributions = rollout, keeps_distributions
        *inputs, last = rollout.prompt + rollout.token_ids
        is_whole = keeps_distributions or rollout.temperature != 1
        report = LogprobsSpec(token_ids=(last,), vocabulary="logprobs" if is_whole else None)
        rows = range(len(rollout.prompt) - 1, len(inputs))
        super().__init__(llm.frontend.reading(inputs, rows, report), self._to_scored)

    def feed(self, update: Update) -> Delta | None:
        targets = self._rollout.token_ids[len(self.prompt_logprob_rows) :]
        readings = list(map(self._reduced, update.prompt_logprob_rows, targets))
        return super().feed(replace(update, prompt_logprob_rows=readings))

    def _reduced(self, reading: LogprobRow, target: int) -> LogprobRow:
        if reading.vocabulary is None:
            return reading
        row = torch.from_numpy(reading.vocabulary) / self._rollout.temperature
        logprob = float(row[target] - row.logsumexp(0))
        kept = reading.vocabulary if self._keeps_distributions else None
        return LogprobRow(logprob, {}, [logprob], kept)

    def _to_scored(self, readings: list[LogprobRow]) -> Scored:
        logprobs = [*(reading.logprob for reading in readings[:-1]), readings[-1].picked[0]]
        if not all(map(math.isfinite, logprobs)):
            raise DivergedError("the model has diverged: a log-prob is not a finite number")
        rows = [reading.vocabulary for reading in readings if reading.vocabulary is not None]
        distributions = torch.from_numpy(np.stack(rows)) if rows else None
        return Scored(self._rollout, np.array(logprobs), distributions)


def error_of(gaps: Floats) -> float:
    """The mean factor by which two probabilities differ."""
    return float(np.exp(np.minimum(np.abs(gaps), 600)).mean()) if len(gaps) else math.inf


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
        for _ in range(7):  # ever finer grids, of which the first runs from 0.05 to 20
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


@dataclass
class Report:
    version: str
    threshold: float
    rows: int = 0
    tokens: int = 0
    error: float = 0.0
    mean_gap: float = 0.0  # theirs less the trainer's
    max_gap: float = 0.0  # in size
    cause: str | None = None
    detail: str | None = None
    worst: list[dict[str, Any]] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)


def audit(
    llm: LLM,
    path: Path,
    threshold: float,
    temperature: float | None,
    other_saves: Callable[[], Sequence[Save]],
    on_scored: Callable[[Scored], None],
) -> Report:
    """Trying `other_saves` leaves the last of them in `llm`."""
    report = Report(llm.version, threshold)
    # Heaps of the largest: tokens by their gap, and rollouts over the threshold by their place.
    worst: list[tuple[float, int, int, Scored]] = []
    suspects: list[tuple[int, int, Rollout]] = []
    for scored in score(llm, _rollouts(llm, path, temperature, report)):
        on_scored(scored)
        gaps, number = scored.gaps, scored.rollout.number
        report.rows += 1
        report.tokens += len(gaps)
        report.error += error_of(gaps) * len(gaps)
        report.mean_gap += float(gaps.sum())
        places = np.argsort(-np.abs(gaps), kind="stable")[:_NUM_WORST].tolist()
        worst = heapq.nlargest(
            _NUM_WORST, [*worst, *((abs(gaps[i]), -number, -i, scored) for i in places)]
        )
        if error_of(gaps) > threshold:
            # A multiplicative hash, so that the sample is spread over the whole file.
            entry = number * 2654435761 % 2**32, number, scored.rollout
            suspects = heapq.nlargest(_SAMPLE_ROLLOUTS, [*suspects, entry])
    if not report.tokens:
        first = "".join(f"; in row {s['row']}, {s['problem']}" for s in report.skipped[:1])
        raise PromptError(f"{path} has no rollout that can be scored{first}")
    report.error /= report.tokens
    report.mean_gap /= report.tokens
    report.max_gap = float(worst[0][0])
    report.worst = [_describe(llm.tokenizer, scored, -place) for _, _, place, scored in worst]
    if report.error > threshold:
        _find_cause(llm, report, _within_budget([r for *_, r in suspects], llm), other_saves)
    elif count := len(report.skipped):
        report.cause = "skipped_rows"
        report.detail = f"{count:,} of {count + report.rows:,} rollouts could not be compared"
    return report


def _rollouts(llm: LLM, path: Path, temperature: float | None, report: Report) -> Iterator[Rollout]:
    for row in read_rows(path, "jsonl"):
        try:
            yield to_rollout(row, llm.frontend.limits, temperature)
        except PromptError as error:
            report.skipped.append({"row": row.position + 1, "problem": str(error)})


def _within_budget(rollouts: list[Rollout], llm: LLM) -> list[Rollout]:
    budget = min(_SAMPLE_TOKENS, _SAMPLE_FLOATS // llm.vocab_size)
    chosen = rollouts[: max(1, budget // 32)]
    return [rollout.cut(max(2, budget // len(chosen))) for rollout in chosen]


def _find_cause(
    llm: LLM, report: Report, rollouts: list[Rollout], other_saves: Callable[[], Sequence[Save]]
) -> None:
    """A cause must bring the sample under the threshold, and remove most of its error."""
    sample = Sample(list(score(llm, rollouts, keeps_distributions=True)))
    excess, trials = sample.error - 1, sample.trials()

    def is_settled() -> bool:
        return min(trial.error for trial in trials) - 1 < excess / 100

    for save in () if is_settled() else other_saves():
        try:
            llm.update(save.path)
            gaps = np.concatenate([scored.gaps for scored in score(llm, rollouts)])
        except MegarunError as error:
            logger.warning("Could not try %s: %s", save.path.name, error)
            continue
        trials.append(
            Trial("other_save", f"the rollouts are from {save.path.name}", error_of(gaps))
        )
        if is_settled():
            break
    report.trials = sorted(trials, key=lambda trial: trial.error)
    best = report.trials[0]
    if best.error <= report.threshold < sample.error and best.error - 1 <= excess / 2:
        report.cause, report.detail = best.cause, best.detail
    else:
        report.cause, report.detail = "unknown", "none of the usual causes explains the gap"


def _describe(tokenizer: Tokenizer, scored: Scored, place: int) -> dict[str, Any]:
    def text_of(token_ids: list[int]) -> str:
        if isinstance(tokenizer, MissingTokenizer):
            return "".join(f" {token_id}" for token_id in token_ids)
        return b"".join(map(tokenizer.token_bytes, token_ids)).decode(errors="replace")

    rollout = scored.rollout
    before = (rollout.prompt + rollout.token_ids[:place])[-_CONTEXT_TOKENS:]
    return {
        "row": rollout.number,
        "position": place,
        "token_id": rollout.token_ids[place],
        "before": text_of(before),
        "text": text_of(rollout.token_ids[place : place + 1]),
        "after": text_of(rollout.token_ids[place + 1 : place + 4]),
        "logprob": float(rollout.logprobs[place]),
        "trainer_logprob": float(scored.logprobs[place]),
    }
