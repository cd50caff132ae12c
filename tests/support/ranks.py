"""Real ranks that many tests share. The test's own process is rank 0."""

import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

from torch import Tensor, distributed

from megarun.checkpoint.loader import open_checkpoint
from megarun.distributed.collectives import connect
from megarun.distributed.layout import Layout
from megarun.engine.launch.supervisor import loopback_variables
from megarun.engine.runner.builder import build_loop, build_runner
from megarun.engine.runner.leader import follow
from megarun.llm import LLM
from megarun.settings import Settings
from megarun.tensors import Derived
from support.backends import make_ops
from support.fixtures import Fixture

MOST_RANKS = 4


def open_fixture(name):
    return open_checkpoint(Fixture(name).path)


class RankPool:
    def __init__(self):
        self._workers = ProcessPoolExecutor(MOST_RANKS - 1, multiprocessing.get_context("spawn"))
        self.close = self._workers.shutdown
        self.usage = []  # of the last model, for each rank: bytes of weights (read, held)

    @contextmanager
    def load(self, opener, backend="cpu", **settings):
        """An `LLM`. Each rank calls `opener` for the checkpoint."""
        chosen = Settings(**{"cache_tokens": 4096} | settings)
        with tempfile.TemporaryDirectory() as folder:
            join = partial(_rank, opener, chosen, backend, f"{folder}/store")
            ranks = range(1, Layout.of(chosen).replica_size)
            followers = [self._workers.submit(_follow, join, rank) for rank in ranks]
            with join(0) as (checkpoint, runner, usage):
                llm = LLM(checkpoint, build_loop(runner, chosen))
                with llm:
                    yield llm
                self.usage = [usage, *(follower.result() for follower in followers)]


def _follow(join, rank):
    try:
        with join(rank) as (_, runner, usage):
            follow(runner)
        return usage
    except Exception:
        traceback.print_exc()
        os._exit(1)  # or the other ranks would wait for ever


def _rank(*arguments):
    return contextmanager(_join)(*arguments)


def _join(opener, settings, backend, path, rank):
    checkpoint, ops, reads = opener(), make_ops(backend), []
    ops.num_threads = 1
    counted = {name: _counting(weight, reads) for name, weight in checkpoint.weights.items()}
    with mock.patch.dict(os.environ, loopback_variables()):
        mesh = connect(Layout.of(settings), rank, distributed.FileStore(path), ops.device)
    try:
        runner = build_runner(replace(checkpoint, weights=counted), settings, ops, mesh)
        yield checkpoint, runner, (sum(reads), sum(_held(runner.decoder).values()))
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _counting(weight, reads):
    def read_box(box):
        values = weight.read_box(box)
        reads.append(values.nbytes)
        return values

    return Derived(weight.shape, weight.dtype, read_box)


def _held(value):
    """The size of every tensor in a model, by its address."""
    if isinstance(value, Tensor):
        return {value.data_ptr(): value.nbytes}
    if type(value).__module__.startswith("megarun") and hasattr(value, "__dict__"):
        value = [part for name, part in vars(value).items() if name != "ops"]
    if isinstance(value, list):
        return {address: size for part in value for address, size in _held(part).items()}
    return {}
