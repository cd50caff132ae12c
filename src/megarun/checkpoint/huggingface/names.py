"""Between transformers' tensors and canonical ones, in both directions."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count, takewhile

import torch
from torch import Tensor

from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.types import add_one, check_shape, has_token_rows, unit_rows, unpaired_rows
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig, HeadsConfig
from megarun.model.layers.base import SublayerConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.recurrent import MambaConfig, RecurrentConfig
from megarun.tensors import LazyTensor, Shape, concat, in_memory, interleave

_STACK = re.compile(r"(.*\.(?:experts|moe))\.(gate_up|gate|up|down)_proj(?:(_bias)|\.weight)?")
_SINGLE = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.(weight|bias)")

_Tensors = Mapping[str, LazyTensor]
_Parts = Mapping[str, Shape]  # the canonical weights in one saved tensor

_BUFFERS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
_OTHER_TOWERS = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|mm_projector"
    r"|vit_large_projector|audio_tower|embed_vision|embed_audio|(vision|audio)_(adapter|projection)|audio_model)\."
)
_LANGUAGE_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.)?")
_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_(\d+)\.weight")
_MTP = re.compile(r"(model\.)?mtp[._]")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SUBLAYER = re.compile(r"(?:mtp_layers\.(\d+)\.)?layers\.(\d+)\.(\w+)\.(?:conv_)?(\w+)")
_SCALARS = (".xielu_beta", ".xielu_eps")  # saved with no dims
_NUMBERED = {"gate": "w1", "down": "w2", "up": "w3"}
_INDEX_HEADS = ("index_query", "index_key", "index_key_norm")
# Of the parts of a fused tensor.
_ORDER = (
    *("query", "key", "value", "gate", "up", "beta", "dt"),
    *("index_query", "index_key", "read_scale", "write_scale", "carry_scale"),
)
_MAMBA_ORDER = ("gate", "value", "key", "query", "dt")


def language_name(name: str) -> str | None:
    """The name that a multimodal release's tensor has in a text model; None if it is not of one."""
    if _OTHER_TOWERS.match(name):
        return None
    return _LANGUAGE_PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")


def unstack_experts(
    name: str, tensor: LazyTensor, config: ModelConfig, settings: FamilySettings
) -> Iterator[tuple[str, LazyTensor]]:
    """Any other tensor passes as it is."""
    stack = _STACK.fullmatch(name)
    if not stack or not (experts := config.first(MoeConfig)):
        yield name, tensor
        return
    prefix, parts, is_bias = stack[1], stack[2].split("_"), bool(stack[3])
    sides = [len(parts) * experts.size, experts.latent_size or config.hidden_size]
    shape = (experts.num_experts, *(sides[::-1] if parts == ["down"] else sides))
    shape = shape[:2] if is_bias else shape
    flipped = (shape[0], *shape[:0:-1])
    # Qwen3-VL's releases have [inputs, outputs] too, unlike later saves of the same models.
    is_flipped = stacks_transposed(settings) or (
        settings.is_multimodal and tensor.shape == flipped != shape
    )
    check_shape(name, tensor, *(flipped if is_flipped else shape))
    for index, one in enumerate(tensor.unbind()):
        one = one.transposed() if is_flipped and not is_bias else one
        pieces = one.chunks(len(parts))
        if len(parts) == 2 and settings.is_on("alternating_gate_up"):
            pieces = [one.take_rows(torch.arange(first, one.shape[0], 2)) for first in (0, 1)]
        for part, piece in zip(parts, pieces, strict=True):
            yield f"{prefix}.{index}.{part}_proj.{'bias' if is_bias else 'weight'}", piece


def stack_experts(
    tensors: Mapping[str, LazyTensor], settings: FamilySettings
) -> dict[str, LazyTensor]:
    """For families that have no other form."""
    result: dict[str, list[LazyTensor]] = defaultdict(list)
    for name, tensor in tensors.items():
        if not (single := _SINGLE.fullmatch(name)):
            result[name] = [tensor]
            continue
        prefix, part, kind = single.groups()
        if part == "gate":
            continue
        if part == "up":
            part, gate = "gate_up", tensors[name.replace(".up_proj.", ".gate_proj.")]
            alternates = settings.is_on("alternating_gate_up")
            tensor = interleave(gate, tensor) if alternates else concat([gate, tensor])
        suffix = "_bias" if kind == "bias" else ""
        if not suffix and stacks_transposed(settings):
            tensor = tensor.transposed()
        result[f"{prefix}.{part}_proj{suffix}"].append(tensor.unsqueeze(0))
    return {name: concat(pieces) for name, pieces in result.items()}


def stacks_transposed(settings: FamilySettings) -> bool:
    """As [inputs, outputs]."""
    return settings.is_on("stacked_experts") and not settings.is_on("stacked_as_linears")


