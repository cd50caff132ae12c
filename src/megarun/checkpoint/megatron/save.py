"""One Megatron save: an iteration's folder, or one rank's file."""

from pathlib import Path

from megarun.checkpoint.huggingface.config import read_config as read_huggingface_config
from megarun.checkpoint.megatron.settings.conventions import apply_conventions, expect_settings
from megarun.checkpoint.megatron.settings.finding import describe
from megarun.checkpoint.megatron.settings.run_config import RUN_CONFIG
from megarun.checkpoint.megatron.tensors.distributed import from_sharded
from megarun.checkpoint.megatron.tensors.rank_files import (
    RANK_FOLDER,
    RankFiles,
    from_rank_files,
    read_rank_file,
    read_rank_files,
)
from megarun.checkpoint.megatron.to_checkpoint import assemble
from megarun.checkpoint.megatron.tokenizer import read_tokenizer
from megarun.checkpoint.runs import ITERATION, TRACKER
from megarun.checkpoint.storage.distributed import MANIFEST, read_common_state, read_distributed
from megarun.checkpoint.storage.files import Blob, DiskFolder, IncompleteError
from megarun.checkpoint.types import Checkpoint, Overrides
from megarun.errors import CheckpointError, OptionError
from megarun.text.generation_config import as_token_ids

_OWN_FILES = (MANIFEST, ".metadata", "common.pt", RUN_CONFIG, TRACKER)
_HOW_TO_DESCRIBE = "Say which model it is with --config FILE, or --set KEY=VALUE for each setting"


def recognizes(path: Path) -> bool:
    if path.is_file():
        return path.suffix == ".pt"
    if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
        return False
    return _is_iteration(path) or bool(ITERATION.fullmatch(path.name))


def widen(path: Path) -> Path:
    """One rank's file or folder stands for the save that it is part of, as its tokenizer does."""
    is_part = path.name in _OWN_FILES or path.suffix == ".distcp"
    if path.is_file() and (is_part or RANK_FOLDER.fullmatch(path.parent.name)):
        path = path.parent
    is_tokenizer = path.name == "tokenizer" and _is_iteration(path.parent)
    return path.parent if is_tokenizer or RANK_FOLDER.fullmatch(path.name) else path


def _is_iteration(path: Path) -> bool:
    return any(
        name in _OWN_FILES or name.endswith(".distcp") or RANK_FOLDER.fullmatch(name)
        for name in DiskFolder(path).names()
    )


def read(path: Path, overrides: Overrides) -> Checkpoint:
    if overrides.base:
        raise OptionError(f"base is for LoRA adapters, and {path} is a whole model")
    folder = DiskFolder(path.parent if path.is_file() else path)
    files: RankFiles
    if path.is_file():
        files = {(0,): read_rank_file(Blob.of_file(path))}
    elif not _is_iteration(path):
        raise IncompleteError(f"{path} has no {MANIFEST} and no mp_rank folders")
    else:
        files = {} if MANIFEST in folder else read_rank_files(folder)
    contents = None if files else read_distributed(folder)
    common = read_common_state(folder, contents) if contents else next(iter(files.values()))
    if common.get("modelopt_state") or "modelopt_state" in folder:
        raise CheckpointError(f"{path} has a modelopt_state: quantised saves are not supported")

    folders = [folder.path, *([path.parent] if ITERATION.fullmatch(path.name) else [])]
    description = describe(folders, overrides.beside, common.get("args"), overrides.settings)
    if description is None and contents and not common and "common.pt" not in folder:
        raise IncompleteError(f"{path} lacks common.pt, which holds its args. {_HOW_TO_DESCRIBE}")
    if description is None and any(folders[-1].glob("*train_state.pt")):
        raise IncompleteError(f"{path} lacks Megatron-Bridge's {RUN_CONFIG}. {_HOW_TO_DESCRIBE}")
    if description is None:
        raise CheckpointError(f"{path} has no args or config.json. {_HOW_TO_DESCRIBE}")
    writer, settings, is_huggingface = description
    saved = from_sharded(contents) if contents else from_rank_files(path, files, settings)
    tokenizer = read_tokenizer(settings, folder.path, overrides.tokenizer, saved.num_embedding_rows)
    config = None
    if is_huggingface:
        tokenizer.end_ids |= as_token_ids(settings.get(object, "eos_token_id"))
        config = read_huggingface_config(settings, len(saved.tensors), tokenizer)
    else:
        apply_conventions(settings, saved)
    format = f"{writer} {contents.backend if contents else 'torch'}"
    checkpoint = assemble(saved, settings, tokenizer, path=path, format=format, config=config)
    if not is_huggingface:
        expect_settings(settings)
    return checkpoint
