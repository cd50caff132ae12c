"""Families with recurrent layers."""

from collections.abc import Callable
from typing import Any

from megarun.checkpoint.huggingface.families.deepseek import DEEPSEEK_V3, SIGMOID_ROUTING
from megarun.checkpoint.huggingface.families.moe import QWEN_EXPERTS
from megarun.checkpoint.huggingface.family import (
    ATTENTION_BIAS,
    BASE,
    FULL,
    LINEAR,
    Family,
    FamilySettings,
    Saved,
    fused,
    in_layer,
    like,
    mlp_modules,
    mtp_modules,
)
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.mlp import MlpConfig
from megarun.model.layers.recurrent import CONVOLVED, DeltaNetConfig, MambaConfig


def _recurrent_modules(theirs: str) -> dict[str, str]:
    return {
        **fused("recurrent", f"{theirs}.conv1d", "conv_query", "conv_key", "conv_value"),
        "recurrent.a_log": f"{theirs}.A_log",
        "recurrent.dt_bias": f"{theirs}.dt_bias",
        "recurrent.output_norm": f"{theirs}.norm",
        "recurrent.output": f"{theirs}.out_proj",
    }


QWEN3_5 = like(
    BASE,
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    {
        **ATTENTION_BIAS,
        "head_dim": Saved(256),
        "num_key_value_heads": Saved(4),
        "partial_rotary_factor": Saved(0.25),
        "layer_types": Saved(),
        "full_attention_interval": Saved(4),
        "linear_conv_kernel_dim": Saved(4),
        "linear_key_head_dim": Saved(128),
        "linear_value_head_dim": Saved(128),
        "linear_num_key_heads": Saved(16),
        "linear_num_value_heads": Saved(32),
        "num_nextn_predict_layers": Saved(0, ("mtp_num_hidden_layers",)),
        **dict.fromkeys(("qk_norm", "output_gate", "zero_centered_norms"), True),
    },
    mtp_modules(
        "mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", layers="mtp.layers.#"
    )
    | in_layer(
        {
            "attention.gate": "self_attn.q_proj",
            "recurrent_norm": "input_layernorm",
            **_recurrent_modules("linear_attn"),
            **fused("recurrent", "linear_attn.in_proj_qkv"),
            "recurrent.gate": "linear_attn.in_proj_z",
            "recurrent.beta": "linear_attn.in_proj_b",
            "recurrent.dt": "linear_attn.in_proj_a",
            "mlp.shared_gate": "mlp.shared_expert_gate",
            **mlp_modules("mlp.shared", "mlp.shared_expert"),
        }
    ),
    refused={"mtp_use_dedicated_embeddings": ()},
    required=("attn_output_gate",),
    local_layer_type=LINEAR,
)
QWEN3_5_MOE = like(
    QWEN3_5,
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    {
        "num_key_value_heads": Saved(2),
        "num_experts": Saved(256),
        "num_experts_per_tok": Saved(8),
        "moe_intermediate_size": Saved(512),
        "shared_expert_intermediate_size": Saved(512),
        "norm_topk_prob": True,
        "shared_gate": True,
    },
)
QWEN3_NEXT = like(
    QWEN3_5_MOE,
    "qwen3_next",
    "Qwen3NextForCausalLM",
    {
        **QWEN_EXPERTS,
        "num_experts": Saved(512),
        "num_experts_per_tok": Saved(10),
        "norm_topk_prob": Saved(True),
        "fused_by_group": True,
    },
    in_layer(
        fused("recurrent", "linear_attn.in_proj_qkvz", "query", "key", "value", "gate")
        | fused("recurrent", "linear_attn.in_proj_ba", "beta", "dt")
    ),
)


def _count_layers(settings: FamilySettings) -> int:
    pattern = settings.require(object, "layer_pattern")
    return len(pattern) if isinstance(pattern, str | list) else 0


