"""From Megatron Core's settings to a `ModelConfig`."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from megarun.checkpoint.megatron.bridge_families import BY_CLASS
from megarun.checkpoint.megatron.layer_configs import (
    COMPRESSION_RATIOS,
    read_compressed,
    read_delta_net,
    read_indexer,
    read_latent_rotary,
    read_mamba,
    read_patterns,
    read_rotary,
    read_streams,
    shares_indexer,
    sublayers_per_layer,
)
from megarun.checkpoint.megatron.spellings import ACTIVATION_FLAGS
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import Layer, ModelConfig
from megarun.model.layers.attention import AttentionConfig, HeadsConfig, usual_alibi_slopes
from megarun.model.layers.base import SublayerConfig, unless_one
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.mlp import MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.ops.types import Activation, Routing

_MAX_LAYERS = 10_000
_VARIANTS = ("gdn", "gated_delta_net", "dsa", "dsv4_hybrid")
_UNSUPPORTED = (
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "heterogeneous_block_specs",
    "heterogeneous_layers_config_encoded_json",
    "heterogeneous_layers_config_path",
    "wide_residual",
    "wide_residual_num_streams",
)
_ACTIVATIONS = {
    "fast_gelu": Activation.GELU_TANH,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "openai_gelu": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
    "relu2": Activation.SQUARED_RELU,
    "silu": Activation.SILU,
    "squared_relu": Activation.SQUARED_RELU,
}


def read_config(settings: SavedSettings, vocab_size: int, num_mtp_layers: int = 0) -> ModelConfig:
    settings.refuse(*_UNSUPPORTED)
    settings.refuse("softmax_type", harmless=["vanilla", "learnable"])
    settings.refuse("experimental_attention_variant", harmless=_VARIANTS)
    settings.refuse("normalization", harmless=["LayerNorm", "RMSNorm"])
    kinds = ["learned_absolute", "rope", "yarn", "none"]
    has_alibi = settings.get(bool, "has_alibi")
    settings.refuse("position_embedding_type", harmless=[*kinds, "alibi"] if has_alibi else kinds)
    settings.refuse("transformer_block_type", harmless=["pre_ln", "post_ln", "normformer"])
    block_type = settings.get(str, "transformer_block_type")

    num_layers = count_layers(settings)
    if num_layers > _MAX_LAYERS:
        raise settings.unsupported("num_layers", f"is more than {_MAX_LAYERS}")
    hidden_size = settings.require(int, "hidden_size")
    num_heads = settings.require(int, "num_attention_heads")
    mlp_size = settings.get(int, "ffn_hidden_size", default=4 * hidden_size)
    has_bias = settings.get(bool, "add_bias_linear", default=True)
    has_qkv_bias = settings.get(bool, "add_qkv_bias") or has_bias
    has_qk_norm = settings.get(bool, "qk_layernorm", default=False)
    positions = settings.get(str, "position_embedding_type", default="learned_absolute")
    activation = _read_activation(settings)
    # Megatron's fused kernels for the other activations leave these out.
    if activation != Activation.QUICK_GELU:
        settings.refuse("glu_linear_offset")
    if activation not in (Activation.QUICK_GELU, Activation.SILU):
        settings.refuse("activation_func_clamp_value")
    mlp = MlpConfig(
        mlp_size=mlp_size,
        activation=activation,
        # NormFormer's norm inside an MLP covers one rank's share.
        inner_norms=settings.get(int, "saved_tp", default=1) if block_type == "normformer" else 0,
        glu_limit=settings.get(float, "activation_func_clamp_value"),
        glu_offset=settings.get(float, "glu_linear_offset") or 0.0,
        gated=settings.get(bool, "gated_linear_unit", default=False),
        mlp_bias=has_bias,
    )
    experts = read_experts(settings, mlp)

    heads: dict[str, Any] = {
        "num_heads": num_heads,
        "attention_softcap": settings.get(float, "attn_logit_softcapping") or None,
        "attention_output_bias": settings.get(bool, "add_dense_bias") or has_bias,
    }
    attention: HeadsConfig
    indexer = read_indexer(settings)
    ratios = _read_compression_ratios(settings, num_layers)
    if ratios:
        attention = read_compressed(settings, num_heads, 0)
    elif settings.get(bool, "multi_latent_attention"):
        attention = _read_latent(settings, heads | {"indexer": indexer}, has_qk_norm)
    else:
        # Without group_query_attention, Megatron-LM saves a num_query_groups of 1 and ignores it.
        is_grouped = settings.get(bool, "group_query_attention") is not False
        head_size = settings.get(int, "kv_channels", default=hidden_size // max(1, num_heads))
        rotates = positions in ("rope", "yarn")
        is_weightless = bool(settings.get(bool, "qk_l2_norm"))
        attention = AttentionConfig(
            **heads,
            num_kv_heads=(is_grouped and settings.get(int, "num_query_groups")) or num_heads,
            head_size=head_size,
            rotary=read_rotary(settings, head_size, positions == "yarn") if rotates else None,
            attention_scale=_read_softmax_scale(settings, head_size),
            qk_norm=has_qk_norm or is_weightless,
            qk_norm_weightless=is_weightless,
            qk_norm_across_heads=has_qk_norm and bool(settings.get(bool, "qk_norm_across_heads")),
            output_gate=bool(settings.get(bool, "attention_output_gate")),
            sinks=settings.get(str, "softmax_type") == "learnable",
            alibi_slopes=usual_alibi_slopes(num_heads) if has_alibi and num_heads > 0 else None,
            attention_output_norm=block_type == "normformer",
            qkv_bias=has_qkv_bias,
        )

    compressed = [read_compressed(settings, num_heads, ratio) for ratio in ratios]
    attentions: Sequence[HeadsConfig] = compressed or _vary_attention(
        settings, num_layers, attention
    )
    patterns = read_patterns(settings)
    read_hybrid = partial(_read_hybrid_layers, settings, hidden_size, mlp, experts)
    if patterns:
        if settings.source_of("rope_scaling") == "args":  # which a hybrid's code never reads
            settings.refuse("rope_scaling")
        layers = read_hybrid(patterns[0], attentions)
    else:
        layers = _read_gpt_layers(settings, attentions, mlp, experts)
    layers, streams = _with_hash_routing(settings, layers), read_streams(settings)
    if streams or ratios:  # whose predictors are built otherwise than megarun's
        num_mtp_layers = 0
    mtp_layers: list[tuple[Layer, ...]] = [layers[-1:]] * num_mtp_layers
    if indexer:  # a predictor cannot keep the selection of another step
        mtp_layers = [((attention, *layers[-1][1:]),)] * num_mtp_layers
    if patterns:
        usual = [str(settings.peek("mtp_hybrid_override_pattern") or "")] * num_mtp_layers
        own = [*filter(None, patterns[1:]), *usual][:num_mtp_layers]
        mtp_layers = []
        with suppress(CheckpointError):  # the model runs without them
            mtp_layers = [read_hybrid(pattern, [attention] * len(pattern)) for pattern in own]

    has_table = settings.get(bool, "add_position_embedding") or positions == "learned_absolute"
    input_scale, logit_scale = _read_mup_scales(settings, hidden_size)
    is_like_gemma = settings.get(bool, "apply_embedding_scaling")
    config = ModelConfig(
        layers=layers,
        mtp_layers=tuple(mtp_layers),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=settings.require(int, "max_position_embeddings", "seq_length"),
        learned_positions=has_table,
        position_scale=unless_one(input_scale) if has_table else None,
        embedding_scale=input_scale * (abs(hidden_size) ** 0.5 if is_like_gemma else 1.0),
        logit_scale=unless_one(logit_scale),
        tied_output=settings.get(bool, "share_embeddings_and_output_weights", default=True),
        logit_softcap=settings.get(float, "final_logit_softcapping") or None,
        layer_norm=settings.get(str, "normalization", default="LayerNorm") == "LayerNorm",
        norm_epsilon=settings.get(float, "layernorm_epsilon", default=1e-5),
        post_norm_epsilon=settings.get(float, "post_norm_epsilon"),
        embedding_norm=bool(settings.get(bool, "embed_layernorm")),
        no_input_norms=bool(settings.get(bool, "no_input_norms")),
        post_ln=block_type == "post_ln",
        residual_from_norm=bool(settings.get(bool, "residual_from_norm")),
        parallel_sublayers=bool(settings.get(bool, "parallel_sublayers")),
        shares_input_norm=bool(settings.get(bool, "shares_input_norm")),
        streams=streams,
    )
    add_own_maths = BY_CLASS.get(last_name(settings.get(object, "model._target_", "_target_")))
    return add_own_maths(settings, config) if add_own_maths else config


def count_layers(settings: SavedSettings) -> int:
    """As Megatron does: in a hybrid, each sublayer."""
    patterns = read_patterns(settings)
    return (
        len(patterns[0]) if patterns else settings.require(int, "num_layers", "encoder_num_layers")
    )


def last_name(target: object) -> str:
    """`silu`, from that, `torch.nn.functional.silu` or `{_target_: ...}`. It is only a label."""
    name = target.get("_target_") if isinstance(target, dict) else target
    return str(name).rpartition(".")[2]


def _read_compression_ratios(settings: SavedSettings, count: int) -> list[object]:
    """For each layer, if attention is DeepSeek V4's. A hybrid's pattern beats the list."""
    listed, pattern = settings.get(list, "csa_compress_ratios"), [*read_patterns(settings), ""][0]
    if COMPRESSION_RATIOS.keys() & set(pattern):
        return [COMPRESSION_RATIOS.get(kind, 0) for kind in pattern]
    if settings.get(str, "experimental_attention_variant") != "dsv4_hybrid":
        return []
    if pattern or len(listed or ()) < count:
        raise settings.unsupported("csa_compress_ratios", "does not give each layer a ratio")
    return (listed or [])[:count]


def _with_hash_routing(settings: SavedSettings, layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """In the first mixtures of experts. Only a hybrid model can be built with it."""
    if not read_patterns(settings):
        settings.refuse("moe_num_hash_layers")
    count = settings.get(int, "moe_num_hash_layers") or 0
    if count and settings.peek(_BALANCING) in ("sinkhorn", ["sinkhorn"]):  # which they bypass
        raise settings.unsupported(_BALANCING, "is not supported with moe_num_hash_layers")
    sparse = [at for at, layer in enumerate(layers) if isinstance(layer[-1], MoeConfig)]
    settings.get(int, "hash_moe_vocab_size")  # the table shows it
    changed = list(layers)
    for at in sparse[: max(count, 0)]:
        *mixers, experts = layers[at]
        assert isinstance(experts, MoeConfig)
        changed[at] = *mixers, replace(experts, choice_bias=False, hash_routing=True)
    return tuple(changed)


def _vary_attention(
    settings: SavedSettings, count: int, attention: HeadsConfig
) -> list[HeadsConfig]:
    """What it would be in each layer."""
    window = _read_window(settings)
    windowed = read_layer_pattern(
        settings, "window_attn_skip_freq", count, lambda i, n: (i + 1) % n
    )
    unrotated = read_layer_pattern(settings, "no_rope_freq", count, lambda i, n: (i + 1) % n == 0)
    local = replace(attention, window=window)
    if (base := settings.get(float, "windowed_rotary_base")) and attention.rotary:
        local = replace(local, rotary=replace(attention.rotary, base=base, scaling=None))
    layers = [local if not windowed or windowed[index] else attention for index in range(count)]
    if isinstance(attention, MlaConfig) and attention.indexer:
        settings.refuse("window_size")
        layers = [attention.sharing_indexer(shares_indexer(settings, it)) for it in range(count)]
    if settings.get(bool, "alibi_grows_with_layer"):
        layers = [_with_steeper_alibi(each, index + 1) for index, each in enumerate(layers)]
    return [
        replace(each, rotary=None) if unrotated and unrotated[index] else each
        for index, each in enumerate(layers)
    ]


def _with_steeper_alibi(attention: HeadsConfig, factor: int) -> HeadsConfig:
    if not isinstance(attention, AttentionConfig) or not attention.alibi_slopes:
        return attention
    return replace(attention, alibi_slopes=tuple(factor * it for it in attention.alibi_slopes))


def _read_gpt_layers(
    settings: SavedSettings,
    attentions: Sequence[HeadsConfig],
    mlp: MlpConfig,
    experts: MoeConfig | None,
) -> tuple[Layer, ...]:
    count, mixers = len(attentions), list[SublayerConfig](attentions)
    if settings.get(str, "experimental_attention_variant") in ("gdn", "gated_delta_net"):
        settings.require(object, name := "linear_attention_freq")
        is_linear = read_layer_pattern(settings, name, count, lambda i, n: (i + 1) % n) or []
        delta_net = read_delta_net(settings, mlp.activation)
        mixers = [delta_net if is_linear[index] else each for index, each in enumerate(mixers)]
    sparse = experts and read_layer_pattern(
        settings, "moe_layer_freq", count, lambda i, n: i % n == 0
    )
    return tuple(
        (mixer, experts if experts and (not sparse or sparse[index]) else mlp)
        for index, mixer in enumerate(mixers)
    )


def _read_hybrid_layers(
    settings: SavedSettings,
    hidden_size: int,
    mlp: MlpConfig,
    experts: MoeConfig | None,
    pattern: str,
    attentions: Sequence[HeadsConfig],
) -> tuple[Layer, ...]:
    kinds: dict[str, SublayerConfig | None] = {
        "M": read_mamba(settings, hidden_size) if "M" in pattern else None,
        "G": read_delta_net(settings, mlp.activation) if "G" in pattern else None,
        "-": mlp,
        "E": experts,
    }
    sublayers: list[SublayerConfig] = []
    for kind, attention in zip(pattern, attentions, strict=True):
        if not (sublayer := attention if kind in "*DWCH" else kinds.get(kind)):
            raise CheckpointError(
                f"the settings do not describe the hybrid's layers of kind {kind}"
            )
        sublayers.append(sublayer)
    size = sublayers_per_layer(pattern)
    return tuple(tuple(sublayers[at : at + size]) for at in range(0, len(sublayers), size))


def _read_window(settings: SavedSettings) -> int | None:
    """`window_size` counts the keys before and after a query's own, and -1 is all of them."""
    sides = settings.get(object, "window_size")
    if isinstance(sides, str):
        sides = [side.strip() for side in sides.strip("()[]").split(",")]
    match sides:
        case None:
            return None
        case [before, after] if re.fullmatch(r"(-1|[0-9]{1,9}) (0|-1)", f"{before} {after}"):
            return int(str(before)) + 1 or None
    raise settings.unsupported("window_size", "is not [keys before, 0]")


