"""The one unpickler. Plain data and tensors come back; nothing that a file names is imported."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch

from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.storage.pickle_scan import find_end
from megarun.checkpoint.storage.stored import Stored

FindStorage = Callable[[str, torch.dtype], Blob]
Functions = Mapping[str, Callable[..., Any]]


class Record:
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
        return type("Record", (Record,), {"label": label})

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
