"""What a rank does: load its share, then schedule or follow."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from megarun.distributed.collectives import connect
from megarun.distributed.layout import Layout
from megarun.engine.launch.messages import (
    MAX_UNTAKEN_UPDATES,
    Cancel,
    Controlled,
    JobStore,
    Logged,
    Pause,
    Progress,
    Ready,
    Stepped,
    Taken,
)
from megarun.engine.runner.builder import build_loop, build_runner
from megarun.engine.runner.devices import choose_ops
from megarun.engine.runner.leader import follow
from megarun.engine.runner.model_runner import ModelRunner
from megarun.engine.scheduler.loop import StepLoop
from megarun.engine.scheduler.messages import Command
from megarun.util import collector_paused

if TYPE_CHECKING:
    from megarun.engine.launch.worker import Parent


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
def _load(parent: Parent, replica: int, rank: int) -> ModelRunner:
    task = parent.assignment
    checkpoint = task.open_checkpoint()
    # The parent has opened the checkpoint too, and given the warnings about that.
    if task.rank == 0:
        logging.getLogger("megarun").addHandler(_Forwarder(parent))
        logging.getLogger("megarun").setLevel(logging.INFO)
    ops = choose_ops(task.settings, checkpoint.dtype)
    mesh = connect(Layout.of(task.settings), rank, _open_store(task.meeting, replica), ops.device)

    def advance(num_weights: int) -> None:
        if replica == 0 and mesh.context.index == 0:
            parent.send(Progress(num_weights))

    return build_runner(checkpoint, task.settings, ops, mesh, advance, task.num_local_ranks)


def _open_store(meeting: Path | JobStore, replica: int) -> Store:
    if isinstance(meeting, Path):
        return FileStore(str(meeting / str(replica)))
    store = TCPStore(meeting.host, meeting.port)
    return PrefixStore(f"{meeting.prefix}/{replica}", store)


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
                parent.send(Controlled(replica, _control(loop, message)))
            else:
                loop.submit(message)
            continue
        parent.current_step = object()
        updates = loop.step()
        parent.current_step = None
        num_untaken += len(updates)
        parent.send(Stepped(replica, updates, reported := loop.stats))


def _control(loop: StepLoop, command: Command) -> list[Any]:
    try:
        return loop.control(command)
    except Exception as error:
        return [error]


class _Forwarder(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(Logged(record.levelno, record.getMessage()))
