"""The sets that loss is measured on: Megatron's own files, text, and conversations."""

import hashlib
import json
import re
import reprlib
import struct
import tempfile
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarun.checkpoint.storage.files import Blob
from megarun.errors import MegarunError, OptionError, summarize
from megarun.jobs.batch.readers import read_rows
from megarun.jobs.batch.rows import Row, find_field, repeated
from megarun.text.tokenizer import Tokenizer
from megarun.urls import Url, as_path

_MAGIC = b"MMIDIDX\0\0"
# The magic, a version, a type's code, and the numbers of sequences and of document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_INTEGER_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Which of these is float32 has changed between releases, so the offsets have to tell.
_FLOAT_CODES = (6, 7)
WINDOW = 1 << 20  # values that are mapped at once

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".txt", ".md", ".text", ".raw", ".tokens", "")
_CHARACTERS_AT_ONCE = 1 << 20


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
        if isinstance(self.path, Url):
            data = self._blob.part(offset, count * self.dtype.itemsize).read()
            return np.frombuffer(data, self.dtype)
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r", offset, (count,)))
        except (OSError, ValueError) as error:
            raise MegarunError(f"cannot read {self.path}: {error}") from error

    def search(self, value: int) -> int:
        """How many of its values, which are sorted, lie below `value`."""
        if isinstance(self.path, Url):
            return bisect_left(range(self.size), value, key=lambda i: int(self.read(i, i + 1)[0]))
        return int(np.searchsorted(self.read(0, self.size), value))

    @cached_property
    def _blob(self) -> Blob:
        return Blob.of_file(self.path)