def _is_unshared_key(name: str, config: ModelConfig) -> bool:
    """Releases keep the keys and values of the layers that read another's cache."""
    found = re.fullmatch(r"model\.layers\.(\d{1,9})\.self_attn\.([kv]_proj|k_norm)\.weight", name)
    layers = config.layers[int(found[1]) :][:1] if found else ()
    return any(
        isinstance(it[0], AttentionConfig) and it[0].continues_earlier_layer for it in layers
    )


def is_irrelevant(name: str, tensor: LazyTensor) -> bool:
    """Masks and frequencies, and absent shared experts."""
    return bool(_BUFFERS.fullmatch(name)) or (".shared_" in name and not tensor.numel)


def predicts_ahead(name: str, settings: FamilySettings) -> bool:
    first = settings.require(int, "num_hidden_layers")
    num_extra = settings.get(int, "num_nextn_predict_layers") or 0
    layer = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return bool(_MTP.match(name) or (layer and first <= int(layer[1]) < first + num_extra))


def count_mtp_layers(tensors: _Tensors, settings: FamilySettings) -> int:
    """By the tensors, since fine-tuning often drops them and leaves the setting."""
    template = settings.family.modules.get("mtp_layers.#.join")
    joins = re.compile(re.escape(f"{template}.weight").replace(r"\#", r"\d+"))
    return sum(bool(joins.fullmatch(name)) for name in tensors)


def to_canonical(
    tensors: _Tensors, config: ModelConfig, settings: FamilySettings, has_prefix: bool = False
) -> dict[str, LazyTensor]:
    """A tensor that is not recognised keeps its name, in quotes."""
    body = settings.family.modules["embedding"].partition(".")[0] + "."
    if not (has_prefix or any(_renamed(name, settings).startswith(body) for name in tensors)):
        tensors = {n if n.startswith("lm_head.") else body + n: t for n, t in tensors.items()}
    whole = _join_shards(tensors).items()
    left = dict(chain(*(_in_usual_form(*each, config, settings) for each in whole)))
    if (experts := config.first(MoeConfig)) and experts.num_experts > len(left):
        raise CheckpointError(f"{experts.num_experts} experts cannot be in {len(left)} tensors")
    weights: dict[str, LazyTensor] = {}
    for saved_name, parts in _group_by_saved_name(config, settings).items():
        if (tensor := left.pop(saved_name, None)) is not None:
            num_rows = settings.require(int, "vocab_size")
            weights |= _split(saved_name, tensor, parts, config, settings, num_rows)
    # A leftover must not pass for the canonical tensor of the same name.
    return weights | {
        f"'{name}'": tensor for name, tensor in left.items() if not _is_unshared_key(name, config)
    }


def _join_shards(tensors: _Tensors) -> _Tensors:
    """A table of n-grams is saved in numbered runs of rows."""
    joined = dict(tensors)
    for table in [it[1] for it in map(_SHARD.fullmatch, tensors) if it and it[2] == "0"]:
        names = takewhile(tensors.__contains__, (f"{table}.shard_{n}.weight" for n in count()))
        shards = [joined.pop(name) for name in names]
        if any(len(it.shape) != 2 or it.shape[1] != shards[0].shape[1] for it in shards):
            raise CheckpointError(f"the shards of {table} are not rows of one table")
        joined[f"{table}.weight"] = concat(shards)
    return joined


def canonical_reader(
    config: ModelConfig, settings: FamilySettings
) -> Callable[[str, LazyTensor], dict[str, LazyTensor]]:
    """For one saved tensor at a time. The vocabulary's tables may have any number of rows."""
    groups = _group_by_saved_name(config, settings)
    held: dict[str, dict[str, LazyTensor]] = defaultdict(dict)

    def whole_tensors(name: str, tensor: LazyTensor) -> _Tensors:
        """A table's shards are held back until the last has come."""
        shard = _SHARD.fullmatch(name)
        if not shard or not (parts := groups.get(f"{shard[1]}.weight")):
            return {name: tensor}
        if not tensor.numel:
            return {}
        (shape,), shards = parts.values(), held[shard[1]]
        shards[name] = tensor
        is_whole = sum(each.numel for each in shards.values()) >= math.prod(shape)
        return _join_shards(shards) if is_whole else {}

    def read(given_name: str, given: LazyTensor) -> dict[str, LazyTensor]:
        weights: dict[str, LazyTensor] = {}
        if (name := language_name(given_name)) is None:
            return weights
        ready = whole_tensors(name, given).items()
        for saved_name, tensor in chain(*(_in_usual_form(*it, config, settings) for it in ready)):
            if parts := groups.get(saved_name):
                num_rows = tensor.shape[0] if tensor.shape else 0
                weights |= _split(saved_name, tensor, parts, config, settings, num_rows)
            elif _is_unshared_key(name, config):
                continue
            elif not (is_irrelevant(name, tensor) or predicts_ahead(name, settings)):
                raise CheckpointError(f"the model has no tensor named {given_name}")
        return weights

    return read


