"""From one state dict for each rank to a `SavedModel`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from megarun.checkpoint.canonical import join_gated
from megarun.checkpoint.megatron.tensors.rank_state import read_rank_state, ungroup_experts
from megarun.checkpoint.megatron.tensors.recurrent_parts import FUSED, join_ranks
from megarun.checkpoint.megatron.tensors.saved_model import (
    EMBEDDING,
    FINAL_NORM,
    FREQUENCIES,
    SavedModel,
)
from megarun.checkpoint.saved_settings import Doubt, SavedSettings
from megarun.checkpoint.storage.files import IncompleteError
from megarun.errors import CheckpointError, summarize
from megarun.tensors import LazyTensor, concat

Shards = Mapping[str, Sequence[LazyTensor]]  # each tensor's parts, in the order of the ranks

_SPLIT_BY_ROWS = re.compile(
    r"(embedding\.word_embeddings|output_layer|.*\.linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj)"
    r"|.*\.mlp\.normalization)"
    r"\.(weight|bias)|.*\.(A_log|dt_bias|mixer\.D|mixer\.norm\.weight|softmax_offset|eh_proj\.weight)"
)
_SPLIT_BY_COLUMNS = re.compile(r".*\.(linear_proj|linear_fc2|out_proj)\.weight")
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
    if FUSED.fullmatch(name):
        return join_ranks(name, shards)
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


_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d{1,9}(?=\.)")
_EXPERT = re.compile(r"(?<=\.mlp\.experts\.)\d{1,9}(?=\.)")


class Rank(NamedTuple):
    tp: int
    pp: int
    ep: int = 0


@dataclass
class _Joined:
    """The model so far, as the stages are walked."""

    settings: SavedSettings
    layout: dict[str, int]
    version: float
    num_layers: int = 0
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    extra_states: dict[str, list[object]] = field(default_factory=lambda: defaultdict(list))


def from_ranks(
    states: Mapping[Rank, Sequence[object]], settings: SavedSettings, version: float = 3.0
) -> SavedModel:
    """Each rank has one state dict for each virtual chunk. `version` is `checkpoint_version`."""
    chunks = {Rank(*rank): [*map(read_rank_state, saved)] for rank, saved in sorted(states.items())}
    tp, pp, ep = (1 + max(indices) for indices in zip(*chunks, strict=True))
    num_chunks = {len(saved) for saved in chunks.values()}
    if len(num_chunks) != 1 or 0 in num_chunks:
        raise CheckpointError("the ranks do not hold the same number of virtual pipeline chunks")
    layout = {"tp": tp, "pp": pp, "vpp": num_chunks.pop(), "ep": ep}
    precore_layers = max(c.precore_layers or "" for saved in chunks.values() for c in saved) or None

    model = _Joined(settings, layout, version if precore_layers else 3.0)
    for chunk in range(layout["vpp"]):
        stages = [{r: c[chunk] for r, c in chunks.items() if r.pp == stage} for stage in range(pp)]
        # MindSpeed's DualPipeV walks its second chunks backwards, to end on the first rank.
        is_backwards = chunk > 0 and any(FINAL_NORM in part.tensors for part in stages[0].values())
        for stage in sorted(range(pp), reverse=is_backwards):
            _add_stage(model, stage, stages[stage])
    ignored = list(dict.fromkeys(model.ignored))
    return SavedModel(model.tensors, ignored, layout, model.extra_states, precore_layers)


def _add_stage(model: _Joined, stage: int, parts: Mapping[Rank, SavedModel]) -> None:
    _check_whole(stage, parts, model.layout)
    first = next(iter(parts.values())).tensors
    local_layers = sorted({int(found[0]) for name in first if (found := _LAYER.search(name))})
    layers = {local: model.num_layers + index for index, local in enumerate(local_layers)}
    model.num_layers += len(layers)

    # Every shard of a tensor, by its place in the tensor-parallel group.
    shards: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
    for rank, part in parts.items():
        experts = _place_experts(model, rank, parts)
        for name, tensor in ungroup_experts(part.tensors, experts.num_held).items():
            index = experts.shard if _EXPERT.search(name) else rank.tp
            shards[_renumber(name, layers, experts.first)].setdefault(index, tensor)
        for name, states in part.extra_states.items():
            model.extra_states[_renumber(name, layers, experts.first)] += states
        model.ignored += part.ignored

    in_order = {name: [found[i] for i in sorted(found)] for name, found in shards.items()}
    if model.version < 2:
        in_order = modernize_qkv(in_order, model.version, model.settings)
    for name, tensor in join_shards(in_order).items():
        if name not in model.tensors:
            model.tensors[name] = tensor
        elif name not in (EMBEDDING, FREQUENCIES):  # multi-token prediction repeats the embedding
            raise CheckpointError(f"{name} is saved by two pipeline stages")


def _check_whole(stage: int, parts: Mapping[Rank, SavedModel], layout: Mapping[str, int]) -> None:
    for axis in ("tp", "ep"):
        present = {getattr(rank, axis) for rank in parts}
        if absent := [index for index in range(layout[axis]) if index not in present]:
            raise IncompleteError(f"pipeline stage {stage} lacks {axis} rank {summarize(absent)}")
    names = {name: None for part in parts.values() for name in part.tensors}
    for rank, part in parts.items():
        if absent_names := [name for name in names if name not in part.tensors]:
            where = ", ".join(f"{axis} {index}" for axis, index in rank._asdict().items())
            raise CheckpointError(
                f"the ranks hold different tensors; missing at {where}: {summarize(absent_names)}"
            )


class _ExpertPlace(NamedTuple):
    first: int  # the global number of the rank's first expert
    num_held: int
    shard: int  # which part of each of them it holds


def _place_experts(model: _Joined, rank: Rank, parts: Mapping[Rank, SavedModel]) -> _ExpertPlace:
    tensors, (tp, ep) = parts[rank].tensors, (model.layout["tp"], model.layout["ep"])
    router = next((t for name, t in tensors.items() if name.endswith(".router.weight")), None)
    numbers = {found[0] for name in tensors if (found := _EXPERT.search(name))}
    if not router or not router.shape:
        return _ExpertPlace(rank.ep * len(numbers), len(numbers) or 1, rank.tp)

    num_experts = router.shape[0]
    is_extended = model.settings.get(bool, "moe_tp_extend_ep")  # MindSpeed's whole experts
    if numbers:
        is_extended = tp > 1 and len(numbers) * ep * tp == num_experts
    elif (
        is_extended is None
        and tp > 1
        and ep > 1
        and model.settings.source_of("num_layers") != "args"
    ):
        choices = [
            "--set moe_tp_extend_ep=true  if MindSpeed trained with that flag",
            "--set moe_tp_extend_ep=false  if not",
        ]
        problem = "The files do not show whether each rank holds whole experts or parts of them"
        model.settings.doubts.append(Doubt("moe_tp_extend_ep", problem, choices))
    if is_extended:
        count = num_experts // (ep * tp)
        return _ExpertPlace((rank.ep * tp + rank.tp) * count, count, 0)

    present = [other.tp for other in parts if other.ep == rank.ep]
    size = model.settings.get(int, "expert_tensor_parallel_size") or len(present)
    if len({index % size for index in present}) != size:
        raise IncompleteError(
            f"the experts of ep rank {rank.ep} are in {size} shards (expert_tensor_parallel_size), "
            f"but only tp rank {summarize(present)} saved any"
        )
    model.layout["etp"] = size
    return _ExpertPlace(rank.ep * (num_experts // ep), num_experts // ep, rank.tp % size)


def _renumber(name: str, layers: Mapping[int, int], first_expert: int) -> str:
    name = _LAYER.sub(lambda local: str(layers.get(int(local[0]), "?")), name)
    return _EXPERT.sub(lambda local: str(first_expert + int(local[0])), name)
