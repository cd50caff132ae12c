"""Which blocks a sequence holds in each group of the KV cache, and for how long.

Steps run in the order that they are planned. So a block can be shared from the moment a plan fills
it, and reused from the moment that no later plan needs it, even while that plan is in flight.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import replace

from megarun.engine.scheduler.block_pool import BlockPool
from megarun.engine.scheduler.plan import CacheGroup, Plan, TableWrite
from megarun.engine.scheduler.sequence import Sequence, SequenceBlocks


class _Group(ABC):
    """`end` is where a sequence's next chunk ends, drafts included."""

    def __init__(self, index: int, spec: CacheGroup, key_size: int, is_findable: bool) -> None:
        self.index, self.size, self.window = index, spec.block_size, spec.window
        self.pool = BlockPool(spec.num_blocks, spec.max_idle)
        self._key_size, self._is_findable = key_size, is_findable

    @abstractmethod
    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """The most tokens, up to `limit`, after which all that this group needs is cached."""

    @abstractmethod
    def attach(self, sequence: Sequence, length: int) -> SequenceBlocks: ...

    @abstractmethod
    def num_usual(self, num_tokens: int) -> int:
        """The blocks that a sequence of this length holds while it decodes."""

    @abstractmethod
    def num_wanted(self, sequence: Sequence, end: int) -> int: ...

    @abstractmethod
    def take(self, sequence: Sequence, end: int, plan: Plan) -> list[int]:
        """Gives the chunk's entry in `Chunk.blocks`."""

    @abstractmethod
    def publish(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def trim(self, sequence: Sequence) -> None:
        """Free what no later step can need."""

    def _find(self, sequence: Sequence, length: int) -> int | None:
        return self.pool.find(sequence.key_at(length, self._key_size))

    def _share(self, sequence: Sequence, lengths: Iterable[int]) -> list[int]:
        found = (self._find(sequence, length) for length in lengths)
        return self.pool.share([block for block in found if block is not None])


class _Keys(_Group):
    """Attention's keys and values: all of them, or those in a window."""

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        size = self.size
        length = limit // size * size
        if not self.window:
            ends = range(size, length + 1, size)
            return next((end - size for end in ends if self._find(sequence, end) is None), length)
        end = length
        while end > self._first_in_reach(length) * size:
            if self._find(sequence, end) is None:
                length = end - size
            end -= size
        return length

    def attach(self, sequence: Sequence, length: int) -> SequenceBlocks:
        first = self._first_in_reach(length)
        hits = self._share(sequence, range((first + 1) * self.size, length + 1, self.size))
        return SequenceBlocks([-1] * first + hits, first, num_published=length // self.size)

    def num_usual(self, num_tokens: int) -> int:
        return -(-num_tokens // self.size) - self._first_in_reach(num_tokens)

    def num_wanted(self, sequence: Sequence, end: int) -> int:
        num_more = self._num_blocks_for(sequence, end) - len(sequence.kv_blocks[self.index].blocks)
        return max(num_more, 0) + self._shares_tail(sequence)

    def take(self, sequence: Sequence, end: int, plan: Plan) -> list[int]:
        held_blocks, first = sequence.kv_blocks[self.index], sequence.num_computed // self.size
        blocks = held_blocks.blocks
        if self._shares_tail(sequence):
            shared, blocks[first] = blocks[first], self.pool.allocate()
            plan.copies.append((self.index, shared, blocks[first]))
            self.pool.release([shared])
            held_blocks.num_listed = min(held_blocks.num_listed, first)
        for _ in range(len(blocks), self._num_blocks_for(sequence, end)):
            blocks.append(self.pool.allocate())

        for start, stop in (
            (held_blocks.num_cleared, min(held_blocks.num_dropped, held_blocks.num_listed)),
            (held_blocks.num_listed, len(blocks)),
        ):
            if start < stop:
                write = TableWrite(self.index, sequence.table, start, blocks[start:stop])
                plan.table_writes.append(write)
        held_blocks.num_cleared, held_blocks.num_listed = held_blocks.num_dropped, len(blocks)
        return blocks[first : -(-end // self.size)]

    def publish(self, sequence: Sequence) -> None:
        held_blocks = sequence.kv_blocks[self.index]
        num_full = min(sequence.num_computed, len(sequence.token_ids)) // self.size
        if self._is_findable and num_full > held_blocks.num_published:
            for index in range(max(held_blocks.num_published, held_blocks.num_dropped), num_full):
                key = sequence.key_at((index + 1) * self.size, self._key_size)
                self.pool.publish(held_blocks.blocks[index], key)
            held_blocks.num_published = num_full

    def trim(self, sequence: Sequence) -> None:
        held_blocks = sequence.kv_blocks[self.index]
        for index in range(held_blocks.num_dropped, self._first_in_reach(sequence.num_computed)):
            self.pool.release([held_blocks.blocks[index]])
            held_blocks.blocks[index], held_blocks.num_dropped = -1, index + 1

    def _first_in_reach(self, position: int) -> int:
        return max(position + 1 - self.window, 0) // self.size if self.window else 0

    def _num_blocks_for(self, sequence: Sequence, end: int) -> int:
        # A prompt that cannot be held whole is better left in the queue than pre-empted half way.
        return -(-(end if self.window else max(end, sequence.num_tokens)) // self.size)

    def _shares_tail(self, sequence: Sequence) -> bool:
        """Whether the next token would be written into a block that a fork also uses."""
        index, offset = divmod(sequence.num_computed, self.size)
        return offset > 0 and self.pool.num_users(sequence.kv_blocks[self.index].blocks[index]) > 1


class _States(_Group):
    """A sequence holds its state after `num_computed` tokens, and during a step perhaps the next.

    A step writes a new block if the old one must last: as a snapshot at the end of a span, for a
    fork, or in case a draft is wrong.
    """

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        ends = range(limit // self.size * self.size, 0, -self.size)
        return next((end for end in ends if self._find(sequence, end) is not None), 0)

    def attach(self, sequence: Sequence, length: int) -> SequenceBlocks:
        return SequenceBlocks(self._share(sequence, [length] if length else []))

    def num_usual(self, num_tokens: int) -> int:
        return 1

    def num_wanted(self, sequence: Sequence, end: int) -> int:
        blocks = sequence.kv_blocks[self.index].blocks
        if not blocks or sequence.drafts or self._is_snapshot(sequence):
            return 1
        return self.pool.num_users(blocks[0]) > 1

    def take(self, sequence: Sequence, end: int, plan: Plan) -> list[int]:
        self.publish(sequence)
        blocks = sequence.kv_blocks[self.index].blocks
        source = blocks[0] if blocks else -1
        if self.num_wanted(sequence, end):
            blocks.append(self.pool.allocate())
        return [source, blocks[-1]]

    def publish(self, sequence: Sequence) -> None:
        """Not in the step that writes the state, since a step's runs have no order."""
        length = sequence.num_computed
        if self._is_snapshot(sequence) and 0 < length <= len(sequence.token_ids):
            key = sequence.key_at(length, self._key_size)
            self.pool.publish(sequence.kv_blocks[self.index].blocks[0], key)

    def trim(self, sequence: Sequence) -> None:
        blocks = sequence.kv_blocks[self.index].blocks
        if len(blocks) > 1 and not sequence.drafts:
            self.pool.release([blocks.pop(0)])

    def undo(self, sequence: Sequence) -> None:
        self.pool.release([sequence.kv_blocks[self.index].blocks.pop()])

    def _is_snapshot(self, sequence: Sequence) -> bool:
        return self._is_findable and sequence.num_computed % self.size == 0


class CacheGroups:
    def __init__(self, specs: Iterable[CacheGroup], num_tables: int, prefix_cache: bool) -> None:
        specs = list(specs)
        self._groups = [
            (_States if spec.is_recurrent else _Keys)(i, spec, specs[0].block_size, prefix_cache)
            for i, spec in enumerate(specs)
        ]
        self._keys = [group for group in self._groups if isinstance(group, _Keys)]
        self._states = next((group for group in self._groups if isinstance(group, _States)), None)
        self._prefix_cache, self.block_size = prefix_cache, specs[0].block_size
        self.pools = [group.pool for group in self._groups]
        # Who last used each of the executor's tables of blocks, least recently used first.
        self._tables = OrderedDict[int, Sequence | None].fromkeys(range(num_tables))

    def attach(self, sequence: Sequence, limit: int) -> None:
        """Start it from the longest prefix, of at most `limit` tokens, that every group has."""
        length, previous = limit if self._prefix_cache else 0, 0
        while length != previous:
            previous = length
            for group in self._groups:
                length = group.longest_hit(sequence, length)
        sequence.kv_blocks = [group.attach(sequence, length) for group in self._groups]
        sequence.num_computed = length

    def share(self, sequence: Sequence) -> list[SequenceBlocks]:
        for pool, held_blocks in zip(self.pools, sequence.kv_blocks, strict=False):
            pool.share(held_blocks.held)
        return [
            replace(held_blocks, blocks=list(held_blocks.blocks))
            for held_blocks in sequence.kv_blocks
        ]

    def release(self, sequence: Sequence) -> None:
        for group, held_blocks in zip(self._groups, sequence.kv_blocks, strict=False):
            group.publish(sequence)
            group.pool.release(held_blocks.held)
        sequence.kv_blocks, sequence.num_computed = [], 0
        if self._tables.get(sequence.table) is sequence:
            self._tables[sequence.table] = None
            self._tables.move_to_end(sequence.table, last=False)

    def load(self, sequence: Sequence) -> float:
        """The largest share that it needs of any group."""
        return max(g.num_usual(sequence.num_tokens) / g.pool.num_blocks for g in self._groups)

    def cut(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could reach `end` should stop, so that it leaves a snapshot."""
        if not (self._states and self._prefix_cache):
            return end
        # The same prompt, sent again, must compute its last token.
        last = min(end, sequence.num_tokens - 1) // self._states.size * self._states.size
        if last > sequence.num_computed:
            return last
        return min(end, last + self._states.size)

    def fits(self, sequence: Sequence, end: int) -> bool:
        return all(group.num_wanted(sequence, end) <= group.pool.num_free for group in self._groups)

    def take(self, sequence: Sequence, end: int, plan: Plan) -> list[list[int]]:
        """Gives `Chunk.blocks`, and counts the chunk as computed where drafts cannot undo it."""
        if self._tables.get(sequence.table) is not sequence:
            sequence.table = next(iter(self._tables))
            self._tables[sequence.table] = sequence
            for held_blocks in sequence.kv_blocks:
                held_blocks.num_listed = 0
        self._tables.move_to_end(sequence.table)
        blocks = [group.take(sequence, end, plan) for group in self._groups]
        if not (self._states and sequence.drafts):
            sequence.num_computed = end - len(sequence.drafts)
        for group in self._keys:
            group.publish(sequence)
        return blocks

    def pin(self, sequence: Sequence) -> list[int] | None:
        """Its block in each group, if its next tokens need nothing that its last did not.

        Until `unpin` it keeps its table, and any block that falls out of a window.
        """
        end = sequence.num_computed + 1
        if self._tables.get(sequence.table) is not sequence:
            return None
        if any(group.num_wanted(sequence, end) for group in self._groups):
            return None
        if any(held.num_cleared < held.num_dropped for held in sequence.kv_blocks):
            return None  # its table still lists a block that it has freed
        del self._tables[sequence.table]
        return [
            held.blocks[0 if group is self._states else sequence.num_computed // group.size]
            for group, held in zip(self._groups, sequence.kv_blocks, strict=True)
        ]

    def unpin(self, sequence: Sequence) -> None:
        self._tables[sequence.table] = sequence
        self._catch_up(sequence)

    def trim(self, sequence: Sequence) -> None:
        """Only once the whole step is planned, or it could overwrite a block that it reads."""
        for group in self._groups[1:]:  # the first keeps everything
            group.trim(sequence)

    def settle_drafts(self, sequence: Sequence, num_accepted: int) -> None:
        """After the tokens that they gave have been appended."""
        drafts, sequence.drafts = sequence.drafts, []
        if not (drafts and sequence.kv_blocks):
            return
        if not self._states:
            sequence.num_computed += num_accepted
        elif num_accepted < len(drafts):
            self._states.undo(sequence)  # so the next chunk computes the accepted tokens again
        else:
            sequence.num_computed = len(sequence.token_ids) - 1
        self._catch_up(sequence)

    def audit(self, running: Iterable[Sequence]) -> None:
        sequences = list(running)
        for index, pool in enumerate(self.pools):
            pool.audit(Counter(block for s in sequences for block in s.kv_blocks[index].held))

    def _catch_up(self, sequence: Sequence) -> None:
        for group in self._keys:
            group.publish(sequence)
        self.trim(sequence)
