"""From whatever path a user gives to the NeMo saves that it holds, and their tensors."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megarun.checkpoint.megatron.rank_files import Rank, model_chunks
from megarun.checkpoint.megatron.saved_model import SavedModel, from_sharded
from megarun.checkpoint.storage.dist_checkpoint import read_distributed
from megarun.checkpoint.storage.files import Blob, DiskFolder, Folder, is_archive, open_archive
from megarun.checkpoint.storage.pickles import read_torch_save
from megarun.errors import CheckpointError, summarize
from megarun.stores import StoreError

CONFIG = "model_config.yaml"
SHARDED, PER_RANK = "model_weights", "model_weights.ckpt"
RANK_FOLDER = re.compile(r"mp_rank_(\d{1,4})|tp_rank_(\d{1,4})_pp_rank_(\d{1,4})")

_PARTS = ("context", "weights", SHARDED, PER_RANK, CONFIG)
_OTHER_FAMILIES = ("config.json", "latest_checkpointed_iteration.txt")

RankFiles = Mapping[Rank, dict[str, Any]]


def find_saves(path: Path) -> list[Path]:
    """The save that `path` is or lies in, or else all those of the run that it is."""
    if save := _enclosing_save(path):
        return [save]
    if not path.is_dir() or any((path / name).exists() for name in _OTHER_FAMILIES):
        return []
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    entries = [*folder.iterdir(), *folder.glob("*_rank_*/*.ckpt")]
    found = {_enclosing_save(entry) for entry in entries if _may_be_save(entry)}
    return sorted(save for save in found if save)


def newest_first(saves: list[Path]) -> list[Path]:
    """By the step in each name. A run's `.nemo` has none, and is a copy of one of the others."""
    numbered = [save for save in saves if step_number(save) is not None]
    last = [save for save in saves if save.name.removesuffix(".ckpt").endswith("last")]
    runs = {re.split(r"--|=", save.name)[0] for save in numbered}
    if len(runs) == 1:
        # Of one step's saves, the trained weights come before their moving average.
        return sorted(
            numbered, key=lambda s: (step_number(s), "-EMA" not in s.name, s in last), reverse=True
        )
    if len(last) == 1 and not runs:
        return last
    if len(saves) > 1:
        names = summarize(save.name for save in saves)
        raise CheckpointError(f"{saves[0].parent} holds several checkpoints; name one of {names}")
    return saves


def is_marked_unfinished(save: Path) -> bool:
    """NeMo keeps this file beside a save for as long as it is writing it."""
    return save.with_name(save.name.removesuffix(".ckpt") + "-unfinished").is_file()


def is_nemo2(path: Path) -> bool:
    described = any((path / "context" / name).is_file() for name in ("io.json", "model.yaml"))
    return described or (path / "weights" / "metadata.json").is_file()


def is_packed(path: Path) -> bool:
    """A `.nemo` archive, or its members."""
    return (
        (path / CONFIG).is_file() or is_archive(path) or (path.is_file() and path.suffix == ".nemo")
    )


def open_packed(path: Path, archive: Blob | None = None) -> Folder:
    return DiskFolder(path) if path.is_dir() else open_archive(archive or Blob.of_file(path))


def rank_files(save: Path) -> list[Path]:
    """A Lightning save's name exists only inside the rank folders, where there are any."""
    folders = sorted(save.parent.glob("*_rank_*"))
    return [folder / save.name for folder in folders if RANK_FOLDER.fullmatch(folder.name)]


def _may_be_save(entry: Path) -> bool:
    """A folder may hold other archives too, which count only if the user names one."""
    return not entry.name.startswith(".") and (entry.is_dir() or entry.suffix in (".nemo", ".ckpt"))


def _enclosing_save(path: Path) -> Path | None:
    if RANK_FOLDER.fullmatch(path.parent.name):
        path = path.parent.parent / path.name
    if is_nemo2(path) or is_packed(path):
        return path
    for part in (path, path.parent) if path.is_file() else (path,):
        is_part = part.name in _PARTS or RANK_FOLDER.fullmatch(part.name)
        if is_part and (is_nemo2(part.parent) or is_packed(part.parent)):
            return part.parent
    if path.suffix == ".ckpt" and not path.is_dir():
        if path.is_file() or any(file.is_file() for file in rank_files(path)):
            return path
        # A distributed save is a folder, named without the suffix.
        return _enclosing_save(path.with_suffix("")) if path.with_suffix("").is_dir() else None
    return path if _is_lightning_folder(path) else None


def _is_lightning_folder(path: Path) -> bool:
    try:
        common = read_torch_save(Blob.of_file(path / "common.pt"))
    except StoreError:
        raise
    except CheckpointError:  # Megatron's reader reports the damage
        return False
    return isinstance(common, dict) and "pytorch-lightning_version" in common


def step_number(save: Path) -> int | None:
    match = re.search(r"step=(\d+)", save.name)
    return int(match[1]) if match else None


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
