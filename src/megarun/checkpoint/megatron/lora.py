"""Adapters on Megatron's modules, as Megatron-Bridge and NeMo 2 save them."""

import re
from collections.abc import Mapping
from pathlib import Path

from megarun.checkpoint.lora import SavedAdapter, Unfused, read_pair
from megarun.checkpoint.megatron.run_config import RUN_CONFIG
from megarun.checkpoint.megatron.saved_model import from_sharded
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.storage.dist_checkpoint import read_distributed
from megarun.checkpoint.storage.files import Blob, DiskFolder, parsing
from megarun.checkpoint.types import check_shape
from megarun.errors import CheckpointError, summarize
from megarun.model.lora import LowRank
from megarun.tensors import LazyTensor, Mosaic, concat

Changes = dict[str, LowRank | Unfused]

_DOWN = re.compile(r"(.*)\.adapter\.(?:adapter_(q|k|v|gate|up)\.)?linear_in\.weight")
_STACKED = re.compile(r"\.mlp\.experts\.linear_fc[12]\.adapter\.")
_KINDS = re.compile(
    r"(nemo\.collections\.llm|megatron\.bridge)\.peft\.(lora\.LoRA|canonical_lora\.CanonicalLoRA)"
)


def take_changes(tensors: dict[str, LazyTensor], settings: SavedSettings, section: str) -> Changes:
    """Removes them from `tensors`. `section` of the settings describes them."""
    if not (kind := _KINDS.fullmatch(settings.require(str, f"{section}._target_"))):
        raise settings.unsupported(f"{section}._target_")
    rank = settings.get(int, f"{section}.dim", default=32)
    alpha = settings.get(float, f"{section}.alpha", default=32.0)
    if rank < 1:
        raise settings.unsupported(f"{section}.dim")
    is_normalized = settings.get(bool, f"{section}.normalize_moe_lora")

    # Bridge stacks those of grouped experts, even where they all share one.
    for name in [n for n, t in tensors.items() if _STACKED.search(n) and len(t.shape) == 3]:
        for index, own in enumerate(tensors.pop(name).unbind()):
            tensors[name.replace(".experts.", f".experts.{index}.")] = own
    changes: Changes = {}
    parts: dict[str, dict[str, LowRank]] = {}
    for match in [*filter(None, map(_DOWN.fullmatch, tensors))]:
        down, up = tensors.pop(match[0]), tensors.pop(match[0].replace("_in.", "_out."), None)
        if not (is_normalized and ".experts." in match[0]):
            check_shape(match[0], down, rank, *down.shape[-1:])
        if match[2] in ("gate", "up") and up:
            up = _in_order_of_ranks(up, _count_row_shards(down))
        change, name = read_pair(match[0], down, up, alpha), f"{match[1]}.weight"
        if match[2]:
            parts.setdefault(name, {})[match[2]] = change
            changes[name] = Unfused(parts[name], is_grouped=kind[1] == "megatron.bridge")
        elif "Canonical" in kind[2] and name.endswith(".linear_qkv.weight"):
            raise settings.unsupported(f"{section}._target_", f"does not fit {match[0]}")
        else:
            changes[name] = change
    return changes


def _in_order_of_ranks(up: LazyTensor, num_ranks: int) -> LazyTensor:
    """A lone gate or up is saved as if it were both: every rank's first half, then the rest."""
    if _count_row_shards(up) != 2 * num_ranks or up.shape[0] % (2 * num_ranks):
        return up
    halves = up.chunks(2 * num_ranks)
    return concat([half for rank in range(num_ranks) for half in halves[rank::num_ranks]])


def _count_row_shards(tensor: LazyTensor) -> int:
    return len({origin[:1] for origin, _ in tensor.pieces}) if isinstance(tensor, Mosaic) else 1


def read_bridge(path: Path) -> SavedAdapter | None:
    """None if it is anything else."""
    file = path / RUN_CONFIG
    # Parsing it is slow, and the reader of whole models will do that again.
    if not file.is_file() or not re.search(rb"(?m)^peft:\s*\n\s", file.read_bytes()):
        return None
    import yaml  # OmegaConf, which reads the others, has no place for this section's sets

    with parsing(file):
        values = dict(yaml.safe_load(Blob.of_file(file).read()))
    sections = {key: values.get(key) for key in ("peft", "checkpoint")}
    settings = SavedSettings([SettingsSource(RUN_CONFIG, flattened(sections))])
    left = dict(from_sharded(read_distributed(DiskFolder(path))).tensors)
    changes = take_changes(left, settings, "peft")
    base = settings.get(str, "checkpoint.pretrained_checkpoint")
    return whole_adapter(SavedAdapter(path, "Megatron-Bridge LoRA", changes, left, base))


def whole_adapter(adapter: SavedAdapter) -> SavedAdapter:
    if stray := [name for name in adapter.replaced if "adapter" in name]:
        raise CheckpointError(f"{adapter.path} has tensors that are not LoRA's: {summarize(stray)}")
    if not adapter.changes:
        raise CheckpointError(f"{adapter.path} holds no LoRA matrices")
    return adapter


def flattened(values: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat
