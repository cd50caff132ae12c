"""Megatron's distributed checkpoints, in either backend: `torch_dist` or zarr."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarun.checkpoint.storage.files import Blob, Folder, IncompleteError, parsing
from megarun.checkpoint.storage.pickles import read_torch_save, unpickle
from megarun.checkpoint.storage.tensor_files import Contents, Stored
from megarun.errors import CheckpointError, summarize
from megarun.tensors import Box, LazyTensor, Mosaic, Shape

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

MANIFEST = "metadata.json"  # written last, so it marks a finished save
_MAX_HEADER_BYTES = 4096
_COMMON_FILE, _COMMON_OBJECT = "common.pt", "common_state/shard_0_1"


class _Header(NamedTuple):
    """What precedes the values in a `torch.save` of one tensor, and says how they lie."""

    data: bytes
    strides: Shape


@dataclass(slots=True)
class _Chunk(LazyTensor):
    """A `torch.save` of one tensor, left unopened until it is needed."""

    blob: Blob
    shape: Shape
    dtype: torch.dtype
    # Shared by a save's chunks. Thousands of them begin alike, and only the first is parsed.
    headers: dict[tuple[Shape, torch.dtype, int], _Header]
    saved: Stored | None = None

    def read_box(self, box: Box) -> Tensor:
        self.saved = self.saved or self._open()
        return self.saved.read_box(box)

    def _open(self) -> Stored:
        blob, kind = self.blob, (self.shape, self.dtype, self.blob.size)
        known = self.headers.get(kind)
        if known and blob.part(0, start := len(known.data)).read() == known.data:
            return Stored(blob.part(start, blob.size - start), *kind[:2], known.strides)
        saved = read_torch_save(blob)
        if not isinstance(saved, Stored) or (saved.shape, saved.dtype) != kind[:2]:
            raise CheckpointError(f"{blob.name} does not hold what .metadata says it does")
        if (start := saved.blob.start - blob.start) <= _MAX_HEADER_BYTES:
            self.headers[kind] = _Header(blob.part(0, start).read(), saved.strides)
        return saved


def read_torch_dist(folder: Folder) -> Contents:
    """Fails if any file is missing or short."""
    metadata_file = folder.blob(".metadata")
    file_named = cache(folder.blob)
    with parsing(metadata_file.name):
        metadata = unpickle(metadata_file.read()).fields
        blobs: dict[str, dict[Shape | None, Blob]] = defaultdict(dict)
        for index, place in metadata["storage_data"].items():
            what, where = index.fields, place.fields
            if transforms := where.get("transform_descriptors"):
                raise CheckpointError(
                    f"the chunks of {folder} were compressed or encrypted by the extension "
                    f"{summarize(transforms)}, which is not supported; save without it"
                )
            blob = file_named(where["relative_path"]).part(where["offset"], where["length"])
            blobs[what["fqn"]][what.get("offset")] = blob

        make_chunk = partial(_Chunk, headers={})
        contents = Contents("torch_dist", {}, {})
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.label.endswith("BytesStorageMetadata"):
                (contents.objects[name],) = blobs[name].values()
            else:
                contents.tensors[name] = _assemble(entry.fields, blobs[name], make_chunk)
        return contents


def _assemble(
    entry: dict[str, Any], blobs: dict[Shape | None, Blob], make_chunk: Callable[..., _Chunk]
) -> Mosaic:
    properties, shape = entry["properties"], tuple(map(int, entry["size"]))
    dtype = properties.fields.get("dtype") or properties.state[0]
    pieces = {}
    for chunk in entry["chunks"]:
        box = chunk.fields
        origin, size = tuple(map(int, box["offsets"])), tuple(map(int, box["sizes"]))
        blob = blobs[origin]
        blob.check_holds(math.prod(size) * dtype.itemsize)
        if not len(origin) == len(size) == len(shape):
            raise ValueError("a chunk and its tensor differ in their dims")
        pieces[origin] = make_chunk(blob, size, dtype)
    return Mosaic(shape, dtype, list(pieces.items()))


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


def read_distributed(folder: Folder) -> Contents:
    if MANIFEST not in folder and ".metadata" in folder and _COMMON_FILE not in folder:
        # PyTorch's own checkpoints, Megatron's torch_dcp and fsdp_dtensor, have no manifest.
        contents = read_torch_dist(folder)
        if not any("/shard_" in name for name in contents.objects):
            return contents._replace(backend="torch_dcp")
    manifest = folder.blob(MANIFEST)
    match manifest.read_written_settings().get("sharded_backend"):
        case "torch_dist":
            return read_torch_dist(folder)
        case "zarr":
            return read_zarr(folder)
        case other:
            raise CheckpointError(f"sharded_backend={other!r} in {manifest.name} is not supported")


def read_common_state(folder: Folder, contents: Contents) -> dict[str, Any]:
    """What was saved whole and not in shards, such as `args`."""
    with parsing(f"the common state of {folder}"):
        if contents.backend == "torch_dcp":
            args = contents.objects.get("args")
            return {"args": read_torch_save(args)} if args else {}
        if _COMMON_OBJECT in contents.objects:
            return dict(read_torch_save(contents.objects[_COMMON_OBJECT])[0])
        return dict(read_torch_save(folder.blob(_COMMON_FILE))) if _COMMON_FILE in folder else {}
