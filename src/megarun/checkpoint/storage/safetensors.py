"""Safetensors files, a slab at a time: the library maps or holds whole files."""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

from megarun.checkpoint.storage.files import Blob, parsing
from megarun.checkpoint.storage.stored import Stored
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor
from megarun.util.progress import Advance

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


def read_safetensors(blob: Blob) -> dict[str, LazyTensor]:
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
        for _, rows in tensor.slabs():
            values = torch.empty(rows.shape, dtype=tensor.dtype).copy_(rows)
            file.write(values.view(torch.uint8).numpy().data)
            advance(values.numel())
