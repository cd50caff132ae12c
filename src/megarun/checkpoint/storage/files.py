"""Runs of bytes, and folders of them, wherever they are kept."""

import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarun.errors import CheckpointError, MegarunError


class IncompleteError(CheckpointError):
    """A file is missing or short, as when a save or a copy was interrupted."""


@contextmanager
def parsing(name: object) -> Iterator[None]:
    """Blames a file for any failure to make sense of it: damage can surface as any exception."""
    try:
        yield
    except MegarunError:
        raise
    except EOFError as error:
        raise IncompleteError(f"{name} is cut short") from error
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}"[:200].split())
        raise CheckpointError(f"{name} is damaged ({reason})") from error


Stamp = tuple[int, int, int]  # tells one version of a file from another
_stamps: ContextVar[dict[Path, Stamp]] = ContextVar("stamps")


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed(name: object) -> CheckpointError:
    return CheckpointError(f"{name} changed while it was being read; try again once it is still")


@contextmanager
def stamping() -> Iterator[dict[Path, Stamp]]:
    """Collects the version of each file that is opened meanwhile."""
    token = _stamps.set({})
    try:
        yield _stamps.get()
    finally:
        _stamps.reset(token)


def check_unchanged(stamps: Mapping[Path, Stamp]) -> None:
    """A file that has gone since is no matter: any read of it would have failed."""
    for path, stamp in stamps.items():
        with suppress(FileNotFoundError):
            if _stamp(path.stat()) != stamp:
                raise _changed(path)


@dataclass(frozen=True)
class Blob:
    """A run of a file's bytes. It holds nothing open, so a save may have any number of files."""

    name: str  # for messages
    path: Path
    start: int
    size: int
    owner: object = None  # kept alive for as long as this is: a temporary file, say
    stamp: Stamp | None = None  # the version of the file that every read must find

    @classmethod
    def of_file(cls, path: Path) -> "Blob":
        if not path.is_file():
            raise IncompleteError(f"{path} is missing")
        status = path.stat()
        _stamps.get({}).setdefault(path, _stamp(status))
        return cls(str(path), path, 0, status.st_size, stamp=_stamp(status))

    @staticmethod
    def of_bytes(name: str, data: bytes) -> "Blob":
        return _BytesBlob(name, Path(), 0, len(data), data)

    def check_holds(self, size: int, start: int = 0) -> None:
        if not 0 <= start <= start + size <= self.size:
            raise IncompleteError(
                f"{self.name} is cut short: it has {self.size} bytes, and needs {start + size}"
            )

    def part(self, start: int, size: int) -> "Blob":
        self.check_holds(size, start)
        return type(self)(self.name, self.path, self.start + start, size, self.owner, self.stamp)

    def read_into(self, buffer: memoryview) -> None:
        assert len(buffer) == self.size
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                num_read = file.readinto(buffer)
                stamp = _stamp(os.fstat(file.fileno()))
        except OSError as error:
            raise CheckpointError(f"cannot read {self.name}: {error.strerror}") from error
        if num_read != self.size:
            raise CheckpointError(f"{self.name} was cut short while it was being read")
        if self.stamp not in (None, stamp):
            raise _changed(self.name)

    def read(self) -> bytes:
        buffer = bytearray(self.size)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def open(self, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        return io.BufferedReader(_BlobReader(self), buffer_size)

    def read_settings(self) -> dict[str, Any]:
        """The mapping in a JSON or YAML file. Nothing in it is interpolated or imported."""
        with parsing(self.name):
            if self.name.lower().endswith((".yaml", ".yml")):
                from omegaconf import OmegaConf

                values: Any = OmegaConf.to_container(OmegaConf.load(self.open()), resolve=False)
            else:
                values = json.loads(self.read())
        if not isinstance(values, dict):
            raise CheckpointError(f"{self.name} does not hold named settings")
        return values

    def read_written_settings(self) -> dict[str, Any]:
        """Of a file that the trainer wrote, which only an interruption leaves unreadable."""
        try:
            return self.read_settings()
        except CheckpointError as error:
            raise IncompleteError(str(error)) from error


class _BytesBlob(Blob):
    def read_into(self, buffer: memoryview) -> None:
        assert isinstance(self.owner, bytes)
        buffer[:] = self.owner[self.start : self.start + self.size]


class _BlobReader(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._blob.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._blob.size - self._position))
        if count:
            self._blob.part(self._position, count).read_into(memoryview(buffer)[:count])
        self._position += count
        return count


class Folder(ABC):
    """A directory, on disk or in an archive. `str()` names it for messages."""

    @abstractmethod
    def names(self) -> list[str]:
        """Its own files and folders, sorted. Empty if it does not exist."""

    @abstractmethod
    def blob(self, name: str) -> Blob:
        """One of its own files, or CheckpointError."""

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    def __contains__(self, name: str) -> bool:
        return name in self.names()


@dataclass(frozen=True)
class DiskFolder(Folder):
    path: Path

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir()) if self.path.is_dir() else []

    def blob(self, name: str) -> Blob:
        return Blob.of_file(self._child(name))

    def __truediv__(self, name: str) -> "DiskFolder":
        return DiskFolder(self._child(name))

    def __str__(self) -> str:
        return str(self.path)

    def _child(self, name: str) -> Path:
        # Names come from metadata, which may not lead anywhere else.
        if name in ("", "..") or "\0" in name or Path(name).name != name:
            raise CheckpointError(f"{self} refers to {name!r}, which is outside it")
        return self.path / name
