"""Families whose attention differs by the type of layer: MiMo-V2, Gemma 4, Step 3.5 and Beam."""

from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.families.deepseek import (
    EXPERT_COUNT,
    OTHER_ROUTING,
    SIGMOID_ROUTING,
)
from megarun.checkpoint.huggingface.families.dense import GEMMA2, GEMMA3
from megarun.checkpoint.huggingface.family import (
    BASE,
    FULL,
    SLIDING,
    FamilySettings,
    Saved,
    in_layer,
    like,
    mlp_modules,
)
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.layer_input import LayerInputConfig
from megarun.model.layers.mlp import MlpConfig
from megarun.model.layers.moe import MoeConfig

_BY_TYPE = {"rope_by_layer_type": True, "rope_local_base_freq": 10000.0}


def _count(settings: FamilySettings) -> int:
    return settings.require(int, "num_hidden_layers")


def _flags(settings: FamilySettings, name: str, off: str, on: str) -> list[str] | None:
    flags = settings.saved.get(list, name)
    if any(flag not in (0, 1) for flag in flags or ()):
        raise settings.saved.unsupported(name)
    return flags and [on if flag else off for flag in flags[: _count(settings)]]


def _every_sixth_is_full(settings: FamilySettings, also: int) -> list[str]:
    count = _count(settings)
    return [FULL if index % 6 == 5 or index == also % count else SLIDING for index in range(count)]


def _dense_then_sparse(settings: FamilySettings, num_dense: int) -> list[str]:
    return ["dense" if index < num_dense else "sparse" for index in range(_count(settings))]


def _own_settings(settings: FamilySettings, index: int, *allowed: str) -> dict[str, int] | None:
    """A layer's entry in `per_layer_config`, whose keys may have leading zeros."""
    layers = settings.get(dict, "per_layer_config")
    if layers is None:
        return None
    own: object = next(
        (it for key, it in layers.items() if f"{key}".lstrip("0") == f"{index or ''}"), {}
    )
    if not isinstance(own, dict) or any(
        name not in allowed or type(value) is not int for name, value in own.items()
    ):
        raise settings.unsupported("per_layer_config")
    return own


def _of_each_type(config: ModelConfig) -> tuple[AttentionConfig, AttentionConfig]:
    """A full layer's and a windowed one's, as far as the model has both."""
    layers = sorted(config.every(AttentionConfig), key=lambda it: it.window is not None)
    if not layers:
        raise CheckpointError("the model has no grouped-query attention")
    return layers[0], layers[-1]


def _mimo_window(settings: FamilySettings) -> int:
    """As transformers has it, `sliding_window_size` leaves out the token itself."""
    size = settings.saved.get(int, "sliding_window_size")
    return settings.saved.get(int, "sliding_window", default=129) if size is None else size + 1


def _mimo_layer(settings: FamilySettings, index: int, kinds: list[str]) -> dict[str, Any]:
    saved = settings.saved
    if kinds[index] == FULL:
        return {"sinks": saved.get(bool, "add_full_attention_sink_bias")}
    names = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    usual = {name: settings.require(int, name) for name in names}
    usual["num_key_value_heads"] *= 2
    own = {name: saved.get(int, f"swa_{name}", default=value) for name, value in usual.items()}
    return own | {"sinks": saved.get(bool, "add_swa_attention_sink_bias", default=True)}


def _write_mimo(config: ModelConfig) -> dict[str, Any]:
    full, windowed = _of_each_type(config)
    groups = full.num_kv_heads // (2 if full.window else 1)
    return {"num_key_value_heads": groups, "sliding_window": windowed.window or 129}


MIMO_V2_FLASH = like(
    BASE,
    "mimo_v2_flash",
    "MiMoV2FlashForCausalLM",
    {
        **SIGMOID_ROUTING,
        **_BY_TYPE,
        "num_key_value_heads": Saved(4),
        "head_dim": Saved(192),
        "v_head_dim": Saved(128),
        "attention_value_scale": Saved(0.707),
        "max_position_embeddings": Saved(131072),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps", "layernorm_epsilon")),
        "rope_theta": Saved(5e6),
        "rope_local_base_freq": lambda it: it.saved.get(float, "swa_rope_theta", default=10000.0),
        "partial_rotary_factor": Saved(0.334),
        "local_rotary_factor": lambda it: it.get(float, "partial_rotary_factor"),
        "sliding_window": _mimo_window,
        "layer_types": Saved(
            lambda it: (
                _flags(it, "hybrid_layer_pattern", FULL, SLIDING) or _every_sixth_is_full(it, 0)
            )
        ),
        "mlp_layer_types": Saved(
            lambda it: _flags(it, "moe_layer_freq", "dense", "sparse") or _dense_then_sparse(it, 1)
        ),
        "num_experts": Saved(256, ("n_routed_experts", "num_local_experts")),
        "num_experts_per_tok": Saved(8),
        "moe_intermediate_size": Saved(2048),
        "routed_scaling_factor": Saved(1.0),
    },
    in_layer({"attention.sinks": "self_attn.attention_sink_bias"}),
    other_names={".self_attn.sinks": ".self_attn.attention_sink_bias"},
    refused={**OTHER_ROUTING, "attention_bias": (), "n_shared_experts": ()},
    copies=("attention_chunk_size", "hybrid_layer_pattern", "moe_layer_freq"),
    in_layer=_mimo_layer,
    written=_write_mimo,
    megatron_differs="Bridge's window is one token shorter",
)


