"""What a rank does: load its share, then schedule or follow."""

import logging

from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from megarun.checkpoint.random_shapes import random_checkpoint
from megarun.checkpoint.types import Checkpoint
from megarun.distributed.collectives import connect
from megarun.distributed.layout import Layout
from megarun.engine.codec import printable
from megarun.engine.launch.messages import (
    MAX_UNTAKEN_UPDATES,
    Assignment,
    Cancel,
    Controlled,
    Logged,
    Pause,
    Progress,
    Ready,
    Source,
    Stepped,
    Taken,
)
from megarun.engine.launch.supervisor import Parent
from megarun.engine.runner.builder import build_loop, build_runner
from megarun.engine.runner.devices import choose_ops
from megarun.engine.runner.leader import carry_out, follow
from megarun.engine.runner.worker import Worker, open_address
from megarun.engine.scheduler.loop import StepLoop
from megarun.engine.scheduler.messages import Command
from megarun.util import collector_paused


def work(parent: Parent) -> None:
    task = parent.assignment
    replica, rank = divmod(task.rank, Layout.of(task.settings).replica_size)
    runner = _load(parent, replica, rank)
    if rank == 0:
        loop = build_loop(runner, task.settings)
        parent.send(Stepped(replica, [], loop.stats))
        parent.send(Ready(runner.limits))
        _schedule(loop, parent, replica)
    else:
        parent.send(Ready(runner.limits))
        follow(runner)


@collector_paused()
def _load(parent: Parent, replica: int, rank: int) -> Worker:
    task = parent.assignment
    checkpoint = _open(task.source)
    # The parent has opened the checkpoint too, and given the warnings about that.
    if task.rank == 0:
        logging.getLogger("megarun").addHandler(_Forwarder(parent))
        logging.getLogger("megarun").setLevel(logging.INFO)
    ops = choose_ops(task.settings, checkpoint.dtype)
    mesh = connect(Layout.of(task.settings), rank, _open_store(task, replica), ops.device)

    def advance(num_weights: int) -> None:
        if replica == 0 and mesh.context.index == 0:
            parent.send(Progress(num_weights))

    return build_runner(checkpoint, task.settings, ops, mesh, advance, task.num_local_ranks)


def _open(source: Source) -> Checkpoint:
    return random_checkpoint(source) if isinstance(source, str) else open_address(source)


def _open_store(task: Assignment, replica: int) -> Store:
    if task.store is None:
        return FileStore(f"{task.folder}/{replica}")
    return PrefixStore(f"{task.store.prefix}/{replica}", TCPStore(task.store.host, task.store.port))


def _schedule(loop: StepLoop, parent: Parent, replica: int) -> None:
    reported, num_untaken = loop.stats, 0
    while True:
        must_wait = loop.is_idle or num_untaken > MAX_UNTAKEN_UPDATES
        if must_wait and loop.stats != reported:
            parent.send(Stepped(replica, [], reported := loop.stats))
        if must_wait or not parent.inbox.empty():
            message = parent.inbox.get()
            if isinstance(message, Cancel):
                loop.cancel(message.request_id, message.choice)
            elif isinstance(message, Taken):
                num_untaken -= message.num_updates
            elif isinstance(message, Pause):
                loop.pause(message.request_id, message.is_paused)
            elif isinstance(message, Command):
                parent.send(Controlled(replica, carry_out(loop, message)))
            else:
                loop.submit(message)
            continue
        parent.current_step = object()
        updates = loop.step()
        parent.current_step = None
        num_untaken += len(updates)
        parent.send(Stepped(replica, updates, reported := loop.stats))


class _Forwarder(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(Logged(record.levelno, printable(record.getMessage())))
