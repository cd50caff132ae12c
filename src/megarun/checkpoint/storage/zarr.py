"""Zarr arrays as Megatron wrote them: a folder for each tensor, of uncompressed chunks."""

import math
import re

import torch

from megarun.checkpoint.storage.files import Folder, IncompleteError, parsing
from megarun.checkpoint.storage.stored import Contents, Stored
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor, Mosaic, Shape

_HEADER = ".zarray"
_LOCKS = ".sync"  # beside an optimizer's array; its lock files are named like the chunks
_CHUNK = re.compile(r"[0-9]+(\.[0-9]+)*")
_DTYPES = {
    "<f8": torch.float64,
    "<f4": torch.float32,
    "<f2": torch.float16,
    "bfloat16": torch.bfloat16,
    "<i8": torch.int64,
    "<i4": torch.int32,
    "|u1": torch.uint8,
    "|b1": torch.bool,
}


def read_zarr(folder: Folder) -> Contents:
    """Fails if any chunk is short. One that is missing leaves a gap in its tensor."""
    contents = Contents("zarr", {}, {})
    for name in folder.names():
        files = (folder / name).names()
        if _HEADER in files:
            contents.tensors[name] = _read_array(folder / name, files)
        elif files and all(map(_CHUNK.fullmatch, files)) and not name.endswith(_LOCKS):
            raise IncompleteError(f"{folder / name} has no {_HEADER}")
        for file in files:
            if file.startswith("shard_") and file.endswith(".pt"):
                contents.objects[f"{name}/{file.removesuffix('.pt')}"] = (folder / name).blob(file)
    return contents


def _read_array(folder: Folder, files: list[str]) -> Mosaic:
    header = folder.blob(_HEADER)
    layout = header.read_written_settings()
    for key in ("compressor", "filters"):
        if layout.get(key):
            raise CheckpointError(f"the {key} in {header.name} is not supported")
    with parsing(header.name):
        dtype = _DTYPES[layout["dtype"]]
        shape, chunk = (tuple(map(int, layout[key])) for key in ("shape", "chunks"))
        if layout["order"] != "C" or len(shape) != len(chunk):
            raise ValueError("its order is not C, or its shape and chunks differ in their dims")
        pieces: list[tuple[Shape, LazyTensor]] = []
        for file in filter(_CHUNK.fullmatch, files):
            blob = folder.blob(file)
            piece: LazyTensor = Stored.contiguous(blob, chunk, dtype)
            if blob.size != math.prod(chunk) * dtype.itemsize:
                raise ValueError(f"its chunks are smaller than the file {file}")
            index = map(int, file.split(".") if shape else [])
            origin = tuple(i * step for i, step in zip(index, chunk, strict=True))
            for dim, start in enumerate(origin):
                if start < shape[dim] < start + chunk[dim]:  # an edge is saved at full size
                    piece = piece.narrow(dim, 0, shape[dim] - start)
            pieces.append((origin, piece))
        return Mosaic(shape, dtype, pieces)
