"""DeepSeek V4: compressed attention, hash routing and hyper-connections."""

from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.families.deepseek import EXPERT_COUNT
from megarun.checkpoint.huggingface.family import (
    BASE,
    SLIDING,
    Family,
    FamilySettings,
    Saved,
    in_layer,
)
from megarun.checkpoint.huggingface.rope import (
    SCALING_NAMES,
    read_scaled,
    report_unread_names,
    write_rope_scaling,
)
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.compressed_attention import CompressedAttentionConfig
from megarun.model.layers.indexer import IndexerConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.rope import Rotary
from megarun.model.streams import SinkhornStreams

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_USUAL_RATIOS = {SLIDING: 0, _SPARSE: 4, _HEAVY: 128}


def _read_attention_kinds(settings: FamilySettings) -> list[str]:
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


def _read_mlp_kinds(settings: FamilySettings) -> list[str]:
    count = settings.require(int, "num_hidden_layers")
    num_hashed = settings.saved.get(int, "num_hash_layers", default=3)
    usual = ["hash_moe" if index < num_hashed else "moe" for index in range(count)]
    return (settings.saved.get(list, "mlp_layer_types") or usual)[:count]


def _read_ratios(saved: SavedSettings) -> dict[str, int]:
    rates = SavedSettings(
        [SettingsSource("compress_rates", saved.get(dict, "compress_rates") or {})]
    )
    return {
        SLIDING: 0,
        _SPARSE: saved.get(int, "compress_rate_csa") or rates.get(int, _SPARSE) or 4,
        _HEAVY: saved.get(int, "compress_rate_hca") or rates.get(int, _HEAVY) or 128,
    }


def _read_rotaries(settings: FamilySettings, head_size: int) -> list[Rotary | None]:
    """Of the layers with only a window, and of the others, which alone are stretched."""
    saved = settings.saved
    num_dims = saved.get(int, "qk_rope_head_dim", default=head_size // 8)
    share = saved.get(float, "partial_rotary_factor")
    if not share or saved.is_overridden("qk_rope_head_dim"):
        share = num_dims / max(1, head_size)
    bases = saved.get(float, "rope_theta", default=1e4), settings.require(float, "pool_theta")
    nested = saved.get(dict, "rope_scaling", "rope_parameters") or {}
    both: list[Any] = [nested.get(name) for name in ("main", "compress")]
    if not all(isinstance(each, dict) for each in both):
        usual = {"partial_rotary_factor": share}
        stretched = {"attention_factor": 1.0} | nested | usual | {"rope_theta": bases[1]}
        both = [usual | {"rope_theta": bases[0]}, stretched]
    rotaries, length = [], settings.require(int, "max_position_embeddings")
    for nested, base_name in zip(both, ("rope_theta", "compress_rope_theta"), strict=True):
        report_unread_names(saved, "config.json", "rope_parameters", nested)
        values = dict(nested)
        # The user's settings beat the nested ones.
        if saved.is_overridden(base_name):
            values["rope_theta"] = saved.require(float, base_name)
        if any(map(saved.is_overridden, ("qk_rope_head_dim", "partial_rotary_factor"))):
            values["partial_rotary_factor"] = share
        if base_name == "compress_rope_theta":
            values |= {it: saved.get(object, it) for it in SCALING_NAMES if saved.is_overridden(it)}
        own = SavedSettings([SettingsSource("rope_parameters", values)])
        num_dims = int(head_size * own.get(float, "partial_rotary_factor", default=1.0))
        rotaries.append(read_scaled(own, num_dims, own.require(float, "rope_theta"), length).rotary)
    return rotaries


def _deepseek_v4(settings: FamilySettings, config: ModelConfig) -> ModelConfig:
    count, head_size = config.num_layers, settings.require(int, "head_dim")
    kinds = settings.by_layer("attention_kinds", count, tuple(_USUAL_RATIOS)) or []
    mlp_kinds = settings.by_layer("mlp_kinds", count, ("moe", "hash_moe")) or []
    ratios, rotaries = _read_ratios(settings.saved), _read_rotaries(settings, head_size)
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
            rotary=rotaries[kind != SLIDING],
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
    kinds = [_SPARSE if it.indexer else _HEAVY if it.ratio else SLIDING for it in layers]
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
        "attention_kinds": _read_attention_kinds,
        "mlp_kinds": _read_mlp_kinds,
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