def _gemma_layer_types(settings: FamilySettings) -> list[str]:
    kinds = settings.saved.get(list, "layer_types") or _every_sixth_is_full(settings, -1)
    return [*kinds[:-1], FULL]


def _gemma_layer(settings: FamilySettings, index: int, kinds: list[str]) -> dict[str, Any]:
    values_from_keys = settings.is_on("attention_k_eq_v") and kinds[index] == FULL
    own: dict[str, Any] | None = _own_settings(settings, index, "head_dim", "num_key_value_heads")
    if own is None and kinds[index] == FULL:
        own = {"head_dim": settings.require(int, "global_head_dim")}
        if values_from_keys and (groups := settings.get(int, "num_global_key_value_heads")):
            own["num_key_value_heads"] = groups
    own = {**(own or {}), "values_from_keys": values_from_keys}
    size = settings.require(int, "intermediate_size")
    first_sharing = len(kinds) - (settings.get(int, "num_kv_shared_layers") or 0)
    if index >= first_sharing:
        sources = [at for at in range(first_sharing) if kinds[at] == kinds[index]]
        if not sources:
            raise settings.unsupported("num_kv_shared_layers")
        own["shares_cache_of"] = sources[-1]
        size *= 2 if settings.is_on("use_double_wide_mlp") else 1
    return own | {"intermediate_size": size, "shared_expert_intermediate_size": size}


def _write_gemma(config: ModelConfig) -> dict[str, Any]:
    full, windowed = _of_each_type(config)
    sizes = [it.mlp_size for it in config.every(MlpConfig)]
    sizes += [it.shared_size for it in config.every(MoeConfig)]
    inputs = config.first(LayerInputConfig)
    return {
        "head_dim": windowed.head_size,
        "global_head_dim": full.head_size,
        "num_key_value_heads": windowed.num_kv_heads,
        "num_global_key_value_heads": full.num_kv_heads,
        "attention_k_eq_v": full.values_from_keys,
        "sliding_window": windowed.window or 512,
        "layer_types": [SLIDING if it.window else FULL for it in config.every(AttentionConfig)],
        "num_kv_shared_layers": sum(it.continues_earlier_layer for it in config.sublayers()),
        "intermediate_size": min(sizes, default=0),
        "use_double_wide_mlp": len(set(sizes)) > 1,
        "enable_moe_block": config.first(MoeConfig) is not None,
        "hidden_size_per_layer_input": inputs.size if inputs else 0,
        "vocab_size_per_layer_input": inputs.num_rows if inputs else config.vocab_size,
    }