def from_canonical(
    weights: _Tensors, config: ModelConfig, settings: FamilySettings
) -> dict[str, LazyTensor]:
    tensors = {}
    for saved_name, parts in _group_by_saved_name(config, settings).items():
        first = next(iter(parts))
        tensor = concat([weights[name] for name in parts])
        if rows := _saved_rows(parts, config, settings):
            order = torch.cat([rows[name] for name in parts]).argsort()
            tensor = tensor.take_rows(order)
        if _is_zero_centered(first, settings):
            tensor = tensor.in_float32(lambda scale: scale - 1)
        for dim in _spare_dims(first, settings):
            tensor = tensor.unsqueeze(dim)
        if first.endswith(_SCALARS):
            tensor = in_memory(tensor.read()[0])
        if settings.is_on("saved_without_prefix"):
            saved_name = saved_name.removeprefix("model.").removeprefix("lm_")
        tensors[saved_name] = tensor.transposed() if _is_transposed(first, settings) else tensor
    return stack_experts(tensors, settings) if settings.is_on("stacked_experts") else tensors


def _saved_name_of(name: str, config: ModelConfig, settings: FamilySettings) -> str:
    if name.startswith("mtp_layers."):
        return _mtp_name(name, config, settings)
    modules, pattern = settings.family.modules, _NUMBER.sub("#", name)
    module, _, kind = pattern.rpartition(".")
    if module.endswith(".attention.query") and settings.get(int, "q_lora_rank") is not None:
        module += "_up"
    template = modules.get(pattern) or f"{modules[module]}.{kind}"
    return template.replace("#", "{}").format(*_NUMBER.findall(name))


def _mtp_name(name: str, config: ModelConfig, settings: FamilySettings) -> str:
    """The layers of all depths are numbered in one run, which may go on from the model's own."""
    _, depth, rest = name.split(".", 2)
    modules, length = settings.family.modules, len(config.mtp_layers[0])
    prefix = modules["mtp_layers.#.layers"]
    first = int(depth) * length + (config.num_layers if prefix == "model.layers.#" else 0)
    if rest.startswith("layers."):
        *_, index, inner = _saved_name_of(rest, config, settings).split(".", 3)
        return f"{prefix.replace('#', str(first + int(index)))}.{inner}"
    module, kind = rest.split(".")
    number = first + length - 1 if module == "final_norm" else first
    return f"{modules[f'mtp_layers.#.{module}'].replace('#', str(number))}.{kind}"


def _group_by_saved_name(config: ModelConfig, settings: FamilySettings) -> dict[str, _Parts]:
    groups: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape, *_ in config.all_weights():
        groups[_saved_name_of(name, config, settings)][name] = shape
    return dict(groups)


def _renamed(name: str, settings: FamilySettings) -> str:
    if settings.is_on("saved_without_prefix") and not name.startswith(("model.", "lm_head.")):
        name = f"model.{name}"
    for other, usual in settings.family.other_names.items():
        name = name.replace(other, usual)
    return name


def _in_usual_form(
    name: str, tensor: LazyTensor, config: ModelConfig, settings: FamilySettings
) -> Iterator[tuple[str, LazyTensor]]:
    """As the family's releases have it, but with each expert by itself."""
    is_kimis = settings.is_on("decays_by_key")
    if is_kimis and name.endswith(".conv1d.weight") and tensor.shape and tensor.shape[0] % 3 == 0:
        for letter, part in zip("qkv", tensor.chunks(3), strict=True):
            yield name.replace(".conv1d.", f".{letter}_conv1d."), part
        return
    for own, part in unstack_experts(name, tensor, config, settings):
        if is_kimis and (expert := _SINGLE.fullmatch(own)):
            own = own.replace(f".{expert[2]}_proj.", f".{_NUMBERED[expert[2]]}.")
        yield _renamed(own, settings), part


