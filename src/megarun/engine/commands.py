"""What every rank can be told to do between two steps, and how it finds a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarun.checkpoint.saved_settings import Overrides
from megarun.engine.scheduler.messages import Abort, Command, Hold, Renew


@dataclass(frozen=True)
class Address:
    """A checkpoint that the caller has opened, for each rank to open in turn."""

    model: Path  # as the user named it
    found: Path  # the save that this stood for
    version: str
    overrides: Overrides
    revision: str | None = None
    is_on_hub: bool = False  # `model` is a hub id, which is opened only as a string


class Tensors:
    """Whole `LazyTensor`s by canonical name, which are read only if they cross to a rank."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.tensors = tensors


class Opened:
    """A `Checkpoint` that saves this process from opening it again. It does not cross."""

    def __init__(self, checkpoint: Any = None) -> None:
        self.checkpoint = checkpoint


@dataclass(frozen=True)
class PrepareSave(Command):
    """Changes nothing, so that any rank can still refuse."""

    address: Address
    opened: Opened


@dataclass(frozen=True)
class ReadSave(Command):
    """The one that was prepared."""


@dataclass(frozen=True)
class BeginUpdate(Command):
    """Tensors come with no FP8 scales, so any that were saved are kept."""


@dataclass(frozen=True)
class TakeTensors(Command):
    tensors: Tensors


@dataclass(frozen=True)
class FinishUpdate(Command):
    pass


@dataclass(frozen=True)
class AddAdapter(Command):
    """Both factors of each change, by the canonical name of the weight that it is added to."""

    number: int
    ups: Tensors
    downs: Tensors


@dataclass(frozen=True)
class DropAdapters(Command):
    numbers: list[int]


@dataclass(frozen=True)
class Sleep(Command):
    weights: bool


@dataclass(frozen=True)
class Wake(Command):
    pass


@dataclass(frozen=True)
class CheckKernels(Command):
    """While it is on, the reference runs beside them. Turning it off raises if one differed."""

    is_on: bool


@dataclass(frozen=True)
class RearrangePositions(Command):
    """Row i of the table of learned positions becomes row `positions[i]`; None puts it back."""

    positions: list[int] | None


COMMANDS = (
    Hold,
    Abort,
    Renew,
    PrepareSave,
    ReadSave,
    BeginUpdate,
    TakeTensors,
    FinishUpdate,
    AddAdapter,
    DropAdapters,
    Sleep,
    Wake,
    CheckKernels,
    RearrangePositions,
)