NEMOTRON_H = Family(
    model_type="nemotron_h",
    architecture="NemotronHForCausalLM",
    settings={
        **SIGMOID_ROUTING,
        "vocab_size": Saved(131072),
        "num_hidden_layers": Saved(_count_layers),
        "layer_pattern": Saved(None, ("hybrid_override_pattern", "layers_block_type")),
        "mtp_pattern": Saved("*E", ("mtp_hybrid_override_pattern", "mtp_layers_block_type")),
        "num_nextn_predict_layers": Saved(0),
        "hidden_size": Saved(4096),
        "intermediate_size": Saved(21504),
        "num_attention_heads": Saved(32),
        "num_key_value_heads": Saved(8),
        "head_dim": Saved(128, ("head_dim", "attention_head_dim")),
        "max_position_embeddings": Saved(4096),
        "tie_word_embeddings": Saved(False),
        "norm_epsilon": Saved(1e-5, ("layer_norm_epsilon",)),
        "hidden_act": Saved("relu2", ("mlp_hidden_act",)),
        "scale_attn_weights": True,
        "mamba_num_heads": Saved(128),
        "mamba_head_dim": Saved(64),
        "ssm_state_size": Saved(128),
        "n_groups": Saved(8, ("n_groups", "mamba_n_groups")),
        "conv_kernel": Saved(4, ("conv_kernel", "mamba_d_conv")),
        "use_conv_bias": Saved(True, ("use_conv_bias", "mamba_conv_bias")),
        "mamba_bias": Saved(False, ("use_bias",)),
        "time_step_limit": Saved(None, ("time_step_limit", "mamba_dt_limit")),
        "num_experts": Saved(8, ("n_routed_experts", "num_local_experts")),
        "num_experts_per_tok": Saved(2),
        "moe_intermediate_size": Saved(7688),
        "shared_expert_intermediate_size": Saved(7688, ("moe_shared_expert_intermediate_size",)),
        "moe_latent_size": Saved(),
        "routed_scaling_factor": Saved(1.0),
    },
    modules={
        "embedding": "backbone.embeddings",
        "final_norm": "backbone.norm_f",
        "output": "lm_head",
        **mtp_modules("mtp.layers.#", "enorm", "hnorm", "eh_proj", "final_layernorm"),
        **in_layer(
            {
                **dict.fromkeys(("attention_norm", "recurrent_norm", "mlp_norm"), "norm"),
                "attention.query": "mixer.q_proj",
                "attention.key": "mixer.k_proj",
                "attention.value": "mixer.v_proj",
                "attention.output": "mixer.o_proj",
                **_recurrent_modules("mixer"),
                **fused("recurrent", "mixer.in_proj", "gate", "value", "key", "query", "dt"),
                "recurrent.D": "mixer.D",
                "mlp.router": "mixer.gate",
                "mlp.router.choice_bias": "mixer.gate.e_score_correction_bias",
                "mlp.latent_in": "mixer.fc1_latent_proj",
                "mlp.latent_out": "mixer.fc2_latent_proj",
                **mlp_modules("mlp", "mixer"),
                **mlp_modules("mlp.experts.#", "mixer.experts.#"),
                **mlp_modules("mlp.shared", "mixer.shared_experts"),
            },
            "backbone.layers",
        ),
    },
    other_names={"model.": "backbone."},
    refused={
        "mamba_hidden_act": ("silu", "swish"),
        **dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "sliding_window"), ()),
    },
)


def _multipliers(saved: SavedSettings, name: str, count: int) -> list[float]:
    values = saved.get(list, name) or [1.0] * count
    if len(values) != count or not all(isinstance(value, int | float) for value in values):
        raise saved.unsupported(name)
    return [float(value) for value in values]


def falcon_h1_scales(saved: SavedSettings) -> dict[str, Any]:
    """With no biases, several of its multipliers come to one. Bridge has the same names."""
    before, keys, after, mamba_before = (
        saved.get(float, f"{name}_multiplier", default=1.0)
        for name in ("attention_in", "key", "attention_out", "ssm_in")
    )
    z, x, b, c, dt = (mamba_before * it for it in _multipliers(saved, "ssm_multipliers", 5))
    gate, down = _multipliers(saved, "mlp_multipliers", 2)
    return {
        "score_gain": before**2 * keys,
        "attention_value_scale": before * after,
        "mamba_projection_scales": None if {z, x, b, c, dt} == {1} else (c, b, x, dt, z),
        "gate_scale": gate,
        "up_scale": down,
    }


