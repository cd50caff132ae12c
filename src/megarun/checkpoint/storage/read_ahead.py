"""Fetches a rank's weights from a store on several threads, ahead of the one that packs them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megarun.stores import NUM_THREADS
from megarun.tensors import Box, Derived, LazyTensor, as_slices
from megarun.urls import Url

_PIECE_BYTES = 1 << 23
_AHEAD_BYTES, _AHEAD_PIECES = 1 << 27, 64  # after the piece that is being packed
_MAX_HELD_BYTES = 4 * _AHEAD_BYTES  # a matmul packs several tensors in turn
_EXPERT = re.compile(r"(?<=experts\.)\d+")


@contextmanager
def read_ahead(
    tensors: Mapping[str, LazyTensor], files: Iterable[Path]
) -> Iterator[Mapping[str, LazyTensor]]:
    """The same tensors, which are in about the order of their use. A disk reads ahead itself."""
    if not any(isinstance(file, Url) for file in files):
        yield tensors
        return
    # All the experts' first matrices are packed before any of their second.
    kinds = defaultdict(list)
    for name in tensors:
        kinds[_EXPERT.sub("", name)].append(name)
    plan = _Plan()
    planned = {name: plan.add(tensors[name]) for names in kinds.values() for name in names}
    try:
        yield {name: planned[name] for name in tensors}
    finally:
        plan.close()


@dataclass
class _Piece:
    rows: LazyTensor
    num_unread: int  # elements. At 0 it is let go, and any further read goes to the store

    @property
    def num_bytes(self) -> int:
        return self.rows.numel * self.rows.dtype.itemsize


class _Plan:
    def __init__(self) -> None:
        self._pieces: list[_Piece] = []
        self._held: dict[int, Future[Tensor]] = {}  # oldest first
        self._held_bytes = 0
        self._threads = ThreadPoolExecutor(NUM_THREADS, "megarun-read")

    def add(self, tensor: LazyTensor) -> LazyTensor:
        if not tensor.shape or not tensor.numel:
            return tensor
        num_rows, *rest = tensor.shape
        step = max(1, _PIECE_BYTES // (math.prod(rest) * tensor.dtype.itemsize))
        first = len(self._pieces)
        for start in range(0, num_rows, step):
            rows = tensor.narrow(0, start, min(step, num_rows - start))
            self._pieces.append(_Piece(rows, rows.numel))
        return Derived(tensor.shape, tensor.dtype, partial(self._read, tensor, first, step))

    def close(self) -> None:
        for piece in self._pieces:
            piece.num_unread = 0
        self._held.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _read(self, tensor: LazyTensor, first: int, step: int, box: Box) -> Tensor:
        if not all(box):
            return tensor.read_box(box)
        wanted, parts = box[0], []
        for start in range(wanted.start - wanted.start % step, wanted.stop, step):
            rows = range(max(wanted.start - start, 0), min(wanted.stop - start, step))
            parts.append(self._read_piece(first + start // step, (rows, *box[1:])))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _read_piece(self, index: int, box: Box) -> Tensor:
        piece = self._pieces[index]
        if piece.num_unread <= 0:
            return piece.rows.read_box(box)
        self._fetch_from(index)
        values = self._held[index].result()[as_slices(box)]
        piece.num_unread -= values.numel()
        if piece.num_unread <= 0:
            self._release(index)
        while self._held_bytes > _MAX_HELD_BYTES:
            self._release(next(iter(self._held)))
        return values

    def _fetch_from(self, first: int) -> None:
        num_bytes = 0
        for index, piece in enumerate(self._pieces[first : first + _AHEAD_PIECES], first):
            if piece.num_unread > 0 and index not in self._held:
                self._held[index] = self._threads.submit(piece.rows.read)
                self._held_bytes += piece.num_bytes
            if (num_bytes := num_bytes + piece.num_bytes) >= _AHEAD_BYTES:
                return

    def _release(self, index: int) -> None:
        self._held.pop(index).cancel()
        self._held_bytes -= self._pieces[index].num_bytes
