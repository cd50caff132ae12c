"""From Megatron-LM's `mp_rank_*` folders, with a state dict for each rank, to a `SavedModel`."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from megarun.checkpoint.megatron.names import FUSED, join_ranks
from megarun.checkpoint.megatron.saved_model import (
    EMBEDDING,
    EXTRA_STATE,
    FINAL_NORM,
    FREQUENCIES,
    SavedModel,
    is_training_only,
    join_glu_halves,
    to_core_name,
    unwrapped,
)
from megarun.checkpoint.saved_settings import Doubt, SavedSettings
from megarun.checkpoint.storage.files import Blob, Folder, IncompleteError
from megarun.checkpoint.storage.pickles import read_torch_save
from megarun.checkpoint.storage.tensor_files import Stored
from megarun.checkpoint.types import join_gated
from megarun.errors import CheckpointError, summarize
from megarun.tensors import LazyTensor, concat

_MAX_DEPTH = 6
_EXTRA_STATE = re.compile(rf"(.*){re.escape(EXTRA_STATE)}")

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

RANK_FOLDER = re.compile(r"mp_rank_\d{2,4}(_\d{3,4}){0,2}")
_FILES = ("model_optim_rng.pt", "model_rng.pt", "model.pt")
_SIZES = ("tensor", "pipeline", "expert")

# Each rank's file, by the numbers in its folder's name.
RankFiles = Mapping[tuple[int, ...], dict[str, Any]]


def model_chunks(file: Mapping[str, Any]) -> list[object]:
    """`model`, or under a virtual pipeline `model0`, `model1` and so on."""
    if "model" in file:
        return [file["model"]]
    names = itertools.takewhile(file.__contains__, map("model{}".format, itertools.count()))
    return [file[name] for name in names]


def read_rank_state(state: object) -> SavedModel:
    if not isinstance(state, Mapping):
        raise CheckpointError("a rank's model is not a dictionary of tensors")
    tensors: dict[str, LazyTensor] = {}
    ignored, extra_states = [], {}
    saved = {unwrapped(name): value for name, value in _flatten(state) if value is not None}
    for saved_name, value in saved.items():
        name = to_core_name(saved_name)
        if is_training_only(name) or (isinstance(value, LazyTensor) and not value.numel):
            ignored.append(saved_name)
            if extra := _EXTRA_STATE.fullmatch(name):
                extra_states[extra[1]] = [value]
        elif not isinstance(value, LazyTensor):
            raise CheckpointError(
                f"{saved_name} is not a plain tensor, but {value!r:.100}: "
                "quantised parameters, as from fp8_param_gather, are not supported"
            )
        elif tensors.setdefault(name, value) is not value:
            raise CheckpointError(f"{saved_name} is saved under two names")

    precore_layers = None
    if any(name.startswith("language_model.") for name in saved):
        has_te_names = any(".layernorm_mlp." in name for name in saved)
        precore_layers = "transformer_engine" if has_te_names else "megatron"
    return SavedModel(join_glu_halves(tensors), ignored, {}, extra_states, precore_layers)


def ungroup_experts(tensors: Mapping[str, LazyTensor], count: int) -> dict[str, LazyTensor]:
    """Old grouped experts are [count, inputs, outputs] in memory, whatever shape was saved."""
    result = {}
    for name, tensor in tensors.items():
        grouped = re.fullmatch(r"(.*\.mlp\.experts\.)weight([12])", name)
        if not grouped:
            result[name] = tensor
            continue
        is_first = grouped[2] == "1"
        if not isinstance(tensor, Stored) or len(tensor.shape) != 2:
            raise CheckpointError(f"{name} is not a matrix")
        hidden, total = tensor.shape if is_first else tensor.shape[::-1]
        if count < 1 or total % count:
            raise CheckpointError(f"{name} of shape {list(tensor.shape)} is not {count} experts")
        shape = (hidden, total // count) if is_first else (total // count, hidden)
        for index, expert in enumerate(tensor.view(count, *shape).unbind()):
            result[f"{grouped[1]}{index}.linear_fc{grouped[2]}.weight"] = expert.transposed()
    return result


def _flatten(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and prefix.count(".") < _MAX_DEPTH:
            if not is_training_only(name):
                yield from _flatten(value, f"{name}.")
        else:
            yield name, value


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


def read_rank_files(folder: Folder) -> RankFiles:
    files = {}
    for name in filter(RANK_FOLDER.fullmatch, folder.names()):
        file = next((file for file in _FILES if file in folder / name), _FILES[0])
        files[tuple(map(int, name.split("_")[2:]))] = read_rank_file((folder / name).blob(file))
    if len({len(numbers) for numbers in files}) > 1:
        raise CheckpointError(f"{folder} mixes the mp_rank folders of different layouts")
    if len({repr(file.get("iteration")) for file in files.values()}) > 1:
        raise CheckpointError(f"the mp_rank folders of {folder} come from different iterations")
    return files


def read_rank_file(blob: Blob) -> dict[str, Any]:
    saved = read_torch_save(blob)
    if isinstance(saved, list):  # verl's, of a state for each virtual chunk
        saved = {f"model{index}": state for index, state in enumerate(saved)}
    if not isinstance(saved, dict) or not model_chunks(saved):
        raise CheckpointError(f"{blob.name} is not a Megatron checkpoint: it holds no 'model'")
    return saved


def from_rank_files(where: object, files: RankFiles, settings: SavedSettings) -> SavedModel:
    first = next(iter(files.values()))
    sizes = Rank(*(settings.get(int, f"{kind}_model_parallel_size") or 1 for kind in _SIZES))
    axes = _name_axes(len(next(iter(files))), sizes, first)
    states = {
        Rank(0, 0)._replace(**dict(zip(axes, numbers, strict=True))): model_chunks(file)
        for numbers, file in files.items()
    }
    if absent := _find_absent(states.keys(), sizes, settings):
        raise IncompleteError(f"{where} lacks {_folder_name(absent, sizes)}")
    version = first.get("checkpoint_version") or 0
    if not isinstance(version, int | float):
        raise CheckpointError(f"checkpoint_version in {where} is not a number")
    return from_ranks(states, settings, version)


def _find_absent(ranks: Collection[Rank], sizes: Rank, settings: SavedSettings) -> Rank | None:
    wanted = itertools.product(*(range(min(size, len(ranks) + 1)) for size in sizes))
    absent = (rank for rank in itertools.starmap(Rank, wanted) if rank not in ranks)
    if settings.peek("expert_tensor_parallel_size") not in (None, sizes.tp):
        # Only some pairs of tp and ep exist. Each of the two must be in one of them.
        tps, eps = {(r.pp, r.tp) for r in ranks}, {(r.pp, r.ep) for r in ranks}
        absent = (r for r in absent if (r.pp, r.tp) not in tps or (r.pp, r.ep) not in eps)
    return next(absent, None)


def _name_axes(num_numbers: int, sizes: Rank, first: dict[str, Any]) -> tuple[str, ...]:
    if num_numbers != 2:
        return Rank._fields[:num_numbers]
    if (sizes.pp > 1) != (sizes.ep > 1):
        return ("tp", "pp" if sizes.pp > 1 else "ep")
    # No argument says which, but only a rank outside a pipeline holds the model from end to end.
    names = read_rank_state(model_chunks(first)[0]).tensors
    return ("tp", "ep" if EMBEDDING in names and FINAL_NORM in names else "pp")


def _folder_name(rank: Rank, sizes: Rank) -> str:
    suffixes = [f"_{index:03d}" for index, size in zip(rank, sizes, strict=True) if size > 1]
    return f"mp_rank_{rank.tp:02d}" + "".join(suffixes[sizes.tp > 1 :])