def _falcon_h1_head_size(settings: FamilySettings) -> int:
    saved = settings.saved
    size = saved.get(int, "mamba_d_ssm") if saved.mentions("mamba_d_ssm") else 1024
    size = size or saved.get(int, "mamba_expand", default=2) * settings.require(int, "hidden_size")
    return size // max(1, settings.require(int, "mamba_num_heads"))


def _write_falcon_h1(config: ModelConfig) -> dict[str, Any]:
    heads, mamba = config.first(AttentionConfig), config.first(MambaConfig)
    if not (heads and mamba and (mlp := config.first(MlpConfig))):
        raise CheckpointError("the model lacks one of Falcon-H1's sublayers")
    c, b, x, dt, z = mamba.projection_scales or (1.0,) * 5
    return {
        "mamba_d_ssm": mamba.num_heads * mamba.value_size,
        "mamba_d_head": mamba.value_size,
        "mamba_rms_norm": mamba.has_norm,
        "mamba_norm_before_gate": mamba.norms_before_gate,
        "key_multiplier": heads.softmax_scale * heads.head_size**0.5,
        "attention_out_multiplier": float(heads.value_scale or 1),
        "ssm_multipliers": [z, x, b, c, dt],
        "ssm_out_multiplier": float(mamba.output_scale or 1),
        "mlp_multipliers": [float(mlp.gate_scale or 1), float(mlp.up_scale or 1)],
    }


FALCON_H1 = like(
    BASE,
    "falcon_h1",
    "FalconH1ForCausalLM",
    {
        "num_key_value_heads": Saved(8),
        "max_position_embeddings": Saved(8192),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "mamba_num_heads": Saved(128, ("mamba_n_heads",)),
        "mamba_head_dim": _falcon_h1_head_size,
        "n_groups": Saved(1, ("mamba_n_groups",)),
        "ssm_state_size": Saved(256, ("mamba_d_state",)),
        "conv_kernel": Saved(4, ("mamba_d_conv",)),
        "use_conv_bias": Saved(True, ("mamba_conv_bias",)),
        "time_step_limit": Saved(),
        "mamba_rms_norm": lambda it: bool(it.saved.get(bool, "mamba_rms_norm")),
        "mamba_norm_before_gate": Saved(True),
        "embedding_multiplier": Saved(1.0),
        "lm_head_multiplier": Saved(1.0),
        "ssm_out_multiplier": Saved(1.0),
        "parallel_mixers": True,
    },
    {
        "final_norm": "model.final_layernorm",
        **in_layer(
            {
                **_recurrent_modules("mamba"),
                **fused("recurrent", "mamba.in_proj", "gate", "value", "key", "query", "dt"),
                "recurrent.D": "mamba.D",
                "mlp_norm": "pre_ff_layernorm",
                **mlp_modules("mlp", "feed_forward"),
            }
        ),
    },
    refused={
        **dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), ()),
        "hidden_act": ("silu", "swish"),
        "attn_layer_indices": (),
    },
    required=("mamba_use_mlp",),
    copies=(
        *("mamba_d_head", "mamba_expand", "mamba_chunk_size", "mamba_norm_before_gate"),
        "mlp_expansion_factor",
    ),
    in_layer=lambda settings, index, kinds: falcon_h1_scales(settings.saved),
    written=_write_falcon_h1,
)


def _kimi_setting(name: str, nested_name: str, default: int) -> Callable[[FamilySettings], int]:
    """The releases have it in `linear_attn_config`."""

    def read(settings: FamilySettings) -> int:
        nested = settings.saved.get(dict, "linear_attn_config") or {}
        usual = settings.saved.get(int, name, default=default)
        own = SavedSettings([SettingsSource("linear_attn_config", nested)])
        return own.get(int, nested_name, default=usual)

    return read


def _kimi_layer_types(settings: FamilySettings) -> list[str]:
    indices = range(settings.require(int, "num_hidden_layers"))
    match settings.saved.get(dict, "linear_attn_config"):
        case {"full_attn_layers": list(numbers), "kda_layers": list()}:  # which count from 1
            is_full = [index + 1 in numbers for index in indices]
        case _:
            is_full = [index > 0 and index % 4 == 0 for index in indices]
    return [FULL if it else LINEAR for it in is_full]


