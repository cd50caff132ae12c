"""Writes a `torch_dist` save a chunk at a time, in one process and with no process group."""

import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megarun.checkpoint.storage.dist_checkpoint import MANIFEST
from megarun.tensors import LazyTensor, Mosaic, Shape
from megarun.util import Advance

_CHUNK_BYTES = 16 << 20  # whoever needs a part of a chunk reads all of it


def write_torch_dist(
    folder: Path,
    tensors: Mapping[str, Mosaic],
    empty_objects: Iterable[str],
    common: Mapping[str, Any],
    max_file_bytes: int,
    advance: Advance,
) -> None:
    entries: dict[str, dcp.STORAGE_TYPES] = {}
    places: dict[dcp.MetadataIndex, _StorageInfo] = {}
    with _Files(folder, max_file_bytes) as files:
        # Megatron wraps each object in a list. Being equal, they can share their bytes.
        nothing = files.save([None], 0)
        for key in empty_objects:
            entries[key] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(key)] = nothing
        for key, tensor in tensors.items():
            chunks: list[dcp.ChunkStorageMetadata] = []
            for origin, chunk in _chunks(tensor):
                values = _owning_storage(chunk.read().to(tensor.dtype))
                index = dcp.MetadataIndex(key, origin, len(chunks))
                places[index] = files.save(values, values.nbytes)
                chunks.append(dcp.ChunkStorageMetadata(torch.Size(origin), values.shape))
                advance(chunk.numel)
            properties = dcp.TensorProperties(tensor.dtype)
            entries[key] = dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
    # From 0.19 Megatron keeps this among the objects, but every version reads the file.
    with (folder / "common.pt").open("wb") as file:
        torch.save(dict(common), file)
    manifest = {
        "sharded_backend": "torch_dist",
        "sharded_backend_version": 1,
        "common_backend": "torch",
        "common_backend_version": 1,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest))


def _chunks(tensor: Mosaic) -> Iterator[tuple[Shape, LazyTensor]]:
    """Pieces of one shape are cut alike, so the chunks form a grid."""
    for origin, piece in tensor.pieces:
        dim = next((dim for dim, size in enumerate(piece.shape) if size > 1), 0)
        length = piece.shape[dim]
        step = max(1, _CHUNK_BYTES * length // (piece.numel * tensor.dtype.itemsize))
        for start in range(0, length, step):
            own = (*origin[:dim], origin[dim] + start, *origin[dim + 1 :])
            yield own, piece.narrow(dim, start, min(step, length - start))


def _owning_storage(values: torch.Tensor) -> torch.Tensor:
    """`torch.save` writes the whole storage behind a view."""
    is_whole = values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
    return values if is_whole else values.clone(memory_format=torch.contiguous_format)


class _Files(ExitStack):
    """Appends to one file until it is full, and then to the next."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        super().__init__()
        self._folder, self._max_bytes = folder, max_bytes
        self._count = 0
        self._file: BinaryIO | None = None

    def save(self, value: object, num_bytes: int) -> _StorageInfo:
        if self._file is None or self._file.tell() + num_bytes > self._max_bytes:
            self.close()
            self._file = self.enter_context((self._folder / f"__0_{self._count}.distcp").open("wb"))
            self._count += 1
        start = self._file.tell()
        torch.save(value, self._file)
        return _StorageInfo(Path(self._file.name).name, start, self._file.tell() - start)
