"""From a `ModelConfig` to the arguments with which Megatron-LM builds the same model.

The arguments are read back as a save's would be. So whatever Megatron-LM has no flag for shows up
as a difference, and no list of conditions has to be kept in step.
"""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from megarun.checkpoint.megatron.config import read_config
from megarun.checkpoint.megatron.spellings import core_settings, from_arguments
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.errors import CheckpointError, summarize
from megarun.model.config import Layer, ModelConfig, find_differences, show_setting
from megarun.model.layers.attention import AttentionConfig, HeadsConfig
from megarun.model.layers.base import SublayerConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.mlp import FeedForwardConfig, MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.recurrent import DeltaNetConfig, MambaConfig
from megarun.model.rope import LinearScaling, Llama3Scaling, Rotary, YarnScaling, yarn_amplitude
from megarun.ops.types import Activation

Arguments = dict[str, Any]  # by their names in `args`

# The parser's own, for the arguments that a reader expects in every save or that default to on.
DEFAULTS: Arguments = {
    "add_bias_linear": True,
    "add_qkv_bias": False,
    "bias_dropout_fusion": True,
    "bias_gelu_fusion": True,
    "cache_mla_latents": False,
    "dsa_indexer_rotate_activation": True,
    "group_query_attention": False,
    "kv_channels": None,
    "layernorm_zero_centered_gamma": False,
    "moe_router_group_topk": None,
    "moe_router_load_balancing_type": "aux_loss",
    "moe_router_num_groups": None,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "multi_latent_attention": False,
    "null_tokenizer_eod_id": None,
    "num_query_groups": 1,
    "qk_layernorm": False,
    "rotary_base": 10000,
    "rotary_interleaved": False,
    "rotary_percent": 1.0,
    "rotary_scaling_factor": 1.0,
    "rotary_seq_len_interpolation_factor": None,
    "swiglu": False,
    "untie_embeddings_and_output_weights": False,
    "use_rope_scaling": False,
    "yarn_correction_range_round_to_int": True,
}
_FLAGS = {
    "add_bias_linear": "--disable-bias-linear",
    "bias_dropout_fusion": "--no-bias-dropout-fusion",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "dsa_indexer_rotate_activation": "--no-dsa-indexer-rotate-activation",
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
_LETTERS: dict[type[SublayerConfig], str] = {
    MambaConfig: "M",
    DeltaNetConfig: "G",
    AttentionConfig: "*",
    MlpConfig: "-",
    MoeConfig: "E",
}
# How norms and RoPE's rows are stored, which leaves the maths alone.
_KEPT = ("layernorm_zero_centered_gamma", "rotary_interleaved", "dsa_indexer_rope_interleaved")
_MUP = (
    "use_mup",
    "mup_attn_scale_power",
    "mup_base_head_dim",
    "mup_base_hidden_size",
    "mup_embedding_mult",
    "mup_output_mult",
)
_HYBRID_SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]


def model_arguments(config: ModelConfig, source: SavedSettings) -> Arguments:
    """Depths of multi-token prediction that Megatron-LM would build otherwise are left out."""
    stored = {name: value for name in _KEPT if (value := source.peek(name))}
    if source.peek("use_mup"):  # which also sets learning rates, so no other model is given it
        stored |= {name: source.peek(name) for name in _MUP}
    for depth in range(len(config.mtp_layers), 0, -1):
        arguments = _arguments(replace(config, mtp_layers=config.mtp_layers[:depth])) | stored
        built = _built(arguments, config).mtp_layers
        if len(built) == depth and not any(
            find_differences(replace(config, layers=own), replace(config, layers=its))
            for own, its in zip(config.mtp_layers, built, strict=False)
        ):
            return arguments
    arguments = _arguments(replace(config, mtp_layers=())) | stored
    _built(arguments, config)
    return arguments


