"""A Megatron run folder, or one of its iterations."""

import re
from pathlib import Path

from megarun.checkpoint.matching import count_rows, match_schema
from megarun.checkpoint.megatron.config import read_config
from megarun.checkpoint.megatron.names import EMBEDDING, is_irrelevant, to_canonical, unstack_layers
from megarun.checkpoint.megatron.tokenizer import find_tokenizer
from megarun.checkpoint.saved_settings import Layer, SavedSettings
from megarun.checkpoint.storage.files import DiskFolder, parsing
from megarun.checkpoint.storage.torch_dist import check_tiled, read_torch_dist
from megarun.checkpoint.storage.torch_save import read_torch_save
from megarun.checkpoint.types import Checkpoint, Overrides
from megarun.errors import CheckpointError, OptionError

_TRACKER = "latest_checkpointed_iteration.txt"
_LAYOUT = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
}


def recognizes(path: Path) -> bool:
    return any((path / name).is_file() for name in (_TRACKER, "metadata.json", ".metadata"))


def read(path: Path, overrides: Overrides) -> Checkpoint:
    if overrides.base:
        raise OptionError(f"base is for LoRA adapters, and {path} is a whole model")
    folder = DiskFolder(_find_iteration(path))
    saved = read_torch_dist(folder).tensors
    common = folder.blob("common.pt")
    with parsing(common.name):
        args = read_torch_save(common)["args"].fields
    settings = SavedSettings([*overrides.settings, Layer("args", args)])

    relevant = {name: tensor for name, tensor in saved.items() if not is_irrelevant(name)}
    for name, tensor in relevant.items():
        check_tiled(name, tensor)
    tensors = unstack_layers(relevant)
    tokenizer = find_tokenizer(settings, folder.path, overrides.tokenizer)
    config = read_config(settings, tensors, tokenizer.real_rows(count_rows(tensors, EMBEDDING)))
    return Checkpoint(
        path=folder.path,
        format="Megatron-LM torch_dist",
        config=config,
        weights=match_schema(config, to_canonical(tensors, config, settings)),
        tokenizer=tokenizer,
        settings=settings,
        saved_layout={axis: args.get(name) or 1 for axis, name in _LAYOUT.items()},
        ignored=[name for name in saved if name not in relevant],
    )


def _find_iteration(path: Path) -> Path:
    if not (path / _TRACKER).is_file():
        return path
    latest = (path / _TRACKER).read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"release|[0-9]{1,18}", latest):
        raise CheckpointError(f"{path / _TRACKER} holds neither a number nor 'release'")
    return path / (latest if latest == "release" else f"iter_{int(latest):07d}")