def _read_latent(settings: SavedSettings, heads: dict[str, Any], has_norms: bool) -> MlaConfig:
    settings.refuse("rotary_interleaved", "no_rope_freq", "qk_l2_norm", "attention_output_gate")
    settings.refuse("softmax_type", harmless=["vanilla"])
    settings.refuse("use_mup")  # no save shows how its scale of the scores meets YaRN's
    # Megatron saves this one, but its latent attention takes the model's epsilon.
    epsilon = "attention_latent_norm_epsilon"
    rotary_size = settings.get(int, "qk_pos_emb_head_dim", default=64)
    head_size = settings.get(int, "qk_head_dim", default=128) + rotary_size
    rotary, factor = read_latent_rotary(settings, rotary_size)
    return MlaConfig(
        **heads,
        head_size=head_size,
        rotary=rotary,
        attention_scale=factor / max(1, head_size) ** 0.5,
        q_lora_rank=settings.get(int, "q_lora_rank"),
        kv_lora_rank=settings.require(int, "kv_lora_rank"),
        rotary_size=rotary_size,
        value_size=settings.get(int, "v_head_dim", default=128),
        has_norms=has_norms,
        norm_epsilon=settings.get(float, epsilon) if settings.is_overridden(epsilon) else None,
        norms_query_input=bool(settings.get(bool, "q_proj_layernorm")),
    )


