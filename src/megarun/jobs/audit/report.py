"""Compares every token, and looks for the cause where the gap is too wide."""

import heapq
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megarun.checkpoint.opening import Save
from megarun.errors import MegarunError, PromptError
from megarun.jobs.audit.rollouts import Rollout, Scored, error_of, score, to_rollout
from megarun.jobs.audit.trials import Sample, Trial
from megarun.jobs.batch.readers import read_rows
from megarun.llm import LLM
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

logger = logging.getLogger(__name__)

_NUM_WORST = 10
_CONTEXT_TOKENS = 12
_SAMPLE_ROLLOUTS = 16
_SAMPLE_TOKENS = 2048
_SAMPLE_FLOATS = 1 << 25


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
