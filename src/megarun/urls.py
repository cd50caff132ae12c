"""A URL as a `Path`, so that the code which finds a save's files is the same for every store."""

import errno
import io
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PosixPath
from typing import Any, Self

from megarun import stores
from megarun.errors import OptionError
from megarun.stores import DeniedError, Entry, RangeReader, StoreError

# With one slash too, which is what `Path` leaves of two.
_URL = re.compile(r"([A-Za-z][\w+.:-]+):(/+)(.*)", re.DOTALL)
_SECRET = re.compile(r"[^/]*:.*@|.*\?", re.DOTALL)
_BUFFER_BYTES = 1 << 20
_LAST = {
    "config.json": 1,
    "adapter_config.json": 1,
    "metadata.json": 1,
    "latest_checkpointed_iteration.txt": 2,
}


def as_path(name: str | os.PathLike[str]) -> Path:
    """Of anything that a user names. A URL never becomes a local folder named for its scheme."""
    if os.path.expanduser(name).startswith("~"):  # noqa: PTH111
        return Path(name).absolute()  # no such user: a shell keeps the name, where `Path` raises
    match = _URL.fullmatch(os.fspath(name))
    if not match or (match[2] == "/" and Path(f"{match[1]}:").is_dir()):
        return Path(name)
    scheme, rest = match[1].lower(), match[3]
    if scheme == "file":
        return Path("/", rest)
    if _SECRET.match(rest):  # so the message leaves it out
        raise OptionError(
            f"a URL may hold no password or query, since it is logged and recorded; give the "
            f"credentials for {scheme}:// in the environment, or in their usual file"
        )
    if not rest:
        raise OptionError(f"{scheme}:// names no bucket")
    return Url(f"{scheme}:", rest)


def is_file(path: Path) -> bool:
    """For a path that a trainer saved, which may lie in another user's home."""
    with suppress(OSError, ValueError):
        return path.is_file()
    return False


@dataclass
class _Known:
    entries: dict["Url", Entry | None] = field(default_factory=dict)
    listings: dict["Url", dict[str, Entry]] = field(default_factory=dict)


_known: ContextVar[_Known | None] = ContextVar("known", default=None)


@contextmanager
def listings_kept() -> Iterator[None]:
    """Meanwhile, one listing answers every question about the files of a store's folder."""
    token = _known.set(_Known())
    try:
        yield
    finally:
        _known.reset(token)


class Url(PosixPath):
    """For reading. Its first two parts are the scheme and the bucket, which no step leads out of.

    `Path(url)` and `os.path` lose the store, so use `as_path` and these methods.
    """

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def __truediv__(self, name: Any) -> Any:
        return Path(name) if Path(name).is_absolute() else super().__truediv__(name)

    @property
    def parent(self) -> Self:
        return super().parent if len(self.parts) > 2 else self

    @property
    def parents(self) -> tuple[Self, ...]:
        return (self.parent, *self.parent.parents) if len(self.parts) > 2 else ()

    def with_name(self, name: str) -> Self:
        return self.parent.joinpath(name)

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        key = posixpath.normpath(posixpath.join("/", *self.parts[2:]))
        return type(self)(*self.parts[:2], key.lstrip("/"))

    def exists(self, **_: Any) -> bool:
        return self._entry() is not None

    def is_file(self, **_: Any) -> bool:
        entry = self._probe()
        return entry is not None and not entry.is_folder

    def is_dir(self, **_: Any) -> bool:
        entry = self._probe()
        return entry is not None and entry.is_folder

    def stat(self, **_: Any) -> os.stat_result:
        """The inode is a digest of the ETag, and there are no times."""
        entry = self.entry()
        mode = stat.S_IFDIR if entry.is_folder else stat.S_IFREG
        fields = (mode, entry.version, 0, 1, 0, 0, entry.size, 0, 0, 0)
        return os.stat_result(fields, {"st_mtime": 0.0, "st_mtime_ns": 0})

    def iterdir(self) -> Any:
        return (self / name for name in self._listing())

    def glob(self, pattern: Any, **_: Any) -> Any:
        first, _slash, rest = pattern.partition("/")
        if not self.is_dir():
            return
        if first == "**":
            yield from self.glob(rest)
        for name, entry in self._listing().items():
            if first == "**":
                yield from (self / name).glob(pattern) if entry.is_folder else ()
            elif fnmatchcase(name, first):
                yield from (self / name).glob(rest) if rest else [self / name]

    def rglob(self, pattern: Any, **_: Any) -> Any:
        return self.glob(f"**/{pattern}")

    def open(
        self,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> Any:
        if mode not in ("r", "rt", "rb"):
            raise OptionError(f"{self} is a URL; the output must be a local path")
        if (entry := self.entry()).is_folder:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
        file = _UrlFile(self, entry)
        return file if mode == "rb" else io.TextIOWrapper(file, encoding, errors, newline)

    def entry(self) -> Entry:
        if entry := self._entry():
            return entry
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def _probe(self) -> Entry | None:
        """Optional files are looked for above a save too, where a key may have no rights."""
        try:
            return self._entry()
        except DeniedError:
            known = _known.get()
            if not known or not known.entries or self._is_in_known_folder(known):
                raise
            return None

    def _entry(self) -> Entry | None:
        known, url = _known.get() or _Known(), self.resolve()
        if url._is_in_known_folder(known):
            return url.parent._listing().get(url.name) if url.parent.is_dir() else None
        if url not in known.entries:
            known.entries[url] = stores.look_up(str(url))
        return known.entries[url]

    def _is_in_known_folder(self, known: _Known) -> bool:
        return any(entry and entry.is_folder for entry in map(known.entries.get, self.parents))

    def _listing(self) -> dict[str, Entry]:
        known, url = _known.get() or _Known(), self.resolve()
        if url not in known.listings:
            known.listings[url] = stores.list_folder(str(url))
        return known.listings[url]


class _UrlFile(io.BufferedReader):
    def __init__(self, url: Url, entry: Entry) -> None:
        self._url = address = str(url.resolve())

        def fill(start: int, buffer: memoryview) -> None:
            stores.read_into(buffer, address, start, entry)

        super().__init__(RangeReader(entry.size, fill), _BUFFER_BYTES)

    def __str__(self) -> str:
        return self._url


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Gives the local path to write `folder` at: itself, or for a URL a draft that is then sent.

    A store cannot rename, so the files that make a folder a model go last. If sending fails, what
    was sent is deleted.
    """
    if not isinstance(folder, Url):
        yield folder
        return
    _refuse_unless_empty(folder)
    with tempfile.TemporaryDirectory(prefix="megarun-") as scratch:
        yield (draft := Path(scratch, "draft"))
        _refuse_unless_empty(folder)
        files = sorted(filter(Path.is_file, draft.rglob("*")), key=lambda f: _LAST.get(f.name, 0))
        begun = []
        try:
            for file in files:
                begun.append(str(folder.resolve() / file.relative_to(draft)))
                stores.upload(file, begun[-1])
        except BaseException:
            with suppress(StoreError):
                for url in reversed(begun):
                    with suppress(FileNotFoundError):
                        stores.delete(url)
            raise


def _refuse_unless_empty(folder: Url) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise OptionError(f"{folder} already exists and is not an empty folder")