GEMMA4 = like(
    GEMMA3,
    "gemma4_text",
    "Gemma4ForCausalLM",
    {
        **_BY_TYPE,
        "vocab_size": Saved(262144),
        "num_hidden_layers": Saved(30),
        "sliding_window": Saved(512),
        "layer_types": _gemma_layer_types,
        "partial_rotary_factor": lambda it: it.saved.get(float, "partial_rotary_factor"),
        "default_rope": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        "per_layer_config": Saved(),
        "global_head_dim": Saved(512),
        "num_global_key_value_heads": Saved(),
        "attention_k_eq_v": Saved(False),
        "num_kv_shared_layers": Saved(0),
        "use_double_wide_mlp": Saved(False),
        "hidden_size_per_layer_input": Saved(256),
        "vocab_size_per_layer_input": Saved(262144),
        "enable_moe_block": lambda it: bool(it.saved.get(bool, "enable_moe_block")),
        "num_experts": Saved(),
        "num_experts_per_tok": Saved(None, ("top_k_experts",)),
        "moe_intermediate_size": Saved(None, ("moe_intermediate_size", "expert_intermediate_size")),
        **dict.fromkeys(("query_pre_attn_scalar", "full_attention_interval")),
        **dict.fromkeys(("scale_attn_weights", "zero_centered_norms"), False),
        **dict.fromkeys(("may_be_proportional", "value_norm", "layer_scalars"), True),
        **dict.fromkeys(("separate_norms", "norm_topk_prob"), True),
        **dict.fromkeys(("stacked_experts", "stacked_as_linears"), True),
    },
    {
        "layer_inputs.table": "model.embed_tokens_per_layer",
        "layer_inputs.projection": "model.per_layer_model_projection",
        "layer_inputs.projection_norm": "model.per_layer_projection_norm",
        **in_layer(
            {
                "scalar": "layer_scalar",
                "layer_input.gate": "per_layer_input_gate",
                "layer_input.output": "per_layer_projection",
                "layer_input_post_norm": "post_per_layer_input_norm",
                "mlp.router": "router.proj",
                "mlp.router.expert_scales": "router.per_expert_scale",
                "mlp.router_norm.weight": "router.scale",
                "mlp.routed_norm": "pre_feedforward_layernorm_2",
                "mlp.routed_post_norm": "post_feedforward_layernorm_2",
                "mlp.shared_norm": "pre_feedforward_layernorm",
                "mlp.shared_post_norm": "post_feedforward_layernorm_1",
                **mlp_modules("mlp.shared", "mlp"),
                **mlp_modules("mlp.experts.#", "experts.#"),
            }
        ),
    },
    copies=(
        *("global_head_dim", "num_global_key_value_heads", "use_double_wide_mlp"),
        "vocab_size_per_layer_input",
    ),
    in_layer=_gemma_layer,
    written=_write_gemma,
    needs_whole_heads=False,
    megatron_differs="Bridge builds some of its norms with another epsilon",
)


def _step_list(settings: FamilySettings, name: str) -> list[Any] | None:
    """The releases go on to list the layers of multi-token prediction."""
    values, count = settings.saved.get(list, name), _count(settings)
    if values and len(values) < count:
        raise CheckpointError(f"{name} has {len(values)} entries for {count} layers")
    return values[:count] if values else None


def _step_number(settings: FamilySettings, name: str, index: int, usual: float) -> float:
    """Of one layer, given for each or for all."""
    value = settings.saved.get(object, name)
    if isinstance(value, list):
        value = (_step_list(settings, name) or [None] * (index + 1))[index]
    if value is not None and not isinstance(value, int | float):
        raise settings.saved.unsupported(name)
    return float(value or usual)


def _step_experts(settings: FamilySettings) -> list[str]:
    saved = settings.saved
    if kinds := _step_list(settings, "mlp_layer_types"):
        return kinds
    if (listed := saved.get(object, "moe_layers_enum")) is not None:
        numbers = listed if isinstance(listed, list) else str(listed).split(",")
        sparse = {str(number).strip() for number in numbers}
        return ["sparse" if str(index) in sparse else "dense" for index in range(_count(settings))]
    flagged = _flags(settings, "moe_layer_freq", "dense", "sparse")
    return flagged or _dense_then_sparse(
        settings, saved.get(int, "first_k_dense_replace", default=3)
    )


def _step_layer(settings: FamilySettings, index: int, kinds: list[str]) -> dict[str, Any]:
    saved, first = settings.saved, kinds.index(kinds[index])
    own: dict[str, Any] = _own_settings(settings, index, "num_attention_heads") or {}
    other = (saved.get(dict, "attention_other_setting") or {}).get("num_attention_heads")
    heads = saved.get(int, "num_sliding_attention_heads") or other
    if not own and heads and kinds[index] == SLIDING:
        if type(heads) is not int:
            raise saved.unsupported("attention_other_setting")
        own = {"num_attention_heads": heads}
    # As in transformers, the first layer of each type speaks for the others' rotation.
    base = _step_number(settings, "rope_theta", first, 10000.0)
    share = _step_number(settings, "partial_rotary_factors", first, 1.0)
    limit = _step_number(settings, "swiglu_limits_shared", index, 0.0)
    return {
        **own,
        "usual_base": base,
        "rope_local_base_freq": base,
        "partial_rotary_factor": Saved(share),
        "local_rotary_factor": share,
        "swiglu_limit": limit or None,
        "routed_limit": _step_number(settings, "swiglu_limits", index, 0.0),
    }


def _step_base(settings: FamilySettings) -> float | None:
    if isinstance(settings.saved.peek("rope_theta"), int | float):
        return settings.saved.get(float, "rope_theta")
    return settings.get(float, "usual_base")