def as_settings(arguments: Arguments) -> SavedSettings:
    values = DEFAULTS | arguments
    # Megatron-LM 0.21 adds these tensors with no flag of their own.
    values["moe_router_bias"] = values["add_bias_linear"]
    values["q_proj_layernorm"] = values["qk_layernorm"] and not values.get("q_lora_rank")
    return core_settings([], [from_arguments(SettingsSource("args", values))])


def as_flags(arguments: Arguments) -> str:
    """On one line. Only a path that needs quotes gets them, so that `$(cat ...)` mostly works."""
    return " ".join(word for name, value in arguments.items() for word in _words(name, value))


def _words(name: str, value: Any) -> Iterator[str]:
    if value is None or value == DEFAULTS.get(name, False if isinstance(value, bool) else None):
        return
    yield _FLAGS.get(name, "--" + name.replace("_", "-"))
    if name == "spec":
        yield from value
    elif name == "tokenizer_model":
        yield shlex.quote(value)
    elif isinstance(value, list | tuple):
        yield re.sub(r"[ ()]", "", str(value))
    elif not isinstance(value, bool):
        yield str(value)


def _built(arguments: Arguments, wanted: ModelConfig) -> ModelConfig:
    """What Megatron-LM makes of the arguments. Fails unless that is `wanted`."""
    problem = "megarun knows no Megatron-LM flags that build this model"
    try:
        depth = arguments.get("mtp_num_layers", 0)
        built = read_config(as_settings(arguments), wanted.vocab_size, depth)
    except CheckpointError as error:
        raise CheckpointError(f"{problem}: {error}") from error
    reasons = [
        f"{name} ({show_setting(own)} here, {show_setting(its)} there)"
        for name, own, its in find_differences(wanted, built)
    ]
    if reasons:
        raise CheckpointError(f"{problem}. The nearest differs in {summarize(reasons)}")
    return built


def _arguments(config: ModelConfig) -> Arguments:
    whole = replace(config, layers=sum(config.mtp_layers, config.layers))
    arguments: Arguments = {
        **_stack(config),
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": 4 * config.hidden_size,
        "num_attention_heads": 1,
        "max_position_embeddings": config.context_length,
        "position_embedding_type": "learned_absolute" if config.learned_positions else "none",
        "normalization": "LayerNorm" if config.layer_norm else "RMSNorm",
        "layernorm_epsilon": config.norm_epsilon,
        "untie_embeddings_and_output_weights": not config.tied_output,
        "add_bias_linear": False,
    }
    if mlp := whole.first(FeedForwardConfig):
        arguments |= _activation(mlp)
    if experts := whole.first(MoeConfig):
        arguments |= _experts(experts)
    if dense := whole.first(MlpConfig):
        arguments["ffn_hidden_size"] = dense.mlp_size
    if heads := whole.first(HeadsConfig):
        arguments |= _attention(heads)
    if rotating := next((each for each in whole.every(HeadsConfig) if each.rotary), None):
        arguments |= _rope(rotating)
    arguments |= _indexer(config.every(MlaConfig))
    if mamba := whole.first(MambaConfig):
        arguments |= {
            "mamba_num_heads": mamba.num_heads,
            "mamba_head_dim": mamba.value_size,
            "mamba_state_dim": mamba.key_size,
            "mamba_num_groups": mamba.num_groups,
        }
    if delta_net := whole.first(DeltaNetConfig):
        arguments |= {
            "linear_num_key_heads": delta_net.num_groups,
            "linear_num_value_heads": delta_net.num_heads,
            "linear_key_head_dim": delta_net.key_size,
            "linear_value_head_dim": delta_net.value_size,
            "linear_conv_kernel_dim": delta_net.conv_width,
        }
    return arguments


