"""Files written by `torch.save`."""

import struct
import zipfile
from typing import Any

from megarun.checkpoint.storage.files import Blob, parsing
from megarun.checkpoint.storage.pickles import unpickle
from megarun.errors import CheckpointError

# A zip member's data follows this header, its name, and an extra field. The header ends with the
# lengths of those two.
_LOCAL_HEADER = struct.Struct("<26xHH")


def read_torch_save(blob: Blob) -> Any:
    """The saved object, with lazy tensors in it."""
    with parsing(blob.name), zipfile.ZipFile(blob.open()) as archive:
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
        with archive.open(members["data.pkl"]) as pickled:
            return unpickle(pickled, lambda key: find(f"data/{key}"))
