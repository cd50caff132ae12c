"""Megatron's distributed checkpoints, in either backend."""

from typing import Any

from megarun.checkpoint.storage.files import Folder, parsing
from megarun.checkpoint.storage.stored import Contents
from megarun.checkpoint.storage.torch_dist import read_torch_dist
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.checkpoint.storage.zarr import read_zarr
from megarun.errors import CheckpointError

MANIFEST = "metadata.json"  # written last, so it marks a finished save
_COMMON_FILE, _COMMON_OBJECT = "common.pt", "common_state/shard_0_1"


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
