"""One scheduler for several ranks: rank 0 sends each plan to the others."""

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from megarun.engine.runner.model_runner import ModelRunner
from megarun.engine.scheduler.messages import Command
from megarun.engine.scheduler.plan import Plan, PlanResult


class Leader:
    """The `Executor` of a replica, on its rank 0."""

    def __init__(self, runner: ModelRunner) -> None:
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

    def control(self, command: Command) -> list[Any]:
        self._send(command)()
        results = [None] * self._layout.replica_size
        distributed.gather_object(self._runner.control(command)[0], results)
        return results

    def close(self) -> None:
        self._send(None)()
        self._runner.close()

    def _send(self, message: Plan | Command | None) -> Callable[[], None]:
        """Does not wait for a rank that is busy, as a broadcast would."""
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        parts = torch.tensor([len(data)]), data
        earliest_first = range(self._layout.replica_size - 1, 0, -1)
        sends = [distributed.isend(part, rank) for rank in earliest_first for part in parts]

        def wait() -> None:
            for send in filter(None, sends):
                send.wait()

        return wait


def follow(runner: ModelRunner) -> None:
    """Run the plans and commands of rank 0, until it closes."""
    while message := _receive():
        if isinstance(message, Plan):
            runner.launch(message)
        else:
            distributed.gather_object(runner.control(message)[0])


def _receive() -> Plan | Command | None:
    length = torch.empty(1, dtype=torch.int64)
    distributed.recv(length, 0)
    data = torch.empty(int(length), dtype=torch.uint8)
    distributed.recv(data, 0)
    message: Plan | Command | None = pickle.loads(data.numpy().data)
    return message