def _write_kimi(config: ModelConfig) -> dict[str, Any]:
    if not (delta_net := config.first(DeltaNetConfig)):
        raise CheckpointError("the model has no delta attention")
    return {
        "linear_num_heads": delta_net.num_heads,
        "linear_head_dim": delta_net.key_size,
        "linear_conv_kernel_dim": delta_net.conv_width,
    }


_KIMI_HEADS = _kimi_setting("linear_num_heads", "num_heads", 32)
_KIMI_HEAD_SIZE = _kimi_setting("linear_head_dim", "head_dim", 128)
KIMI_LINEAR = like(
    DEEPSEEK_V3,
    "kimi_linear",
    "KimiLinearForCausalLM",
    {
        "max_position_embeddings": Saved(1 << 20, ("model_max_length", "max_position_embeddings")),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "q_lora_rank": Saved(),
        "has_no_rope": True,
        "rope_interleave": False,
        "layer_types": Saved(_kimi_layer_types),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), _KIMI_HEADS),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), _KIMI_HEAD_SIZE),
        "linear_conv_kernel_dim": _kimi_setting(
            "linear_conv_kernel_dim", "short_conv_kernel_size", 4
        ),
        "decays_by_key": True,
        "num_experts": Saved(256, ("num_experts", "num_local_experts")),
        "num_experts_per_tok": Saved(8, ("num_experts_per_token", "num_experts_per_tok")),
        "moe_intermediate_size": Saved(1024),
        "n_shared_experts": Saved(1, ("num_shared_experts", "n_shared_experts")),
        "norm_topk_prob": Saved(True, ("moe_renormalize", "norm_topk_prob")),
        "n_group": Saved(1, ("num_expert_group", "n_group")),
        "topk_group": Saved(1),
        "routed_scaling_factor": Saved(2.446),
        "first_k_dense_replace": Saved(1),
        "mlp_layer_types": Saved(),
        "num_nextn_predict_layers": Saved(0),
    },
    in_layer(
        {
            "recurrent_norm": "input_layernorm",
            **{f"recurrent.{it}": f"self_attn.{it[0]}_proj" for it in (*CONVOLVED, "beta")},
            **{f"recurrent.conv_{it}": f"self_attn.{it[0]}_conv1d" for it in CONVOLVED},
            "recurrent.dt_down": "self_attn.f_a_proj",
            "recurrent.dt": "self_attn.f_b_proj",
            "recurrent.gate_down": "self_attn.g_a_proj",
            "recurrent.gate": "self_attn.g_b_proj",
            "recurrent.a_log": "self_attn.A_log",
            "recurrent.dt_bias": "self_attn.dt_bias",
            "recurrent.output_norm": "self_attn.o_norm",
            "recurrent.output": "self_attn.o_proj",
            "mlp.router": "block_sparse_moe.gate",
            "mlp.router.choice_bias": "block_sparse_moe.gate.e_score_correction_bias",
            "mlp.experts.#.gate": "block_sparse_moe.experts.#.w1",
            "mlp.experts.#.down": "block_sparse_moe.experts.#.w2",
            "mlp.experts.#.up": "block_sparse_moe.experts.#.w3",
            **mlp_modules("mlp.shared", "block_sparse_moe.shared_experts"),
        }
    ),
    other_names={
        ".forget_gate.": ".",
        # transformers saves even a dense MLP under the experts' name.
        **{f".block_sparse_moe.{it}_proj.": f".mlp.{it}_proj." for it in ("gate", "up", "down")},
        **{
            f".mlp.{it}.": f".block_sparse_moe.{it}."
            for it in ("gate", "experts", "shared_experts")
        },
    },
    refused={**DEEPSEEK_V3.refused, "moe_router_activation_func": ("sigmoid",)},
    required=("mla_use_nope",),
    copies=("use_grouped_topk",),
    local_layer_type=LINEAR,
    written=_write_kimi,
)