STEP3P5 = like(
    BASE,
    "step3p5",
    "Step3p5ForCausalLM",
    {
        **_BY_TYPE,
        "num_key_value_heads": Saved(8, ("num_attention_groups", "num_key_value_heads")),
        "head_dim": Saved(128),
        "max_position_embeddings": Saved(128000),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "hidden_act": "silu",
        "rope_theta": _step_base,
        "usual_base": 10000.0,
        "partial_rotary_factor": Saved(1.0),
        "query_pre_attn_scalar": Saved(),
        "sliding_window": Saved(),
        "per_layer_config": Saved(),
        "layer_types": lambda it: _step_list(it, "layer_types") or [FULL] * _count(it),
        "mlp_layer_types": _step_experts,
        "num_experts": Saved(288, ("moe_num_experts", "n_routed_experts", *EXPERT_COUNT)),
        "num_experts_per_tok": Saved(8, ("moe_top_k", "num_experts_per_tok")),
        "moe_intermediate_size": Saved(1280),
        "shared_expert_intermediate_size": Saved(1280, ("share_expert_dim", "share_expert_dims")),
        "routed_scaling_factor": Saved(1.0, ("moe_router_scaling_factor",)),
        **dict.fromkeys(("qk_norm", "zero_centered_norms", "output_gate", "gate_per_head"), True),
        **dict.fromkeys(("sigmoid_routing", "choice_bias", "norm_topk_prob"), True),
        "limits_activation": True,
    },
    in_layer(
        {
            "attention.gate": "self_attn.g_proj",
            "mlp.router": "moe.gate",
            "mlp.router.choice_bias": "moe.router_bias",
            **mlp_modules("mlp.experts.#", "moe.#"),
            **mlp_modules("mlp.shared", "share_expert"),
        }
    ),
    other_names={
        ".mlp.gate.e_score_correction_bias": ".moe.router_bias",
        ".mlp.gate.": ".moe.gate.",
        ".mlp.experts.": ".moe.",
        ".mlp.shared_experts.": ".share_expert.",
    },
    refused={
        **dict.fromkeys(("attention_bias", "mlp_bias"), ()),
        **dict.fromkeys(("scoring_func", "moe_router_activation"), ("sigmoid",)),
        "gating": (True, "per-head"),
    },
    required=(
        *("use_head_wise_attn_gate", "use_qk_norm", "zero_centered"),
        *("use_moe_router_bias", "norm_expert_weight"),
    ),
    copies=("need_fp32_gate", "mtp_layer_types", "mtp_mlp_layer_types", "moe_layers_enum"),
    in_layer=_step_layer,
    is_exported=False,
    megatron_differs="Megatron rotates and clamps in another way",
)


def _beam_layer(settings: FamilySettings, index: int, kinds: list[str]) -> dict[str, Any]:
    if (settings.saved.get(dict, "rope_parameters") or {}).get(FULL) is not None:
        raise settings.saved.unsupported("rope_parameters", "is not supported: full layers rotate")
    return {"has_no_rope": True, "query_power": (0.1, 2048)} if kinds[index] == FULL else {}


def _write_beam(config: ModelConfig) -> dict[str, Any]:
    rotary = _of_each_type(config)[1].rotary
    local = {"rope_type": "default", "rope_theta": float(rotary.base if rotary else 10000)}
    return {"rope_parameters": {FULL: None, SLIDING: local}}


BEAM = like(
    replace(BASE, modules=GEMMA2.modules),
    "beam",
    "BeamForCausalLM",
    {
        **SIGMOID_ROUTING,
        **_BY_TYPE,
        "num_key_value_heads": Saved(8),
        "head_dim": Saved(128),
        "max_position_embeddings": Saved(8192),
        "sliding_window": Saved(512),
        "layer_types": Saved(lambda it: _every_sixth_is_full(it, -1)),
        "mlp_layer_types": Saved(lambda it: _dense_then_sparse(it, 3)),
        "num_experts": Saved(256),
        "num_experts_per_tok": Saved(8),
        "moe_intermediate_size": Saved(2560),
        "n_group": Saved(8),
        "topk_group": Saved(4),
        "routed_scaling_factor": Saved(2.5),
        "final_logit_softcapping": Saved(30.0),
        **dict.fromkeys(("qk_norm", "output_gate", "gate_bias"), True),
        **dict.fromkeys(("post_norms", "depth_scaled_residual"), True),
    },
    in_layer(
        {"attention.gate": "self_attn.gate_proj", "attention.gate_bias": "self_attn.gate_bias"}
    ),
    refused={"attention_bias": ()},
    in_layer=_beam_layer,
    written=_write_beam,
)
