"""Whose turn it is. Callers share the batch and the cache, however many sequences each has."""

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, groupby, islice
from operator import attrgetter

from megarun.engine.scheduler.sequence import Next, Sequence

_Key = tuple[bool, int, bool, int]  # is paused, priority, has no `caller`, and the id of either
_RANK = attrgetter("rank")


@dataclass(eq=False)
class _Caller:
    key: _Key
    rank: tuple[bool, int, int]  # is paused, priority, arrival; the lowest is served first
    # Ordered sets. Those that are running hold blocks, and the last is pre-empted first.
    running: dict[Sequence, None] = field(default_factory=dict)
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)


class FairQueue:
    def __init__(self, load: Callable[[Sequence], float]) -> None:
        """`load` is the share of the cache that a sequence needs."""
        self._load = load
        self._arrivals = count()
        self._by_key: dict[_Key, _Caller] = {}
        self._by_rank: list[_Caller] = []
        self._callers: dict[Sequence, _Caller] = {}
        self._loads: dict[_Caller, float] = {}  # summed at most once a step, and then kept up
        self._batch: dict[Sequence, int] = {}
        self._is_batch_current = False
        self.running: dict[Sequence, None] = {}

    @property
    def num_waiting(self) -> int:
        return len(self._callers) - len(self.running)

    @property
    def is_shared(self) -> bool:
        return len(self._by_rank) > 1

    def is_paused(self, sequence: Sequence) -> bool:
        return self._callers[sequence].rank[0]

    def add(self, sequence: Sequence, is_paused: bool = False) -> None:
        request = sequence.request
        name = request.id if request.caller is None else request.caller
        key = is_paused, request.params.priority, request.caller is None, name
        if key not in self._by_key:
            self._by_key[key] = _Caller(key, (*key[:2], next(self._arrivals)))
            insort(self._by_rank, self._by_key[key], key=_RANK)
        self._callers[sequence] = self._by_key[key]
        self._file(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._unfile(sequence)
        caller = self._callers.pop(sequence)
        if not (caller.running or caller.waiting):
            del self._by_key[caller.key]
            del self._by_rank[bisect_left(self._by_rank, caller.rank, key=_RANK)]

    def refile(self, sequence: Sequence) -> None:
        """After it has gained its blocks or lost them."""
        self._unfile(sequence)
        self._file(sequence)

    def batch(self, size: int, may_reuse: bool) -> dict[Sequence, int]:
        """A sequence of each caller, then a second of each, and so on, priority by priority.

        Each comes with its place. With `may_reuse`, it is made again only if the queue has changed.
        """
        self._loads.clear()
        if not (may_reuse and self._is_batch_current):
            self._is_batch_current = True
            in_turn = islice(self._round_robin(self._by_rank[:size]), size)
            self._batch = {sequence: place for place, sequence in enumerate(in_turn)}
        return self._batch

    def is_modest(self, sequence: Sequence) -> bool:
        """Whether its caller could start it and stay within an equal share of the cache."""
        if not self.is_shared:
            return False
        total = self._load_of(self._callers[sequence]) + self._load(sequence)
        return total <= 1 / len(self._by_rank)

    def least_entitled(self, spared: Sequence | None = None) -> Sequence:
        """The one to pre-empt when the cache is full."""
        holders = (
            caller for caller in self._by_rank if any(s is not spared for s in caller.running)
        )
        caller = max(holders, key=lambda each: (each.rank[:2], self._is_greedy(each), each.rank))
        return next(sequence for sequence in reversed(caller.running) if sequence is not spared)

    def yielding_to(self, newcomer: Sequence, is_modest: bool) -> Sequence | None:
        """The one to pre-empt so that a waiting sequence can start, if any should be."""
        if not self.running:
            return None
        victim = self.least_entitled()
        if victim.request is newcomer.request and _is_waiting(victim):
            return victim  # a beam, which cannot go on until the newcomer has had its step
        theirs, own = self._callers[victim], self._callers[newcomer]
        if theirs.rank[:2] != own.rank[:2]:
            return victim if theirs.rank > own.rank else None
        return victim if is_modest and self._is_greedy(theirs) else None

    def _is_greedy(self, caller: _Caller) -> bool:
        # A caller's only sequence yields once, or a stream of small requests could stall it.
        if len(caller.running) == 1 and next(iter(caller.running)).was_preempted:
            return False
        return self.is_shared and self._load_of(caller) > 1 / len(self._by_rank)

    def _load_of(self, caller: _Caller) -> float:
        if caller not in self._loads:
            self._loads[caller] = sum(map(self._load, caller.running))
        return self._loads[caller]

    def _round_robin(self, callers: list[_Caller]) -> Iterator[Sequence]:
        for (is_paused, _), equals in groupby(callers, key=lambda caller: caller.rank[:2]):
            if is_paused:
                return
            queues = deque(chain(caller.running, caller.waiting) for caller in equals)
            while queues:
                queue = queues.popleft()
                for sequence in queue:
                    # A beam that waits for its siblings must leave its place to them.
                    is_waiting = _is_waiting(sequence)
                    if is_waiting or sequence.request.params.num_beams > 1:
                        self._is_batch_current = False  # it can change while the queue does not
                    if not is_waiting:
                        yield sequence
                        queues.append(queue)
                        break

    def _file(self, sequence: Sequence) -> None:
        self._is_batch_current = False
        caller = self._callers[sequence]
        if sequence.kv_blocks:
            caller.running[sequence] = self.running[sequence] = None
            if caller in self._loads:
                self._loads[caller] += self._load(sequence)
        else:
            caller.waiting[sequence] = None
            caller.waiting.move_to_end(sequence, last=not sequence.was_preempted)

    def _unfile(self, sequence: Sequence) -> None:
        self._is_batch_current = False
        caller = self._callers[sequence]
        if sequence in caller.running and caller in self._loads:
            self._loads[caller] -= self._load(sequence)
        for sequences in (caller.running, caller.waiting, self.running):
            sequences.pop(sequence, None)


def _is_waiting(sequence: Sequence) -> bool:
    """For its constraint or the other beams, and not for a step of its own."""
    return sequence.next is Next.AWAITED and not sequence.num_sampling
