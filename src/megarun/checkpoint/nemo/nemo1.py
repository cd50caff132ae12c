"""NeMo 1: a `.nemo` archive or its members, or a checkpoint of a Lightning run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from megarun.checkpoint.megatron.tensors.merging_ranks import from_ranks
from megarun.checkpoint.megatron.tensors.saved_model import SavedModel
from megarun.checkpoint.megatron.to_checkpoint import assemble
from megarun.checkpoint.nemo.archive import open_archive
from megarun.checkpoint.nemo.chat import add_chat_layout
from megarun.checkpoint.nemo.graphs import from_omegaconf
from megarun.checkpoint.nemo.locating import CONFIG
from megarun.checkpoint.nemo.nemo1_settings import read_settings
from megarun.checkpoint.nemo.tokenizer import nemo1_tokenizer
from megarun.checkpoint.nemo.weights import (
    RankFiles,
    read_rank_files,
    read_sharded,
    refuse_nemo1_adapter,
    state_dicts,
)
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.storage.files import Blob, DiskFolder, Folder, IncompleteError, parsing
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.checkpoint.types import Checkpoint, Overrides
from megarun.errors import CheckpointError
from megarun.text.tokenizer import Tokenizer

_HPARAMS, _PICKLED = "hparams.yaml", "hyper_parameters"
_SHARDED, _PER_RANK = "model_weights", "model_weights.ckpt"


def read_packed(path: Path, overrides: Overrides, archive: Blob | None = None) -> Checkpoint:
    """`archive` is for one that is not at `path` yet."""
    folder = DiskFolder(path) if path.is_dir() else open_archive(archive or Blob.of_file(path))
    if CONFIG not in folder:
        hint = "; extract this NeMo 2 save first" if "context" in folder else ""
        raise CheckpointError(f"{path} has no {CONFIG}{hint}")
    saved = SettingsSource(CONFIG, folder.blob(CONFIG).read_settings())
    settings = read_settings([saved], overrides.settings)
    weights = folder / _SHARDED if _SHARDED in folder else read_rank_files(folder, _PER_RANK)
    tokenizer = partial(nemo1_tokenizer, settings, path, folder, overrides.tokenizer)
    return _assemble(path, "NeMo 1", weights, settings, tokenizer)


def read_lightning(path: Path, overrides: Overrides) -> Checkpoint:
    weights: Folder | RankFiles
    if path.is_dir():
        weights = DiskFolder(path)
        common = read_torch_save(weights.blob("common.pt"))
    else:
        weights = read_rank_files(DiskFolder(path.parent), path.name)
        common = next(iter(weights.values()))
    run = path.parents[1] if path.parent.name == "checkpoints" else path.parent
    files = [folder / _HPARAMS for folder in (path.parent, run) if (folder / _HPARAMS).is_file()]
    saved = [SettingsSource(_HPARAMS, Blob.of_file(file).read_settings()) for file in files[:1]]
    # What a short or empty hparams.yaml lacks must not be left to the defaults.
    with parsing(path):
        saved.append(SettingsSource(_PICKLED, dict(from_omegaconf(common.get(_PICKLED, {})))))
    settings = read_settings(saved, overrides.settings)
    tokenizer = partial(nemo1_tokenizer, settings, path.parent, None, overrides.tokenizer)
    return _assemble(path, "NeMo 1 Lightning", weights, settings, tokenizer)


def _assemble(
    path: Path,
    writer: str,
    weights: Folder | RankFiles,
    settings: SavedSettings,
    find_tokenizer: Callable[[int], Tokenizer],
) -> Checkpoint:
    def finish(model: SavedModel, backend: str) -> Checkpoint:
        tokenizer = find_tokenizer(model.num_embedding_rows)
        add_chat_layout(tokenizer, settings)
        return assemble(model, settings, tokenizer, path=path, format=f"{writer} {backend}")

    if isinstance(weights, Folder):
        model, backend = read_sharded(weights)
        refuse_nemo1_adapter(model.tensors)
        return finish(model, backend)

    states = {rank: state_dicts(file) for rank, file in weights.items()}
    version = 0 if settings.get(bool, "megatron_legacy") else 3
    try:
        return finish(from_ranks(states, settings, version), "torch")
    except CheckpointError as error:
        # A stale config may miscount the ranks, so it is believed only once the tensors fail.
        tp, pp = (
            settings.get(int, f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline")
        )
        absent = ((t, p) for p in range(pp) for t in range(tp) if (t, p, 0) not in weights)
        if rank := next(absent, None):
            name = "tp_rank_{:02}_pp_rank_{:03}" if pp > 1 else "mp_rank_{:02}"
            raise IncompleteError(f"{path} lacks {name.format(*rank)}: {error}") from error
        raise
