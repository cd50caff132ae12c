"""PyTorch's distributed checkpoints: a `.metadata` pickle, and chunks in `.distcp` files."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from megarun.checkpoint.storage.files import Blob, Folder, parsing
from megarun.checkpoint.storage.pickles import unpickle
from megarun.checkpoint.storage.stored import Contents
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.errors import CheckpointError
from megarun.tensors import Box, LazyTensor, Mosaic, Shape


@dataclass(frozen=True)
class _Chunk(LazyTensor):
    """A `torch.save` of one tensor, left unopened until it is needed."""

    blob: Blob
    shape: Shape
    dtype: torch.dtype

    @cached_property
    def _saved(self) -> LazyTensor:
        saved = read_torch_save(self.blob)
        is_tensor = isinstance(saved, LazyTensor)
        if not is_tensor or (saved.shape, saved.dtype) != (self.shape, self.dtype):
            raise CheckpointError(f"{self.blob.name} does not hold what .metadata says it does")
        assert isinstance(saved, LazyTensor)
        return saved

    def read_box(self, box: Box) -> Tensor:
        return self._saved.read_box(box)


def read_torch_dist(folder: Folder) -> Contents:
    """Fails if any file is missing or short."""
    metadata_file = folder.blob(".metadata")
    file_named = cache(folder.blob)
    with parsing(metadata_file.name):
        metadata = unpickle(metadata_file.read()).fields
        blobs: dict[str, dict[Shape | None, Blob]] = defaultdict(dict)
        for index, place in metadata["storage_data"].items():
            what, where = index.fields, place.fields
            blob = file_named(where["relative_path"]).part(where["offset"], where["length"])
            blobs[what["fqn"]][what.get("offset")] = blob

        contents = Contents("torch_dist", {}, {})
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.label.endswith("BytesStorageMetadata"):
                (contents.objects[name],) = blobs[name].values()
            else:
                contents.tensors[name] = _assemble(entry.fields, blobs[name])
        return contents


def _assemble(entry: dict[str, Any], blobs: dict[Shape | None, Blob]) -> Mosaic:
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
        pieces[origin] = _Chunk(blob, size, dtype)
    return Mosaic(shape, dtype, list(pieces.items()))
