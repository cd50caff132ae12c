"""One scheduler for several ranks: rank 0 sends each plan to the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from megarun.engine.codec import Codec, encode
from megarun.engine.commands import COMMANDS
from megarun.engine.runner.worker import Worker
from megarun.engine.scheduler.messages import Command, Engine
from megarun.engine.scheduler.plan import Plan, PlanResult


@dataclass
class _Outcome:
    error: Exception | None


@dataclass
class _Close:
    pass


_CODEC = Codec(Plan, _Outcome, _Close, *COMMANDS)


class Leader:
    """The `Executor` of a replica, on its rank 0."""

    def __init__(self, runner: Worker) -> None:
        self._runner = runner
        self._layout = layout = runner.decoder.mesh.layout
        self.depth = runner.depth if layout.pp == 1 else layout.pp
        # The first stage cannot see what the last has sampled.
        self.resolves_tokens = runner.resolves_tokens and layout.pp == 1

    def launch(self, plan: Plan) -> Callable[[], PlanResult]:
        wait_until_sent = self._send(plan)
        # The last stage runs a step only when its outcome is due. Until then it would only wait
        # for the earlier stages, when it could be giving them more work.
        started = self._runner.launch(plan) if self._layout.pp == 1 else None

        def result() -> PlanResult:
            own = (started or self._runner.launch(plan))()
            wait_until_sent()
            return own

        return result

    def control(self, command: Command) -> None:
        self._send(command)()
        errors = [carry_out(self._runner, command)]
        errors += [_receive(rank).error for rank in range(1, self._layout.replica_size)]
        for error in filter(None, errors):
            raise error

    def close(self) -> None:
        self._send(_Close())()
        self._runner.close()

    def _send(self, message: Plan | Command | _Close) -> Callable[[], None]:
        earliest_first = range(self._layout.replica_size - 1, 0, -1)
        return _send(message, earliest_first)


def follow(runner: Worker) -> None:
    """Run the plans and commands of rank 0, until it closes."""
    while not isinstance(message := _receive(0), _Close):
        if isinstance(message, Plan):
            runner.launch(message)
        else:
            _send(_Outcome(carry_out(runner, message)), [0])()


def carry_out(target: Worker | Engine, command: Command) -> Exception | None:
    """Gives its error, if any, for the caller to send back."""
    try:
        target.control(command)
    except Exception as error:
        return error
    return None


def _send(message: object, ranks: Iterable[int]) -> Callable[[], None]:
    """Does not wait for a rank that is busy, as a broadcast would. The result does."""
    data = torch.frombuffer(bytearray(encode(message)), dtype=torch.uint8)
    parts = torch.tensor([len(data)]), data
    sends = [distributed.isend(part, rank) for rank in ranks for part in parts]

    def wait() -> None:
        for send in filter(None, sends):
            send.wait()

    return wait


def _receive(rank: int) -> Any:
    length = torch.empty(1, dtype=torch.int64)
    distributed.recv(length, rank)
    data = torch.empty(int(length), dtype=torch.uint8)
    distributed.recv(data, rank)
    return _CODEC.decode(data.numpy().data)
