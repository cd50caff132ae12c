"""Mixtures of experts that route in other ways than DeepSeek."""

from megarun.checkpoint.huggingface.families.deepseek import EXPERT_COUNT, OTHER_ROUTING
from megarun.checkpoint.huggingface.families.dense import (
    ERNIE,
    MISTRAL,
    QWEN2,
    QWEN_WINDOW,
)
from megarun.checkpoint.huggingface.family import (
    ATTENTION_BIAS,
    BASE,
    Saved,
    biases,
    in_layer,
    like,
    mlp_modules,
    share_of_rotary_dim,
)

MIXTRAL = like(
    MISTRAL,
    "mixtral",
    "MixtralForCausalLM",
    {
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "rope_theta": Saved(1e6),
        "sliding_window": Saved(),
        "num_experts": Saved(8, ("num_local_experts", "num_experts")),
        "num_experts_per_tok": Saved(2),
        "norm_topk_prob": True,
        "variant": None,
    },
    in_layer(
        {
            "mlp.router": "block_sparse_moe.gate",
            "mlp.experts.#.gate": "block_sparse_moe.experts.#.w1",
            "mlp.experts.#.down": "block_sparse_moe.experts.#.w2",
            "mlp.experts.#.up": "block_sparse_moe.experts.#.w3",
        }
    ),
    other_names={
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".down_proj.": ".w2.",
        ".up_proj.": ".w3.",
    },
)

QWEN_EXPERTS = {
    "num_experts": Saved(None, ("num_experts", "num_local_experts")),
    "moe_intermediate_size": Saved(),
    "norm_topk_prob": Saved(False),
    "decoder_sparse_step": Saved(1),
    "mlp_only_layers": Saved(),
}
QWEN2_MOE = like(
    QWEN2,
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    {
        **QWEN_EXPERTS,
        "qkv_bias": Saved(True),
        "num_experts_per_tok": Saved(4),
        "shared_expert_intermediate_size": Saved(5632),
        "shared_gate": True,
    },
    in_layer(
        {
            "mlp.shared_gate": "mlp.shared_expert_gate",
            **mlp_modules("mlp.shared", "mlp.shared_expert"),
        }
    ),
    is_windowed=lambda index, limit: index % 2 == 0 and index < limit,
)
QWEN3_MOE = like(
    BASE,
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    {
        **QWEN_WINDOW,
        **QWEN_EXPERTS,
        **ATTENTION_BIAS,
        "num_key_value_heads": Saved(4),
        "num_experts_per_tok": Saved(8),
        "qk_norm": True,
    },
    required=("use_qk_norm",),
)

ERNIE_MOE = like(
    ERNIE,
    "ernie4_5_moe",
    "Ernie4_5_MoeForCausalLM",
    {
        **dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias")),
        "head_dim": Saved(),
        "num_key_value_heads": Saved(4),
        "num_experts": Saved(64, ("moe_num_experts", "num_experts")),
        "num_experts_per_tok": Saved(6, ("moe_k", "num_experts_per_tok")),
        "moe_intermediate_size": Saved(),
        "n_shared_experts": Saved(2, ("moe_num_shared_experts",)),
        "first_k_dense_replace": Saved(1, ("moe_layer_start_index",)),
        "moe_layer_end_index": Saved(-1),
        "decoder_sparse_step": Saved(1, ("moe_layer_interval",)),
        **dict.fromkeys(("norm_topk_prob", "choice_bias", "choice_bias_as_row"), True),
    },
    in_layer({"mlp.router.choice_bias": "mlp.moe_statics.e_score_correction_bias"}),
    other_names={".gate.moe_statics.": ".moe_statics."},
    refused={"use_bias": (), "moe_norm_min": (1e-12,), "moe_gate": ("topk", "top2_fused")},
)

OLMOE = like(
    BASE,
    "olmoe",
    "OlmoeForCausalLM",
    {
        **ATTENTION_BIAS,
        "head_dim": None,
        "max_position_embeddings": Saved(4096),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "qk_norm": True,
        "qk_norm_across_heads": True,
        "num_experts": Saved(64, EXPERT_COUNT),
        "num_experts_per_tok": Saved(8),
        "norm_topk_prob": Saved(False),
    },
    refused={"clip_qkv": ()},
    needs_whole_heads=True,
)

