"""The `Engine` of a job's other processes, which make the same calls as rank 0's."""

from functools import partial
from queue import Empty
from typing import Any, NoReturn

from megarun.errors import EngineError, OptionError
from megarun.launch.client import WAIT_SECONDS, close_at_exit, fingerprint
from megarun.launch.cluster.agent import Agent
from megarun.launch.messages import Controlled, Ended, Mirrored, Ready
from megarun.launch.routing import Pending
from megarun.scheduling.messages import Command, Request, Stats, Update, raise_first_error


class MirrorEngine:
    """Only rank 0's requests run. Each of its steps is repeated here, so results are the same."""

    def __init__(self, agent: Agent, rank: int) -> None:
        """Waits until every rank has loaded its share."""
        self._agent = agent
        self._rank = rank
        self._pending = Pending(1)
        self._fingerprints: list[int] = []
        self.stats = Stats()
        reason = EngineError(
            f"rank {rank} has closed the model; every rank must make the same calls, "
            "or else call megarun.follow"
        )
        self._close = close_at_exit(self, partial(agent.close, reason))
        message = agent.inbox.get()
        if isinstance(message, Ended):
            raise message.error
        assert isinstance(message, Ready)
        self.limits = message.limits

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def submit(self, request: Request) -> None:
        self._fingerprints.append(fingerprint(request))
        self._pending.add(request)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        self._pending.end(request_id, choice)

    def pause(self, request_id: int, is_paused: bool = True) -> None:
        """Rank 0's call does it for all."""

    def step(self) -> list[Update]:
        try:
            message = self._agent.inbox.get(timeout=WAIT_SECONDS)
        except Empty:
            return []
        if isinstance(message, Ended):
            self._agent.inbox.put(message)  # for later steps
            self._pending = Pending(1)
            raise message.error.with_traceback(None)
        own, self._fingerprints = self._fingerprints, []
        if not isinstance(message, Mirrored) or message.fingerprints != own:
            self._refuse_other_calls()
        self._pending.settle(message.updates)
        self.stats = message.stats
        return message.updates

    def control(self, command: Command) -> list[Any]:
        """Only rank 0's command runs."""
        message = self._agent.inbox.get()
        if isinstance(message, Ended):
            self._agent.inbox.put(message)
            raise message.error.with_traceback(None)
        if not isinstance(message, Controlled):
            self._refuse_other_calls()
        return raise_first_error(message.results)

    def follow(self) -> None:
        """Make no more calls, and wait until rank 0 closes the model."""
        self._agent.follow()
        while not self._agent.end:
            self._agent.inbox.get()
        if not self._agent.end.is_planned:
            raise self._agent.end.error

    def close(self) -> None:
        self._close()

    def _refuse_other_calls(self) -> NoReturn:
        error = OptionError(
            f"rank {self._rank} and rank 0 made different calls; under torchrun or Slurm, "
            "every rank passes the same prompts and options, from one thread"
        )
        self._agent.close(error)
        raise error