def _split(
    saved_name: str,
    tensor: LazyTensor,
    parts: _Parts,
    config: ModelConfig,
    settings: FamilySettings,
    vocab_rows: int,
) -> dict[str, LazyTensor]:
    first, (_, *columns) = next(iter(parts.items()))
    shape = [vocab_rows if has_token_rows(first) else sum(it[0] for it in parts.values()), *columns]
    for dim in (spare_dims := _spare_dims(first, settings)):
        shape.insert(dim, 1)
    if first.endswith(_SCALARS) and not tensor.shape:
        tensor = in_memory(tensor.read()[None])
    is_transposed = _is_transposed(first, settings)
    check_shape(saved_name, tensor, *(shape[::-1] if is_transposed else shape))
    if is_transposed:
        tensor = tensor.transposed()
    for dim in reversed(spare_dims):
        tensor = tensor.squeeze(dim)
    if _is_zero_centered(first, settings):
        tensor = add_one(tensor)
    if first == "output.weight" and settings.is_on("norm_head"):
        tensor = unit_rows(tensor)
    if first.endswith(".join.weight") and settings.is_on("joins_hidden_first"):
        tensor = concat(tensor.chunks(2, dim=1)[::-1], dim=1)
    rows = _saved_rows(parts, config, settings)
    return {name: tensor.take_rows(rows[name]) if rows else tensor for name in parts}


def _saved_rows(parts: _Parts, config: ModelConfig, settings: FamilySettings) -> dict[str, Tensor]:
    """Which rows of one saved tensor make each of its canonical `parts`; empty if it is as is."""
    first = next(iter(parts))
    sublayer, role = _locate(first, config)
    if role in _INDEX_HEADS and isinstance(sublayer, MlaConfig) and sublayer.indexer:
        if not settings.is_on("indexer_rope_interleave"):
            return {}
        return {
            first: unpaired_rows(parts[first][0], sublayer.indexer.head_size, sublayer.rotary_size)
        }
    if len(parts) == 1:
        rows = torch.arange(parts[first][0]) if role in ("query", "key", "latent_down") else None
        if rows is None or not isinstance(sublayer, HeadsConfig):
            return {}
        rotated = _rotating_first(rows, sublayer, role, settings)
        return {} if rotated is rows else {first: rotated}

    order = _MAMBA_ORDER if isinstance(sublayer, MambaConfig) else _ORDER
    names = sorted(parts, key=lambda name: order.index(_locate(name, config)[1]))
    num_runs = 1  # in each of which every part has its share of the rows
    if isinstance(sublayer, HeadsConfig) and len(parts) == 2 and role not in _INDEX_HEADS:
        num_runs = sublayer.num_heads
    elif settings.is_on("fused_by_group") and ".conv_" not in first:
        if isinstance(sublayer, AttentionConfig):
            num_runs = sublayer.num_kv_heads
        elif isinstance(sublayer, RecurrentConfig):
            num_runs = sublayer.num_groups
    sizes = [parts[name][0] // num_runs for name in names]
    runs = torch.arange(sum(sizes) * num_runs).view(num_runs, -1).split_with_sizes(sizes, dim=1)
    return {name: rows.flatten() for name, rows in zip(names, runs, strict=True)}


def _rotating_first(
    rows: Tensor, heads: HeadsConfig, role: str, settings: FamilySettings
) -> Tensor:
    """Each head's rotating dims come first, with a pair's two half of them apart."""
    is_interleaved = settings.is_on("rope_interleave")
    by_head = rows.view(-1, len(rows) if role == "latent_down" else heads.head_size)
    if isinstance(heads, MlaConfig):
        plain, rotating = by_head.tensor_split([-heads.rotary_size], dim=1)
    elif is_interleaved and heads.rotary:
        rotating, plain = by_head.tensor_split([heads.rotary.num_dims], dim=1)
    else:
        return rows
    halves = [rotating[:, 0::2], rotating[:, 1::2]] if is_interleaved else [rotating]
    return torch.cat([*halves, plain], dim=1).flatten()


def _locate(name: str, config: ModelConfig) -> tuple[SublayerConfig | None, str]:
    """The sublayer that has a canonical weight, and the weight's role in it."""
    if not (found := _SUBLAYER.match(name)):
        return None, ""
    depth, index, slot, role = found.groups()
    layer = (config.mtp_layers[int(depth)] if depth else config.layers)[int(index)]
    return next((sublayer for sublayer in layer if sublayer.slot == slot), None), role


def _spare_dims(name: str, settings: FamilySettings) -> list[int]:
    """Where the saved tensor has more dims, of size 1."""
    if name.endswith(".a_log") and settings.is_on("decays_by_key"):
        return [0, 1, 3]
    if ".conv_" in name and name.endswith(".weight"):
        return [1]
    return [0] if name.endswith(".choice_bias") and settings.is_on("choice_bias_as_row") else []


def _is_transposed(name: str, settings: FamilySettings) -> bool:
    is_matrix = name.startswith("layers.") and name.endswith(".weight") and "_norm." not in name
    return is_matrix and settings.is_on("transposed_matrices")


def _is_zero_centered(name: str, settings: FamilySettings) -> bool:
    is_norm = name.endswith("_norm.weight") and ".recurrent." not in name
    if name == "final_norm.weight" and settings.is_on("plain_final_norm"):
        return False
    return is_norm and settings.is_on("zero_centered_norms")