def _stack(config: ModelConfig) -> Arguments:
    """Which kind each layer is."""
    arguments: Arguments = {"num_layers": config.num_layers}
    mixers = [layer[0] for layer in config.layers]
    if any(len(layer) == 1 for layer in config.layers):
        patterns = map(_pattern, (config.layers, *config.mtp_layers))
        arguments |= {"hybrid_layer_pattern": "/".join(patterns), "spec": _HYBRID_SPEC}
    else:
        sparse = [int(isinstance(layer[-1], MoeConfig)) for layer in config.layers]
        # Bridge gives every DeepSeek a list, and a list changes the keys of the save.
        if any(sparse) and (not all(sparse) or config.first(MlaConfig)):
            arguments["moe_layer_freq"] = sparse
        if config.first(DeltaNetConfig):
            arguments["experimental_attention_variant"] = "gated_delta_net"
            arguments["linear_attention_freq"] = [
                int(isinstance(mixer, DeltaNetConfig)) for mixer in mixers
            ]
    heads = {index: each for index, each in enumerate(mixers) if isinstance(each, HeadsConfig)}
    windows = {index: each.window for index, each in heads.items() if each.window}
    unrotated = {index for index, each in heads.items() if not each.rotary}
    if windows:
        arguments["window_size"] = (max(windows.values()) - 1, 0)
    for name, chosen in (("window_attn_skip_freq", windows), ("no_rope_freq", unrotated)):
        if 0 < len(chosen) < len(heads):
            arguments[name] = [int(index in chosen) for index in range(config.num_layers)]
    if config.mtp_layers:
        arguments["mtp_num_layers"] = len(config.mtp_layers)
    return arguments


def _pattern(layers: Sequence[Layer]) -> str:
    return "".join(_LETTERS.get(type(sublayer), "?") for layer in layers for sublayer in layer)


def _activation(mlp: FeedForwardConfig) -> Arguments:
    return {
        "add_bias_linear": mlp.mlp_bias,
        "swiglu": mlp.activation == Activation.SILU,
        "squared_relu": mlp.activation == Activation.SQUARED_RELU,
        "quick_geglu": mlp.activation == Activation.QUICK_GELU,
        # GELU's tanh form is the fused kernel's, which runs only where there is a bias.
        "bias_gelu_fusion": mlp.activation == Activation.GELU_TANH and mlp.mlp_bias,
        "activation_func_clamp_value": mlp.glu_limit,
        "glu_linear_offset": mlp.glu_offset or None,
    }


def _experts(experts: MoeConfig) -> Arguments:
    routing = experts.routing
    is_grouped = routing.top_groups < routing.num_groups
    return {
        "ffn_hidden_size": experts.dense_size or experts.size,
        "num_experts": experts.num_experts,
        "moe_ffn_hidden_size": experts.size,
        "moe_router_topk": routing.top_k,
        "moe_router_dtype": "fp32",
        "moe_router_score_function": "sigmoid" if routing.sigmoid else "softmax",
        # Megatron refuses to renormalise the softmax of a single expert.
        "moe_router_pre_softmax": not routing.sigmoid
        and (not routing.renormalize or routing.top_k == 1),
        "moe_router_topk_scaling_factor": None if routing.scale == 1 else routing.scale,
        "moe_router_num_groups": routing.num_groups if is_grouped else None,
        "moe_router_group_topk": routing.top_groups if is_grouped else None,
        "moe_router_enable_expert_bias": experts.choice_bias,
        "moe_shared_expert_intermediate_size": experts.shared_size or None,
        "moe_shared_expert_gate": experts.shared_gate,
        "moe_latent_size": experts.latent_size or None,
        "moe_apply_probs_on_input": experts.weighs_inputs,
        "bias_dropout_fusion": not experts.mlp_bias,  # which grouped experts refuse
    }


