"""Which tokens each step computes, and which blocks they get.

There are no phases. A sequence has tokens and a count of computed tokens, and a step spends its
budget on the difference: that covers decoding, chunks of a prompt, a hit in the prefix cache, and
resuming after pre-emption.

Steps run in the order that they are planned. So a block can be shared from the moment a plan fills
it, and reused from the moment that no later plan needs it, even while that plan is in flight.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from megarun.scheduling.blocks import BlockPool, block_key
from megarun.scheduling.draws import next_draws
from megarun.scheduling.messages import Stats
from megarun.scheduling.plan import Chunk, Plan, RowToRead, TableWrite, token_in_flight
from megarun.scheduling.sequence import Next, Sequence


@dataclass(frozen=True)
class Policy:
    max_batch_size: int
    max_step_tokens: int
    prefix_cache: bool = True
    run_ahead: bool = False  # plan on tokens that the step in flight is still drawing
    num_stages: int = 1  # of a pipeline: sequences are spread over this many steps in flight


class Scheduled(NamedTuple):
    """A sequence's part in a plan. Its draws and readings follow those of the one before."""

    sequence: Sequence
    num_draws: int
    num_readings: int
    ends_input: bool  # it computes the last token that the sequence had


@dataclass
class PlannedStep:
    plan: Plan = field(default_factory=Plan)
    sequences: list[Scheduled] = field(default_factory=list)


