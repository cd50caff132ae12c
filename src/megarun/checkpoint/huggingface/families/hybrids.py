"""Families with recurrent layers."""

from megarun.checkpoint.huggingface.families.deepseek import SIGMOID_ROUTING
from megarun.checkpoint.huggingface.families.moe import QWEN_EXPERTS
from megarun.checkpoint.huggingface.family import (
    ATTENTION_BIAS,
    BASE,
    Family,
    FamilySettings,
    Saved,
    fused,
    in_layer,
    like,
    mlp_modules,
    mtp_modules,
)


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
    local_layer_type="linear_attention",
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
