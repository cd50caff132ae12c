"""Families whose sublayers do more than add to one residual stream."""

from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.families.deepseek import EXPERT_COUNT
from megarun.checkpoint.huggingface.families.hybrids import QWEN3_5_MOE
from megarun.checkpoint.huggingface.family import (
    ATTENTION_BIAS,
    BASE,
    Family,
    FamilySettings,
    Saved,
    in_layer,
    like,
)
from megarun.checkpoint.huggingface.rope import (
    read_scaled,
    report_unread_names,
    write_rope_scaling,
)
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.compressed_attention import CompressedAttentionConfig
from megarun.model.layers.indexer import IndexerConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.ngram import NgramConfig, with_ngrams
from megarun.model.layers.recurrent import DeltaNetConfig
from megarun.model.rope import Rotary
from megarun.model.streams import GatedStreams, SinkhornStreams

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_INDEXED = "indexed_attention"
_USUAL_RATIOS = {_SLIDING: 0, _SPARSE: 4, _HEAVY: 128}


def _without_predictors(modules: Any) -> dict[str, str]:
    """Those of these families are built otherwise than megarun's, and are not read."""
    return {name: saved for name, saved in modules.items() if not name.startswith("mtp_layers")}


# DeepSeek V4


def _v4_kinds(settings: FamilySettings) -> list[str]:
    """Releases list ratios instead, with one more for the predictor."""
    count, saved = settings.require(int, "num_hidden_layers"), settings.saved
    kinds = {ratio: kind for kind, ratio in _USUAL_RATIOS.items()}
    listed, ratios = saved.get(list, "layer_types"), saved.get(list, "compress_ratios")
    if listed is None and ratios is not None:
        if any(ratio not in tuple(kinds) for ratio in ratios):
            raise saved.unsupported("compress_ratios")
        listed = [kinds[ratio] for ratio in ratios]
    usual = [_SPARSE if index > 1 and index % 2 else _HEAVY for index in range(count)]
    return (usual if listed is None else listed)[:count]


def _v4_mlp_kinds(settings: FamilySettings) -> list[str]:
    count = settings.require(int, "num_hidden_layers")
    num_hashed = settings.saved.get(int, "num_hash_layers", default=3)
    usual = ["hash_moe" if index < num_hashed else "moe" for index in range(count)]
    return (settings.saved.get(list, "mlp_layer_types") or usual)[:count]


def _v4_ratios(saved: SavedSettings) -> dict[str, int]:
    rates = SavedSettings(
        [SettingsSource("compress_rates", saved.get(dict, "compress_rates") or {})]
    )
    return {
        _SLIDING: 0,
        _SPARSE: saved.get(int, "compress_rate_csa") or rates.get(int, _SPARSE) or 4,
        _HEAVY: saved.get(int, "compress_rate_hca") or rates.get(int, _HEAVY) or 128,
    }


