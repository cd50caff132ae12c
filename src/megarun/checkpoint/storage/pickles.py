"""The one unpickler. Plain data and tensors come back; nothing that a file names is imported."""

import io
import pickle
import pickletools
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, Self

import torch

from megarun.checkpoint.storage.files import Blob, IncompleteError, parsing
from megarun.checkpoint.storage.tensor_files import Stored
from megarun.errors import CheckpointError

_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# The opcodes that give a long run of bytes after its length, and the width of that length.
_LONG_RUNS = {
    opcode.code.encode("latin-1"): _LENGTH_WIDTHS[opcode.arg.n]
    for opcode in pickletools.opcodes
    if opcode.arg and opcode.arg.n in _LENGTH_WIDTHS
}

# A zip member's data follows this header, its name, and an extra field. The header ends with the
# lengths of those two.
_LOCAL_HEADER = struct.Struct("<26xHH")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MAX_LEGACY_PICKLES = 1 << 25  # bytes; they hold names and shapes, but no values


def find_end(data: bytes, position: int = 0) -> int:
    """Of the pickle that starts at `position`. Raises EOFError if the data ends first."""
    while position < len(data):
        harmless = _harmless_opcodes().match(data, position)
        assert harmless
        code, position = data[harmless.end() : harmless.end() + 1], harmless.end() + 1
        if code == pickle.STOP:
            return position
        width = _LONG_RUNS.get(code, 4)
        number = int.from_bytes(data[position : position + width], "little")
        if code in _LONG_RUNS:
            position += width + number
        elif code == pickle.LONG_BINPUT and number < len(data):
            position += width
        elif len(data) - position > 256:  # nearer the end, it may be an opcode that was cut
            raise pickle.UnpicklingError(f"impossible opcode {code!r} at byte {position - 1}")
        else:
            break
    raise EOFError


@cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    short_run = b"(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(256))
    line = rb"[^\n]*+\n"
    special = {
        "PUT": rb"\d{1,6}\n",
        "LONG_BINPUT": rb"..[\x00-\x0f]\x00",
        "GLOBAL": line * 2,
        "INST": line * 2,
    }
    codes = defaultdict(list)  # by the pattern of their argument
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0
        usual = {pickletools.UP_TO_NEWLINE: line, pickletools.TAKEN_FROM_ARGUMENT1: short_run}
        if opcode.name != "STOP" and size not in _LENGTH_WIDTHS:
            argument = special.get(opcode.name) or usual.get(size) or b"." * size
            codes[argument].append(rb"\x%02x" % ord(opcode.code))
    choices = [b"[%b]%b" % (b"".join(codes[key]), key) for key in sorted(codes, key=len)]
    return re.compile(b"(?:%b)*+" % b"|".join(choices), re.DOTALL)


FindStorage = Callable[[str, torch.dtype], Blob]
Functions = Mapping[str, Callable[..., Any]]


class InertObject:
    """Stands for an object of any class, or the result of any call, and only remembers."""

    label = ""  # the dotted name that the file gave
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]  # if it was filled like a dict
    elements: list[Any]  # if it was filled like a list

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        record = super().__new__(cls)
        record.args, record.state, record.entries, record.elements = args, None, {}, []
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    @property
    def fields(self) -> dict[str, Any]:
        """The attributes that the object had."""
        if type(self.state) is dict:  # a large save's metadata has a million of these
            return self.state.copy()
        # With __slots__, the state is a pair of dicts.
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: part[key] for part in parts if isinstance(part, dict) for key in part}

    def __repr__(self) -> str:
        return f"<{self.label}>"


class Storage(NamedTuple):
    """What a tensor's persistent id stands for."""

    blob: Blob
    dtype: torch.dtype


class _OrderedDict(dict[Any, Any]):
    """Unlike dict, it accepts the attributes that PyTorch sets on a state dict."""


def _rebuild_tensor(
    storage: Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: Any
) -> Stored:
    dtype = next((extra for extra in rest if isinstance(extra, torch.dtype)), storage.dtype)
    start = offset * dtype.itemsize
    values = storage.blob.part(start, max(0, storage.blob.size - start))
    return Stored(values, tuple(shape), dtype, tuple(strides))


def _rebuild_with_attributes(rebuild: Callable[..., Any], kind: Any, args: Any, _: Any) -> Any:
    """Subclasses, such as Transformer Engine's FP8 tensors, stay records."""
    is_plain = kind.label in ("torch.Tensor", "torch.nn.parameter.Parameter")
    return rebuild(*args) if is_plain else kind()


_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_DTYPES = {
    **{f"torch.{name}": value for name, value in vars(torch).items() if type(value) is torch.dtype},
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
}
_FUNCTIONS: Functions = {
    "collections.OrderedDict": _OrderedDict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor,
    "torch_npu.utils.storage._rebuild_npu_tensor": _rebuild_tensor,
    "torch._tensor._rebuild_from_type_v2": _rebuild_with_attributes,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 spells bytes
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, find_storage: FindStorage | None, functions: Functions) -> None:
        super().__init__(io.BytesIO(data), encoding="latin-1")
        self._find_storage = find_storage
        self._functions = functions

    def find_class(self, module: str, name: str) -> Any:
        label = f"{module}.{name}"
        if label in _DTYPES:
            return _DTYPES[label]
        # Always a new object: a pickle can set attributes on whatever this returns.
        if function := self._functions.get(label):
            return lambda *args: function(*args)
        return type("InertObject", (InertObject,), {"label": label})

    def persistent_load(self, persistent_id: Any) -> Storage:
        _, dtype, key, *_ = persistent_id
        if self._find_storage is None or not isinstance(dtype, torch.dtype):
            raise pickle.UnpicklingError(f"unexpected storage of type {dtype!r}")
        return Storage(self._find_storage(key, dtype), dtype)


def unpickle(
    data: bytes, find_storage: FindStorage | None = None, functions: Functions | None = None
) -> Any:
    """Call it while `parsing` the file. Tensors come back lazy.

    `functions` are more of our own, to stand for those that the pickle names.
    """
    find_end(data)
    return _Unpickler(data, find_storage, {**_FUNCTIONS, **(functions or {})}).load()


def read_torch_save(blob: Blob) -> Any:
    """The saved object, with lazy tensors in it."""
    head = blob.part(0, 32).read()
    with parsing(blob.name):
        if head.startswith(b"PK"):
            return _read_zip(blob)
        if _LEGACY_MAGIC in head:
            return _read_legacy(blob)
    blob.refuse_lfs_pointer()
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