@dataclass(frozen=True)
class TokenFile:
    ids: MappedArray
    byte_offsets: MappedArray | None = None  # of each document; without them, each ends with EOD

    def document_starts(self, start: int, stop: int) -> list[int]:
        """Those after `start` and before `stop`, counted from `start`."""
        assert self.byte_offsets
        offsets, width = self.byte_offsets, self.ids.dtype.itemsize
        first, last = offsets.search((start + 1) * width), offsets.search(stop * width)
        return sorted(set((offsets.read(first, last) // width - start).tolist()))


def prefix_of(path: Path) -> Path | None:
    """If `path` is Megatron's data: its prefix, or either of its files."""
    if isinstance(path, Url) and path.parent == path:  # a suffix would name another bucket
        return None
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    is_data = any(as_path(f"{prefix}{suffix}").is_file() for suffix in (".bin", ".idx"))
    return prefix if is_data and not (prefix == path and path.is_file()) else None


def open_indexed(prefix: Path, max_tokens: int | None) -> TokenFile:
    """Only the part of the index that covers the first `max_tokens` is checked in full."""
    index, data = as_path(f"{prefix}.idx"), as_path(f"{prefix}.bin")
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


class Conversation(NamedTuple):
    where: str  # for messages
    messages: Any
    tools: Any


@dataclass(frozen=True)
class DataSet:
    name: str
    path: Path
    max_tokens: int | None
    digest: str = ""  # of what is measured, so that a changed set is measured again
    indexed: TokenFile | None = None
    largest_id: int = 0  # of `indexed`
    has_conversations: bool = False

    def tokens(self, tokenizer: Tokenizer, scratch: Path) -> TokenFile:
        """Text is tokenised into a file under `scratch`, as Megatron's `--append-eod` would."""
        if self.indexed:
            return self.indexed
        count = 0
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
            for token_ids in self._encoded(tokenizer):
                file.write(np.array(token_ids, "<i4").tobytes())
                count += len(token_ids)
                if self.max_tokens is not None and count > self.max_tokens:
                    count = self.max_tokens + 1
                    break
        return TokenFile(MappedArray(Path(file.name), np.dtype("<i4"), count))

    def conversations(self) -> Iterator[Conversation]:
        for row in read_rows(self.path, "jsonl"):
            messages = self._field(row, "messages", list)
            yield Conversation(self._where(row), messages, row.fields.get("tools"))

    def _encoded(self, tokenizer: Tokenizer) -> Iterator[list[int]]:
        end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        if self.path.suffix.lower() in _JSON_SUFFIXES:
            for text in filter(None, self._documents()):
                yield tokenizer.encode(text, add_special_tokens=True) + end
            return
        for index, piece in enumerate(self._pieces()):
            yield tokenizer.encode(piece, add_special_tokens=index == 0)
        yield end

    def _documents(self) -> Iterator[str]:
        return (self._field(row, "text", str) for row in read_rows(self.path, "jsonl"))

    def _pieces(self) -> Iterator[str]:
        """Of a text file, each up to a line's end where one is near, without the last newlines."""
        newlines = ""
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                while piece := file.read(_CHARACTERS_AT_ONCE) + file.readline(_CHARACTERS_AT_ONCE):
                    if "\0" in piece:
                        raise UnicodeError
                    if text := piece.rstrip("\n"):
                        yield newlines + text
                    newlines = piece[len(text) :] if text else newlines + piece
        except UnicodeError:
            raise MegarunError(f"{self.path} is not UTF-8 text; save it as UTF-8") from None

    def _field(self, row: Row, wanted: str, kind: type) -> Any:
        if row.problem:
            raise MegarunError(f"{self._where(row)}: {row.problem}")
        name = find_field(row.fields, [wanted])
        if name is None:
            raise MegarunError(
                f"{self._where(row)}: every row needs `text`, or every row `messages`; "
                f"this one has {summarize(row.fields) or 'no fields'}"
            )
        if not isinstance(value := row.fields[name], kind):
            expected = "a string" if kind is str else "a list"
            raise MegarunError(
                f"{self._where(row)}: {name} is {reprlib.repr(value)}, not {expected}"
            )
        return value

    def _where(self, row: Row) -> str:
        return f"{self.path}, row {row.position + 1}"


def is_data(word: str) -> bool:
    """As opposed to a run, so that one `--data` may be followed by several sets."""
    return _is_path_of_data(_name_and_path(word)[1])


def _is_path_of_data(path: Path) -> bool:
    is_text = path.is_file() and path.suffix.lower() in (*_JSON_SUFFIXES, *_TEXT_SUFFIXES)
    return not path.is_dir() and (is_text or prefix_of(path) is not None)


def open_sets(words: Sequence[str], max_tokens: int | None) -> list[DataSet]:
    """Each word is a path, or NAME=PATH."""
    named = dict.fromkeys(map(_name_and_path, words))  # a glob gives both .bin and .idx
    if twice := repeated([name for name, _ in named]):
        raise OptionError(f"two data sets are named {twice[0]}; tell them apart with NAME=PATH")
    try:
        return [_open(DataSet(name, path, max_tokens)) for name, path in named]
    except OSError as error:
        raise MegarunError(f"cannot read {error.filename}: {error.strerror}") from error


def _name_and_path(word: str) -> tuple[str, Path]:
    is_plain = _is_path_of_data(as_path(word).expanduser()) or as_path(word).exists()
    match = None if is_plain else re.fullmatch(r"([^=/]+)=(.+)", word)
    path = as_path(match[2] if match else word).expanduser()
    path = prefix_of(path) or path
    return match[1] if match else path.name, path


def _open(data: DataSet) -> DataSet:
    path, suffix = data.path, data.path.suffix.lower()
    if prefix_of(path):
        return _scan_ids(data, open_indexed(path, data.max_tokens))
    if not path.is_file():
        raise MegarunError(f"{path} is no file, nor the prefix of a .bin and an .idx file")
    if suffix in _TEXT_SUFFIXES:
        return _scan_texts(data, data._pieces())
    if suffix not in _JSON_SUFFIXES:
        raise MegarunError(f"{path} is of no known kind; give .bin and .idx, .jsonl or .txt files")
    first = next(read_rows(path, "jsonl"), None)
    if first and first.fields.get(find_field(first.fields, ["messages"]) or ""):
        texts = (json.dumps(each[1:], sort_keys=True) for each in data.conversations())
        return _scan_texts(replace(data, has_conversations=True), texts)
    return _scan_texts(data, data._documents())


def _scan_ids(data: DataSet, file: TokenFile) -> DataSet:
    ids, digest, largest = file.ids, hashlib.sha256(), 0
    if data.max_tokens is not None:
        ids = replace(ids, size=min(ids.size, data.max_tokens + 1))
    for start in range(0, ids.size, WINDOW):
        part = ids.read(start, start + WINDOW)
        faulty = ~((part >= 0) & (part % 1 == 0)) if part.dtype.kind == "f" else part < 0
        if faulty.any():
            at = int(faulty.argmax())
            raise MegarunError(f"{ids.path} has {part[at]} at token {start + at:,}, which is no id")
        largest = max(largest, int(part.max()))
        digest.update(part.astype("<u4").tobytes())
    indexed = replace(file, ids=ids)
    return replace(data, digest=digest.hexdigest(), indexed=indexed, largest_id=largest)


def _scan_texts(data: DataSet, texts: Iterator[str]) -> DataSet:
    """Reading them also finds faults, before any model loads."""
    digest, count = hashlib.sha256(), 0
    for text in texts:
        digest.update(text.encode(errors="surrogatepass") + b"\0")
        count += len(text)
        # No tokenizer averages so many characters a token, so the rest is never measured.
        if data.max_tokens is not None and count > 1000 * data.max_tokens:
            break
    if not count:
        raise MegarunError(f"{data.path} has no text")
    return replace(data, digest=digest.hexdigest())
