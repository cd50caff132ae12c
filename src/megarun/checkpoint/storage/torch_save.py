"""Files written by `torch.save`."""

import struct
import zipfile
from typing import Any

import torch

from megarun.checkpoint.storage.files import Blob, IncompleteError, parsing
from megarun.checkpoint.storage.pickles import find_end, unpickle
from megarun.errors import CheckpointError

# A zip member's data follows this header, its name, and an extra field. The header ends with the
# lengths of those two.
_LOCAL_HEADER = struct.Struct("<26xHH")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MAX_LEGACY_PICKLES = 1 << 25  # bytes; they hold names and shapes, but no values


def read_torch_save(blob: Blob) -> Any:
    """The saved object, with lazy tensors in it."""
    head = blob.part(0, 32).read()
    with parsing(blob.name):
        if head.startswith(b"PK"):
            return _read_zip(blob)
        if _LEGACY_MAGIC in head:
            return _read_legacy(blob)
    if head.startswith(b"version https://git-lfs"):
        raise IncompleteError(f"{blob.name} is a Git LFS pointer; fetch it with `git lfs pull`")
    raise CheckpointError(f"{blob.name} is damaged, or was not written by torch.save")


def _read_zip(blob: Blob) -> Any:
    try:
        archive = zipfile.ZipFile(blob.open())
    except zipfile.BadZipFile as error:  # the directory comes last
        raise IncompleteError(f"{blob.name} is cut short, or its end is damaged") from error
    with archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def find(name: str) -> Blob:
            member = members[name]
            if member.compress_type != zipfile.ZIP_STORED:
                raise CheckpointError(f"{blob.name} was compressed after torch.save wrote it")
            header = blob.part(member.header_offset, _LOCAL_HEADER.size).read()
            start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
            return blob.part(start, member.file_size)

        if "byteorder" in members and find("byteorder").read() != b"little":
            raise CheckpointError(f"{blob.name} is big-endian, which is not supported")
        find("data.pkl")  # checks its size; the archive's own reader then checks its CRC
        return unpickle(archive.read(members["data.pkl"]), lambda key, _: find(f"data/{key}"))


def _read_legacy(blob: Blob) -> Any:
    """Before torch 1.6: five pickles, then each storage after its count of elements."""
    data = blob.part(0, min(blob.size, _MAX_LEGACY_PICKLES)).read()
    pickles, position = [], 0
    for _ in range(5):
        start, position = position, find_end(data, position)
        pickles.append(data[start:position])
    _, _, system, saved, keys = pickles
    if not unpickle(system)["little_endian"]:
        raise CheckpointError(f"{blob.name} is big-endian, which is not supported")

    # Where a storage starts depends on the types of those before it, which a first pass finds.
    dtypes: dict[str, torch.dtype] = {}

    def note_type(key: str, dtype: torch.dtype) -> Blob:
        dtypes[key] = dtype
        return blob

    unpickle(saved, note_type)
    storages = {}
    for key in unpickle(keys):
        count = int.from_bytes(blob.part(position, 8).read(), "little")
        storages[key] = blob.part(position + 8, count * dtypes[key].itemsize)
        position += 8 + storages[key].size
    return unpickle(saved, lambda key, _: storages[key])