MINIMAX_M2 = like(
    MIXTRAL,
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    {
        "head_dim": Saved(128),
        "max_position_embeddings": Saved(196608),
        "norm_epsilon": Saved(1e-6, ("rms_norm_eps",)),
        "rope_theta": Saved(5e6),
        "rotary_dim": Saved(),
        "partial_rotary_factor": Saved(share_of_rotary_dim),
        "sliding_window": None,
        "num_experts": Saved(256, ("num_local_experts", "num_experts")),
        "num_experts_per_tok": Saved(8),
        **dict.fromkeys(
            ("qk_norm", "qk_norm_across_heads", "sigmoid_routing", "choice_bias"), True
        ),
    },
    in_layer({"mlp.router.choice_bias": "block_sparse_moe.e_score_correction_bias"}),
    refused={**OTHER_ROUTING, "qk_norm_type": ("per_layer",), "shared_intermediate_size": ()},
    required=("use_qk_norm", "use_routing_bias"),
)

GPT_OSS = like(
    BASE,
    "gpt_oss",
    "GptOssForCausalLM",
    {
        **biases(Saved(True, ("attention_bias",))),
        "head_dim": Saved(64),
        "num_key_value_heads": Saved(8),
        "max_position_embeddings": Saved(131072),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "rope_theta": Saved(150000.0),
        "default_rope": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "sliding_window": Saved(128),
        "layer_types": Saved(),
        "full_attention_interval": 2,
        "hidden_act": "quick_gelu",
        "swiglu_limit": Saved(7.0),
        "glu_offset": 1.0,
        "num_experts": Saved(128, ("num_local_experts", "num_experts")),
        "num_experts_per_tok": Saved(4, ("num_experts_per_tok", "experts_per_token")),
        **dict.fromkeys(("sinks", "mlp_bias", "router_bias", "norm_topk_prob"), True),
        **dict.fromkeys(("stacked_experts", "alternating_gate_up"), True),
    },
    in_layer({"mlp.router": "mlp.router", "attention.sinks": "self_attn.sinks"}),
    refused={"swiglu_alpha": (1.702,)},
)

LLAMA4 = like(
    BASE,
    "llama4_text",
    "Llama4ForCausalLM",
    {
        **ATTENTION_BIAS,
        "head_dim": Saved(128),
        "num_key_value_heads": Saved(8),
        "max_position_embeddings": Saved(131072),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "rope_theta": Saved(5e5),
        "no_rope_layers": Saved(),
        "no_rope_layer_interval": Saved(4),
        "sliding_window": Saved(8192, ("attention_chunk_size",)),
        "layer_types": Saved(),
        "qk_norm": Saved(True, ("use_qk_norm",)),
        "attn_temperature_tuning": Saved(True),
        "attn_scale": Saved(0.1),
        "floor_scale": Saved(8192),
        "intermediate_size": Saved(16384, ("intermediate_size_mlp",)),
        "moe_intermediate_size": Saved(8192, ("intermediate_size",)),
        "num_experts": Saved(16, ("num_local_experts",)),
        "num_experts_per_tok": Saved(1),
        "moe_layers": Saved(),
        "decoder_sparse_step": Saved(1, ("interleave_moe_layer_step",)),
        "n_shared_experts": 1,
        **dict.fromkeys(("rope_interleave", "qk_norm_weightless"), True),
        **dict.fromkeys(("sigmoid_routing", "weighs_inputs", "stacked_experts"), True),
    },
    in_layer(
        {
            "mlp.router": "feed_forward.router",
            **mlp_modules("mlp", "feed_forward"),
            **mlp_modules("mlp.experts.#", "feed_forward.experts.#"),
            **mlp_modules("mlp.shared", "feed_forward.shared_expert"),
        }
    ),
    local_layer_type="chunked_attention",
)
