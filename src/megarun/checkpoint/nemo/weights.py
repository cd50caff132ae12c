"""NeMo's two ways of storing tensors: a distributed folder, or a file for each rank."""

from collections.abc import Iterable, Mapping
from typing import Any

from megarun.checkpoint.megatron.tensors.distributed import from_sharded
from megarun.checkpoint.megatron.tensors.merging_ranks import Rank
from megarun.checkpoint.megatron.tensors.rank_state import model_chunks
from megarun.checkpoint.megatron.tensors.saved_model import SavedModel
from megarun.checkpoint.nemo.locating import RANK_FOLDER
from megarun.checkpoint.storage.distributed import read_distributed
from megarun.checkpoint.storage.files import Blob, Folder
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.errors import CheckpointError

RankFiles = Mapping[Rank, dict[str, Any]]


def read_sharded(folder: Folder) -> tuple[SavedModel, str]:
    """Also gives the backend's name."""
    if "modelopt_state" in folder:
        raise CheckpointError(f"{folder} has a modelopt_state: quantised saves are not supported")
    contents = read_distributed(folder)
    return from_sharded(contents), contents.backend


def read_rank_files(folder: Folder, name: str) -> RankFiles:
    """`name` in each rank's folder, or in `folder` itself if there was one rank."""
    matches = [*filter(None, map(RANK_FOLDER.fullmatch, folder.names()))]
    if name in folder or not matches:
        return {Rank(0, 0): _read_file(folder.blob(name))}
    files = {
        Rank(int(match[1] or match[2]), int(match[3] or 0)): _read_file(
            (folder / match[0]).blob(name)
        )
        for match in matches
    }
    if len(files) < len(matches):
        raise CheckpointError(f"{folder} mixes the rank folders of different layouts")
    if len({repr(file.get("global_step")) for file in files.values()}) > 1:
        raise CheckpointError(f"the rank folders of {folder} come from different steps")
    return files


def state_dicts(file: dict[str, Any]) -> list[object]:
    """One for each virtual pipeline chunk."""
    chunks = model_chunks(file) or [file.get("state_dict", file)]
    for chunk in chunks:
        refuse_nemo1_adapter(chunk if isinstance(chunk, Mapping) else ())
    return chunks


def refuse_nemo1_adapter(names: Iterable[object]) -> None:
    if any("adapter_layer" in str(name) for name in names):
        raise CheckpointError(
            "this is a NeMo 1 peft adapter (it has adapter_layer tensors); "
            "give its .nemo file, and name the base model with --base"
        )


def _read_file(blob: Blob) -> dict[str, Any]:
    saved = read_torch_save(blob)
    if not isinstance(saved, dict):
        raise CheckpointError(f"{blob.name} is not a NeMo checkpoint: it holds no named tensors")
    return saved
