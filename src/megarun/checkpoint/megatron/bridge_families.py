"""What the code of some of Bridge's classes adds to the model that Megatron's settings describe."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from megarun.checkpoint.huggingface.families.hybrids import falcon_h1_scales
from megarun.checkpoint.huggingface.families.muse_spark import with_muse_sparks_norms
from megarun.checkpoint.megatron.layer_configs import read_mamba
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.errors import CheckpointError
from megarun.model.config import Layer, ModelConfig
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.base import unless_one
from megarun.model.layers.indexer import IndexerConfig
from megarun.model.layers.layer_input import LayerInputConfig
from megarun.model.layers.mlp import FeedForwardConfig, MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.ngram import NgramConfig, with_ngrams
from megarun.model.layers.recurrent import DeltaNetConfig
from megarun.model.rope import Rotary
from megarun.model.streams import GatedStreams

_FOR_TRAINING_MAMBA = ("chunk_size", "conv_init", "dt_max", "dt_min", "dt_scale", "expand")
# The tensors hold what the first two decide. The others choose kernels, or are for images or text.
_WITHOUT_EFFECT_IN_QWEN4 = (
    *("ple_seed", "ple_unigram_vocab_size", "ple_embedding_sharding"),
    *("ple_freeze_ngram_embeddings", "qsa_force_sparse", "qwen4_mrope"),
    *("bos_token_id", "eos_token_id"),
)


def _pairs(config: ModelConfig) -> list[tuple[AttentionConfig, FeedForwardConfig]]:
    pairs = []
    for layer in config.layers:
        match layer:
            case (AttentionConfig() as attention, FeedForwardConfig() as mlp):
                pairs.append((attention, mlp))
            case _:
                raise CheckpointError("each layer of this class must be attention and an MLP")
    return pairs


def _with_layers(config: ModelConfig, layers: Iterable[Layer]) -> ModelConfig:
    """These classes' predictors differ from their last layer, and are not read."""
    return replace(config, layers=tuple(layers), mtp_layers=())


def _mimo(settings: SavedSettings, config: ModelConfig) -> ModelConfig:
    value_size = settings.require(int, "v_head_dim")
    groups = {
        False: settings.require(int, "full_attn_num_query_groups"),
        True: settings.require(int, "swa_num_query_groups"),
    }
    settings.get(bool, "mtp_enabled")

    def change(attention: AttentionConfig) -> AttentionConfig:
        return replace(
            attention,
            num_kv_heads=groups[attention.window is not None],
            sinks=attention.window is not None,
            value_size=None if value_size == attention.head_size else value_size,
            value_scale=unless_one(settings.get(float, "attention_value_scale")),
        )

    return _with_layers(config, config.changing(AttentionConfig, change).layers)


def _beam(settings: SavedSettings, config: ModelConfig) -> ModelConfig:
    settings.refuse("expert_weight_format", harmless=["bf16"])
    settings.get(bool, "moe_router_fp32_params")  # routers are always in fp32 here
    has_post_norms = settings.get(bool, "post_mlp_layernorm", default=False)
    if settings.get(bool, "post_self_attn_layernorm", default=False) != has_post_norms:
        raise settings.unsupported("post_self_attn_layernorm", "differs from post_mlp_layernorm")
    has_bias, has_ssmax = (settings.get(bool, it) for it in ("attention_output_gate_bias", "ssmax"))

    def change(attention: AttentionConfig) -> AttentionConfig:
        attention = replace(attention, gate_bias=bool(has_bias))
        if attention.rotary or not has_ssmax:
            return attention
        return replace(
            attention, query_scale_strength=0.1, query_scale_period=2048, query_scale_is_power=True
        )

    return replace(
        config.changing(AttentionConfig, change),
        post_norm_epsilon=config.norm_epsilon if has_post_norms else None,
        depth_scaled_residual=bool(settings.get(bool, "depth_scaled_residual")),
    )


