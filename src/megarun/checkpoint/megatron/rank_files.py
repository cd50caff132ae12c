"""Megatron-LM's `mp_rank_*` folders, one for each rank."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from megarun.checkpoint.megatron.rank_state import read_rank_state
from megarun.checkpoint.megatron.ranks import Rank, from_ranks
from megarun.checkpoint.megatron.saved_model import SavedModel
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.storage.files import Blob, Folder, IncompleteError
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.errors import CheckpointError

RANK_FOLDER = re.compile(r"mp_rank_\d{2,4}(_\d{3,4}){0,2}")
_FILES = ("model_optim_rng.pt", "model_rng.pt")
_SIZES = ("tensor", "pipeline", "expert")

# Each rank's file, by the numbers in its folder's name.
RankFiles = Mapping[tuple[int, ...], dict[str, Any]]


def read_rank_files(folder: Folder) -> RankFiles:
    files = {}
    for name in filter(RANK_FOLDER.fullmatch, folder.names()):
        file = next((file for file in _FILES if file in folder / name), _FILES[0])
        files[tuple(map(int, name.split("_")[2:]))] = read_rank_file((folder / name).blob(file))
    if len({len(numbers) for numbers in files}) > 1:
        raise CheckpointError(f"{folder} mixes the mp_rank folders of different layouts")
    if len({repr(file.get("iteration")) for file in files.values()}) > 1:
        raise CheckpointError(f"the mp_rank folders of {folder} come from different iterations")
    return files


def read_rank_file(blob: Blob) -> dict[str, Any]:
    saved = read_torch_save(blob)
    if not isinstance(saved, dict) or not _chunks(saved):
        raise CheckpointError(f"{blob.name} is not a Megatron checkpoint: it holds no 'model'")
    return saved


def from_rank_files(where: object, files: RankFiles, settings: SavedSettings) -> SavedModel:
    first = next(iter(files.values()))
    sizes = Rank(*(settings.get(int, f"{kind}_model_parallel_size") or 1 for kind in _SIZES))
    axes = _name_axes(len(next(iter(files))), sizes, first)
    states = {
        Rank(0, 0)._replace(**dict(zip(axes, numbers, strict=True))): _chunks(file)
        for numbers, file in files.items()
    }
    # Where experts are split differently from the rest, only some pairs of tp and ep are saved.
    is_grid = settings.peek("expert_tensor_parallel_size") in (None, sizes.tp)
    counts = [min(size, len(files) + 1) for size in sizes]
    for wanted in itertools.starmap(Rank, itertools.product(*map(range, counts))):
        same_stage = [rank for rank in states if rank.pp == wanted.pp and not is_grid]
        is_covered = any(r.tp == wanted.tp for r in same_stage) and any(
            r.ep == wanted.ep for r in same_stage
        )
        if wanted not in states and not is_covered:
            raise IncompleteError(f"{where} lacks {_folder_name(wanted, sizes)}")
    version = first.get("checkpoint_version") or 0
    if not isinstance(version, int | float):
        raise CheckpointError(f"checkpoint_version in {where} is not a number")
    return from_ranks(states, settings, version)


def _name_axes(num_numbers: int, sizes: Rank, first: dict[str, Any]) -> tuple[str, ...]:
    if num_numbers != 2:
        return Rank._fields[:num_numbers]
    if (sizes.pp > 1) != (sizes.ep > 1):
        return ("tp", "pp" if sizes.pp > 1 else "ep")
    # No argument says which, but only a rank outside a pipeline holds the model from end to end.
    names = read_rank_state(_chunks(first)[0]).tensors
    ends = ("embedding.", "decoder.final_layernorm.")
    is_whole = all(any(name.startswith(end) for name in names) for end in ends)
    return ("tp", "ep" if is_whole else "pp")


def _chunks(file: dict[str, Any]) -> list[object]:
    if "model" in file:
        return [file["model"]]
    names = itertools.takewhile(file.__contains__, map("model{}".format, itertools.count()))
    return [file[name] for name in names]


def _folder_name(rank: Rank, sizes: Rank) -> str:
    suffixes = [f"_{index:03d}" for index, size in zip(rank, sizes, strict=True) if size > 1]
    return f"mp_rank_{rank.tp:02d}" + "".join(suffixes[sizes.tp > 1 :])
