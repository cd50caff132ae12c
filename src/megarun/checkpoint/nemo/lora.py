"""The LoRA adapters of NeMo 1 and 2."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from megarun.checkpoint.lora import SavedAdapter, Unfused, fuse, read_pair
from megarun.checkpoint.megatron.lora import Changes, flattened, take_changes, whole_adapter
from megarun.checkpoint.megatron.saved_model import is_training_only, to_core_name, unwrapped
from megarun.checkpoint.nemo.files import (
    CONFIG,
    PER_RANK,
    SHARDED,
    open_packed,
    read_rank_files,
    read_sharded,
)
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.storage.files import Folder, IncompleteError, parsing
from megarun.checkpoint.types import check_shape, join_gated
from megarun.errors import CheckpointError
from megarun.model.lora import LowRank
from megarun.tensors import LazyTensor, concat

_MODULES = {
    "kqv": "linear_qkv",
    "dense_attention": "linear_proj",
    "hto4h": "linear_fc1",
    "4htoh": "linear_fc2",
}
_DOWN = re.compile(
    rf"(.*)\.adapter_layer\.lora_(?:unfused_)?({'|'.join(_MODULES)})_adapter\."
    r"(?:(q|k|v|gate|up)_adapter\.)?linear_in\.weight"
)
_SPLIT_BY_INPUTS = re.compile(r".*lora_(dense_attention|4htoh)_adapter\.linear_in\.weight")
_LAYER = re.compile(r"(?<=\.layers\.)\d{1,9}")


def has_adapters(tensors: Mapping[str, LazyTensor]) -> bool:
    return any(".adapter." in name for name in tensors)


def merge_adapters(
    tensors: Mapping[str, LazyTensor], settings: SavedSettings
) -> dict[str, LazyTensor]:
    """Any other tensor of an adapter is left over, for the caller to refuse."""
    merged = dict(tensors)
    if not has_adapters(tensors):
        return merged
    for name, saved in take_changes(merged, settings, "model_transform").items():
        if name not in merged:
            raise CheckpointError(f"{name} has an adapter, but is missing from the base model")
        change = fuse(name, saved) if isinstance(saved, Unfused) else saved
        check_shape(f"the base model's {name}", merged[name], *change.shape)
        merged[name] = change.added_to(merged[name])
    return merged


def read_nemo1(path: Path) -> SavedAdapter | None:
    """None if it is a whole model."""
    folder = open_packed(path)
    if CONFIG not in folder:
        return None
    settings = SavedSettings(
        [SettingsSource(CONFIG, flattened(folder.blob(CONFIG).read_settings()))]
    )
    if settings.get(str, "peft.peft_scheme") in (None, "none"):
        return None
    left = _read_tensors(folder, settings)
    if not any("adapter_layer" in name for name in left):  # it has been merged
        return None
    if settings.get(str, "peft.peft_scheme") != "lora":
        raise settings.unsupported("peft.peft_scheme")
    settings.refuse("peft.lora_tuning.weight_tying")

    changes: Changes = {}
    parts: dict[str, dict[str, LowRank]] = {}
    for match in [*filter(None, map(_DOWN.fullmatch, left))]:
        down, up = left.pop(match[0]), left.pop(match[0].replace("_in.", "_out."), None)
        change = read_pair(match[0], down, up, _alpha(settings, down))
        name = f"{match[1]}.{_MODULES[match[2]]}.weight"
        if match[3]:
            parts.setdefault(name, {})[match[3]] = change
        changes[name] = Unfused(parts[name]) if match[3] else change
    base = settings.get(str, "restore_from_path")
    return whole_adapter(SavedAdapter(path, "NeMo 1 LoRA", changes, left, base))


def _alpha(settings: SavedSettings, down: LazyTensor) -> float:
    name, rank = "peft.lora_tuning.alpha", float(next(iter(down.shape), 1))
    is_rank = str(settings.peek(name)).endswith("adapter_dim}")  # NeMo's default, unresolved
    return rank if is_rank else settings.get(float, name, default=rank)


def _read_tensors(folder: Folder, settings: SavedSettings) -> dict[str, LazyTensor]:
    if SHARDED in folder:
        return dict(read_sharded(folder / SHARDED)[0].tensors)
    files = read_rank_files(folder, PER_RANK)
    if not any("adapter_layer" in str(name) for file in files.values() for name in file):
        return {}
    settings.refuse("virtual_pipeline_model_parallel_size", "megatron_legacy", harmless=[1])
    tp, pp = (settings.get(int, f"{k}_model_parallel_size") or 1 for k in ("tensor", "pipeline"))
    if len(files) != tp * pp:
        raise IncompleteError(f"{folder} has the files of {len(files)} ranks, and not {tp * pp}")
    num_layers = settings.require(int, "num_layers") // pp if pp > 1 else 0
    shards: dict[str, list[LazyTensor]] = defaultdict(list)
    for (_, stage, *_), file in sorted(files.items()):
        for name, tensor in _named_tensors(file, stage * num_layers).items():
            shards[name].append(tensor)
    is_gated = "glu" in (settings.get(str, "activation") or "")
    with parsing(folder):
        return {name: _join(name, parts, is_gated) for name, parts in shards.items()}


def _named_tensors(file: Mapping[str, object], first_layer: int) -> dict[str, LazyTensor]:
    return {
        _LAYER.sub(lambda number: str(int(number[0]) + first_layer), name): tensor
        for saved, tensor in file.items()
        if isinstance(tensor, LazyTensor)
        and not is_training_only(name := to_core_name(unwrapped(str(saved))))
    }


def _join(name: str, shards: Sequence[LazyTensor], is_gated: bool) -> LazyTensor:
    if len(shards) > 1 and "adapter_layer" not in name:
        raise CheckpointError(f"{name} is saved beside an adapter, and is split over ranks")
    if is_gated and name.endswith("lora_hto4h_adapter.linear_out.weight"):
        return join_gated(shards)
    return concat(shards, dim=1 if _SPLIT_BY_INPUTS.fullmatch(name) else 0)
