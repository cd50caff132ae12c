"""Megatron's pre-tokenised data: ids end to end in a .bin file, described by an .idx file."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megarun.errors import MegarunError

_MAGIC = b"MMIDIDX\0\0"
# The magic, a version, a type's code, and the numbers of sequences and of document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_INTEGER_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Which of these is float32 has changed between releases, so the offsets have to tell.
_FLOAT_CODES = (6, 7)
WINDOW = 1 << 20  # values that are mapped at once


@dataclass(frozen=True)
class MappedArray:
    """An array in a file. Each slice is mapped anew, so that pages never pile up in memory."""

    path: Path
    dtype: np.dtype[Any]
    size: int
    offset: int = 0

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if (count := min(stop, self.size) - start) <= 0:
            return np.empty(0, self.dtype)
        offset = self.offset + start * self.dtype.itemsize
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r", offset, (count,)))
        except (OSError, ValueError) as error:
            raise MegarunError(f"cannot read {self.path}: {error}") from error


@dataclass(frozen=True)
class TokenFile:
    ids: MappedArray
    byte_offsets: MappedArray | None = None  # of each document; without them, each ends with EOD

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Those after `start` and before `stop`, counted from `start`."""
        assert self.byte_offsets
        offsets, width = self.byte_offsets.read(0, self.byte_offsets.size), self.ids.dtype.itemsize
        first, last = np.searchsorted(offsets, [(start + 1) * width, stop * width])
        return sorted(set((offsets[first:last] // width - start).tolist()))


def prefix_of(path: Path) -> Path | None:
    """If `path` is Megatron's data: its prefix, or either of its files."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    is_data = any(Path(f"{prefix}{suffix}").is_file() for suffix in (".bin", ".idx"))
    return prefix if is_data and not (prefix == path and path.is_file()) else None


def open_indexed(prefix: Path, max_tokens: int | None) -> TokenFile:
    """Only the part of the index that covers the first `max_tokens` is checked in full."""
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    for present, absent in ((data, index), (index, data)):
        if not absent.is_file():
            raise MegarunError(f"{present} needs {absent.name} beside it, which is missing")
    code, count = _read_header(index)
    lengths = MappedArray(index, np.dtype("<i4"), count, _HEADER.size)
    offsets = MappedArray(index, np.dtype("<i8"), count, _HEADER.size + 4 * count)
    last_offset, last_length = (int(each.read(count - 1, count)[0]) for each in (offsets, lengths))
    if code in _INTEGER_TYPES:
        dtype = np.dtype(_INTEGER_TYPES[code])
    else:
        is_narrow = data.stat().st_size == last_offset + 4 * last_length
        dtype = np.dtype("<f4" if is_narrow else "<f8")
    needed, size = last_offset + last_length * dtype.itemsize, data.stat().st_size
    if size != needed:
        fault = "is cut short" if size < needed else "does not belong with its index"
        raise MegarunError(
            f"{data} {fault}: it has {size:,} bytes, and {index.name} says {needed:,}"
        )
    _check_end_to_end(lengths, offsets, dtype.itemsize, max_tokens)
    return TokenFile(MappedArray(data, dtype, size // dtype.itemsize), offsets)


def _read_header(index: Path) -> tuple[int, int]:
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise MegarunError(f"{index} has the old lazy or cached form; make it again as mmap")
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise MegarunError(f"{index} is not the index of a Megatron data set")
    if len(header) < _HEADER.size:
        raise MegarunError(f"{index} is cut short: it has {len(header)} bytes")
    _, version, code, count, num_boundaries = _HEADER.unpack(header)
    if version != 1 or code not in (*_INTEGER_TYPES, *_FLOAT_CODES):
        raise MegarunError(f"{index} has version {version} and type {code}, which are not known")
    if (size := index.stat().st_size) < (needed := _HEADER.size + 12 * count + 8 * num_boundaries):
        raise MegarunError(f"{index} is cut short: it has {size:,} bytes of {needed:,}")
    if not count:
        raise MegarunError(f"{index} lists no documents")
    return code, count


def _check_end_to_end(
    lengths: MappedArray, offsets: MappedArray, width: int, max_tokens: int | None
) -> None:
    """Megatron's writers leave no gaps, so documents in file order are the .bin file itself."""
    total = 0
    for start in range(0, lengths.size, WINDOW):
        part = lengths.read(start, start + WINDOW).astype(np.int64)
        ends = total + np.cumsum(part)
        if part.min() < 0 or ((ends - part) * width != offsets.read(start, start + WINDOW)).any():
            raise MegarunError(f"{lengths.path} is damaged: its offsets and lengths disagree")
        total = int(ends[-1])
        if max_tokens is not None and total > max_tokens:
            return