def _read_mup_scales(settings: SavedSettings, hidden_size: int) -> tuple[float, float]:
    """Of the embeddings and the logits. Arguments hold an output's 1 where Megatron derives it."""
    if not settings.get(bool, "use_mup"):
        return 1.0, 1.0
    logit_scale = settings.get(float, "mup_output_mult", default=1.0)
    if logit_scale == 1:
        logit_scale = (settings.get(int, "mup_base_hidden_size") or hidden_size) / (
            hidden_size or 1
        )
    return settings.get(float, "mup_embedding_mult", default=1.0), logit_scale


def _read_softmax_scale(settings: SavedSettings, head_size: int) -> float | None:
    if scalar := settings.get(float, "query_pre_attn_scalar"):
        return float(abs(scalar) ** -0.5)
    scale = settings.get(float, "softmax_scale")
    if scale is not None or not settings.get(bool, "use_mup"):
        return scale
    power = settings.get(float, "mup_attn_scale_power", default=1.0)
    if not 0 <= power <= 2:
        raise settings.unsupported("mup_attn_scale_power")
    base_size = settings.get(float, "mup_base_head_dim") or 1.0
    return float(abs(base_size) ** 0.5 / max(1, head_size) ** power)


def _read_activation(settings: SavedSettings) -> Activation:
    flagged = [name for flag, name in ACTIVATION_FLAGS.items() if settings.get(bool, flag)]
    name = flagged[0] if flagged else settings.get(object, "activation_func", default="gelu")
    activation = _ACTIVATIONS.get(last_name(name))
    if activation is None:
        raise settings.unsupported("activation_func")
    # The fused kernels compute the tanh form, and PyTorch the exact one.
    fused = [
        settings.get(bool, key) for key in ("bias_activation_fusion", "use_te_activation_func")
    ]
    return Activation.GELU_TANH if activation == Activation.GELU and any(fused) else activation