class Scheduler:
    def __init__(self, pool: BlockPool, policy: Policy) -> None:
        self.pool = pool
        self.policy = policy
        # Ordered sets. Those that are running hold blocks, and the last is pre-empted first.
        self.running: OrderedDict[Sequence, None] = OrderedDict()
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.salt = b""  # of the prefixes of requests from now on
        # Who last used each of the executor's tables of blocks, least recently used first.
        self._tables = OrderedDict[int, Sequence | None].fromkeys(range(policy.max_batch_size))
        self.stats = Stats(num_blocks=pool.num_blocks)

    def add(self, sequence: Sequence) -> None:
        sequence.salt = block_key(self.salt, [len(self.salt), *sequence.request.salt])
        self.waiting[sequence] = None

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        """A copy that shares its parent's blocks."""
        child = parent.copy(choice, self.pool.share(parent.blocks))
        if parent.blocks:
            self.running[child] = None
        else:
            self._wait_first(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        del (self.running if sequence.blocks else self.waiting)[sequence]
        self._release(sequence)
        sequence.is_finished = True

    def reset(self) -> None:
        """Forget everything, including blocks that an interrupted step may not have filled."""
        self.running.clear()
        self.waiting.clear()
        self.pool.reset()

    def schedule(self, *, device_is_idle: bool) -> PlannedStep | None:
        step = PlannedStep()
        num_preemptions = self.stats.num_preemptions
        self._continue_running(step)
        if self.stats.num_preemptions == num_preemptions:
            self._admit_waiting(step, device_is_idle)
        return step if step.sequences else None

    def audit(self) -> None:
        assert not any(sequence.blocks for sequence in self.waiting)
        self.pool.audit(Counter(block for sequence in self.running for block in sequence.blocks))

    def _has_room(self, step: PlannedStep) -> bool:
        has_tokens = step.plan.num_tokens < self.policy.max_step_tokens
        num_live = min(len(self.running) + len(self.waiting), self.policy.max_batch_size)
        return has_tokens and len(step.sequences) < -(-num_live // self.policy.num_stages)

    def _continue_running(self, step: PlannedStep) -> None:
        # Pre-emption shortens the list from its end, so it never takes one that has been planned.
        for sequence in list(self.running):
            if not self._has_room(step):
                return
            if sequence.next is Next.AWAITED:
                continue
            while sequence.blocks and self._num_blocks_wanted(sequence) > self.pool.num_free:
                self._preempt_last()
            if sequence.blocks:
                self._plan(sequence, step)

    def _admit_waiting(self, step: PlannedStep, device_is_idle: bool) -> None:
        while self._has_room(step):
            sequence = next((s for s in self.waiting if s.next is Next.KNOWN), None)
            if sequence is None:
                return
            # Beams can hold the whole cache while they wait for a sibling that is in the queue.
            is_stuck = device_is_idle and not step.sequences
            if len(self.running) >= self.policy.max_batch_size and not is_stuck:
                return
            hits = self._find_prefix(sequence)
            num_in_use = sum(self.pool.num_users(block) > 0 for block in hits)
            if self._num_blocks_for(sequence) - num_in_use > self.pool.num_free:
                if not is_stuck:
                    return
                self._preempt_last()
                continue
            self.running[sequence] = self.waiting.pop(sequence)
            sequence.blocks, sequence.num_published = self.pool.share(hits), len(hits)
            sequence.num_computed = len(hits) * self.pool.block_size
            if sequence.num_new_tokens == 0:
                self.stats.num_prompt_tokens += sequence.num_tokens
                self.stats.num_cache_hit_tokens += sequence.num_computed
            self._plan(sequence, step)

    def _preempt_last(self) -> None:
        victim, _ = self.running.popitem()
        self._release(victim)
        victim.num_computed = 0
        if victim.next is Next.ON_DEVICE:
            victim.next = Next.AWAITED
        self._wait_first(victim)
        self.stats.num_preemptions += 1

    def _wait_first(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _plan(self, sequence: Sequence, step: PlannedStep) -> None:
        plan, request = step.plan, sequence.request
        self._take_blocks(sequence, plan)
        self._list_blocks(sequence, plan)
        start = sequence.num_computed
        end = min(sequence.num_tokens, start + self.policy.max_step_tokens - plan.num_tokens)
        token_ids = sequence.token_ids[start:end]
        if end > len(sequence.token_ids):
            token_ids.append(token_in_flight(sequence.draw_index))
        first_row = plan.num_tokens - start
        blocks = sequence.blocks[start // self.pool.block_size : -(-end // self.pool.block_size)]
        plan.chunks.append(Chunk(start, token_ids, sequence.table, blocks))
        plan.num_tokens += end - start
        sequence.num_computed = end
        self._publish(sequence)

        rows = request.prompt_rows[sequence.num_rows_read : bisect_left(request.prompt_rows, end)]
        sequence.num_rows_read += len(rows)
        for position in rows:
            # Nothing follows the last row, so its own token stands in.
            following = request.prompt[min(position + 1, len(request.prompt) - 1)]
            plan.rows_to_read.append(
                RowToRead(first_row + position, following, request.prompt_report)
            )

        ends_input = end == sequence.num_tokens
        draws = []
        if ends_input:
            sequence.next = Next.AWAITED
        if ends_input and request.max_tokens > 0:
            draws = next_draws(sequence, first_row + end - 1)
            sequence.draw_index = len(plan.draws)
            sequence.num_drawing += 1
            plan.draws += draws
            is_simple = len(draws) == 1 and request.options.num_beams == 1
            if self.policy.run_ahead and is_simple and sequence.num_new_tokens < request.max_tokens:
                sequence.next = Next.ON_DEVICE
        step.sequences.append(Scheduled(sequence, len(draws), len(rows), ends_input))

    def _num_blocks_for(self, sequence: Sequence) -> int:
        return -(-sequence.num_tokens // self.pool.block_size)

    def _shares_tail(self, sequence: Sequence) -> bool:
        """Whether the next token would be written into a block that a fork also uses."""
        index, offset = divmod(sequence.num_computed, self.pool.block_size)
        return offset > 0 and self.pool.num_users(sequence.blocks[index]) > 1

    def _num_blocks_wanted(self, sequence: Sequence) -> int:
        return self._num_blocks_for(sequence) - len(sequence.blocks) + self._shares_tail(sequence)

    def _take_blocks(self, sequence: Sequence, plan: Plan) -> None:
        if self._shares_tail(sequence):
            shared, own = sequence.blocks[-1], self.pool.allocate()
            plan.copies.append((shared, own))
            self.pool.release([shared])
            sequence.blocks[-1] = own
            sequence.num_listed = min(sequence.num_listed, len(sequence.blocks) - 1)
        while len(sequence.blocks) < self._num_blocks_for(sequence):
            sequence.blocks.append(self.pool.allocate())

    def _list_blocks(self, sequence: Sequence, plan: Plan) -> None:
        if self._tables.get(sequence.table) is not sequence:
            sequence.table, sequence.num_listed = next(iter(self._tables)), 0
            self._tables[sequence.table] = sequence
        self._tables.move_to_end(sequence.table)
        if unlisted := sequence.blocks[sequence.num_listed :]:
            plan.table_writes.append(TableWrite(sequence.table, sequence.num_listed, unlisted))
            sequence.num_listed = len(sequence.blocks)

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        # A cached token has no logits, so the last token and the rows to report are computed.
        rows, num_read = sequence.request.prompt_rows, sequence.num_rows_read
        limit = rows[num_read] if num_read < len(rows) else sequence.num_tokens - 1
        hits: list[int] = []
        while self.policy.prefix_cache and len(hits) < limit // self.pool.block_size:
            block = self.pool.find(sequence.key_of_block(len(hits), self.pool.block_size))
            if block is None:
                break
            hits.append(block)
        return hits

    def _publish(self, sequence: Sequence) -> None:
        if self.policy.prefix_cache:
            size = self.pool.block_size
            num_full = min(sequence.num_computed, len(sequence.token_ids)) // size
            for index in range(sequence.num_published, num_full):
                self.pool.publish(sequence.blocks[index], sequence.key_of_block(index, size))
            sequence.num_published = num_full

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_published, sequence.num_listed = [], 0, 0
        if self._tables.get(sequence.table) is sequence:
            self._tables[sequence.table] = None
            self._tables.move_to_end(sequence.table, last=False)