def _attention(heads: HeadsConfig) -> Mapping[str, Any]:
    if isinstance(heads, MlaConfig):
        return {
            "num_attention_heads": heads.num_heads,
            "multi_latent_attention": True,
            "q_lora_rank": heads.q_lora_rank,
            "kv_lora_rank": heads.kv_lora_rank,
            "qk_head_dim": heads.head_size - heads.rotary_size,
            "qk_pos_emb_head_dim": heads.rotary_size,
            "v_head_dim": heads.value_size,
            "qk_layernorm": heads.has_norms,
        }
    if not isinstance(heads, AttentionConfig):
        return {}
    is_grouped = heads.num_kv_heads < heads.num_heads
    return {
        "num_attention_heads": heads.num_heads,
        "kv_channels": heads.head_size,
        "group_query_attention": is_grouped,
        "num_query_groups": heads.num_kv_heads if is_grouped else 1,
        "add_qkv_bias": heads.qkv_bias,
        "qk_layernorm": heads.qk_norm and not heads.qk_norm_weightless,
        "qk_l2_norm": heads.qk_norm_weightless,
        "attention_output_gate": heads.output_gate,
        "softmax_type": "learnable" if heads.sinks else None,
    }


def _indexer(layers: Sequence[MlaConfig]) -> Arguments:
    if not (layers and (indexer := layers[0].indexer)):
        return {}
    # The first layers each have an indexer, and after those one in every so many has.
    is_shared = [layer.continues_earlier_layer for layer in layers]
    offset = [*is_shared, True].index(True)
    period = [*is_shared[offset:], False].index(False) + 1
    return {
        "experimental_attention_variant": "dsa",
        "dsa_indexer_n_heads": indexer.num_heads,
        "dsa_indexer_head_dim": indexer.head_size,
        "dsa_indexer_topk": indexer.top_k,
        "dsa_indexer_k_norm_epsilon": indexer.norm_epsilon,
        "dsa_indexer_topk_freq": period if period > 1 else None,
        "dsa_indexer_skip_topk_offset": offset if period > 1 else None,
        "dsa_indexer_rotate_activation": False,  # it changes no score, and needs another library
    }


def _rope(heads: HeadsConfig) -> Arguments:
    rotary = heads.rotary
    assert rotary
    arguments: Arguments = {"position_embedding_type": "rope", "rotary_base": int(rotary.base)}
    if isinstance(heads, MlaConfig):
        return arguments | _latent_scaling(heads, rotary)
    share = rotary.num_dims / heads.head_size
    is_exact = int(heads.head_size * share) == rotary.num_dims
    arguments["rotary_percent"] = share if is_exact else math.nextafter(share, 1)
    match rotary.scaling:
        case LinearScaling(factor):
            arguments["rotary_seq_len_interpolation_factor"] = int(factor)
        case Llama3Scaling(factor):
            arguments |= {"use_rope_scaling": True, "rope_scaling_factor": factor}
        case YarnScaling(factor, length, beta_fast, beta_slow, whole_dims):
            arguments |= {
                "position_embedding_type": "yarn",
                "rotary_scaling_factor": factor,
                "yarn_original_max_position_embeddings": length,
                "yarn_beta_fast": beta_fast,
                "yarn_beta_slow": beta_slow,
                "yarn_correction_range_round_to_int": whole_dims,
                "mscale": _mscale(rotary.amplitude, factor),
                "mscale_all_dim": 0.0,
            }
    return arguments


def _latent_scaling(heads: MlaConfig, rotary: Rotary) -> Arguments:
    gain = math.sqrt(heads.softmax_scale * math.sqrt(heads.head_size))
    if isinstance(yarn := rotary.scaling, YarnScaling):
        return {
            "rope_type": "yarn",
            "rotary_scaling_factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_length,
            "mscale": _mscale(rotary.amplitude * gain, yarn.factor),
            "mscale_all_dim": _mscale(gain, yarn.factor),
        }
    # Without YaRN, these two still scale the softmax, and any factor above 1 can do it.
    factor = 1.0 if math.isclose(gain, 1) else 2.0
    scale = {"rotary_scaling_factor": factor, "mscale_all_dim": _mscale(gain, factor)}
    return {"rope_type": "rope", **scale}


def _mscale(amplitude: float, factor: float) -> float:
    """The strength at which YaRN gives that amplitude."""
    return round((amplitude - 1) / (yarn_amplitude(factor) - 1 or 1), 10) + 0.0
