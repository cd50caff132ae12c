"""One scheduler for several ranks: rank 0 sends each plan to the others."""

import pickle
from collections.abc import Callable

import torch
from torch import distributed

from megarun.engine.plan import Outcome, Plan
from megarun.engine.runner import Runner


class Leader:
    """The `Executor` of a replica, on its rank 0."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._layout = layout = runner.decoder.mesh.layout
        self.depth = runner.depth if layout.pp == 1 else layout.pp
        # The first stage cannot see what the last has drawn.
        self.resolves_tokens = runner.resolves_tokens and layout.pp == 1

    def launch(self, plan: Plan) -> Callable[[], Outcome]:
        wait_until_sent = self._send(plan)
        # The last stage runs a step only when its outcome is due. Until then it would only wait
        # for the earlier stages, when it could be giving them more work.
        started = self._runner.launch(plan) if self._layout.pp == 1 else None

        def outcome() -> Outcome:
            result = (started or self._runner.launch(plan))()
            wait_until_sent()
            return result

        return outcome

    def close(self) -> None:
        self._send(None)()
        self._runner.close()

    def _send(self, plan: Plan | None) -> Callable[[], None]:
        """Does not wait for a rank that is busy, as a broadcast would."""
        data = torch.frombuffer(bytearray(pickle.dumps(plan)), dtype=torch.uint8)
        parts = torch.tensor([len(data)]), data
        earliest_first = range(self._layout.replica_size - 1, 0, -1)
        sends = [distributed.isend(part, rank) for rank in earliest_first for part in parts]

        def wait() -> None:
            for send in filter(None, sends):
                send.wait()

        return wait


def follow(runner: Runner) -> None:
    """Run the plans of rank 0, until it closes."""
    while plan := _receive():
        runner.launch(plan)


def _receive() -> Plan | None:
    length = torch.empty(1, dtype=torch.int64)
    distributed.recv(length, 0)
    data = torch.empty(int(length), dtype=torch.uint8)
    distributed.recv(data, 0)
    plan: Plan | None = pickle.loads(data.numpy().data)
    return plan
