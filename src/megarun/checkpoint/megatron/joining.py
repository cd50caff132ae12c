"""Undoes tensor parallelism."""

import re
from collections.abc import Mapping, Sequence

import torch

from megarun.checkpoint.rearranging import join_gated
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor, concat

Shards = Mapping[str, Sequence[LazyTensor]]  # each tensor's parts, in the order of the ranks

_SPLIT_BY_ROWS = re.compile(
    r"(embedding\.word_embeddings|output_layer|.*\.linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj))"
    r"\.(weight|bias)"
)
_SPLIT_BY_COLUMNS = re.compile(r".*\.linear_(proj|fc2)\.weight")
_FIRST_LAYER = re.compile(r"(.*\.linear_fc)1\.(weight|bias)")
_LATENT_DOWN = re.compile(r"(.*\.linear_(q|kv))_down_proj\.weight")
_QKV = (".linear_qkv.weight", ".linear_qkv.bias")


def join_shards(shards: Shards) -> dict[str, LazyTensor]:
    return {name: _join(name, shards) for name in shards}


def _join(name: str, shards: Shards) -> LazyTensor:
    parts = shards[name]
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        shapes = ", ".join(str(list(part.shape)) for part in parts)
        raise CheckpointError(f"the shards of {name} differ in shape: {shapes}")
    if len(parts) == 1 or not shape:
        return parts[0]
    if (first := _FIRST_LAYER.fullmatch(name)) and shape[0] == 2 * _inputs(shards, f"{first[1]}2"):
        return join_gated(parts)
    if down := _LATENT_DOWN.fullmatch(name):
        # Transformer Engine repeats these on every rank, and Megatron's own layers split them.
        rank = _inputs(shards, f"{down[1]}_up_proj")
        is_whole = shape[0] == rank if down[2] == "q" else shape[0] > rank
        return parts[0] if is_whole else concat(parts)
    if _SPLIT_BY_ROWS.fullmatch(name):
        return concat(parts)
    if _SPLIT_BY_COLUMNS.fullmatch(name) and len(shape) == 2:
        return concat(parts, dim=1)
    return parts[0]


def _inputs(shards: Shards, module: str) -> int:
    parts = shards.get(f"{module}.weight")
    return parts[0].shape[-1] if parts and parts[0].shape else 0


def modernize_qkv(
    shards: Shards, version: float, settings: SavedSettings
) -> dict[str, list[LazyTensor]]:
    """A shard's rows were [3, heads, size] in version 0 and [heads, size, 3] in version 1."""
    num_heads = settings.require(int, "num_attention_heads", "n_head")

    def reorder(name: str, shard: LazyTensor, heads: int) -> LazyTensor:
        if not name.endswith(_QKV):
            return shard
        if heads < 1 or not shard.shape or shard.shape[0] % (3 * heads):
            raise CheckpointError(f"{name} does not divide into {num_heads} attention heads")
        rows = torch.arange(shard.shape[0])
        if version < 1:
            return shard.take_rows(rows.view(3, heads, -1).transpose(0, 1).flatten())
        return shard.take_rows(rows.view(heads, -1, 3).transpose(1, 2).flatten())

    return {
        name: [reorder(name, part, num_heads // len(parts)) for part in parts]
        for name, parts in shards.items()
    }
