"""Requests to an object store, through fsspec, and what their failures mean."""

import errno
import hashlib
import io
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from megarun.errors import CheckpointError

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_KEYS = ("ETag", "etag", "mtime", "created")  # the first that a store gives
_STALL_SECONDS = 120  # for one request, with the library's own retries
_BLOCK_BYTES = 1 << 16  # what a shorter read is widened to, so that its neighbours cost nothing
_PART_BYTES = 1 << 23
NUM_THREADS = 16


class StoreError(CheckpointError):
    """A request failed. That says nothing about whether the file is there, or whole."""


class DeniedError(StoreError):
    """The store refused the credentials, or there were none."""


class Entry(NamedTuple):
    is_folder: bool
    size: int
    version: int  # a digest of the ETag, or 0 where a store tells no versions apart

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Entry":
        tag = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        # A listing and a look-up may spell one version in two ways.
        text = str(tag.timestamp() if isinstance(tag, datetime) else tag).strip('"')
        version = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) if text else 0
        return cls(info["type"] == "directory", info.get("size") or 0, version)


def changed(name: object) -> CheckpointError:
    return CheckpointError(f"{name} changed while it was being read; try again once it is still")


def look_up(url: str) -> Entry | None:
    try:
        return Entry.of(_request("info", url))
    except FileNotFoundError:
        return None


def list_folder(url: str) -> dict[str, Entry]:
    try:
        found = _request("ls", url, detail=True)
    except FileNotFoundError:
        return {}
    # Consoles mark a folder with an empty object of its name and a slash.
    own = (info for info in found if info["type"] == "directory" or info["name"][-1] != "/")
    return {info["name"].rstrip("/").rpartition("/")[2]: Entry.of(info) for info in own}


def read_into(buffer: memoryview, url: str, start: int, entry: Entry) -> None:
    """Fails unless the object is still the one that `entry` describes."""
    if len(buffer) < _BLOCK_BYTES and entry.version:
        first, offset = divmod(start, _BLOCK_BYTES)
        indices = range(first, -(-(start + len(buffer)) // _BLOCK_BYTES))
        blocks = b"".join(_block(url, index, entry) for index in indices)
        buffer[:] = blocks[offset : offset + len(buffer)]
        return

    def read_part(offset: int) -> None:
        part = buffer[offset : offset + _PART_BYTES]
        part[:] = _fetch(url, start + offset, len(part), entry)

    if 0 < len(buffer) <= _PART_BYTES:
        read_part(0)
        return
    with ThreadPoolExecutor(NUM_THREADS, "megarun-read") as threads:
        list(threads.map(read_part, range(0, len(buffer), _PART_BYTES)))


@lru_cache(maxsize=256)
def _block(url: str, index: int, entry: Entry) -> bytes:
    start = index * _BLOCK_BYTES
    return _fetch(url, start, min(_BLOCK_BYTES, entry.size - start), entry)


def _fetch(url: str, start: int, size: int, entry: Entry) -> bytes:
    """fsspec has no conditional read, so the version is checked afterwards."""
    try:
        data: bytes = _request("cat_file", url, start=start, end=start + size)
    except FileNotFoundError:
        raise CheckpointError(f"{url} was deleted while it was being read") from None
    except StoreError as error:
        if isinstance(error.__context__, OSError) and look_up(url) != entry:  # now it is shorter
            raise changed(url) from None
        raise
    if look_up(url) != entry:
        raise changed(url)
    if len(data) != size:
        raise StoreError(f"cannot read {url}: the store sent {len(data)} bytes for {size}")
    return data


def upload(file: Path, url: str) -> None:
    try:
        _request("put_file", url, source=str(file))
    except FileNotFoundError:
        raise StoreError(f"cannot write {url}: there is no such bucket") from None


def delete(url: str) -> None:
    _request("rm_file", url)


def _request(method: str, url: str, source: str | None = None, **keywords: Any) -> Any:
    """No library's exception is chained, since it may hold the signed request."""
    verb = "write" if method in ("put_file", "rm_file") else "read"
    try:
        store = _store_of(url.partition("://")[0])
        if store.async_impl and not source:  # an upload takes as long as its file is large
            keywords["timeout"] = _STALL_SECONDS
        return getattr(store, method)(*filter(None, (source, url)), **keywords)
    except StoreError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
    except Exception as error:  # each library has its own
        raise _explain(f"cannot {verb} {url}", error) from None


def _store_of(scheme: str) -> Any:
    import fsspec

    try:
        # A followed run changes, so what is kept of its listings is for `urls.py` to decide.
        return fsspec.filesystem(scheme, use_listings_cache=False)
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        remedy = f"add it with: pip install 'megarun[{extra}]'" if extra else error
        raise StoreError(f"{scheme}:// needs a library that is not installed; {remedy}") from None
    except ValueError:
        if scheme in fsspec.available_protocols():
            raise
        raise StoreError(f"{scheme}:// is not a kind of URL that fsspec knows") from None


def _explain(failure: str, error: Exception) -> StoreError:
    kind = type(error).__name__
    if "Credentials" in kind:
        return DeniedError(f"{failure}: no credentials for it were found")
    if isinstance(error, PermissionError):
        return DeniedError(f"{failure}: access is denied; check the credentials and their policy")
    if isinstance(error, TimeoutError) or "Timeout" in kind:
        return StoreError(f"{failure}: the store has stopped answering")
    reason = re.sub(r"(?<=://)\S*@|\?\S+", "", str(error).partition("\n")[0])
    return StoreError(f"{failure} ({kind}: {reason[:200]})")


class RangeReader(io.RawIOBase):
    """A file, made of a function that fills a buffer from an offset."""

    def __init__(self, size: int, fill: Callable[[int, memoryview], None]) -> None:
        self._size, self._fill = size, fill
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            self._fill(self._position, memoryview(buffer)[:count])
        self._position += count
        return count

    def readall(self) -> bytes:
        """In one read, where the default takes 8 KB at a time."""
        return self.read(max(0, self._size - self._position)) or b""
