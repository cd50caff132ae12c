"""The `Engine` of a job's other processes, which make the same calls as rank 0's."""

import weakref
from queue import Empty

from megarun.engine.messages import Request, Stats, Update
from megarun.errors import EngineError, OptionError
from megarun.launch.messages import Ended, Mirrored, Ready
from megarun.launch.pending import Pending
from megarun.launch.relay import Relay
from megarun.launch.remote import WAIT_SECONDS, fingerprint


class MirrorEngine:
    """Only rank 0's requests run. Each of its steps is repeated here, so results are the same."""

    def __init__(self, relay: Relay, rank: int) -> None:
        """Waits until every rank has loaded its share."""
        self._relay = relay
        self._rank = rank
        self._pending = Pending(1)
        self._fingerprints: list[int] = []
        self.stats = Stats()
        reason = EngineError(
            f"rank {rank} has closed the model; every rank must make the same calls, "
            "or else call megarun.follow"
        )
        self._close = weakref.finalize(self, relay.close, reason)
        message = relay.inbox.get()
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

    def step(self) -> list[Update]:
        try:
            message = self._relay.inbox.get(timeout=WAIT_SECONDS)
        except Empty:
            return []
        if isinstance(message, Ended):
            self._relay.inbox.put(message)  # for later steps
            self._pending = Pending(1)
            raise message.error.with_traceback(None)
        assert isinstance(message, Mirrored)
        self._check_calls(message.fingerprints)
        self._pending.settle(message.updates)
        self.stats = message.stats
        return message.updates

    def follow(self) -> None:
        """Make no more calls, and wait until rank 0 closes the model."""
        self._relay.follow()
        while not self._relay.end:
            self._relay.inbox.get()
        if not self._relay.end.is_planned:
            raise self._relay.end.error

    def close(self) -> None:
        self._close()

    def _check_calls(self, fingerprints: list[int]) -> None:
        own, self._fingerprints = self._fingerprints, []
        if own != fingerprints:
            error = OptionError(
                f"rank {self._rank} and rank 0 made different calls; under torchrun or Slurm, "
                "every rank passes the same prompts and options, from one thread"
            )
            self._relay.close(error)
            raise error