def _v4_rotaries(settings: FamilySettings, head_size: int) -> list[Rotary | None]:
    """Of the layers with only a window, and of the others, which alone are stretched."""
    saved = settings.saved
    num_dims = saved.get(int, "qk_rope_head_dim", default=head_size // 8)
    share = saved.get(float, "partial_rotary_factor") or num_dims / max(1, head_size)
    bases = saved.get(float, "rope_theta", default=1e4), settings.require(float, "pool_theta")
    nested = saved.get(dict, "rope_scaling", "rope_parameters") or {}
    both: list[Any] = [nested.get(name) for name in ("main", "compress")]
    if not all(isinstance(each, dict) for each in both):
        usual = {"partial_rotary_factor": share}
        stretched = {"attention_factor": 1.0} | nested | usual | {"rope_theta": bases[1]}
        both = [usual | {"rope_theta": bases[0]}, stretched]
    rotaries, length = [], settings.require(int, "max_position_embeddings")
    for values in both:
        report_unread_names(saved, "config.json", "rope_parameters", values)
        own = SavedSettings([SettingsSource("rope_parameters", values)])
        num_dims = int(head_size * own.get(float, "partial_rotary_factor", default=1.0))
        rotaries.append(read_scaled(own, num_dims, own.require(float, "rope_theta"), length).rotary)
    return rotaries


def _deepseek_v4(settings: FamilySettings, config: ModelConfig) -> ModelConfig:
    count, head_size = config.num_layers, settings.require(int, "head_dim")
    kinds = settings.by_layer("attention_kinds", count, tuple(_USUAL_RATIOS)) or []
    mlp_kinds = settings.by_layer("mlp_kinds", count, ("moe", "hash_moe")) or []
    ratios, rotaries = _v4_ratios(settings.saved), _v4_rotaries(settings, head_size)
    indexer = IndexerConfig(
        num_heads=settings.require(int, "index_n_heads"),
        head_size=settings.require(int, "index_head_dim"),
        top_k=settings.require(int, "num_selected"),
        norm_epsilon=None,
        ratio=ratios[_SPARSE],
    )
    if not (experts := config.first(MoeConfig)):
        raise settings.unsupported("num_experts")
    experts = replace(experts, routing=replace(experts.routing, sqrt_softplus=True))
    hashed = replace(experts, choice_bias=False, hash_routing=True)
    layers = []
    for kind, mlp_kind in zip(kinds, mlp_kinds, strict=True):
        attention = CompressedAttentionConfig(
            num_heads=settings.require(int, "num_attention_heads"),
            head_size=head_size,
            rotary=rotaries[kind != _SLIDING],
            window=settings.require(int, "sliding_window"),
            indexer=indexer if kind == _SPARSE else None,
            q_lora_rank=settings.require(int, "q_lora_rank"),
            num_output_groups=settings.require(int, "o_groups"),
            output_rank=settings.require(int, "o_lora_rank"),
            ratio=ratios[kind],
        )
        layers.append((attention, hashed if mlp_kind == "hash_moe" else experts))
    streams = SinkhornStreams(
        count=settings.require(int, "hc_mult"),
        num_iterations=settings.require(int, "hc_sinkhorn_iters"),
        epsilon=settings.require(float, "hc_eps"),
    )
    return replace(config, layers=tuple(layers), streams=streams)


def _write_deepseek_v4(config: ModelConfig) -> dict[str, Any]:
    layers, streams = config.every(CompressedAttentionConfig), config.streams
    if not layers or not isinstance(streams, SinkhornStreams):
        raise CheckpointError("it has no compressed attention")
    kinds = [_SPARSE if it.indexer else _HEAVY if it.ratio else _SLIDING for it in layers]
    plain, stretched = (sorted(layers, key=lambda it: it.ratio)[at] for at in (0, -1))
    assert plain.rotary and stretched.rotary
    values = {
        "layer_types": kinds,
        "mlp_layer_types": [
            "hash_moe" if it.hash_routing else "moe" for it in config.every(MoeConfig)
        ],
        "compress_rates": {_SPARSE: 4, _HEAVY: 128}
        | {kind: it.ratio for kind, it in zip(kinds, layers, strict=True) if it.ratio},
        "rope_theta": float(plain.rotary.base),
        "compress_rope_theta": float(stretched.rotary.base),
        "rope_scaling": write_rope_scaling(stretched.rotary, stretched, DEEPSEEK_V4),
        "qk_rope_head_dim": plain.rotary.num_dims,
        "q_lora_rank": plain.q_lora_rank,
        "o_groups": plain.num_output_groups,
        "o_lora_rank": plain.output_rank,
        "num_key_value_heads": 1,
        "hc_mult": streams.count,
        "hc_sinkhorn_iters": streams.num_iterations,
        "hc_eps": streams.epsilon,
        "num_nextn_predict_layers": 0,
    }
    if indexer := next((it.indexer for it in layers if it.indexer), None):
        values |= {"index_n_heads": indexer.num_heads, "index_head_dim": indexer.head_size}
        values["index_topk"] = indexer.top_k
    return values


def _sinkhorn_modules(ours: str, theirs: str) -> dict[str, str]:
    scales = (f"{ours}.{kind}_scale" for kind in ("read", "write", "carry"))
    modules = {f"{ours}.projection.weight": f"{theirs}_fn", f"{ours}.logit_bias": f"{theirs}_base"}
    return modules | dict.fromkeys(scales, f"{theirs}_scale")


def _compressor_modules(ours: str, theirs: str) -> dict[str, str]:
    parts = {"": "wkv", "_gate": "wgate", "_position_bias": "ape", "_norm": "norm"}
    return {ours + part: f"{theirs}.compressor.{saved}" for part, saved in parts.items()}


def _numbered_mlp(ours: str, theirs: str) -> dict[str, str]:
    parts = {"gate": "w1", "down": "w2", "up": "w3"}
    return {f"{ours}.{part}": f"{theirs}.{saved}" for part, saved in parts.items()}


DEEPSEEK_V4 = Family(
    model_type="deepseek_v4",
    architecture="DeepseekV4ForCausalLM",
    settings={
        **{name: it for name, it in BASE.settings.items() if name != "rope_theta"},
        "head_dim": Saved(512),
        "intermediate_size": None,
        "num_key_value_heads": 1,
        "max_position_embeddings": Saved(1 << 20),
        "sliding_window": Saved(128),
        "attention_kinds": _v4_kinds,
        "mlp_kinds": _v4_mlp_kinds,
        "pool_theta": Saved(160000.0, ("compress_rope_theta",)),
        "q_lora_rank": Saved(1024),
        "o_groups": Saved(8),
        "o_lora_rank": Saved(1024),
        "index_n_heads": Saved(64),
        "index_head_dim": Saved(128),
        "num_selected": Saved(512, ("index_topk",)),
        "hc_mult": Saved(4),
        "hc_sinkhorn_iters": Saved(20),
        "hc_eps": Saved(1e-6),
        "num_experts": Saved(256, ("n_routed_experts", *EXPERT_COUNT)),
        "num_experts_per_tok": Saved(6),
        "moe_intermediate_size": Saved(2048),
        "routed_scaling_factor": Saved(1.5),
        "swiglu_limit": Saved(10.0),
        "n_shared_experts": 1,
        **dict.fromkeys(("norm_topk_prob", "choice_bias", "saved_without_prefix"), True),
    },
    modules={
        "embedding": "model.embed",
        "final_norm": "model.norm",
        "output": "lm_head",
        **_sinkhorn_modules("final_streams", "model.hc_head"),
        **in_layer(
            {
                **_sinkhorn_modules("mixer_streams", "hc_attn"),
                "attention_norm": "attn_norm",
                "attention.query_down": "attn.wq_a",
                "attention.query_norm": "attn.q_norm",
                "attention.query_up": "attn.wq_b",
                "attention.latent_down": "attn.wkv",
                "attention.latent_norm": "attn.kv_norm",
                **_compressor_modules("attention.pool", "attn"),
                **_compressor_modules("attention.index_key", "attn.indexer"),
                "attention.index_query": "attn.indexer.wq_b",
                "attention.index_weights": "attn.indexer.weights_proj",
                "attention.sinks": "attn.attn_sink",
                "attention.output_down": "attn.wo_a",
                "attention.output": "attn.wo_b",
                **_sinkhorn_modules("mlp_streams", "hc_ffn"),
                "mlp_norm": "ffn_norm",
                "mlp.router": "ffn.gate",
                "mlp.router.choice_bias": "ffn.gate.bias",
                "mlp.router.experts_by_id": "ffn.gate.tid2eid",
                **_numbered_mlp("mlp.shared", "ffn.shared_experts"),
                **_numbered_mlp("mlp.experts.#", "ffn.experts.#"),
            }
        ),
    },
    # In this order, since `save_pretrained` turns only some of them back.
    other_names={
        "model.embed_tokens.": "model.embed.",
        "model.head.": "lm_head.",
        "hc_head.hc_": "hc_head_",
        ".attn_hc.": ".hc_attn_",
        ".ffn_hc.": ".hc_ffn_",
        ".input_layernorm.": ".attn_norm.",
        ".post_attention_layernorm.": ".ffn_norm.",
        ".self_attn.": ".attn.",
        ".mlp.": ".ffn.",
        ".compressor.indexer.": ".indexer.compressor.",
        ".indexer.compressor.scorer.": ".indexer.",
        ".indexer.compressor.q_b_proj.": ".indexer.wq_b.",
        ".compressor.kv_norm.": ".compressor.norm.",
        ".compressor.gate_proj.": ".compressor.wgate.",
        ".attn.norm.": ".attn.kv_norm.",
        ".position_bias": ".ape",
        ".q_a_proj.": ".wq_a.",
        ".q_a_norm.": ".q_norm.",
        ".q_b_proj.": ".wq_b.",
        ".kv_proj.": ".wkv.",
        ".o_a_proj.": ".wo_a.",
        ".o_b_proj.": ".wo_b.",
        ".sinks": ".attn_sink",
        ".e_score_correction_bias": ".bias",
        ".gate_proj.": ".w1.",
        ".down_proj.": ".w2.",
        ".up_proj.": ".w3.",
    },
    refused={
        **dict.fromkeys(("attention_bias", "mlp_bias"), ()),
        **dict.fromkeys(("num_key_value_heads", "n_shared_experts"), (1,)),
        "scoring_func": ("sqrtsoftplus",),
        "topk_method": ("noaux_tc",),
    },
    required=("norm_topk_prob",),
    copies=("expert_dtype",),
    own_maths=_deepseek_v4,
    written=_write_deepseek_v4,
)


# Qwen4-Exp


def _qwen4_kinds(settings: FamilySettings) -> list[str] | None:
    kinds = settings.saved.get(list, "layer_types")
    return kinds and [_FULL if kind == _INDEXED else kind for kind in kinds]


def _first_end_id(settings: FamilySettings) -> int:
    match settings.saved.get(object, "ngram_end_id", "eos_token_id"):
        case int(end_id) | [int(end_id), *_]:
            return end_id
    raise settings.saved.unsupported("eos_token_id", "does not say where n-grams end")


def _qwen4(settings: FamilySettings, config: ModelConfig) -> ModelConfig:
    gate = settings.get(str, "output_gate_type") or "silu"
    if gate not in ("silu", "sigmoid"):
        raise settings.unsupported("output_gate_type")
    config = config.changing(DeltaNetConfig, lambda it: replace(it, sigmoid_gate=gate == "sigmoid"))
    if config.first(AttentionConfig):
        indexer = IndexerConfig.of_blocks(
            *(settings.require(int, f"indexer_{name}") for name in _OF_BLOCKS)
        )
        config = config.changing(AttentionConfig, lambda it: replace(it, indexer=indexer))
    count, rank = settings.require(int, "hc_count"), settings.require(int, "hc_lowrank")
    layers = config.layers
    if numbers := settings.get(list, "ple_layer_ids"):
        ngrams = NgramConfig(
            size=settings.get(int, "ple_embed_dim") or config.hidden_size,
            end_id=_first_end_id(settings),
            num_streams=count,
            hidden_size=config.hidden_size,
            **{ours: settings.require(int, theirs) for ours, theirs in _OF_NGRAMS.items()},
        )
        layers = with_ngrams(layers, numbers, ngrams)
    return replace(config, layers=layers, streams=GatedStreams(count=count, gate_rank=rank))


def _write_qwen4(config: ModelConfig) -> dict[str, Any]:
    if not isinstance(streams := config.streams, GatedStreams):
        raise CheckpointError("it has no gated streams")
    attends = [any(isinstance(it, AttentionConfig) for it in layer) for layer in config.layers]
    delta_net, attention = config.first(DeltaNetConfig), config.first(AttentionConfig)
    values: dict[str, Any] = {
        "layer_types": [_INDEXED if each else _LINEAR for each in attends],
        "output_gate_type": "sigmoid" if delta_net and delta_net.sigmoid_gate else "silu",
        "hc_count": streams.count,
        "hc_lowrank": streams.gate_rank,
    }
    if attention and (it := attention.indexer):
        sizes = it.num_heads, it.head_size, it.top_k * it.ratio, it.ratio
        values |= {f"indexer_{name}": size for name, size in zip(_OF_BLOCKS, sizes, strict=True)}
        values["indexer_kv_heads"] = 1
    if ngrams := config.first(NgramConfig):
        values |= {theirs: getattr(ngrams, ours) for ours, theirs in _OF_NGRAMS.items()}
        values |= {"ple_embed_dim": ngrams.size, "eos_token_id": ngrams.end_id}
        values["ple_layer_ids"] = [
            number for number, layer in enumerate(config.layers, 1) if layer[0].slot == "ngram"
        ]
    return values


def _gated_modules(ours: str, theirs: str) -> dict[str, str]:
    parts = {
        "stream_norm": "hc_norm",
        "gate_down": "input_mix_weight_down",
        "gate_up": "input_mix_weight_up",
        "write": "block_inject_weight",
    }
    return {f"{ours}.{part}": f"{theirs}.{saved}" for part, saved in parts.items()}


_OF_BLOCKS = ("n_heads", "head_dim", "budget", "compress_ratio")
_OF_NGRAMS = {
    "longest": "ngram_size",
    "heads_per_length": "heads_per_ngram",
    "least_rows": "ngram_vocab_size_base",
    "rows_multiple": "make_ngram_vocab_size_divisible_by",
    "conv_width": "ple_conv_kernel_size",
}
QWEN4_EXP = like(
    replace(QWEN3_5_MOE, modules=_without_predictors(QWEN3_5_MOE.modules)),
    "qwen4_exp_text",
    "Qwen4ExpForCausalLM",
    {
        "partial_rotary_factor": Saved(1.0),
        "layer_types": _qwen4_kinds,
        "num_experts": Saved(512),
        "num_experts_per_tok": Saved(10),
        "norm_topk_prob": Saved(True),
        "output_gate_type": Saved(),
        "hc_count": Saved(4),
        "hc_lowrank": Saved(320),
        **{f"indexer_{name}": Saved() for name in _OF_BLOCKS},
        "ple_layer_ids": Saved(),
        "ple_embed_dim": Saved(),
        "ple_conv_kernel_size": Saved(4),
        "ngram_size": Saved(3),
        "heads_per_ngram": Saved(8),
        "ngram_vocab_size_base": Saved(20_000_000),
        "make_ngram_vocab_size_divisible_by": Saved(128),
    },
    _gated_modules("final_streams", "model.hyper_connection_mixer")
    | in_layer(
        {
            **_gated_modules("mixer_streams", "attn_hyper_connection"),
            **_gated_modules("mlp_streams", "mlp_hyper_connection"),
            "attention.index_query": "self_attn.indexer.index_qk_proj",
            "attention.index_key": "self_attn.indexer.index_qk_proj",
            "attention.index_query_norm": "self_attn.indexer.q_layernorm",
            "attention.index_key_norm": "self_attn.indexer.k_layernorm",
            "ngram.multipliers": "ple.ple_embedding.layer_multipliers",
            "ngram.moduli": "ple.ple_embedding.ngram_heads_vocab_sizes",
            "ngram.offsets": "ple.ple_embedding.ngram_heads_offsets",
            "ngram.table": "ple.ple_embedding.ngram_embedding",
            "ngram.key": "ple.key_proj",
            "ngram.value": "ple.value_proj",
            "ngram.query_norm": "ple.norm_query",
            "ngram.key_norm": "ple.norm_key",
            "ngram.value_norm": "ple.norm_conv",
            "ngram.conv_value": "ple.conv1d",
        }
    ),
    refused={"indexer_kv_heads": (1,)},
    # The tensors hold what these decide.
    copies=("seed", "split_ngram_parts", "number_of_conv_states"),
    own_maths=_qwen4,
    written=_write_qwen4,
)


# Muse Spark


def _every_fourth_from_the_end(settings: FamilySettings, last: Any, others: Any) -> list[Any]:
    count = settings.require(int, "num_hidden_layers")
    return [others if (count - 1 - index) % 4 else last for index in range(count)]


def _muse_spark_layer(settings: FamilySettings, index: int, kinds: list[str]) -> dict[str, Any]:
    """transformers reads only whether a layer's base is 0."""
    bases = settings.require(list, "layer_rope_theta")
    if len(bases) != len(kinds):
        raise settings.unsupported("layer_rope_theta")
    return {"has_no_rope": not bases[index]}


def _muse_spark(settings: FamilySettings, config: ModelConfig) -> ModelConfig:
    config = replace(config, post_norm_epsilon=settings.require(float, "post_norm_eps"))
    return with_muse_sparks_norms(config, settings.require(float, "residual_gate_temperature"))


def with_muse_sparks_norms(config: ModelConfig, temperature: float) -> ModelConfig:
    """Its routers' logits are scaled as the model's are."""
    scale, epsilon = config.logit_scale, config.post_norm_epsilon
    config = config.changing(
        MoeConfig, lambda it: replace(it, router_scale=scale, output_norm_epsilon=epsilon)
    )
    config = config.changing(
        AttentionConfig,
        lambda it: replace(it, qk_norm=True, qk_norm_weightless=True, head_output_norm=True),
    )
    return replace(config, weightless_embedding_norm=True, residual_gate_temperature=temperature)


MUSE_SPARK = like(
    replace(BASE, modules=_without_predictors(BASE.modules)),
    "muse_spark_text",
    "MuseSparkForConditionalGeneration",
    {
        **ATTENTION_BIAS,
        "head_dim": Saved(64),
        "num_key_value_heads": Saved(16),
        "max_position_embeddings": Saved(1 << 20),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "post_norm_eps": Saved(1e-8),
        "rope_theta": Saved(500000.0),
        "sliding_window": Saved(2048),
        "layer_types": Saved(lambda it: _every_fourth_from_the_end(it, _FULL, _SLIDING)),
        "layer_rope_theta": Saved(lambda it: _every_fourth_from_the_end(it, 0, 1)),
        "score_gain": Saved(5.4730064863875, ("qk_scale_factor",)),
        "lm_head_multiplier": Saved(0.1767766952966369, ("output_multiplier",)),
        "final_logit_softcapping": Saved(20.0),
        "residual_gate_temperature": Saved(0.3),
        "mlp_layer_types": Saved(),
        "num_experts": Saved(256, ("num_local_experts",)),
        "num_experts_per_tok": Saved(8),
        "moe_intermediate_size": Saved(4096),
        "moe_latent_size": Saved(4096, ("moe_hidden_size",)),
        "routed_scaling_factor": Saved(1.0),
        **dict.fromkeys(("sigmoid_routing", "norm_topk_prob", "choice_bias"), True),
        **dict.fromkeys(("output_gate", "zero_centered_norms", "plain_final_norm"), True),
        **dict.fromkeys(("stacked_experts", "stacked_as_linears"), True),
    },
    in_layer(
        {
            "attention.gate": "self_attn.gate_proj",
            "attention_residual_gate": "post_attention_residual_gate.gate",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp.latent_in": "mlp.pre_expert_proj",
            "mlp.latent_norm": "mlp.pre_expert_norm",
            "mlp.expert_norm": "mlp.experts.post_expert_norm",
            "mlp.latent_out": "mlp.post_expert_proj",
            "mlp_post_norm": "post_feedforward_layernorm",
            "mlp_residual_gate": "post_feedforward_residual_gate.gate",
        }
    ),
    refused={"attention_bias": ()},
    in_layer=_muse_spark_layer,
    own_maths=_muse_spark,
    is_exported=False,
)
