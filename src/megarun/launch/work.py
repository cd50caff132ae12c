"""What a rank does: load its share, then schedule or follow."""

import logging
from pathlib import Path

from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from megarun.collector import collector_paused
from megarun.engine.build import build_loop, build_runner
from megarun.engine.devices import choose_ops
from megarun.engine.loop import StepLoop
from megarun.engine.ranks import follow
from megarun.engine.runner import Runner
from megarun.launch.messages import Cancel, JobStore, Logged, Progress, Ready, Stepped
from megarun.launch.parent import Parent
from megarun.parallel.layout import Layout
from megarun.parallel.mesh import connect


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
def _load(parent: Parent, replica: int, rank: int) -> Runner:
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

    num_sharing = task.num_local_ranks if ops.device.type == "cpu" else 1
    return build_runner(checkpoint, task.settings, ops, mesh, advance, num_sharing)


def _open_store(meeting: Path | JobStore, replica: int) -> Store:
    if isinstance(meeting, Path):
        return FileStore(str(meeting / str(replica)))
    store = TCPStore(meeting.host, meeting.port)
    return PrefixStore(f"{meeting.prefix}/{replica}", store)


def _schedule(loop: StepLoop, parent: Parent, replica: int) -> None:
    reported = loop.stats
    while True:
        if loop.is_idle and loop.stats != reported:
            parent.send(Stepped(replica, [], reported := loop.stats))
        if loop.is_idle or not parent.inbox.empty():
            message = parent.inbox.get()
            if isinstance(message, Cancel):
                loop.cancel(message.request_id, message.choice)
            else:
                loop.submit(message)
            continue
        parent.current_step = object()
        updates = loop.step()
        parent.current_step = None
        parent.send(Stepped(replica, updates, reported := loop.stats))


class _Forwarder(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(Logged(record.levelno, record.getMessage()))
