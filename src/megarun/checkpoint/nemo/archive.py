"""A tar file as a `Folder`. Members are read where they lie, and no name becomes a path."""

import gzip
import shutil
import tarfile
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from megarun.checkpoint.storage.files import Blob, Folder, IncompleteError, parsing
from megarun.errors import CheckpointError

_Tree = dict[str, "Blob | _Tree"]

_GZIP_MAGIC = b"\x1f\x8b"
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257


@dataclass(frozen=True)
class TarFolder(Folder):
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
    opener = gzip.open if _is_gzipped(path) else open
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), opener(path, "rb") as file:
        return file.read(_TAR_MAGIC_AT + len(_TAR_MAGIC))[_TAR_MAGIC_AT:] == _TAR_MAGIC
    return False


def open_archive(whole: Blob) -> TarFolder:
    with parsing(whole.name):
        is_gzipped = whole.open().read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        tree = _list_members(_decompress(whole) if is_gzipped else whole)
    # Someone who packs an extracted archive again often includes its folder.
    if len(tree) == 1 and isinstance(only := next(iter(tree.values())), dict):
        tree = only
    return TarFolder(whole.name, tree)


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


def _decompress(packed: Blob) -> Blob:
    """Into a file with no name, which goes with its last blob, even if the process is killed."""
    path = packed.name
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with gzip.open(packed.open(1 << 22)) as source:
            shutil.copyfileobj(source, copy, 1 << 20)
        copy.flush()
    except EOFError:
        raise IncompleteError(f"{path} is cut short") from None
    except OSError as error:
        if error.errno is None:  # gzip's own complaint
            raise
        raise CheckpointError(
            f"cannot unpack {path} in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with room"
        ) from error
    return Blob(path, Path(f"/dev/fd/{copy.fileno()}"), 0, copy.tell(), owner=copy)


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
