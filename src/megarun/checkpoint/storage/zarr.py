"""Zarr arrays as Megatron wrote them: a folder for each tensor, of uncompressed chunks."""

import itertools
import math

import torch

from megarun.checkpoint.storage.chunked import Contents
from megarun.checkpoint.storage.files import Folder, IncompleteError, parsing
from megarun.checkpoint.storage.stored import Stored
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor, Mosaic, Shape

_HEADER = ".zarray"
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
    """Fails if any chunk is missing or short."""
    contents = Contents("zarr", {}, {})
    for name in folder.names():
        files = (folder / name).names()
        if _HEADER in files:
            contents.tensors[name] = _read_array(folder / name, len(files))
        elif files and all(file.replace(".", "").isdecimal() for file in files):
            raise IncompleteError(f"{folder / name} has no {_HEADER}")
        for file in files:
            if file.startswith("shard_") and file.endswith(".pt"):
                contents.objects[f"{name}/{file.removesuffix('.pt')}"] = (folder / name).blob(file)
    return contents


def _read_array(folder: Folder, num_files: int) -> Mosaic:
    header = folder.blob(_HEADER)
    layout = header.read_settings()
    with parsing(header.name):
        for key, plain in {"compressor": [None], "filters": [None, []], "order": ["C"]}.items():
            if layout.get(key) not in plain:
                raise CheckpointError(f"{key}={layout.get(key)} in {header.name} is not supported")
        dtype = _DTYPES[layout["dtype"]]
        shape, chunk = (tuple(map(int, layout[key])) for key in ("shape", "chunks"))
        if min((*shape, *chunk), default=1) < 1:
            raise ValueError("a size is not positive")
        counts = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
        pieces: list[tuple[Shape, LazyTensor]] = []
        # However many chunks are claimed, one is found missing before the files run out.
        for index in itertools.product(*(range(min(count, num_files + 1)) for count in counts)):
            blob = folder.blob(".".join(map(str, index)) or "0")
            piece: LazyTensor = Stored.contiguous(blob, chunk, dtype)
            if blob.size != math.prod(chunk) * dtype.itemsize:
                raise ValueError(f"its chunks are smaller than {blob.name}")
            origin = tuple(i * step for i, step in zip(index, chunk, strict=True))
            for dim, start in enumerate(origin):
                if start + chunk[dim] > shape[dim]:  # chunks at an edge are saved at full size
                    piece = piece.narrow(dim, 0, shape[dim] - start)
            pieces.append((origin, piece))
        return Mosaic(shape, dtype, pieces)
