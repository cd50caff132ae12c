"""From hidden states to tokens and log-probs, a bounded number of logit rows at a time.

Besides the kernels, this uses only PyTorch operations that are exact (indexing, comparison, one
rounding of + - * /), and so cannot depend on the batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarun.engine.runner.devices import download, policy_of, upload
from megarun.engine.runner.inputs import Inputs
from megarun.engine.scheduler.messages import LogprobRow, LogprobsSpec
from megarun.engine.scheduler.plan import (
    ALL_BANNED,
    NO_LOGPROB,
    RAW_LOGPROB,
    SAMPLED_LOGPROB,
    Candidates,
    Plan,
    PlanResult,
    RowToRead,
    Sample,
    SampleResult,
)
from megarun.model.decoder import Decoder
from megarun.ops.interface import Ops
from megarun.ops.types import Filters, History, Penalties

# Each returns what a slice of rows gave, and may be called once the device has finished.
_LogprobRows = Callable[[], list[LogprobRow | None]]
_Samples = Callable[[], list[SampleResult]]

# What each of `Decodes.reports` stands for. The filters and noise are in the step's inputs.
_DECODES = {
    NO_LOGPROB: Sample(0),
    RAW_LOGPROB: Sample(0, report=LogprobsSpec()),
    SAMPLED_LOGPROB: Sample(0, report=LogprobsSpec(), reports_sampled=True),
}
_MIN_COLUMNS = 1024  # that a row of logits is folded into, to find its largest


def is_plain(plan: Plan) -> bool:
    """Whether `Sampler.sample_plainly` is all that a plan needs."""
    if plan.rows_to_read or (plan.decodes and plan.decodes.reports.any()):
        return False
    return not any(
        sample.penalty or sample.mask is not None or sample.report or sample.num_candidates
        for sample in plan.samples
    )


class Sampler:
    def __init__(self, decoder: Decoder, history: History) -> None:
        self._decoder, self._history = decoder, history
        budget = policy_of(self._ops.device).logits_at_once
        # A power of two, so that the matmul's tiles of rows are full.
        self.rows_at_once = 1 << (max(1, budget // decoder.config.vocab_size).bit_length() - 1)

    @property
    def _ops(self) -> Ops:
        return self._decoder.ops

    def sample_plainly(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        """A token for each sample. Reads nothing from the host, so it can be part of a graph."""
        tokens = []
        for rows in self._slices(len(inputs.sample_rows)):
            logits = self._decoder.logits(hidden, inputs.sample_rows[rows])
            self._ops.filter_logits(logits, Filters(*(values[rows] for values in inputs.filters)))
            self._ops.add_noise(logits, inputs.noise_keys[rows])
            tokens.append(self._ops.argmax(logits))
        return self._join(tokens)

    def run(
        self, hidden: Tensor, inputs: Inputs, plan: Plan
    ) -> tuple[Tensor, Callable[[], PlanResult]]:
        """A token for each sample, and a function that collects the whole outcome."""
        reports = plan.decodes.reports.tolist() if plan.decodes else []
        wanted = plan.samples + [_DECODES[kind] for kind in reports]
        samples = [
            self._sample(hidden, inputs, wanted[rows], rows) for rows in self._slices(len(wanted))
        ]
        rows_to_read: list[_LogprobRows] = []
        for output, group in groupby(plan.rows_to_read, lambda row: row.report.output):
            alike = list(group)
            if output:
                rows_to_read.append(self._pool(hidden, alike, uses_head=output == "head"))
            else:
                rows_to_read += [self._read_out(hidden, alike[s]) for s in self._slices(len(alike))]

        def collect() -> PlanResult:
            results, count = [each for _, part in samples for each in part()], len(plan.samples)
            rows = (each.logprob_row for each in results[count:])
            return PlanResult(
                results[:count],
                [logprob_row for part in rows_to_read for logprob_row in part() if logprob_row],
                decoded=np.array([each.token_id for each in results[count:]], np.int32),
                decoded_logprobs=np.array([row.logprob if row else 0 for row in rows], np.float32),
            )

        return self._join([tokens for tokens, _ in samples]), collect

    def _join(self, tokens: list[Tensor]) -> Tensor:
        if len(tokens) > 1:
            return self._ops.join(*tokens)
        return tokens[0] if tokens else self._history.tables[0, :0]

    def _slices(self, count: int) -> Iterator[slice]:
        for start in range(0, count, self.rows_at_once):
            yield slice(start, min(start + self.rows_at_once, count))

    def _read_out(self, hidden: Tensor, rows_to_read: Sequence[RowToRead]) -> _LogprobRows:
        rows, token_ids, reports = zip(*rows_to_read, strict=True)
        logits = self._decoder.logits(hidden, self._upload(rows, torch.int32))
        return self._read(logits, self._upload(token_ids), reports)

    def _pool(self, hidden: Tensor, wanted: Sequence[RowToRead], uses_head: bool) -> _LogprobRows:
        values = self._ops.take_rows(hidden, self._upload([it.row for it in wanted], torch.int32))
        if uses_head:
            values = self._ops.linear(values, self._decoder.head.packed)
        host_values = download(values.float())

        def collect() -> list[LogprobRow | None]:
            rows = host_values.numpy()
            # The step loop tells a diverged model by a log-prob that is not finite.
            marks = np.where(np.isfinite(rows).all(axis=1), 0.0, math.nan).tolist()
            return [LogprobRow(mark, {}, [], r.copy()) for mark, r in zip(marks, rows, strict=True)]

        return collect

    def _sample(
        self, hidden: Tensor, inputs: Inputs, samples: Sequence[Sample], rows: slice
    ) -> tuple[Tensor, _Samples]:
        ops = self._ops
        raw = self._decoder.logits(hidden, inputs.sample_rows[rows])
        reports = [sample.report for sample in samples]
        beams = [index for index, sample in enumerate(samples) if sample.num_candidates]
        logits = raw
        if beams or any(reports):  # not `clone`, whose threads would go on spinning beside ours
            logits = ops.take_rows(raw, self._upload(range(len(raw)), torch.int32))
        may_ban = any(sample.penalty or sample.mask is not None for sample in samples)
        unchanged_tokens = download(ops.argmax(raw)) if may_ban else None
        self._penalize(logits, samples)
        self._mask(logits, samples)
        ops.filter_logits(logits, Filters(*(values[rows] for values in inputs.filters)))
        sampled = [index for index, sample in enumerate(samples) if sample.reports_sampled]
        if len(sampled) == len(samples) and not beams:
            raw = ops.take_rows(logits, self._upload(sampled, torch.int32))
        elif sampled:
            sampled_rows = self._upload(sampled)
            raw.index_copy_(0, sampled_rows, logits.index_select(0, sampled_rows))
        if beams:
            beam_rows = self._upload(beams)
            filtered = logits.index_select(0, beam_rows)
        ops.add_noise(logits, inputs.noise_keys[rows])
        tokens = self._ops.argmax(logits)

        host_tokens = download(tokens)
        logprob_rows = self._read(raw, tokens.clamp(min=0), reports) if any(reports) else None
        offers = None
        if beams:
            count = max(sample.num_candidates for sample in samples)
            noisy, plain = (values.index_select(0, beam_rows) for values in (logits, raw))
            offers = self._candidates(filtered, noisy, plain, count)

        def collect() -> list[SampleResult]:
            found = logprob_rows() if logprob_rows else [None] * len(samples)
            token_ids = host_tokens.tolist()
            if unchanged_tokens is not None:
                pairs = zip(token_ids, unchanged_tokens.tolist(), strict=True)
                token_ids = [ALL_BANNED if own < 0 <= before else own for own, before in pairs]
            results = list(map(SampleResult, token_ids, found))
            for index, offer in zip(beams, offers() if offers else (), strict=True):
                wanted = Candidates(*(column[: samples[index].num_candidates] for column in offer))
                results[index] = results[index]._replace(candidates=wanted)
            return results

        return tokens, collect

    def _penalize(self, logits: Tensor, samples: Sequence[Sample]) -> None:
        integers: list[int] = []
        amounts: list[float] = []
        bias_ids, biases = [0], [0.0]  # never empty, so that each has an address
        for row, sample in enumerate(samples):
            if penalty := sample.penalty:
                own_biases = len(biases), len(biases) + len(penalty.biases)
                integers += row, penalty.table, *penalty.span, *own_biases, *penalty.never_after
                amounts += penalty.amounts
                bias_ids += penalty.biases
                biases += penalty.biases.values()
        if integers:
            penalties = Penalties(
                self._upload(integers, torch.int32).view(-1, 9),
                self._upload(amounts, torch.float64).view(-1, 4),
                self._upload(bias_ids, torch.int32),
                self._upload(biases, torch.float64),
            )
            self._ops.penalize(logits, self._history, penalties)

    def _mask(self, logits: Tensor, samples: Sequence[Sample]) -> None:
        masks = {row: sample.mask for row, sample in enumerate(samples) if sample.mask is not None}
        if not masks:
            return
        width = -(-logits.shape[1] // 8)
        data = bytearray().join(mask[:width].ljust(width, b"\0") for mask in masks.values())
        bits = self._upload(torch.frombuffer(data, dtype=torch.uint8), torch.uint8)
        self._ops.mask_logits(logits, self._upload(list(masks), torch.int32), bits.view(-1, width))

    def _candidates(
        self, filtered: Tensor, noisy: Tensor, raw: Tensor, count: int
    ) -> Callable[[], list[Candidates]]:
        token_ids = _top_ids(noisy, count)
        total, raw_total = (self._ops.log_sum_exp(values)[:, None] for values in (filtered, raw))
        columns = [
            download(token_ids),
            download(filtered.gather(1, token_ids) - total),
            download(noisy.gather(1, token_ids) - total),
            download(raw.gather(1, token_ids) - raw_total),
        ]
        return lambda: list(map(Candidates, *(column.numpy() for column in columns)))

    def _read(
        self, logits: Tensor, token_ids: Tensor, reports: Sequence[LogprobsSpec | None]
    ) -> _LogprobRows:
        """Every row gets as many columns as the greediest wants: token, picked, top."""
        wanted = [report or LogprobsSpec() for report in reports]
        if any(report.temperature != 1 for report in wanted):
            logits = logits / self._upload([[each.temperature] for each in wanted], torch.float32)
        num_picked = max(len(report.token_ids) for report in wanted)
        num_top = max(report.num_top for report in wanted)
        columns = [token_ids.long()[:, None]]
        if num_picked:
            padded = [(*r.token_ids, *[0] * (num_picked - len(r.token_ids))) for r in wanted]
            columns.append(self._upload(padded))
        if num_top:
            columns.append(_top_ids(logits, num_top))
        ids = torch.cat(columns, dim=1)
        totals = self._ops.log_sum_exp(logits)[:, None]
        host_ids, host_logprobs = download(ids), download(logits.gather(1, ids) - totals)
        host_ranks = None
        if any(report.ranks for report in wanted):
            host_ranks = download((logits >= logits.gather(1, ids[:, :1])).sum(1))
        whole_rows = {
            row: download(logits[row] - (totals[row] if report.vocabulary == "logprobs" else 0))
            for row, report in enumerate(wanted)
            if report.vocabulary
        }

        def collect() -> list[LogprobRow | None]:
            all_ids, all_logprobs = host_ids.tolist(), host_logprobs.tolist()
            ranks = [] if host_ranks is None else host_ranks.tolist()
            logprob_rows: list[LogprobRow | None] = []
            for row, report in enumerate(reports):
                if report is None:
                    logprob_rows.append(None)
                    continue
                end = 1 + num_picked + report.num_top
                logprobs = all_logprobs[row][:end]
                top_ids = all_ids[row][1 + num_picked : end]
                ranked = zip(top_ids, logprobs[1 + num_picked :], strict=True)
                top = {token_id: logprob for token_id, logprob in ranked if logprob != -math.inf}
                picked = logprobs[1 : 1 + len(report.token_ids)]
                # A copy, or the caller would keep pinned memory.
                whole = whole_rows[row].numpy().copy() if row in whole_rows else None
                rank = ranks[row] if report.ranks else None
                logprob_rows.append(LogprobRow(logprobs[0], top, picked, whole, rank))
            return logprob_rows

        return collect

    def _upload(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return upload(values, dtype, self._ops.device)


def _top_ids(logits: Tensor, count: int) -> Tensor:
    """The ids of the largest logits, largest first and then by id.

    `topk` orders ties as it likes, so it is given keys that have none.
    """
    if logits.is_cpu:
        return torch.from_numpy(np.stack([_top_ids_of_row(row, count) for row in logits.numpy()]))
    bits = logits.view(torch.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long()
    keys <<= 32
    keys -= torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(min(count, logits.shape[1])).indices


def _top_ids_of_row(row: NDArray[np.float32], count: int) -> NDArray[np.int64]:
    """Sorts only what is not below the least of the `count` largest maxima of its columns."""
    width = max(_MIN_COLUMNS, 4 * count)
    if len(row) < width:
        return np.argsort(-row, kind="stable")[:count]
    maxima = row[: len(row) // width * width].reshape(-1, width).max(axis=0)
    floor = np.partition(maxima, -count)[-count]
    above = np.flatnonzero(~(row < floor))  # which keeps NaN, so that there are always enough
    return above[np.argsort(-row[above], kind="stable")[:count]]
