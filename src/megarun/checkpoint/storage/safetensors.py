"""Safetensors files, read in place: the library maps whole files, which doubles peak memory."""

import json

import torch

from megarun.checkpoint.storage.files import Blob, parsing
from megarun.checkpoint.storage.stored import Stored
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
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
