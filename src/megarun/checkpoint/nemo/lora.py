"""NeMo 2's LoRA adapters, added to their base weights as those are read."""

from collections.abc import Mapping

from megarun.checkpoint.adapters.megatron import take_changes
from megarun.checkpoint.adapters.saved import Unfused, fuse
from megarun.checkpoint.canonical import check_shape
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor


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
