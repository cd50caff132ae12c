"""From canonical weights to the keys and tensors of Megatron's distributed checkpoints.

Names come from the reader's table, and so does the place of each row: the reader is given a tensor
that holds its own row numbers, and whatever it does to that is undone.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from torch import Tensor

from megarun.checkpoint.megatron.names import FUSED, MODULES, PARTS, WHOLE_NAMES, canonical_names
from megarun.checkpoint.megatron.save import MTP_MODULES, canonical_reader
from megarun.checkpoint.megatron.saved_model import EXTRA_STATE
from megarun.checkpoint.probes import filled, numbered
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.model.config import ModelConfig
from megarun.model.layers.base import SublayerConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.mlp import MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.recurrent import DeltaNetConfig, MambaConfig
from megarun.tensors import LazyTensor, Mosaic, Shape, common_dtype, concat

Tensors = Mapping[str, LazyTensor]
Reader = Callable[[str, LazyTensor], dict[str, LazyTensor]]

_CANONICAL = re.compile(r"(?:mtp_layers\.(\d+)\.)?(?:layers\.(\d+)\.)?(([a-z]+).*)")
_EXPERT = re.compile(r"(?<=mlp\.experts\.)\d+")
_LAYER = re.compile(r"(?<=^decoder\.layers\.)(\d+)\.")
_HAS_NO_EXTRA_STATE = re.compile(r"embedding\..*|.*\.(router|mixer\.norm|conv1d)")


def from_canonical(
    weights: Tensors, config: ModelConfig, settings: SavedSettings
) -> dict[str, LazyTensor]:
    """As one process of the Megatron model that `settings` describe would hold them."""
    is_hybrid = bool(settings.peek("hybrid_layer_pattern"))
    groups: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for weight in config.all_weights():
        groups[_saved_name(weight.name, config, is_hybrid)][weight.name] = weights[weight.name]
    read, tensors = canonical_reader(config, settings), {}
    for name, parts in groups.items():
        if fused := FUSED.fullmatch(name):  # which has a key for each part
            keys = zip(PARTS[fused[2], fused[3]], _in_saved_order(name, parts, read), strict=True)
            for key, part in keys:
                is_kernel = name.endswith("conv1d.weight")
                tensors[f"{name}.{key}"] = part.unsqueeze(1) if is_kernel else part
        else:
            tensors[name] = concat(_in_saved_order(name, parts, read))
    if is_hybrid:
        return {
            n.replace("decoder.final_layernorm", "decoder.final_norm"): t
            for n, t in tensors.items()
        }
    return {n.replace(".mtp_model_layer.", ".transformer_layer."): t for n, t in tensors.items()}


def has_numbered_layers(settings: SavedSettings) -> bool:
    """Else Megatron expects each key to hold every layer's tensor."""
    names = ("hybrid_layer_pattern", "moe_layer_freq", "linear_attention_freq")
    return any(map(settings.peek, names))


def stack(tensors: Tensors, stacks_layers: bool) -> dict[str, Mosaic]:
    """Experts, and perhaps layers, become the leading dims of one tensor."""
    pieces: dict[str, list[tuple[Shape, LazyTensor]]] = defaultdict(list)
    for name, tensor in tensors.items():
        key, place = _stacked_key(name, stacks_layers)
        origin = place + (0,) * len(tensor.shape)
        for _ in place:
            tensor = tensor.unsqueeze(0)
        pieces[key].append((origin, tensor))
    stacks = {}
    for key, own in pieces.items():
        origin, last = max(own, key=lambda piece: piece[0])
        shape = tuple(start + size for start, size in zip(origin, last.shape, strict=True))
        stacks[key] = Mosaic(shape, common_dtype([piece for _, piece in own]), own)
    return stacks


def extra_state_keys(tensors: Tensors, stacks_layers: bool) -> Iterator[str]:
    """Megatron fails to load a save that lacks one, though without FP8 they hold nothing."""
    modules = {name.partition(".weight")[0] for name in tensors if ".weight" in name}
    modules |= {
        name.replace("linear_proj", "core_attention") for name in modules if "linear_proj" in name
    }
    places = defaultdict(list)
    for module in sorted(modules | {"output_layer"}):
        if not _HAS_NO_EXTRA_STATE.fullmatch(module):
            key, place = _stacked_key(module, stacks_layers)
            places[key].append(place or (0,))
    for key, own in places.items():
        shape = ".".join(str(last + 1) for last in max(own))
        yield from (f"{key}{EXTRA_STATE}/shard_{'.'.join(map(str, at))}_{shape}" for at in own)


