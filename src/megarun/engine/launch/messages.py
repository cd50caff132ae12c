"""What crosses between ranks and the processes that started them, besides requests and commands."""

from dataclasses import dataclass
from pathlib import Path

from megarun.engine.codec import Codec
from megarun.engine.commands import COMMANDS, Address
from megarun.engine.scheduler.messages import Limits, Request, Stats, Update
from megarun.settings import Settings

Source = Address | str  # or the name of a shape with random weights
# A replica that ran further ahead of its caller would keep a new request's tokens behind the rest.
MAX_UNTAKEN_UPDATES = 1024


@dataclass(frozen=True)
class JobStore:
    """Where the ranks of one model meet, in the key-value store of a job."""

    host: str
    port: int
    prefix: str


@dataclass(frozen=True)
class Assignment:
    """The first thing that a rank is told."""

    source: Source
    settings: Settings
    folder: Path | None = None  # where the ranks meet, if all have one parent
    store: JobStore | None = None  # and otherwise
    rank: int = 0
    num_local_ranks: int = 1


@dataclass(frozen=True)
class Cancel:
    request_id: int
    choice: int | None


@dataclass(frozen=True)
class Pause:
    request_id: int
    is_paused: bool


@dataclass(frozen=True)
class Taken:
    """The caller has taken this many more of a replica's updates."""

    num_updates: int


@dataclass(frozen=True)
class Progress:
    num_weights: int


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Ready:
    """From a rank, with its replica's limits; and to the job's other processes, with the least."""

    limits: Limits


@dataclass(frozen=True)
class Stepped:
    replica: int
    updates: list[Update]
    stats: Stats


@dataclass(frozen=True)
class Mirrored:
    """One step of rank 0's caller, for the other processes of a job to repeat."""

    fingerprints: list[int]  # of the requests submitted since the last
    updates: list[Update]
    stats: Stats


@dataclass(frozen=True)
class Controlled:
    """What came of a `Command`: on one replica's ranks, or, for a job's other processes, on all."""

    replica: int
    error: Exception | None


@dataclass(frozen=True)
class Following:
    """This process of a job makes no calls of its own, and needs nothing mirrored."""

    rank: int


@dataclass(frozen=True)
class Ended:
    error: Exception
    is_planned: bool = False


CODEC = Codec(
    *(Assignment, Request, Cancel, Pause, Taken, *COMMANDS),  # to a rank
    *(Progress, Logged, Ready, Stepped, Controlled, Ended),  # from one
    *(Mirrored, Following),  # between the processes of a job
)
