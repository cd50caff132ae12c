"""Runs of bytes, and folders of them, wherever they are kept."""

import gzip
import io
import json
import os
import resource
import shutil
import tarfile
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from stat import S_ISREG
from typing import Any

from megarun import stores
from megarun.errors import CheckpointError, MegarunError
from megarun.stores import RangeReader, StoreError, changed
from megarun.urls import Url, listings_kept

_Tree = dict[str, "Blob | _Tree"]

_MOST_UNLISTED = 4
_MAX_POINTER_BYTES = 1024
_GZIP_MAGIC = b"\x1f\x8b"
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257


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


@contextmanager
def stamping() -> Iterator[dict[Path, Stamp]]:
    """Collects the version of each file that is opened meanwhile."""
    token = _stamps.set({})
    try:
        yield _stamps.get()
    finally:
        _stamps.reset(token)


@listings_kept()
def check_unchanged(stamps: Mapping[Path, Stamp]) -> None:
    """A file that has gone since is no matter: any read of it would have failed."""
    for folder, count in Counter(path.parent for path in stamps).items():
        if count > _MOST_UNLISTED:
            folder.is_dir()  # so that a store answers for all of them with one listing
    for path, stamp in stamps.items():
        with suppress(FileNotFoundError):
            if _stamp(path.stat()) != stamp:
                raise changed(path)


@listings_kept()
def stamps_under(*paths: Path) -> dict[Path, Stamp]:
    """Of every file that is, or lies under, one of `paths`."""
    stamps = {}
    for file in (file for path in paths for file in (path, *path.rglob("*"))):
        with suppress(FileNotFoundError, NotADirectoryError):
            if S_ISREG((status := file.stat()).st_mode):
                stamps[file] = _stamp(status)
    return stamps


# A path alone is no key: one /dev/fd/N names each unpacked archive in turn.
_Kept = dict[tuple[Path, Stamp | None], int]
_descriptors: ContextVar[_Kept | None] = ContextVar("descriptors", default=None)


@contextmanager
def files_kept_open() -> Iterator[None]:
    """Meanwhile a file is opened only once, since on Lustre each open asks the metadata server."""
    kept: _Kept = {}
    token = _descriptors.set(kept)
    try:
        yield
    finally:
        _descriptors.reset(token)
        for descriptor in kept.values():
            os.close(descriptor)


