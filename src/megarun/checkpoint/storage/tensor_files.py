"""Tensors that lie uncompressed in a file, and the safetensors format, a slab at a time."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from megarun.checkpoint.storage.files import Blob, IncompleteError, parsing
from megarun.errors import CheckpointError
from megarun.tensors import Box, LazyTensor, Mosaic, Shape
from megarun.util import Advance

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MIN_SKIPPED_BYTES = 4096  # a page; less is read from the disk all the same


@dataclass(frozen=True)
class Stored(LazyTensor):
    """Read, not mapped: mapped pages would count as a second copy of the model."""

    blob: Blob  # starts at the first element
    shape: Shape
    dtype: torch.dtype
    strides: Shape  # in elements

    def __post_init__(self) -> None:
        numbers = (*self.shape, *self.strides)
        if len(self.shape) != len(self.strides) or not all(
            isinstance(number, int) and 0 <= number < 2**62 for number in numbers
        ):
            raise CheckpointError(f"{self.blob.name} holds a tensor of impossible shape")
        # Strides of 0 would let a few bytes stand for a tensor of any size.
        self.blob.check_holds(max(self._span(self.shape), self.numel) * self.dtype.itemsize)

    @classmethod
    def contiguous(cls, blob: Blob, shape: Sequence[int], dtype: torch.dtype) -> "Stored":
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(blob, tuple(shape), dtype, strides)

    def view(self, *shape: int) -> "Stored":
        assert math.prod(shape) == self.numel
        if self.strides != self.contiguous(self.blob, self.shape, self.dtype).strides:
            raise CheckpointError(f"{self.blob.name} holds a matrix that is not contiguous")
        return self.contiguous(self.blob, shape, self.dtype)

    def read_box(self, box: Box) -> Tensor:
        shape = [len(run) for run in box]
        first = sum(run.start * stride for run, stride in zip(box, self.strides, strict=True))
        if rows := self._rows_worth_reading_apart(shape):
            return self._read_rows(shape, first, rows)
        values = torch.empty(self._span(shape), dtype=self.dtype)
        if len(values):
            source = self.blob.part(first * self.dtype.itemsize, values.nbytes)
            source.read_into(values.view(torch.uint8).numpy().data)
        return values.as_strided(shape, self.strides)

    def _rows_worth_reading_apart(self, shape: Sequence[int]) -> int:
        """Of a rank's columns, between which lie those of the other ranks. Else 0."""
        if len(shape) < 2 or not self.blob.reads_runs or self.strides[-1] != 1:
            return 0
        gap_bytes = (self.strides[-2] - shape[-1]) * self.dtype.itemsize
        is_one_matrix = math.prod(shape[:-2]) == 1 and shape[-1] > 0
        return shape[-2] if is_one_matrix and gap_bytes >= _MIN_SKIPPED_BYTES else 0

    def _read_rows(self, shape: Sequence[int], first: int, num_rows: int) -> Tensor:
        values, itemsize = torch.empty(shape, dtype=self.dtype), self.dtype.itemsize
        source = self.blob.part(first * itemsize, self._span(shape) * itemsize)
        buffer = values.view(-1).view(torch.uint8).numpy().data
        width, step = shape[-1] * itemsize, self.strides[-2] * itemsize
        source.read_runs(
            (row * step, buffer[row * width : (row + 1) * width]) for row in range(num_rows)
        )
        return values

    def _span(self, shape: Sequence[int]) -> int:
        """How many elements lie between the first and the last of a box of this shape."""
        steps = ((length - 1) * stride for length, stride in zip(shape, self.strides, strict=True))
        return 1 + sum(steps) if all(shape) else 0


class Contents(NamedTuple):
    backend: str
    tensors: dict[str, Mosaic]  # whole, whatever the layout that saved them
    objects: dict[str, Blob]  # by `key/shard_<offset>_<shape>`; each is a `torch.save`


def check_tiled(name: str, tensor: Mosaic) -> None:
    """Fail unless the chunks form a grid that covers the tensor. An optimizer's need not."""
    pieces = [(origin, piece.shape) for origin, piece in tensor.pieces if piece.numel]
    cuts = [
        sorted({(origin[dim], origin[dim] + shape[dim]) for origin, shape in pieces})
        for dim in range(len(tensor.shape))
    ]
    is_gapless = all(
        [start for start, _ in runs] + [size] == [0] + [stop for _, stop in runs]
        for runs, size in zip(cuts, tensor.shape, strict=True)
    )
    if not is_gapless or len(pieces) != math.prod(map(len, cuts)):
        raise IncompleteError(f"a chunk of {name} is missing: those saved do not cover it")


def read_safetensors(blob: Blob) -> dict[str, LazyTensor]:
    blob.refuse_lfs_pointer()
    with parsing(blob.name):
        header_size = int.from_bytes(blob.part(0, 8).read(), "little")
        header = json.loads(blob.part(8, header_size).read())
        header.pop("__metadata__", None)
        tensors: dict[str, LazyTensor] = {}
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise CheckpointError(f"{name} has type {entry['dtype']}, which is not supported")
            start, end = entry["data_offsets"]
            values = blob.part(8 + header_size + start, end - start)
            tensors[name] = Stored.contiguous(values, entry["shape"], DTYPES[entry["dtype"]])
            if tensors[name].numel * tensors[name].dtype.itemsize != values.size:
                raise ValueError(f"the shape of {name} does not fit its bytes")
        return tensors


def write_safetensors(file: BinaryIO, tensors: Mapping[str, LazyTensor], advance: Advance) -> None:
    """`advance` is told how many elements were written."""
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    # Wider types first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.numel * tensor.dtype.itemsize
        entry = {"dtype": dtype_names[tensor.dtype], "shape": tensor.shape}
        header[name] = {**entry, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in ordered:
        for _, rows in (tensor if tensor.shape else tensor.unsqueeze(0)).slabs():
            values = torch.empty(rows.shape, dtype=tensor.dtype).copy_(rows)
            file.write(values.view(torch.uint8).numpy().data)
            advance(values.numel())
