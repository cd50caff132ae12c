"""Megatron-LM's `mp_rank_*` folders, one for each rank."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

from megarun.checkpoint.megatron.tensors.merging_ranks import Rank, from_ranks
from megarun.checkpoint.megatron.tensors.rank_state import model_chunks, read_rank_state
from megarun.checkpoint.megatron.tensors.saved_model import EMBEDDING, FINAL_NORM, SavedModel
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.storage.files import Blob, Folder, IncompleteError
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.errors import CheckpointError

RANK_FOLDER = re.compile(r"mp_rank_\d{2,4}(_\d{3,4}){0,2}")
_FILES = ("model_optim_rng.pt", "model_rng.pt", "model.pt")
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
    if isinstance(saved, list):  # verl's, of a state for each virtual chunk
        saved = {f"model{index}": state for index, state in enumerate(saved)}
    if not isinstance(saved, dict) or not model_chunks(saved):
        raise CheckpointError(f"{blob.name} is not a Megatron checkpoint: it holds no 'model'")
    return saved


def from_rank_files(where: object, files: RankFiles, settings: SavedSettings) -> SavedModel:
    first = next(iter(files.values()))
    sizes = Rank(*(settings.get(int, f"{kind}_model_parallel_size") or 1 for kind in _SIZES))
    axes = _name_axes(len(next(iter(files))), sizes, first)
    states = {
        Rank(0, 0)._replace(**dict(zip(axes, numbers, strict=True))): model_chunks(file)
        for numbers, file in files.items()
    }
    if absent := _find_absent(states.keys(), sizes, settings):
        raise IncompleteError(f"{where} lacks {_folder_name(absent, sizes)}")
    version = first.get("checkpoint_version") or 0
    if not isinstance(version, int | float):
        raise CheckpointError(f"checkpoint_version in {where} is not a number")
    return from_ranks(states, settings, version)


def _find_absent(ranks: Collection[Rank], sizes: Rank, settings: SavedSettings) -> Rank | None:
    wanted = itertools.product(*(range(min(size, len(ranks) + 1)) for size in sizes))
    absent = (rank for rank in itertools.starmap(Rank, wanted) if rank not in ranks)
    if settings.peek("expert_tensor_parallel_size") not in (None, sizes.tp):
        # Only some pairs of tp and ep exist. Each of the two must be in one of them.
        tps, eps = {(r.pp, r.tp) for r in ranks}, {(r.pp, r.ep) for r in ranks}
        absent = (r for r in absent if (r.pp, r.tp) not in tps or (r.pp, r.ep) not in eps)
    return next(absent, None)


def _name_axes(num_numbers: int, sizes: Rank, first: dict[str, Any]) -> tuple[str, ...]:
    if num_numbers != 2:
        return Rank._fields[:num_numbers]
    if (sizes.pp > 1) != (sizes.ep > 1):
        return ("tp", "pp" if sizes.pp > 1 else "ep")
    # No argument says which, but only a rank outside a pipeline holds the model from end to end.
    names = read_rank_state(model_chunks(first)[0]).tensors
    return ("tp", "ep" if EMBEDDING in names and FINAL_NORM in names else "pp")


def _folder_name(rank: Rank, sizes: Rank) -> str:
    suffixes = [f"_{index:03d}" for index, size in zip(rank, sizes, strict=True) if size > 1]
    return f"mp_rank_{rank.tp:02d}" + "".join(suffixes[sizes.tp > 1 :])