def _step(settings: SavedSettings, config: ModelConfig) -> ModelConfig:
    # Megatron saves the first two and never reads them. The gate is saved with a row a channel.
    for name in ("rotary_base_per_layer", "rotary_percents", "head_wise_attn_gate"):
        settings.get(object, name)
    kinds = settings.get(list, "layer_types") or []
    values = settings.get(dict, "sliding_attention_setting")
    sliding = SavedSettings([SettingsSource("sliding_attention_setting", values or {})])

    def limit(name: str, index: int) -> float | None:
        match (settings.get(list, name) or [])[index:]:
            case [] | [None | 0, *_]:
                return None
            case [int() | float() as value, *_]:
                return float(value)
        raise settings.unsupported(name)

    settings.refuse("activation_func_clamp_value")
    layers: list[Layer] = []
    for index, (attention, mlp) in enumerate(_pairs(config)):
        if kinds[index : index + 1] != ["sliding_attention"]:
            attention = replace(attention, window=None)
        elif values:
            match sliding.get(list, "window_size"), sliding.get(int, "kv_channels"):
                case [int(before), 0], attention.head_size:
                    attention = replace(
                        attention,
                        window=before + 1,
                        num_heads=sliding.require(int, "num_attention_heads"),
                        num_kv_heads=sliding.require(int, "num_query_groups"),
                    )
                case _:
                    raise settings.unsupported("sliding_attention_setting")
        mlp = replace(mlp, glu_limit=limit("swiglu_limits", index))
        shared_limit = limit("swiglu_limits_shared", index)
        if isinstance(mlp, MoeConfig) and shared_limit != mlp.glu_limit:
            mlp = replace(mlp, shared_glu_limit=shared_limit or math.inf)
        layers.append((attention, mlp))
    return _with_layers(config, layers)


def _falcon_h1(settings: SavedSettings, config: ModelConfig) -> ModelConfig:
    settings.refuse("add_bias_linear", "add_qkv_bias", "D_has_hdim")
    settings.refuse("layernorm_zero_centered_gamma")
    settings.refuse("falconh1_ratio", harmless=[1])
    for name in ("use_mamba", "use_attention", "use_mlp", "falconh1_ratio"):
        if not settings.get(object, name, default=True):
            raise settings.unsupported(name)
    for name in _FOR_TRAINING_MAMBA:
        settings.get(object, name)
    settings.require(int, "mamba_num_heads")
    scales, has_norm = falcon_h1_scales(settings), settings.get(bool, "rmsnorm", default=True)
    mamba = replace(
        read_mamba(settings, config.hidden_size),
        conv_width=settings.get(int, "d_conv", default=4),
        conv_bias=settings.get(bool, "conv_bias", default=True),
        has_norm=has_norm,
        norms_before_gate=bool(settings.get(bool, "norm_before_gate")) and has_norm,
        projection_scales=scales["mamba_projection_scales"],
        output_scale=unless_one(settings.get(float, "ssm_out_multiplier")),
    )
    layers: list[Layer] = []
    for attention, mlp in _pairs(config):
        attention = replace(
            attention,
            attention_scale=attention.softmax_scale * scales["score_gain"],
            value_scale=unless_one(scales["attention_value_scale"]),
        )
        gate_scale, up_scale = unless_one(scales["gate_scale"]), unless_one(scales["up_scale"])
        layers.append((attention, mamba, replace(mlp, gate_scale=gate_scale, up_scale=up_scale)))
    return replace(
        _with_layers(config, layers),
        parallel_mixers=True,
        embedding_scale=settings.get(float, "embedding_multiplier", default=1.0),
        logit_scale=unless_one(settings.get(float, "lm_head_multiplier")),
    )


