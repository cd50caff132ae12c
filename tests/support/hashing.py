"""An engine with no model: its cache holds the tokens themselves, and it draws a hash of them."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from megarun.engine.scheduler.loop import StepLoop
from megarun.engine.scheduler.messages import (
    Limits,
    LogprobRow,
    LogprobsSpec,
    Request,
    SamplingParams,
)
from megarun.engine.scheduler.plan import (
    ALL_BANNED,
    CacheGroup,
    Candidates,
    Chunk,
    PlanResult,
    Sample,
    SampleResult,
)
from megarun.engine.scheduler.scheduler import Scheduler
from megarun.errors import OptionError

BLOCK_SIZE, SPAN, VOCAB_SIZE, STOP = 4, 8, 7, 6


def following(history, noise_key=0):
    return zlib.crc32(repr((history, noise_key)).encode()) % VOCAB_SIZE


def request_of(number, prompt, options, max_tokens, seed, **fields):
    return Request(number, prompt, SamplingParams.of(options), max_tokens, seed, **fields)


def with_decodes_as_chunks(plan, groups):
    chunks, samples, decodes = list(plan.chunks), list(plan.samples), plan.decodes
    for index in range(plan.num_decodes):
        token, position, table, adapter = (int(column[index]) for column in decodes[:4])
        blocks = zip(decodes.blocks[:, index].tolist(), groups, strict=True)
        blocks = [[block] * (1 + group.is_recurrent) for block, group in blocks]
        chunks.append(Chunk(position, [token], table, blocks, adapter))
        row = plan.num_tokens - plan.num_decodes + index
        samples.append(Sample(row, noise_key=int(decodes.noise_keys[index]), report=LogprobsSpec()))
    return replace(plan, chunks=chunks, samples=samples)


class HashingExecutor:
    """Checks that each group's blocks hold just what its kind of layer would read."""

    def __init__(self, groups, depth=1, resolves_tokens=False, num_proposed=0):
        self.groups, self.depth, self.resolves_tokens = groups, depth, resolves_tokens
        self.num_proposed, self.last_tokens, self.num_computed = num_proposed, [], 0
        self.caches = [defaultdict(lambda: [None] * BLOCK_SIZE) for _ in groups]
        self.tables, self.num_decodes = defaultdict(dict), 0

    def launch(self, plan):
        num_samples, plan = len(plan.samples), with_decodes_as_chunks(plan, self.groups)
        self.num_decodes += plan.num_decodes
        for group, source, target in plan.copies:
            self.caches[group][target] = list(self.caches[group][source])
        for group, table, start, blocks in plan.table_writes:
            self.tables[group, table].update(enumerate(blocks, start))
        for chunk in plan.chunks:
            self.store(chunk)
        first_steady = len(plan.chunks) - plan.num_decodes
        each = (self.read(chunk, i >= first_steady) for i, chunk in enumerate(plan.chunks))
        histories = [history for of_chunk in each for history in of_chunk]
        if self.groups[-1].is_recurrent:
            for source, target in (states := [chunk.blocks[-1] for chunk in plan.chunks]):
                assert sum(target in each for each in states) == 1, (source, target)
        self.num_computed += plan.num_tokens
        samples = [
            self.sample(histories[sample.row], sample, plan.wants_mtp) for sample in plan.samples
        ]
        self.last_tokens = [sampled_token.token_id for sampled_token in samples] or self.last_tokens
        logprob_rows = [
            LogprobRow(following(histories[r.row]), {}, [], None) for r in plan.rows_to_read
        ]
        routes = np.array([[[following(h, 1)]] for h in histories]) if plan.wants_routes else None
        decoded = np.array([each.token_id for each in samples[num_samples:]], np.int32)
        logprobs = np.array([each.logprob_row.logprob for each in samples[num_samples:]], "f4")
        return lambda: PlanResult(samples[:num_samples], logprob_rows, routes, decoded, logprobs)

    def store(self, chunk):
        for index, group in enumerate(self.groups):
            for at, token in enumerate(chunk.token_ids * (not group.is_recurrent), chunk.position):
                block = chunk.blocks[index][at // BLOCK_SIZE - chunk.position // BLOCK_SIZE]
                assert 0 <= block < group.num_blocks
                token = token if token >= 0 else self.last_tokens[-1 - token]
                self.caches[index][block][at % BLOCK_SIZE] = token + VOCAB_SIZE * chunk.adapter

    def read(self, chunk, is_steady):
        def held(group, start, end):
            table, cache = self.tables[group, chunk.table], self.caches[group]
            return [cache[table[at // BLOCK_SIZE]][at % BLOCK_SIZE] for at in range(start, end)]

        start, end = chunk.position, chunk.position + len(chunk.token_ids)
        history = held(0, 0, end)
        for index, group in enumerate(self.groups):
            if group.window:
                first = max(0, start + 1 - group.window)
                assert held(index, first, end) == history[first:]
                # A steady sequence keeps the last block that its window has left, for a while.
                kept = [i for i in range(first // 4) if self.tables[index, chunk.table][i] != -1]
                assert kept in ([], [first // 4 - 1] * is_steady)
                assert not kept or held(index, 4 * kept[0], end) == history[4 * kept[0] :]
            if group.is_recurrent:
                source, target = chunk.blocks[index]
                assert (self.caches[index][source] if source >= 0 else []) == history[:start]
                self.caches[index][target] = history
        return [history[: at + 1] for at in range(start, end)]

    def sample(self, history, sample, wants_mtp):
        best = following(history, sample.noise_key)
        if sample.penalty:
            assert sample.penalty.span[2] == len(history)
        if sample.mask is not None:
            allowed = [token for token in range(VOCAB_SIZE) if sample.mask[0] >> token & 1]
            best = allowed[best % len(allowed)] if allowed else ALL_BANNED
        proposal = []
        for depth in range(self.num_proposed * wants_mtp):
            key = sum(sample.later_keys[depth : depth + 1])
            proposal.append(following([*history, best, *proposal], key))
        ranks = np.arange(min(sample.num_candidates, VOCAB_SIZE))
        scores = -ranks - 0.01 * best
        candidates = Candidates((best + ranks) % VOCAB_SIZE, scores, scores, scores)
        row = LogprobRow(-following(history, 2), {}, [], None)
        return SampleResult(best, row if sample.report else None, candidates, tuple(proposal))

    def close(self):
        pass


@dataclass
class Alternating:
    """A constraint, and its own recipe: `length` tokens, even and odd in turn."""

    length: int
    fails_at: int = -1
    position: int = 0

    def start(self):
        return self.fork()

    def fork(self):
        return replace(self)

    def mask(self):
        if self.position == self.fails_at:
            raise OptionError("too complex")
        return bytes([0b0101010 if self.position % 2 else 0b0010101])

    def accept(self, token_id):
        assert token_id % 2 == self.position % 2
        self.position += 1

    @property
    def is_complete(self):
        return self.position == self.length


def cache_groups(num_blocks, window=0, num_window_blocks=None, num_states=0, max_idle=None):
    groups = [CacheGroup(num_blocks, BLOCK_SIZE, max_idle=max_idle)]
    if window:
        groups.append(
            CacheGroup(num_window_blocks or num_blocks, BLOCK_SIZE, window, False, max_idle)
        )
    if num_states:
        groups.append(CacheGroup(num_states, SPAN, 0, True, max_idle))
    return groups


def make_loop(groups, policy, depth=1, speculator=None):
    num_proposed = 2 if speculator and speculator.proposer.num_ahead == 2 else 0
    executor = HashingExecutor(groups, depth, policy.run_ahead, num_proposed)
    limits = Limits(VOCAB_SIZE, groups[0].num_blocks * BLOCK_SIZE, policy.max_batch_size)
    return StepLoop(Scheduler(groups, policy), executor, limits, speculator)


class Answers(dict):
    """By request and choice: tokens, log-probs, routes, and how it ended."""

    def step(self, loop):
        for update in loop.step():
            own = self.setdefault(update.request_id, {}).setdefault(update.choice, ([], [], [], []))
            own[0].extend(update.token_ids)
            own[1].extend(logprob_row.logprob for logprob_row in update.prompt_logprob_rows)
            own[1].extend(logprob_row.logprob for logprob_row in update.logprob_rows)
            own[2].extend([] if update.expert_routes is None else update.expert_routes.flatten())
            own[3].extend(filter(None, [update.finish_reason, update.error]))
        loop.scheduler.audit()

    def drain(self, loop):
        for _ in range(3000):
            if loop.is_idle:
                return self
            self.step(loop)
        raise AssertionError("the loop is stuck")
