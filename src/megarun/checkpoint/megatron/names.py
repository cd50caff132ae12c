"""From Megatron Core's tensor names to canonical ones."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from megarun.checkpoint.types import check_shape
from megarun.errors import CheckpointError
from megarun.model.config import Kind, Layer, ModelConfig
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.mlp import FeedForwardConfig, MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.recurrent import DeltaNetConfig, MambaConfig
from megarun.tensors import Derived, LazyTensor, Mosaic, concat

# A layer, an expert or the shared one, a module, and what of it.
_NAME = re.compile(
    r"(?:decoder\.(layers\.\d+\.))?(?:mlp\.(experts\.\d+|shared)(?:_experts)?\.)?"
    r"(.*?)[._](weight|bias)"
)
MODULES = {
    "embedding.word_embeddings": "embedding",
    "embedding.position_embeddings": "positions",
    "embedding.word_embeddings.norm": "embedding_norm",
    "decoder.final_layernorm": "final_norm",
    "output_layer": "output",
    "per_layer_embedding": "layer_inputs.table",
    "per_layer_model_proj": "layer_inputs.projection",
    "per_layer_proj_norm": "layer_inputs.projection_norm",
    "input_layernorm": "attention_norm",
    "self_attention.linear_qkv.layer_norm": "attention_norm",
    "self_attention.linear_qkv": "attention.query+gate+key+value",
    "self_attention.q_layernorm": "attention.query_norm",
    "self_attention.k_layernorm": "attention.key_norm",
    "self_attention.linear_proj": "attention.output",
    "self_attention.linear_proj.post_layernorm": "attention_post_norm",
    "self_attention.linear_q_proj": "attention.query",
    "self_attention.linear_q_proj.layer_norm": "attention.query_norm",
    "self_attention.linear_q_down_proj": "attention.query_down",
    "self_attention.linear_q_up_proj.layer_norm": "attention.query_norm",
    "self_attention.linear_q_up_proj": "attention.query",
    "self_attention.linear_kv_down_proj": "attention.latent_down",
    "self_attention.kv_layernorm": "attention.latent_norm",
    "self_attention.linear_kv_up_proj.layer_norm": "attention.latent_norm",
    "self_attention.linear_kv_up_proj": "attention.key+value",
    "self_attention.core_attention.indexer.linear_wq_b": "attention.index_query",
    "self_attention.core_attention.indexer.linear_wk": "attention.index_key",
    "self_attention.core_attention.indexer.k_norm": "attention.index_key_norm",
    "self_attention.core_attention.indexer.linear_weights_proj": "attention.index_weights",
    "pre_mlp_layernorm": "mlp_norm",
    "mlp.linear_fc1.layer_norm": "mlp_norm",
    "mlp.linear_fc1": "mlp.gate+up",
    "mlp.linear_fc2": "mlp.down",
    "mlp.linear_fc2.post_layernorm": "mlp_post_norm",
    "post_attention_normformer_norm": "attention.output_norm",
    "mlp.normalization": "mlp.inner_norm",
    "mlp.router": "mlp.router",
    "mlp.fc1_latent_proj": "mlp.latent_in",
    "mlp.fc2_latent_proj": "mlp.latent_out",
    "mixer.in_proj.layer_norm": "recurrent_norm",
    "mixer.in_proj": "recurrent.gate+value+key+query+dt",
    "mixer.conv1d": "recurrent.conv_value+conv_key+conv_query",
    "mixer.norm": "recurrent.output_norm",
    "mixer.out_proj": "recurrent.output",
    "self_attention.in_proj.layer_norm": "recurrent_norm",
    "self_attention.in_proj": "recurrent.query+key+value+gate+beta+dt",
    "self_attention.conv1d": "recurrent.conv_query+conv_key+conv_value",
    "self_attention.out_norm": "recurrent.output_norm",
    "self_attention.out_proj": "recurrent.output",
}
_CORE, _NGRAMS = "self_attention.core_attention", "per_layer_embedding.ple_embedding"
_CONNECTIONS = {
    "self_attention_hyper_connection": "mixer_streams",
    "mlp_hyper_connection": "mlp_streams",
    "decoder.final_layernorm": "final_streams",
}
_IN_CONNECTIONS = {
    "mapping_proj": "projection",
    "hc_norm": "stream_norm",
    "input_mix_weight_down": "gate_down",
    "input_mix_weight_up": "gate_up",
    "block_inject_weight": "write",
}
_SINKHORN_NAMES = {
    "bias": "logit_bias",
    "alpha_pre": "read_scale",
    "alpha_post": "write_scale",
    "alpha_res": "carry_scale",
}
_FINAL_STREAMS = {
    "decoder.hc_head_fn": "final_streams.projection.weight",
    "decoder.hc_head_base": "final_streams.logit_bias",
    "decoder.hc_head_scale": "final_streams.read_scale",
}
# Of classes and specs with code of their own.
_OTHER_MODULES = {
    "self_attention.q_norm": "attention.query_norm",
    "self_attention.k_norm": "attention.key_norm",
    "self_attention.input_layernorm": "recurrent_norm",
    "self_attention.linear_attn.in_proj_qkv": "recurrent.query+key+value",
    "self_attention.linear_attn.in_proj_qkvz": "recurrent.query+key+value+gate",
    "self_attention.linear_attn.in_proj_ba": "recurrent.beta+dt",
    "self_attention.linear_attn.in_proj_z": "recurrent.gate",
    "self_attention.linear_attn.in_proj_b": "recurrent.beta",
    "self_attention.linear_attn.in_proj_a": "recurrent.dt",
    "self_attention.linear_attn.conv1d": "recurrent.conv_query+conv_key+conv_value",
    "self_attention.linear_attn.norm": "recurrent.output_norm",
    "self_attention.linear_attn.out_proj": "recurrent.output",
    "norm": "attention_norm",  # Falcon-H1's, which Mamba reads too
    "post_mlp_layernorm": "mlp_post_norm",
    "post_ffn_layernorm": "mlp_post_norm",
    "pre_shared_expert_layernorm": "mlp.shared_norm",
    "mlp.post_shared_expert_layernorm": "mlp.shared_post_norm",
    "mlp.post_moe_layernorm": "mlp.routed_post_norm",
    "per_layer_input_gate": "layer_input.gate",
    "per_layer_projection": "layer_input.output",
    "post_per_layer_input_norm": "layer_input_post_norm",
    "mlp.pre_expert_norm": "mlp.latent_norm",
    "mlp.experts.post_expert_norm": "mlp.expert_norm",
    "mlp_bda.post_norm": "mlp_post_norm",
    "self_attention.linear_kv_proj": "attention.latent_down",
    f"{_CORE}.compressor.linear_wkv": "attention.pool",
    f"{_CORE}.compressor.linear_wgate": "attention.pool_gate",
    f"{_CORE}.compressor.norm": "attention.pool_norm",
    f"{_CORE}.indexer.compressor.linear_wkv": "attention.index_key",
    f"{_CORE}.indexer.compressor.linear_wgate": "attention.index_key_gate",
    f"{_CORE}.indexer.compressor.norm": "attention.index_key_norm",
    "self_attention.indexer.index_qk_proj": "attention.index_query+index_key",
    "self_attention.indexer.q_layernorm": "attention.index_query_norm",
    "self_attention.indexer.k_layernorm": "attention.index_key_norm",
    f"{_NGRAMS}.ngram_embedding": "ngram.table",
    "per_layer_embedding.key_proj": "ngram.key",
    "per_layer_embedding.value_proj": "ngram.value",
    "per_layer_embedding.norm_query": "ngram.query_norm",
    "per_layer_embedding.norm_key": "ngram.key_norm",
    "per_layer_embedding.norm_conv": "ngram.value_norm",
    "per_layer_embedding.conv1d": "ngram.conv_value",
    **{
        f"{theirs}.{saved}": f"{ours}.{part}"
        for theirs, ours in _CONNECTIONS.items()
        for saved, part in _IN_CONNECTIONS.items()
    },
}
_ALL_MODULES = MODULES | _OTHER_MODULES
WHOLE_NAMES = {
    "mlp.router.expert_bias": "mlp.router.choice_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_gate.weight",
    "self_attention.core_attention.softmax_offset": "attention.sinks",
    "self_attention.output_gate_bias.bias": "attention.gate_bias",
    "mlp.router.scale": "mlp.router_norm.weight",
    "mlp.router.per_expert_scale": "mlp.router.expert_scales",
    "layer_scalar": "scalar",
    "mixer.A_log": "recurrent.a_log",
    "mixer.dt_bias": "recurrent.dt_bias",
    "mixer.D": "recurrent.D",
    "self_attention.A_log": "recurrent.a_log",
    "self_attention.dt_bias": "recurrent.dt_bias",
    "self_attention.linear_attn.A_log": "recurrent.a_log",
    "self_attention.linear_attn.dt_bias": "recurrent.dt_bias",
    "self_attn_bda.gate": "attention_residual_gate",
    "mlp_bda.gate": "mlp_residual_gate",
    "mlp.router.tid2eid": "mlp.router.experts_by_id",
    "self_attention.linear_o_group_proj": "attention.output_down.weight",
    f"{_CORE}.attn_sink": "attention.sinks",
    f"{_CORE}.compressor.ape": "attention.pool_position_bias",
    f"{_CORE}.indexer.compressor.ape": "attention.index_key_position_bias",
    f"{_NGRAMS}.layer_multipliers": "ngram.multipliers",
    f"{_NGRAMS}.ngram_heads_vocab_sizes": "ngram.moduli",
    f"{_NGRAMS}.ngram_heads_offsets": "ngram.offsets",
    **{
        f"{theirs}.{saved}": f"{ours}.{part}"
        for theirs, ours in _CONNECTIONS.items()
        for saved, part in _SINKHORN_NAMES.items()
    },
}
_LAYER_NUMBER = re.compile(r"(?<=^layers\.)\d{1,9}(?=\.)")
_IN_LAYER = re.compile(r"(?:decoder\.)?(layers\.\d+\.)(.*)")
_BY_KIND = re.compile(r"decoder\.layers\.(\d{1,9})\.self_attention_(sliding|global)\.(.*)")

FUSED = re.compile(r"(.*\.(mixer|self_attention))\.(in_proj|conv1d)\.(?:weight|bias)")
PARTS = {
    ("mixer", "in_proj"): ("z", "x", "B", "C", "dt"),
    ("mixer", "conv1d"): ("x", "B", "C"),
    ("self_attention", "in_proj"): ("query", "key", "value", "z", "beta", "alpha"),
    ("self_attention", "conv1d"): ("query", "key", "value"),
}


def canonical_names(name: str) -> list[str]:
    """What a saved tensor may be cut into. Empty if it is unknown."""
    if name in _FINAL_STREAMS:
        return [_FINAL_STREAMS[name]]
    if (inner := _IN_LAYER.fullmatch(name)) and inner[2] in WHOLE_NAMES:
        return [inner[1] + WHOLE_NAMES[inner[2]]]
    if not (match := _NAME.fullmatch(name)):
        return []
    layer, expert, saved, kind = match.groups("")
    module = _ALL_MODULES.get(f"mlp.{saved}" if expert else saved, "")
    if expert:
        module = module.replace("mlp.", f"mlp.{expert}.") if module.startswith("mlp.") else ""
    parent, dot, parts = module.rpartition(".")
    return [f"{layer}{parent}{dot}{part}.{kind}" for part in parts.split("+") if part]


def to_canonical(
    tensors: Mapping[str, LazyTensor], config: ModelConfig, per_layer: int = 1
) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The weights, and the saved name of each. A tensor that is not recognised keeps its name.

    `per_layer` of the save's layers make one of the config's.
    """
    weights: dict[str, LazyTensor] = {}
    saved_names: dict[str, str] = {}
    usual_names = _without_kinds(tensors, config)
    for name, tensor in tensors.items():
        usual = with_connections_kind(usual_names.get(name, name), config, per_layer)
        for canonical, part in _cut(usual, tensor, _around(usual, config, per_layer)):
            canonical = _LAYER_NUMBER.sub(lambda it: str(int(it[0]) // per_layer), canonical)
            if canonical in weights:
                raise CheckpointError(f"{name} and {saved_names[canonical]} are the same tensor")
            weights[canonical], saved_names[canonical] = part, name
    return weights, saved_names


def with_connections_kind(name: str, config: ModelConfig, per_layer: int) -> str:
    """A hybrid's layer has one hyper-connection, which a GPT model names by its sublayer."""
    if not (found := re.fullmatch(r"(decoder\.layers\.(\d{1,9})\.)(hyper_connection\..*)", name)):
        return name
    layer = _around(name, config, per_layer).layer
    is_mlp = any(it.slot == "mlp" for it in layer[int(found[2]) % per_layer :][:1])
    return f"{found[1]}{'mlp' if is_mlp else 'self_attention'}_{found[3]}"


def _without_kinds(names: Iterable[str], config: ModelConfig) -> dict[str, str]:
    """Gemma 4 names attention by its kind, and in a stack counts only the layers of that kind."""
    found = list(filter(None, map(_BY_KIND.fullmatch, names)))
    usual = {}
    for kind in ("sliding", "global") if found else ():
        own = [match for match in found if match[2] == kind]
        windowed = [bool(each.window) for each in config.every(AttentionConfig)]
        layers = [at for at, has_window in enumerate(windowed) if has_window == (kind == "sliding")]
        numbers = sorted({int(match[1]) for match in own})
        if numbers not in (layers, list(range(len(layers)))):
            raise CheckpointError(f"the layers of self_attention_{kind} do not fit the settings")
        for match in own:
            layer = layers[numbers.index(int(match[1]))]
            usual[match[0]] = f"decoder.layers.{layer}.self_attention.{match[3]}"
    return usual


class _Nearest(NamedTuple):
    """Sublayers as a tensor's own layer has them, or else as any does."""

    layer: Layer
    config: ModelConfig

    def first(self, kind: type[Kind]) -> Kind | None:
        return next((it for it in self.layer if isinstance(it, kind)), None) or self.config.first(
            kind
        )


def _around(name: str, config: ModelConfig, per_layer: int) -> _Nearest:
    number = re.match(r"decoder\.layers\.(\d{1,9})\.", name)
    index = int(number[1]) // per_layer if number else config.num_layers
    return _Nearest(config.layers[index] if index < config.num_layers else (), config)


def usual_saved_name(canonical: str, config: ModelConfig) -> str:
    """What Megatron would call a weight that is missing."""
    inner = _IN_LAYER.fullmatch(canonical)
    prefix = f"decoder.{inner[1]}" if inner else ""
    expert = re.search(r"mlp\.(experts\.\d+|shared)\.", canonical)
    within = expert[0].replace("shared", "shared_experts") if expert else "mlp."
    modules = [module.replace("mlp.", within) for module in MODULES]
    if config.first(MlaConfig):
        modules = [module for module in reversed(modules) if "linear_qkv" not in module]
    kind = canonical.rpartition(".")[2]
    wrong = "mixer." if config.first(DeltaNetConfig) else "self_attention."
    endings = [f"{m}{'_' if m.endswith('layer_norm') else '.'}{kind}" for m in modules]
    names = [prefix + ending for ending in (*WHOLE_NAMES, *endings)]
    found = [name for name in names if canonical in canonical_names(name)]
    found = [name for name in found if "recurrent" not in canonical or wrong not in name]
    return " or ".join(found[:2] if "norm" in canonical else found[:1]) or canonical


def _cut(name: str, tensor: LazyTensor, config: _Nearest) -> Iterator[tuple[str, LazyTensor]]:
    names = canonical_names(name) or [name]
    mlp = config.first(FeedForwardConfig)
    if ".linear_fc1." in name and not (mlp and mlp.gated):
        names = names[-1:]
    if ".pre_mlp_layernorm." in name and mlp and mlp.has_own_norms:
        names = [names[0].replace(".mlp_norm.", ".mlp.routed_norm.")]
    # Gemma 4 saves keys and values that it does not use.
    unused: set[str] = set()
    if ".attention." in names[0] and (attention := config.first(AttentionConfig)):
        unused = {"key", "value"} - attention.projections().keys()
        if "key" in unused and ".k_layernorm." in name:
            return
    if ".linear_attn.norm." in name:  # in slime, the one norm that is not zero-centred
        tensor = tensor.in_float32(lambda scale: scale - 1)
    if ".ngram.conv_" in names[0] and len(tensor.shape) == 3 and tensor.shape[1] == 1:
        tensor = _without_middle_dim(tensor)
    if len(names) == 1:
        yield names[0], tensor
        return
    # The rows come in groups, each with a run for every part.
    if ".linear_qkv." in name and (attention := config.first(AttentionConfig)):
        size, num_groups = attention.head_size, attention.num_kv_heads
        per_group, value_size = attention.num_heads // num_groups, attention.value_size or size
        lengths = [per_group * size, per_group * value_size, size, value_size]
        if not attention.output_gate:
            del names[1], lengths[1]
    elif ".recurrent." in names[0]:
        recurrent = config.first(MambaConfig) if ".mixer." in name else config.first(DeltaNetConfig)
        if not recurrent:
            raise CheckpointError(f"{name} is unused: the settings have no layer of its kind")
        num_groups = recurrent.num_groups if re.search(r"in_proj_(qkvz|ba)\.", name) else 1
        parts = (each.split(".")[-2].removeprefix("conv_") for each in names)
        lengths = [recurrent.projections()[part] // num_groups for part in parts]
        if len(tensor.shape) == 3 and tensor.shape[1] == 1:
            tensor = _without_middle_dim(tensor)
    elif ".linear_kv_up_proj." in name and (latent := config.first(MlaConfig)):
        num_groups = latent.num_heads
        lengths = [latent.head_size - latent.rotary_size, latent.value_size]
    elif ".index_qk_proj." in name and (heads := config.first(AttentionConfig)) and heads.indexer:
        num_groups, size = 1, heads.indexer.head_size
        lengths = [heads.indexer.num_heads * size, size]
    elif ".linear_fc1." not in name:
        raise CheckpointError(f"{name} is unused: multi_latent_attention says otherwise")
    else:
        num_groups, lengths = 1, [_mlp_size(name, config)] * 2
    check_shape(name, tensor, num_groups * sum(lengths), *tensor.shape[1:])
    if min(lengths) < 1:
        raise CheckpointError(f"the settings leave a part of {name} with no rows")
    groups = tensor.chunks(num_groups)
    for index, canonical in enumerate(names):
        if canonical.split(".")[-2] in unused:
            continue
        start = sum(lengths[:index])
        yield canonical, concat([group.narrow(0, start, lengths[index]) for group in groups])


def _without_middle_dim(tensor: LazyTensor) -> LazyTensor:
    shape = tensor.shape[::2]
    return Derived(
        shape, tensor.dtype, lambda box: tensor.read_box((box[0], range(1), box[1]))[:, 0]
    )


def _mlp_size(name: str, config: _Nearest) -> int:
    experts = config.first(MoeConfig)
    if "experts." not in name:
        if not (dense := config.first(MlpConfig)):
            raise CheckpointError(f"{name} is unused: the settings give every layer experts")
        return dense.mlp_size
    if not experts:
        raise CheckpointError(f"{name} is unused: the settings have no num_experts")
    if ".shared_experts." in name and not experts.shared_size:
        raise CheckpointError(f"{name} is unused: there is no moe_shared_expert_intermediate_size")
    return experts.shared_size if ".shared_experts." in name else experts.size


def join_named_parts(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Distributed checkpoints have a key for each part."""
    joined = dict(tensors)
    for name, tensor in tensors.items():
        if FUSED.fullmatch(name) and isinstance(tensor, Mosaic) and len(tensor.pieces) > 1:
            raise CheckpointError(f"{name} is not supported: its ranks' parts are not told apart")
    for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors):
        if (fused := FUSED.fullmatch(name)) and name not in tensors:
            names = [f"{name}.{part}" for part in PARTS[fused[2], fused[3]]]
            shapes = [tensors[each].shape if each in tensors else () for each in names]
            if all(shape and shape[1:] == shapes[0][1:] for shape in shapes):
                joined[name] = concat([joined.pop(each) for each in names])
    return joined


def join_ranks(name: str, shards: Mapping[str, Sequence[LazyTensor]]) -> LazyTensor:
    """Each rank holds its own share of every part. The layer's other tensors give their sizes."""
    fused = FUSED.fullmatch(name)
    assert fused

    def size(other: str, dim: int) -> int:
        parts = shards.get(f"{fused[1]}.{other}")
        return parts[0].shape[dim] if parts and parts[0].shape else 0

    values, heads = size("out_proj.weight", -1), size("A_log", 0)
    keys = (size("conv1d.weight", 0) - values) // 2
    sizes = dict.fromkeys(("z", "x", "value"), values) | dict.fromkeys(
        ("dt", "beta", "alpha"), heads
    )
    lengths = [sizes.get(part, keys) for part in PARTS[fused[2], fused[3]]]
    if min(lengths) < 1 or sum(lengths) != shards[name][0].shape[0]:
        raise CheckpointError(f"{name} does not fit the other tensors of its layer")
    runs = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return concat(
        [part.narrow(0, start, length) for start, length in runs for part in shards[name]]
    )
