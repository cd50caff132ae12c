"""Messages as bytes, with msgspec. Only declared types are built, so none can carry code."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_origin

import numpy as np
from msgspec import Raw, convert, msgpack

from megarun.engine.commands import Opened, Tensors
from megarun.engine.scheduler.messages import ConstraintRecipe
from megarun.errors import EngineError, MegarunError, OptionError
from megarun.urls import as_path

_PIECE_BYTES = 2**30  # MessagePack holds less than 4 GB in one


class Codec:
    def __init__(self, *types: type) -> None:
        self._decoders: dict[str, msgpack.Decoder[Any]] = {
            each.__name__: msgpack.Decoder(each, dec_hook=_from_plain) for each in types
        }

    def decode(self, data: bytes | bytearray | memoryview) -> Any:
        name, body = msgpack.decode(data, type=tuple[str, Raw])
        return self._decoders[name].decode(body)


def encode(message: object) -> bytes:
    return msgpack.encode((type(message).__name__, message), enc_hook=_to_plain)


def printable(text: str) -> str:
    """A path can hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _to_plain(value: Any) -> Any:
    match value:
        case np.ndarray():
            return value.dtype.str, value.shape, value.tobytes()
        case np.generic():
            return value.item()
        case range():
            return list(value)
        case os.PathLike():
            return os.fsencode(value) if os.fspath(value) != printable(str(value)) else str(value)
        case Exception():
            kinds = [each.__name__ for each in type(value).__mro__]
            return kinds, printable(str(value)), [*map(printable, getattr(value, "__notes__", ()))]
        case Tensors():
            return {name: _tensor_to_plain(each) for name, each in value.tensors.items()}
        case Opened():
            return None
    raise OptionError(f"{value!r:.100} cannot be sent to a rank; give it as plain data")


def _from_plain(kind: Any, plain: Any) -> Any:
    kind = get_origin(kind) or kind
    if kind is np.ndarray:
        dtype, shape, data = plain
        return np.frombuffer(bytearray(data), dtype).reshape(shape)
    if kind is Path:
        return as_path(os.fsdecode(plain))
    if kind is Exception:
        return _error_from_plain(*plain)
    if kind is Tensors:
        return Tensors({name: _tensor_from_plain(*each) for name, each in plain.items()})
    if kind is Opened:
        return Opened()
    if kind is ConstraintRecipe:
        from megarun.text.masks import MaskRecipe  # llguidance is slow to import

        return convert(plain, MaskRecipe)
    raise NotImplementedError(kind)


def _error_from_plain(kinds: list[str], text: str, notes: list[str]) -> Exception:
    """As the nearest class that callers tell apart."""
    classes: list[type[Exception]] = [OSError, MemoryError]
    classes += [*_subclasses(MegarunError), *_subclasses(EngineError)]
    known = {each.__name__: each for each in classes}
    if kind := next((known[name] for name in kinds if name in known), None):
        error = kind.__new__(kind)
        error.args = (text,)
    else:
        error = EngineError(f"{kinds[0]}: {text}")
    for note in notes:
        error.add_note(note)
    return error


def _subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for each in base.__subclasses__():
        yield from _subclasses(each)


def _tensor_to_plain(tensor: Any) -> Any:
    import torch

    data = tensor.read().contiguous().view(-1).view(torch.uint8).numpy().data
    pieces = [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
    return str(tensor.dtype).removeprefix("torch."), tensor.shape, pieces


def _tensor_from_plain(dtype: str, shape: list[int], pieces: list[bytes]) -> Any:
    import torch

    from megarun.tensors import in_memory

    values = torch.frombuffer(bytearray().join(pieces), dtype=getattr(torch, dtype))
    return in_memory(values.view(shape))