_UNSUPPORTED_FOR_EXPERTS = (
    "moe_mlp_glu_interleave_size",
    "moe_router_force_biased",
    "moe_router_force_load_balancing",
    "moe_router_topk_limited_devices",
    "moe_shared_expert_glu_interleave_size",
    "moe_shortcut_connection",
    "moe_use_norm_before_up_proj",
)
_BALANCING = "moe_router_load_balancing_type"
_ONLY_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "noaux_tc", "none")


def read_experts(settings: SavedSettings, mlp: MlpConfig) -> MoeConfig | None:
    settings.refuse(*_UNSUPPORTED_FOR_EXPERTS)
    num_experts = settings.get(int, "num_moe_experts")
    if not num_experts:
        return None
    for name in ("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor"):
        if capacity := settings.get(float, name):
            settings.notes.append(
                f"Ignoring {name}={capacity:g}: training dropped the tokens past an expert's "
                "capacity, which would make an answer depend on its batch."
            )
    shared_size = settings.get(int, "moe_shared_expert_intermediate_size") or 0
    return MoeConfig(
        num_experts=num_experts,
        size=settings.get(int, "moe_ffn_hidden_size", default=mlp.mlp_size),
        dense_size=mlp.mlp_size,
        activation=mlp.activation,
        gated=mlp.gated,
        mlp_bias=mlp.mlp_bias,
        glu_limit=mlp.glu_limit,
        glu_offset=mlp.glu_offset,
        latent_size=settings.get(int, "moe_latent_size") or 0,
        weighs_inputs=bool(settings.get(bool, "moe_apply_probs_on_input")),
        routing=_read_routing(settings),
        router_bias=bool(settings.get(bool, "moe_router_bias")),
        choice_bias=bool(settings.get(bool, "moe_router_enable_expert_bias")),
        shared_size=shared_size,
        shared_gate=bool(settings.get(bool, "moe_shared_expert_gate") and shared_size),
    )


