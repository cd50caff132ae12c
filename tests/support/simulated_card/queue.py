"""The order of the card's work: what runs now, what a graph records, and what the host may read."""

import weakref
from collections import Counter
from types import SimpleNamespace

import torch

state = SimpleNamespace(index=0, stream=None, recording=None, fault=None)
counts = Counter()  # of "recordings" and "replays"
_downloads = []  # each host tensor that is still poison, with the values that it will get


def poison(values):
    """Floats become NaN, and integers an index that is far out of range."""
    as_bytes = torch.empty(0, dtype=torch.uint8).set_(values.untyped_storage())
    as_bytes.fill_(0xFF if values.is_floating_point() else 0x7F)
    return values


def submit(work, tensors=()):
    """`tensors` are those of the card that `work` touches."""
    if state.fault:
        raise RuntimeError(state.fault)
    if state.recording:
        state.recording.append(work, tensors)
    else:
        work()


def download_later(host):
    _downloads.append((host, host.clone()))
    return poison(host)


def synchronize(downloads=None):
    if state.recording:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if state.fault:
        raise RuntimeError(state.fault)
    due = set(map(id, _downloads if downloads is None else downloads))
    with torch.inference_mode():
        for host, values in (each for each in _downloads if id(each) in due):
            host.copy_(values)
    _downloads[:] = [each for each in _downloads if id(each) not in due]


class Event:
    def __init__(self, device=None):
        self._earlier = []

    def record(self):
        self._earlier = list(_downloads)

    def synchronize(self):
        synchronize(self._earlier)


class Pool:
    """Its graphs share their memory, so the replay of one ruins the results of all."""

    def __init__(self):
        self.graphs = weakref.WeakSet()


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        assert state.stream, "the default stream cannot be captured"
        self._pool, self._work, self._addresses, self.allocated = pool, [], {}, []
        pool.graphs.add(self)
        state.recording = self
        counts["recordings"] += 1

    def capture_end(self):
        state.recording = None

    def append(self, work, tensors):
        self._work.append(work)
        for memory in (tensor.memory for tensor in tensors if not tensor.memory.is_pooled):
            self._addresses[weakref.ref(memory)] = memory.data_ptr()

    def replay(self):
        for memory, address in self._addresses.items():
            assert memory() and memory().data_ptr() == address, "a graph uses freed memory"
        counts["replays"] += 1
        with torch.inference_mode():
            for graph in self._pool.graphs:
                for values in graph.allocated:
                    poison(values)
            for work in self._work:
                submit(work)
