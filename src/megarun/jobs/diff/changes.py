"""How each tensor of one save differs from the same tensor of another, a slab at a time."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, summarize
from megarun.jobs.verify import paired_weights, without_padding
from megarun.model.config import find_differences
from megarun.tensors import LazyTensor
from megarun.util import Advance, ignore_progress

GROWTH = 2.0  # of a tensor's RMS or its largest value, from which it counts as having grown
_BLOCK = 1 << 17  # values, so that both sides stay in a core's cache through every pass
_MAX_THREADS = 8
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_LAYER = re.compile(r"(mtp_)?layers\.\d+|[^.]*")


class _Sums(NamedTuple):
    """Values that are not finite count as zero."""

    squares_before: float
    squares: float
    squares_of_change: float
    max_abs_before: float
    max_abs: float
    non_finite: int


@dataclass(frozen=True)
class Change:
    name: str
    numel: int
    sums: _Sums

    @property
    def rms(self) -> float:
        return math.sqrt(self.sums.squares / max(1, self.numel - self.sums.non_finite))

    @property
    def relative(self) -> float:
        return relative_change([self])

    @property
    def growth(self) -> float:
        """Of its RMS or of its largest value, whichever grew more. 1 if it began as zeros."""
        sums = self.sums
        if not sums.squares_before:
            return 1.0
        rms = math.sqrt(sums.squares / sums.squares_before)
        return max(rms, sums.max_abs / sums.max_abs_before)

    @property
    def has_moved(self) -> bool:
        return bool(self.sums.squares_of_change or self.sums.non_finite)


@dataclass(frozen=True)
class Diff:
    before: str  # the versions of the two saves
    after: str
    changes: list[Change]  # in the order that a token meets them
    notes: list[str]

    def ranked(self) -> list[Change]:
        """The largest change first, after those that are not finite."""
        broken = [each for each in self.changes if each.sums.non_finite]
        others = (each for each in self.changes if not each.sums.non_finite)
        return broken + sorted(others, key=lambda each: -each.relative)


def relative_change(changes: Sequence[Change]) -> float:
    """The norm of B - A over that of A, of the tensors as one."""
    moved = sum(each.sums.squares_of_change for each in changes)
    before = sum(each.sums.squares_before for each in changes)
    return math.sqrt(moved / before) if before else math.inf if moved else 0.0


def diff_checkpoints(a: Checkpoint, b: Checkpoint, advance: Advance = ignore_progress) -> Diff:
    a, b = without_padding(a, b), without_padding(b, a)
    first, second = paired_weights(a, b)
    shared = [name for name in second if name in first and first[name].shape == second[name].shape]
    if odd := sorted({*first, *second} - {*shared}):
        raise CheckpointError(
            f"{a.path} and {b.path} are not saves of one model: they differ in the presence or "
            f"shape of {summarize(odd)}. `megarun verify` says more"
        )
    # Indices and hashes are not trained, and their sizes would swamp every weight's change.
    tables = [name for name in shared if not second[name].dtype.is_floating_point]
    trained = [name for name in shared if second[name].dtype.is_floating_point]
    changes = []
    with _one_tensor_a_thread() as threads:
        measured = threads.map(lambda name: _measure(first[name], second[name]), trained)
        for name, sums in zip(trained, measured, strict=True):
            changes.append(Change(name, second[name].numel, sums))
            advance(second[name].numel)
    settings = [each.name for each in find_differences(a.config, b.config)]
    notes = [f"The settings differ in {summarize(settings)}."] if settings else []
    if other := [it for it in tables if not torch.equal(first[it].read(), second[it].read())]:
        notes.append(f"These tables of integers differ: {summarize(other)}.")
    return Diff(a.version, b.version, changes, notes)


@contextmanager
def _one_tensor_a_thread() -> Iterator[ThreadPoolExecutor]:
    """PyTorch's own threads would wait for each other after every small block."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    threads = ThreadPoolExecutor(min(count, _MAX_THREADS))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(count)


def _measure(a: LazyTensor, b: LazyTensor) -> _Sums:
    if not a.shape:
        a, b = a.unsqueeze(0), b.unsqueeze(0)
    blocks = [
        _measure_block(x, y)
        for (_, first), (_, second) in zip(a.slabs(), b.slabs(), strict=True)
        if first.numel()
        for x, y in zip(*(torch.split(it.flatten(), _BLOCK) for it in (first, second)), strict=True)
    ]
    return _Sums(
        sum(each.squares_before for each in blocks),
        sum(each.squares for each in blocks),
        sum(each.squares_of_change for each in blocks),
        max((each.max_abs_before for each in blocks), default=0.0),
        max((each.max_abs for each in blocks), default=0.0),
        sum(each.non_finite for each in blocks),
    )


def _measure_block(a: Tensor, b: Tensor) -> _Sums:
    sums = _sum(a.float(), b.float(), 0)
    if all(map(math.isfinite, sums)):
        return sums
    # A square has overflowed, or a value is not finite.
    a, b = a.double(), b.double()
    is_finite = b.isfinite()
    return _sum(a.where(a.isfinite(), 0), b.where(is_finite, 0), int((~is_finite).sum()))


def _sum(a: Tensor, b: Tensor, non_finite: int) -> _Sums:
    change = b - a
    squares = (float(each.dot(each)) for each in (a, b, change))
    largest = (max(abs(float(end)) for end in each.aminmax()) for each in (a, b))
    return _Sums._make([*squares, *largest, non_finite])


def by_matrix(changes: Iterable[Change]) -> dict[str, list[Change]]:
    """A layer's experts count as one."""
    return _grouped(changes, lambda name: _EXPERT.sub("*", name))


def by_kind(changes: Iterable[Change]) -> dict[str, list[Change]]:
    """Layers and experts alike count as one."""
    return _grouped(changes, lambda name: _NUMBER.sub("*", name))


def by_layer(changes: Iterable[Change]) -> dict[str, list[Change]]:
    return _grouped(changes, lambda name: next(_LAYER.finditer(name))[0])


def _grouped(changes: Iterable[Change], key: Callable[[str], str]) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[key(change.name)].append(change)
    return dict(groups)
