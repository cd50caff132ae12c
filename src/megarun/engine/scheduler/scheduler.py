"""Which tokens each step computes.

There are no phases. A sequence has tokens and a count of computed tokens, and a step spends its
budget on the difference: that covers decoding, chunks of a prompt, a hit in the prefix cache,
resuming after pre-emption, and checking drafts.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from megarun.engine.scheduler.block_pool import block_key
from megarun.engine.scheduler.fair_queue import FairQueue
from megarun.engine.scheduler.kv_cache_groups import CacheGroups
from megarun.engine.scheduler.messages import Stats
from megarun.engine.scheduler.plan import CacheGroup, Chunk, Plan, RowToRead, token_in_flight
from megarun.engine.scheduler.sequence import Next, Scheduled, Sequence, samples_at
from megarun.engine.scheduler.steady import SteadyBatch

_PATIENCE_STEPS = 1000  # for which small requests may overtake one that is waiting for room

# Gives drafts to some of the sequences that are ready, out of a step's budget of tokens. It is also
# told how many steady sequences share the step.
Propose = Callable[[list[Sequence], int, int], None]


@dataclass(frozen=True)
class Policy:
    max_batch_size: int
    max_step_tokens: int
    prefix_cache: bool = True
    run_ahead: bool = False  # plan on tokens that the step in flight is still sampling
    num_stages: int = 1  # of a pipeline: sequences are spread over this many steps in flight
    min_steady_batch: int | None = None  # from this size, a batch keeps its decoding in arrays
    long_rope_from: int = 0  # as `ModelConfig` has it


@dataclass
class PlannedStep:
    plan: Plan = field(default_factory=Plan)
    sequences: dict[Sequence, Scheduled] = field(default_factory=dict)


class Scheduler:
    def __init__(self, groups: list[CacheGroup], policy: Policy) -> None:
        self._groups, self.policy = groups, policy
        self.salt = b""  # of the prefixes of requests from now on
        self.stats = Stats(num_blocks=groups[0].num_blocks)
        self.reset()

    def reset(self) -> None:
        """Forget everything, including blocks that an interrupted step may not have filled."""
        self.cache = CacheGroups(self._groups, self.policy.max_batch_size, self.policy.prefix_cache)
        self.queue = FairQueue(self.cache.load)
        self.steady = SteadyBatch(self.cache, self.policy.max_batch_size, self.policy.run_ahead)
        self._owed: Sequence | None = None  # blocks that the last step had already planned on
        self._blocked: dict[Sequence, int] = {}  # the first with no room, and since which step

    def add(self, sequence: Sequence) -> None:
        sequence.salt = self._salt_of(sequence)
        self.queue.add(sequence)

    def renew(self, sequence: Sequence, keeps_cache: bool) -> None:
        """Between steps. A cache that is kept stays under the old salt, hidden from newcomers."""
        if sequence.kv_blocks and not keeps_cache:
            self._evict(sequence)
        if not sequence.kv_blocks:
            sequence.salt, sequence.block_keys = self._salt_of(sequence), []

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        """A copy that shares its parent's blocks."""
        child = parent.copy(choice, self.cache.share(parent))
        self.queue.add(child, self.queue.is_paused(parent))
        return child

    def pause(self, sequence: Sequence, is_paused: bool) -> None:
        if is_paused != self.queue.is_paused(sequence):
            self.queue.remove(sequence)
            self.queue.add(sequence, is_paused)

    def remove(self, sequence: Sequence) -> None:
        self.steady.leave(sequence)
        self.queue.remove(sequence)
        self.cache.release(sequence)
        sequence.is_finished = True

    def schedule(
        self, *, device_is_idle: bool, propose: Propose | None = None
    ) -> PlannedStep | None:
        policy, step = self.policy, PlannedStep()
        size = min(policy.max_batch_size, policy.max_step_tokens * policy.num_stages)
        batch = self.queue.batch(size, may_reuse=bool(self.steady))
        for sequence in batch if policy.long_rope_from else ():
            if sequence.next is not Next.AWAITED:
                self._lengthen(sequence)
        may_be_steady = self._may_be_steady(batch)
        for sequence in self.steady.members.keys() - (batch if may_be_steady else ()):
            self.steady.leave(sequence)
        self.steady.leave_at_ends()

        others = sorted(batch.keys() - self.steady.members, key=batch.__getitem__)
        ready = [sequence for sequence in others if sequence.next is not Next.AWAITED]
        ordered = self._in_order(ready)[: -(-len(batch) // policy.num_stages)]
        if propose:
            likely = [s for s in ordered if s.kv_blocks] if self._blocked else ordered
            propose(likely, policy.max_step_tokens, len(self.steady))
        self._fill(step, ordered, may_be_steady)
        self.steady.plan(step.plan, step.sequences)
        if device_is_idle and not step.plan.num_tokens and ready:
            # Beams can hold the whole cache while they wait for a sibling that is in the queue.
            first = next((sequence for sequence in ready if sequence.kv_blocks), ready[0])
            self._try(first, step, self.queue.least_entitled)
        for sequence in ordered:
            if sequence not in step.sequences:
                sequence.drafts = []
        for sequence in step.sequences:
            self.cache.trim(sequence)
        self.stats.num_steps += bool(step.plan.num_tokens)
        return step if step.plan.num_tokens else None

    def audit(self) -> None:
        self.cache.audit(self.queue.running)

    def _salt_of(self, sequence: Sequence) -> bytes:
        request = sequence.request
        return block_key(
            self.salt, [len(self.salt), request.adapter, sequence.is_long, *request.salt]
        )

    def _lengthen(self, sequence: Sequence) -> None:
        """Once it outgrows LongRoPE's original length, every key of a sequence is made again."""
        if not sequence.is_long and sequence.num_tokens > self.policy.long_rope_from:
            sequence.is_long = True
            self.renew(sequence, keeps_cache=False)

    def _may_be_steady(self, batch: dict[Sequence, int]) -> bool:
        """Steady sequences come first in a step's budget, which suits one priority only."""
        least = self.policy.min_steady_batch
        if least is None or len(batch) < least:
            return False
        first, last = next(iter(batch)), next(reversed(batch))
        return first.request.params.priority == last.request.params.priority

    def _room(self, step: PlannedStep) -> int:
        return self.policy.max_step_tokens - step.plan.num_tokens - len(self.steady)

    def _in_order(self, ready: list[Sequence]) -> list[Sequence]:
        """Decoding comes first. Prompts go by turns, and at every other step by their length."""
        by_length = self.queue.is_shared and self.stats.num_steps % 2
        owed, self._owed, block_size = self._owed, None, self._groups[0].block_size

        def place(sequence: Sequence) -> tuple[bool, int, bool, int]:
            is_decoding = bool(sequence.kv_blocks) and sequence.num_new_tokens > 0
            is_prompt = not (is_decoding and sequence.num_pending <= block_size)
            length = sequence.num_pending if is_prompt and by_length else 0
            return sequence is not owed, sequence.request.params.priority, is_prompt, length

        return sorted(ready, key=place)

    def _fill(self, step: PlannedStep, ordered: list[Sequence], may_be_steady: bool) -> None:
        num_preemptions, now = self.stats.num_preemptions, self.stats.num_steps
        self._blocked = {
            s: at for s, at in self._blocked.items() if s in ordered and not s.kv_blocks
        }
        may_overtake = all(now - since < _PATIENCE_STEPS for since in self._blocked.values())
        is_full = False
        for sequence, was_running in [(each, bool(each.kv_blocks)) for each in ordered]:
            if not self._room(step):
                return
            if was_running:
                if may_be_steady and sequence.kv_blocks and self.steady.join(sequence):
                    continue
                if sequence.kv_blocks and not self._try(sequence, step, self._to_grow):
                    is_full = True
                is_full |= self.stats.num_preemptions > num_preemptions
                continue
            is_modest = may_overtake and self.queue.is_modest(sequence)
            is_behind = is_full or any(_outranks(blocked, sequence) for blocked in self._blocked)
            if self._owed or (is_behind and not is_modest):
                continue
            if not self._try(sequence, step, partial(self.queue.yielding_to, is_modest=is_modest)):
                is_full, may_overtake = True, may_overtake and not is_modest
                self._blocked = self._blocked or {sequence: now}

    def _to_grow(self, sequence: Sequence) -> Sequence | None:
        """The least entitled waits with its blocks, until another needs them or frees its own."""
        victim = self.queue.least_entitled()
        return None if victim is sequence else victim

    def _try(
        self,
        sequence: Sequence,
        step: PlannedStep,
        victim_for: Callable[[Sequence], Sequence | None],
    ) -> bool:
        """Plan its next chunk, if pre-empting those that `victim_for` names makes room."""
        is_new = not sequence.kv_blocks
        if is_new:
            sequence.drafts = []
            self.cache.attach(sequence, _most_from_cache(sequence))
        room = self._room(step)
        end = min(sequence.num_tokens + len(sequence.drafts), sequence.num_computed + room)
        if self.policy.long_rope_from and not sequence.is_long:
            end = min(end, self.policy.long_rope_from)  # which leaves out only drafts
        end = self.cache.cut(sequence, end)
        del sequence.drafts[max(end - sequence.num_tokens, 0) :]
        while not self.cache.fits(sequence, end):
            if sequence.drafts:
                end, sequence.drafts = sequence.num_tokens, []
                continue
            victim = victim_for(sequence)
            if victim and victim not in step.sequences:
                self._evict(victim)
                self.stats.num_preemptions += 1
                continue
            if victim:
                self._owed = self._owed or sequence
            if is_new:
                self.cache.release(sequence)
            return False
        if is_new:
            self.queue.refile(sequence)
            if not sequence.was_preempted:
                self.stats.num_prompt_tokens += sequence.num_tokens
                self.stats.num_cache_hit_tokens += sequence.num_computed
        if end == sequence.num_computed:  # a draft model's, whose drafts found no room
            sequence.next = Next.AWAITED
        else:
            start = sequence.num_computed
            self._plan(sequence, start, end, self.cache.take(sequence, end, step.plan), step)
        return True

    def _evict(self, victim: Sequence) -> None:
        self.steady.leave(victim)
        self.cache.release(victim)
        victim.was_preempted = True
        if victim.next is Next.ON_DEVICE:
            victim.next = Next.AWAITED
        self.queue.refile(victim)

    def _plan(
        self, sequence: Sequence, start: int, end: int, blocks: list[list[int]], step: PlannedStep
    ) -> None:
        plan, request, drafts = step.plan, sequence.request, sequence.drafts
        num_tokens, first_row = sequence.num_tokens, plan.num_tokens
        token_ids = sequence.token_ids[start:end]
        if sequence.num_sampling:
            token_ids.append(token_in_flight(sequence.sample_index))
        following = sequence.token_ids[end] if end < len(sequence.token_ids) else 0
        token_ids += drafts
        table, is_long = sequence.table, sequence.is_long
        chunk = Chunk(start, token_ids, table, blocks, request.adapter, following, is_long)
        plan.chunks.append(chunk)
        plan.num_tokens += end - start
        plan.wants_routes |= sequence.num_routed is not None
        plan.wants_mtp |= sequence.num_proposed > 0

        rows = request.prompt_rows[sequence.num_rows_read : bisect_left(request.prompt_rows, end)]
        sequence.num_rows_read += len(rows)
        first_read = len(plan.rows_to_read)
        for position in rows:
            # Nothing follows the last row, so its own token stands in.
            token_id = request.prompt[min(position + 1, len(request.prompt) - 1)]
            row = first_row + position - start
            plan.rows_to_read.append(RowToRead(row, token_id, request.prompt_report))

        ends_input, first_sample = end >= num_tokens, len(plan.samples)
        if ends_input:
            sequence.next = Next.AWAITED
        if ends_input and request.max_tokens > 0:
            for length in range(max(num_tokens, start + 1), end + 1):
                plan.samples += samples_at(sequence, length, first_row + length - 1 - start)
            sequence.sample_index = first_sample
            sequence.num_sampling += 1
            if (
                self.policy.run_ahead
                and len(plan.samples) == first_sample + 1
                and _can_run_ahead(sequence)
            ):
                sequence.next = Next.ON_DEVICE
        step.sequences[sequence] = Scheduled(
            range(start, end - len(drafts)),
            first_row,
            list(drafts),
            range(first_sample, len(plan.samples)),
            range(first_read, len(plan.rows_to_read)),
            ends_input,
        )


def _outranks(blocked: Sequence, sequence: Sequence) -> bool:
    is_as_urgent = blocked.request.params.priority <= sequence.request.params.priority
    return is_as_urgent and blocked is not sequence and not blocked.kv_blocks


def _most_from_cache(sequence: Sequence) -> int:
    """A cached token gives no logits and no routes."""
    rows, num_read = sequence.request.prompt_rows, sequence.num_rows_read
    limit = rows[num_read] if num_read < len(rows) else sequence.num_tokens - 1
    return limit if sequence.num_routed is None else min(limit, sequence.num_routed)


def _can_run_ahead(sequence: Sequence) -> bool:
    request = sequence.request
    needs_host = request.params.num_beams > 1 or sequence.constraint or sequence.num_proposed
    return not needs_host and sequence.num_new_tokens < request.max_tokens