def _stacked_key(name: str, stacks_layers: bool) -> tuple[str, Shape]:
    place = []
    if stacks_layers and (layer := _LAYER.search(name)):
        name = _LAYER.sub("", name)
        place.append(int(layer[1]))
    if expert := _EXPERT.search(name):
        name = _EXPERT.sub("experts", name)
        place.append(int(expert[0]))
    return name, tuple(place)


def _saved_name(canonical: str, config: ModelConfig, is_hybrid: bool) -> str:
    match = _CANONICAL.fullmatch(canonical)
    assert match
    depth, index, rest, slot = match.groups()
    if index is None and depth is None:
        return _names_by_canonical("")[rest][0]
    if index is None:
        module, kind = rest.split(".")
        saved = next(saved for saved, own in MTP_MODULES.items() if own == module)
        return f"mtp.layers.{depth}.{saved}.{kind}"

    layers = config.layers if depth is None else config.mtp_layers[int(depth)]
    place, sublayer = next(it for it in enumerate(layers[int(index)]) if it[1].slot == slot)
    number = sum(map(len, layers[: int(index)])) + place if is_hybrid else int(index)
    prefix = f"decoder.layers.{number}."
    if depth is not None:
        prefix = f"mtp.layers.{depth}.mtp_model_layer." + (f"layers.{number}." if is_hybrid else "")
    expert = _EXPERT.search(rest)
    spellings = _names_by_canonical("decoder.layers.0.")[f"layers.0.{_EXPERT.sub('0', rest)}"]
    name = next(name for name in spellings if re.match(_modules_of(sublayer), name))
    return prefix + (_EXPERT.sub(expert[0], name) if expert else name)


@cache
def _names_by_canonical(prefix: str) -> dict[str, list[str]]:
    """The reader's table, turned around."""
    modules = [
        module.replace("mlp.", within)
        for module in MODULES
        for within in ("mlp.", "mlp.experts.0.", "mlp.shared_experts.")
    ]
    names = [
        f"{module}{'_' if module.endswith('layer_norm') else '.'}{kind}"
        for module in dict.fromkeys(modules)
        for kind in ("weight", "bias")
    ]
    table = defaultdict(list)
    for name in (*WHOLE_NAMES, *names):
        for canonical in canonical_names(prefix + name):
            table[canonical].append(name)
    return dict(table)


def _modules_of(sublayer: SublayerConfig) -> str:
    """Of a weight's several spellings, these match the one in Transformer Engine's layer specs."""
    match sublayer:
        case MlaConfig() if sublayer.indexer:  # which reads the norms' outputs, so none is fused
            return r"input_layernorm|self_attention\.(?!linear_(qkv|q_proj)|.*layer_norm_)"
        case MlaConfig():
            query = "q_down|q_up" if sublayer.q_lora_rank else "q"
            return rf"input_layernorm|self_attention\.linear_(({query}|kv_down|kv_up)_)?proj"
        case MambaConfig():
            return r"mixer\."
        case DeltaNetConfig():
            return r"self_attention\."
        case MlpConfig():
            return r"mlp\."
        case MoeConfig():
            return r"pre_mlp_layernorm|mlp\.(?!linear_fc1)"
    return r"self_attention\.(linear_qkv|[qk]_layernorm|core_attention|linear_proj)"


def _in_saved_order(name: str, parts: Tensors, read: Reader) -> list[LazyTensor]:
    """The runs of the parts' rows that make one saved tensor."""
    first = next(iter(parts.values()))
    shape = (sum(part.shape[0] for part in parts.values()), *first.shape[1:])
    offsets, rows = read(name, filled(shape, 0)), read(name, numbered(shape, 0))
    runs: list[tuple[int, LazyTensor]] = []
    for canonical, part in parts.items():
        offset = float(_first_values(offsets[canonical].narrow(0, 0, 1)))
        if offset:  # a zero-centred norm
            part = part.in_float32(lambda scale: scale - 1)
        places, order = (_first_values(rows[canonical]) - offset).long().sort()
        if (order.diff() != 1).any():
            part = part.take_rows(order)
        runs += [(int(places[at]), part.narrow(0, at, size)) for at, size in _runs(places)]
    return [run for _, run in sorted(runs, key=lambda run: run[0])]


def _first_values(tensor: LazyTensor) -> Tensor:
    """One of each row."""
    box = (range(tensor.shape[0]), *(range(1) for _ in tensor.shape[1:]))
    return tensor.read_box(box).flatten()


def _runs(numbers: Tensor) -> Sequence[tuple[int, int]]:
    """The start and length of each stretch that counts up by one."""
    starts = ((numbers.diff() != 1).nonzero().flatten() + 1).tolist()
    return [(at, end - at) for at, end in itertools.pairwise([0, *starts, len(numbers)])]