@contextmanager
def _opened(path: Path, stamp: Stamp | None) -> Iterator[int]:
    kept = _descriptors.get()
    if kept and (path, stamp) in kept:
        yield kept[path, stamp]
        return
    descriptor = os.open(path, os.O_RDONLY)
    # Reads go round the files in turn, so closing an old one to make room would gain nothing.
    if kept is not None and len(kept) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
        kept[path, stamp] = descriptor
        yield descriptor
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _fill(buffer: memoryview, descriptor: int, start: int) -> bool:
    """False if the file ends first. One call reads 2 GB at most."""
    while len(buffer):
        if not (count := os.preadv(descriptor, [buffer], start)):
            return False
        buffer, start = buffer[count:], start + count
    return True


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
        if isinstance(path, Url):
            entry = stores.Entry(False, status.st_size, status.st_ino)
            return _UrlBlob(str(path), path.resolve(), 0, status.st_size, entry)
        return cls(str(path), path, 0, status.st_size, stamp=_stamp(status))

    @staticmethod
    def of_bytes(name: str, data: bytes) -> "Blob":
        return _BytesBlob(name, Path(), 0, len(data), data)

    def check_holds(self, size: int, start: int = 0) -> None:
        if not 0 <= start <= start + size <= self.size:
            raise IncompleteError(
                f"{self.name} is cut short: it has {self.size} bytes, and needs {start + size}"
            )

    def refuse_lfs_pointer(self) -> None:
        """It is what `git clone` leaves of a large file, without Git LFS."""
        if self.size < _MAX_POINTER_BYTES and self.read().startswith(b"version https://git-lfs"):
            raise IncompleteError(f"{self.name} is a Git LFS pointer; fetch it with `git lfs pull`")

    def part(self, start: int, size: int) -> "Blob":
        self.check_holds(size, start)
        return type(self)(self.name, self.path, self.start + start, size, self.owner, self.stamp)

    def read_into(self, buffer: memoryview) -> None:
        assert len(buffer) == self.size
        self.read_runs([(0, buffer)])

    @property
    def reads_runs(self) -> bool:
        """Whether many short reads are to be had, and cheaply."""
        return type(self) is Blob

    def read_runs(self, runs: Iterable[tuple[int, memoryview]]) -> None:
        """Fills each buffer from its own offset."""
        try:
            with _opened(self.path, self.stamp) as descriptor:
                is_whole = all(_fill(buffer, descriptor, self.start + at) for at, buffer in runs)
                stamp = _stamp(os.fstat(descriptor))
        except OSError as error:
            raise CheckpointError(f"cannot read {self.name}: {error.strerror}") from error
        if not is_whole:
            raise CheckpointError(f"{self.name} was cut short while it was being read")
        if self.stamp not in (None, stamp):
            raise changed(self.name)

    def read(self) -> bytes:
        buffer = bytearray(self.size)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def open(self, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        def fill(start: int, buffer: memoryview) -> None:
            self.part(start, len(buffer)).read_into(buffer)

        return io.BufferedReader(RangeReader(self.size, fill), buffer_size)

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
        except StoreError:
            raise
        except CheckpointError as error:
            raise IncompleteError(str(error)) from error


class _BytesBlob(Blob):
    def read_into(self, buffer: memoryview) -> None:
        assert isinstance(self.owner, bytes)
        buffer[:] = self.owner[self.start : self.start + self.size]


class _UrlBlob(Blob):
    def read_into(self, buffer: memoryview) -> None:
        assert isinstance(self.owner, stores.Entry)
        stores.read_into(buffer, str(self.path), self.start, self.owner)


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
    """Or a store's, if its path is a `Url`."""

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


@dataclass(frozen=True)
class TarFolder(Folder):
    """Members are read where they lie, and no name becomes a path."""

    name: str
    tree: _Tree

    def names(self) -> list[str]:
        return sorted(self.tree)

    def blob(self, name: str) -> Blob:
        member = self.tree.get(name)
        if not isinstance(member, Blob):
            raise IncompleteError(f"{self}/{name} is missing")
        return member

    def __truediv__(self, name: str) -> "TarFolder":
        member = self.tree.get(name)
        return TarFolder(f"{self}/{name}", member if isinstance(member, dict) else {})

    def __str__(self) -> str:
        return self.name


def is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        return file.read(_TAR_MAGIC_AT + len(_TAR_MAGIC))[_TAR_MAGIC_AT:] == _TAR_MAGIC
    return False


def open_archive(whole: Blob) -> TarFolder:
    whole.refuse_lfs_pointer()
    with parsing(whole.name):
        is_gzipped = whole.open().read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        tree = _list_members(_decompress(whole) if is_gzipped else whole)
    # Someone who packs an extracted archive again often includes its folder.
    if len(tree) == 1 and isinstance(only := next(iter(tree.values())), dict):
        tree = only
    return TarFolder(whole.name, tree)


def _decompress(packed: Blob) -> Blob:
    """Into a file with no name, which goes with its last blob, even if the process is killed."""
    name = packed.name
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with gzip.open(packed.open(1 << 22)) as source:
            shutil.copyfileobj(source, copy, 1 << 20)
        copy.flush()
    except EOFError:
        raise IncompleteError(f"{name} is cut short") from None
    except OSError as error:
        if error.errno is None:  # gzip's own complaint
            raise
        raise CheckpointError(
            f"cannot unpack {name} in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with room"
        ) from error
    stamp = _stamp(os.fstat(copy.fileno()))
    return Blob(name, Path(f"/dev/fd/{copy.fileno()}"), 0, copy.tell(), copy, stamp)


def _list_members(whole: Blob) -> _Tree:
    tree: _Tree = {}
    files: dict[str, Blob] = {}
    with tarfile.open(fileobj=whole.open(), mode="r:") as archive:
        for member in archive:
            content = whole.part(member.offset_data, member.size)  # fails on a short archive
            parts = [part for part in member.name.split("/") if part not in ("", ".")]
            if member.islnk() and member.linkname in files:
                content = files[member.linkname]
            elif not member.isfile() or member.issparse():
                continue
            if parts and not parts[-1].startswith("._"):  # macOS adds those
                files[member.name] = replace(content, name="/".join([whole.name, *parts]))
                _insert(tree, parts, files[member.name])
        # The library takes a short or damaged header for the end, where only zeros belong.
        if any(whole.part(archive.offset, tarfile.BLOCKSIZE).read()):
            raise ValueError(f"there is no member's header at byte {archive.offset}")
    return tree


def _insert(tree: _Tree, parts: list[str], blob: Blob) -> None:
    for part in parts[:-1]:
        branch = tree.setdefault(part, {})
        if isinstance(branch, Blob):
            raise ValueError(f"{part!r} is both a file and a folder")
        tree = branch
    tree[parts[-1]] = blob