def _read_routing(settings: SavedSettings) -> Routing:
    top_k = settings.get(int, "moe_router_topk", default=2)
    balancing = settings.get(object, _BALANCING, default="aux_loss")
    kinds = balancing if isinstance(balancing, list) else [balancing]
    if kinds == ["sinkhorn"]:
        return Routing(top_k, sigmoid=top_k == 1, renormalize=False)
    if any(kind not in _ONLY_LOSSES for kind in kinds):
        raise settings.unsupported(_BALANCING)

    settings.refuse("moe_router_score_function", harmless=["softmax", "sigmoid", "sqrtsoftplus"])
    score = settings.get(str, "moe_router_score_function", default="softmax")
    sigmoid = score != "softmax"  # the other score is treated alike
    softmax_first = settings.get(bool, "moe_router_pre_softmax", default=False)
    if not sigmoid:
        settings.refuse("moe_router_enable_expert_bias")
    # ERNIE's router gives the sigmoid the log-odds of a softmax.
    is_softmax = settings.get(bool, "moe_router_gives_log_odds")
    routing = Routing(
        top_k,
        sigmoid=score == "sigmoid" and not is_softmax,
        sqrt_softplus=score == "sqrtsoftplus",
        renormalize=top_k > 1 if sigmoid else not softmax_first,
        scale=settings.get(float, "moe_router_topk_scaling_factor") or 1.0,
    )
    num_groups = settings.get(int, "moe_router_num_groups") or 1
    top_groups = settings.get(int, "moe_router_group_topk")
    if not top_groups or top_groups == num_groups:
        return routing
    return replace(
        routing,
        num_groups=num_groups,
        top_groups=top_groups,
        group_score_size=top_k // top_groups,
        groups_by_logits=not sigmoid and not softmax_first,
    )


def read_layer_pattern(
    settings: SavedSettings, name: str, num_layers: int, rule: Callable[[int, int], object]
) -> list[bool] | None:
    """A 0 or 1 for each layer, or a period, which `rule(layer, period)` interprets."""
    match settings.get(object, name):
        case None:
            return None
        case int(period) if period > 0:
            return [bool(rule(layer, period)) for layer in range(num_layers)]
        case [*flags] if len(flags) == num_layers and all(flag in (0, 1) for flag in flags):
            return [bool(flag) for flag in flags]
    raise settings.unsupported(
        name, f"is not a period, or a 0 or 1 for each of {num_layers} layers"
    )
