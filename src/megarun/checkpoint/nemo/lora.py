"""LoRA adapters, added to their base weights as those are read."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megarun.checkpoint.canonical import check_shape
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.tensors import Box, Derived, LazyTensor

_DOWN, _UP = ".adapter.linear_in.weight", ".adapter.linear_out.weight"
_LORA = "nemo.collections.llm.peft.lora.LoRA"


def has_adapters(tensors: Mapping[str, LazyTensor]) -> bool:
    return any(".adapter." in name for name in tensors)


def merge_adapters(
    tensors: Mapping[str, LazyTensor], settings: SavedSettings
) -> dict[str, LazyTensor]:
    """Half an adapter, or one with no weight to change, is left over for the caller to refuse."""
    merged = dict(tensors)
    if not has_adapters(tensors):
        return merged
    if settings.require(str, "model_transform._target_") != _LORA:
        raise settings.unsupported("model_transform._target_")
    rank = settings.get(int, "model_transform.dim", default=32)
    alpha = settings.get(float, "model_transform.alpha", default=32.0)
    if rank < 1:
        raise settings.unsupported("model_transform.dim")

    for module in [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]:
        weight = tensors.get(f"{module}.weight")
        if weight is not None and len(weight.shape) == 2 and module + _UP in tensors:
            down, up = merged.pop(module + _DOWN), merged.pop(module + _UP)
            check_shape(module + _DOWN, down, rank, weight.shape[1])
            check_shape(module + _UP, up, weight.shape[0], rank)
            merged[f"{module}.weight"] = _adapted(weight, down, up, alpha / rank)
    return merged


def _adapted(weight: LazyTensor, down: LazyTensor, up: LazyTensor, scale: float) -> LazyTensor:
    ranks = range(down.shape[0])

    def read_box(box: Box) -> Tensor:
        rows, columns = box
        # In fp64, so that the rounded sum all but never depends on how the matrix was sliced.
        change = up.read_box((rows, ranks)).double() @ down.read_box((ranks, columns)).double()
        return change.mul_(scale).add_(weight.read_box(box)).float()

    return Derived(weight.shape, torch.float32, read_box)