def _gemma4_attention(
    settings: SavedSettings, attention: AttentionConfig, names: tuple[str, str, str]
) -> AttentionConfig:
    """`names` are those of the full layers' head size, groups, and share of turning dims."""
    settings.refuse("rope_scaling_factor", harmless=[1])
    settings.refuse("rope_scaling", "rotary_interleaved", "layernorm_zero_centered_gamma")
    attention = replace(attention, qk_norm=True, value_norm=True)
    size, share = settings.require(int, names[0]), settings.require(float, names[2])
    groups, values_from_keys = settings.get(int, names[1]), settings.get(bool, "attention_k_eq_v")
    if attention.window or not attention.rotary:
        return attention
    num_turning = int(share * size // 2) if share < 1 else None
    return replace(
        attention,
        head_size=size,
        num_kv_heads=groups or attention.num_kv_heads,
        values_from_keys=bool(values_from_keys),
        rotary=Rotary(size, attention.rotary.base, num_turning=num_turning),
    )


def _gemma4_dense(settings: SavedSettings, config: ModelConfig) -> ModelConfig:
    settings.refuse("layernorm_epsilon", harmless=[1e-6])  # its values' norm has that one fixed
    names = "global_kv_channels", "num_global_query_groups", "full_attention_rope_partial_factor"
    pairs = [(_gemma4_attention(settings, heads, names), mlp) for heads, mlp in _pairs(config)]
    first_sharing = len(pairs) - (settings.get(int, "num_kv_shared_layers") or 0)
    is_double_wide = settings.get(bool, "use_double_wide_mlp")
    size = settings.get(int, "per_layer_embed_dim")
    num_rows = settings.get(int, "per_layer_embed_vocab_size") or 0
    layers: list[Layer] = []
    for index, (attention, mlp) in enumerate(pairs):
        if index >= first_sharing:
            sources = [at for at in range(first_sharing) if pairs[at][0].window == attention.window]
            if not sources:
                raise settings.unsupported("num_kv_shared_layers")
            attention = replace(attention, shares_cache_of=sources[-1])
            if is_double_wide and isinstance(mlp, MlpConfig):
                mlp = replace(mlp, mlp_size=2 * mlp.mlp_size)
        layers.append((attention, mlp))
        if size:
            layers[-1] += (
                LayerInputConfig(
                    size=size, num_rows=num_rows, activation=mlp.activation, index=index
                ),
            )
    return replace(_with_layers(config, layers), layer_scalars=True)


def _gemma4_experts(settings: SavedSettings, config: ModelConfig) -> ModelConfig:
    names = "global_head_dim", "num_global_key_value_heads", "global_rotary_percent"
    layers: list[Layer] = []
    for attention, mlp in _pairs(config):
        if not isinstance(mlp, MoeConfig):
            raise settings.unsupported("moe_layer_freq")
        experts = replace(mlp, separate_norms=True, routing=replace(mlp.routing, renormalize=True))
        layers.append((_gemma4_attention(settings, attention, names), experts))
    # The norm after attention is Gemma 3's, with Transformer Engine's epsilon.
    is_same = config.post_norm_epsilon == config.norm_epsilon
    return replace(
        _with_layers(config, layers),
        layer_scalars=True,
        post_norm_epsilon=config.norm_epsilon,
        mixer_post_norm_epsilon=None if is_same else config.post_norm_epsilon,
    )


def _require_zero_centered(settings: SavedSettings) -> None:
    if not settings.get(bool, name := "layernorm_zero_centered_gamma"):
        raise settings.unsupported(name, "is not supported: this class's own norms always add 1")


def _muse_spark(settings: SavedSettings, config: ModelConfig) -> ModelConfig:
    _require_zero_centered(settings)
    settings.get(dict, "hf_config")  # only its towers for images and sound read that
    config = _with_layers(config, _pairs(config))
    config = replace(config, logit_scale=unless_one(settings.require(float, "output_multiplier")))
    return with_muse_sparks_norms(config, settings.require(float, "residual_gate_temperature"))


def _qwen4(settings: SavedSettings, config: ModelConfig) -> ModelConfig:
    _require_zero_centered(settings)
    settings.refuse("rotary_interleaved")  # which would turn the indexer's pairs too
    settings.refuse("mhc_variant", harmless=["gated_residual"])
    settings.refuse("qsa_indexer_kv_heads", harmless=[1])
    settings.refuse(name := "linear_attention_output_gate_activation", harmless=["sigmoid", "silu"])
    is_sigmoid = settings.get(str, name) == "sigmoid"
    config = config.changing(DeltaNetConfig, lambda it: replace(it, sigmoid_gate=is_sigmoid))
    for name in _WITHOUT_EFFECT_IN_QWEN4:
        settings.get(object, name)
    if settings.get(int, "qsa_indexer_budget"):
        names = "n_heads", "head_dim", "budget", "compress_ratio"
        indexer = IndexerConfig.of_blocks(
            *(settings.require(int, f"qsa_indexer_{it}") for it in names)
        )
        config = config.changing(AttentionConfig, lambda it: replace(it, indexer=indexer))
    streams = GatedStreams(
        count=settings.require(int, "mhc_num_residual_streams"),
        gate_rank=settings.require(int, "mhc_gated_residual_rank"),
    )
    layers = config.layers
    if numbers := settings.get(list, "ple_layer_ids"):
        ngrams = NgramConfig(
            size=settings.get(int, "ple_embed_dim") or config.hidden_size,
            longest=settings.require(int, "ple_ngram_size"),
            heads_per_length=settings.require(int, "ple_heads_per_ngram"),
            least_rows=settings.require(int, "ple_ngram_vocab_size_base"),
            rows_multiple=settings.require(int, "ple_ngram_vocab_divisible_by"),
            end_id=settings.require(int, "ple_eos_token_id"),
            conv_width=settings.require(int, "ple_conv_kernel_size"),
            num_streams=streams.count,
            hidden_size=config.hidden_size,
        )
        layers = with_ngrams(layers, numbers, ngrams)
    return replace(config, layers=layers, mtp_layers=(), streams=streams)


BY_CLASS: dict[str, Callable[[SavedSettings, ModelConfig], ModelConfig]] = {
    "BeamModelConfig": _beam,
    "FalconH1ModelProvider": _falcon_h1,
    "Gemma4DenseModelConfig": _gemma4_dense,
    "Gemma4ModelConfig": _gemma4_experts,
    "MiMoV2FlashModelProvider": _mimo,
    "MuseSparkModelConfig": _muse_spark,
    "Qwen4ExpModelConfig": _qwen4,
    "Step35ModelConfig": _step,
}
