"""DeepSeek, and the families that took over its sigmoid routing and shared experts."""

from dataclasses import replace

from megarun.checkpoint.huggingface.families.dense import EXAONE4
from megarun.checkpoint.huggingface.family import (
    ATTENTION_BIAS,
    BASE,
    MTP_COUNT,
    Saved,
    fused,
    in_layer,
    like,
    mlp_modules,
    share_of_rotary_dim,
)

# DeepSeek V3's, which most later families took over.
SIGMOID_ROUTING = {
    "sigmoid_routing": True,
    "choice_bias": True,
    "norm_topk_prob": Saved(True),
    "topk_method": "group_limited_greedy",
    "n_group": Saved(1),
    "topk_group": Saved(1),
    "group_score_size": 2,
}
OTHER_ROUTING = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
LATENT_EPSILON = 1e-6  # in transformers, whatever the model's is
EXPERT_COUNT = ("num_experts", "n_routed_experts", "num_local_experts")
_SHARED_COUNT = ("num_shared_experts", "n_shared_experts")
_LIKE_GLM = {
    **SIGMOID_ROUTING,
    "max_position_embeddings": Saved(131072),
    "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
    "num_key_value_heads": Saved(8),
    "num_experts_per_tok": Saved(8),
    "moe_intermediate_size": Saved(),
    "n_shared_experts": Saved(1, _SHARED_COUNT),
    "first_k_dense_replace": Saved(1),
    "routed_scaling_factor": Saved(1.0),
}

_DEEPSEEK_REFUSED = {"attention_bias": (), "mlp_bias": (), "moe_layer_freq": (1,)}
DEEPSEEK_V2 = like(
    BASE,
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    {
        "head_dim": None,
        "max_position_embeddings": Saved(2048),
        "q_lora_rank": Saved(1536),
        "kv_lora_rank": Saved(512),
        "qk_nope_head_dim": Saved(128),
        "qk_rope_head_dim": Saved(64),
        "v_head_dim": Saved(128),
        "latent_norm_epsilon": LATENT_EPSILON,
        "rope_interleave": True,
        "num_experts": Saved(64, ("n_routed_experts", *EXPERT_COUNT, "num_routed_experts")),
        "num_experts_per_tok": Saved(),
        "moe_intermediate_size": Saved(),
        "n_shared_experts": Saved(2),
        "first_k_dense_replace": Saved(0),
        "routed_scaling_factor": Saved(1.0),
        "topk_method": Saved("greedy"),
        "n_group": Saved(),
        "topk_group": Saved(),
        "group_score_size": 1,
    },
    in_layer(
        {
            "attention.query_down": "self_attn.q_a_proj",
            "attention.query_norm": "self_attn.q_a_layernorm",
            "attention.query_up": "self_attn.q_b_proj",
            "attention.latent_down": "self_attn.kv_a_proj_with_mqa",
            "attention.latent_norm": "self_attn.kv_a_layernorm",
            "attention.key": "self_attn.kv_b_proj",
            "attention.value": "self_attn.kv_b_proj",
        }
    ),
    # transformers ignores norm_topk_prob here and DeepSeek's own code does not.
    refused={**_DEEPSEEK_REFUSED, "scoring_func": ("softmax",), "norm_topk_prob": ()},
    needs_whole_heads=True,
)
DEEPSEEK_V3 = like(
    DEEPSEEK_V2,
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    {
        **SIGMOID_ROUTING,
        "max_position_embeddings": Saved(4096),
        "rope_interleave": Saved(True),
        "num_experts_per_tok": Saved(8),
        "n_shared_experts": Saved(1, _SHARED_COUNT[::-1]),
        "first_k_dense_replace": Saved(3),
        "routed_scaling_factor": Saved(2.5),
        "n_group": Saved(8),
        "topk_group": Saved(4),
        "num_nextn_predict_layers": Saved(1, MTP_COUNT),
    },
    refused={**_DEEPSEEK_REFUSED, **OTHER_ROUTING},
    needs_whole_heads=False,
)

KIMI_K2 = replace(DEEPSEEK_V3, model_type="kimi_k2", is_exported=False)
SARVAM_MLA = like(
    DEEPSEEK_V3,
    "sarvam_mla",
    "SarvamMLAForCausalLM",
    {
        **SIGMOID_ROUTING,
        "q_lora_rank": Saved(),
        "num_experts": Saved(128, EXPERT_COUNT),
        "n_shared_experts": Saved(1, _SHARED_COUNT),
        "first_k_dense_replace": Saved(1),
    },
    is_exported=False,
)

GLM4_MOE = like(
    BASE,
    "glm4_moe",
    "Glm4MoeForCausalLM",
    {
        **_LIKE_GLM,
        "num_experts": Saved(128, ("n_routed_experts", "num_local_experts")),
        "n_shared_experts": Saved(1),
        "partial_rotary_factor": Saved(0.5),
        "qk_norm": Saved(False, ("use_qk_norm",)),
        "qkv_bias": Saved(False, ("attention_bias",)),
        "num_nextn_predict_layers": Saved(1, MTP_COUNT),
    },
    refused=OTHER_ROUTING,
)
GLM4_MOE_LITE = like(
    DEEPSEEK_V3,
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    {
        **SIGMOID_ROUTING,
        "max_position_embeddings": Saved(202752),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "q_lora_rank": Saved(768),
        "qk_nope_head_dim": Saved(192),
        "v_head_dim": Saved(256),
        "num_experts_per_tok": Saved(4),
        "first_k_dense_replace": Saved(1),
        "mlp_layer_types": Saved(),
        "routed_scaling_factor": Saved(1.8),
    },
)

_INDEXER = {"index_topk": Saved(2048), "index_head_dim": Saved(128), "index_n_heads": Saved(64)}
DEEPSEEK_V32 = like(
    DEEPSEEK_V3,
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    {
        **_INDEXER,
        "max_position_embeddings": Saved(163840),
        "rope_interleave": True,
        "mlp_layer_types": Saved(),
    },
    in_layer(
        {
            "attention.index_query": "self_attn.indexer.wq_b",
            "attention.index_key": "self_attn.indexer.wk",
            "attention.index_key_norm": "self_attn.indexer.k_norm",
            "attention.index_weights": "self_attn.indexer.weights_proj",
        }
    ),
    refused={**DEEPSEEK_V3.refused, "indexer_rope_interleave": ()},
    required=("rope_interleave",),
)
GLM_MOE_DSA = like(
    DEEPSEEK_V32,
    "glm_moe_dsa",
    "GlmMoeDsaForCausalLM",
    {
        **SIGMOID_ROUTING,
        "max_position_embeddings": Saved(202752),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "q_lora_rank": Saved(2048),
        "qk_nope_head_dim": Saved(192),
        "v_head_dim": Saved(256),
        "index_n_heads": Saved(32),
        "indexer_rope_interleave": True,
        "indexer_types": Saved(),
        "index_topk_pattern": Saved(),
        "index_topk_freq": Saved(1),
        "index_skip_topk_offset": Saved(2),
    },
    refused=DEEPSEEK_V3.refused,
    required=("rope_interleave", "indexer_rope_interleave"),
)

SARVAM_MOE = like(
    BASE,
    "sarvam_moe",
    "SarvamMoEForCausalLM",
    {
        **_LIKE_GLM,
        "head_dim": Saved(64),
        "num_key_value_heads": Saved(4),
        "norm_epsilon": Saved(1e-6, ("rms_norm_eps",)),
        "rope_theta": Saved(8e6),
        "rotary_dim": Saved(),
        "partial_rotary_factor": Saved(share_of_rotary_dim),
        "qk_norm": Saved(True, ("use_qk_norm",)),
        "qkv_bias": Saved(False, ("use_qkv_bias", "attention_bias")),
        "num_experts": Saved(128, EXPERT_COUNT),
        "num_experts_per_tok": Saved(6),
        "routed_scaling_factor": Saved(2.5),
    },
    {
        "embedding": "model.word_embeddings",
        "mtp_layers.#.final_norm": "model.layers.#.final_layernorm",
        **in_layer(
            {
                **fused("attention", "attention.query_key_value"),
                "attention.query_norm": "attention.query_layernorm",
                "attention.key_norm": "attention.key_layernorm",
                "attention.output": "attention.dense",
                "mlp.router.choice_bias": "mlp.gate.expert_bias",
            }
        ),
    },
    refused={"score_function": ("sigmoid",), "use_bias": (), "norm_head": ()},
    required=("moe_router_enable_expert_bias",),
    is_exported=False,
)
BAILING_MOE_V2 = like(
    SARVAM_MOE,
    "bailing_moe_v2",
    "BailingMoeV2ForCausalLM",
    {
        "head_dim": Saved(128),
        "max_position_embeddings": Saved(32768),
        "rope_theta": Saved(6e5),
        "num_experts": Saved(256),
        "num_experts_per_tok": Saved(8),
        "n_group": Saved(8),
        "topk_group": Saved(4),
        "norm_topk_prob": lambda it: it.require(int, "num_experts_per_tok") > 1,
        "routed_scaling_factor": Saved(1.0),
    },
    required=("moe_router_enable_expert_bias", "norm_topk_prob"),
)
BAILING_MOE = replace(BAILING_MOE_V2, model_type="bailing_moe")

HY_V3 = like(
    BASE,
    "hy_v3",
    "HYV3ForCausalLM",
    {
        **_LIKE_GLM,
        **ATTENTION_BIAS,
        "head_dim": Saved(128),
        "rope_theta": Saved(11158840.0),
        "qk_norm": True,
        "num_experts": Saved(192, EXPERT_COUNT),
        "mlp_layer_types": Saved(),
        "norm_topk_prob": True,
        "routed_scaling_factor": Saved(2.826, ("router_scaling_factor",)),
        **dict.fromkeys(("topk_method", "n_group", "topk_group")),
    },
    {
        "mtp_layers.#.final_norm": "model.layers.#.final_layernorm",
        **in_layer(
            {
                "mlp.router": "mlp.router.gate",
                "mlp.router.choice_bias": "mlp.expert_bias",
                **mlp_modules("mlp.shared", "mlp.shared_mlp"),
            }
        ),
    },
    other_names={
        ".mlp.gate.": ".mlp.router.gate.",
        ".e_score_correction_bias": ".expert_bias",
        ".shared_experts.": ".shared_mlp.",
    },
    refused={"mlp_bias": ()},
    required=("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"),
)

EXAONE_MOE = like(
    EXAONE4,
    "exaone_moe",
    "ExaoneMoeForCausalLM",
    {
        **_LIKE_GLM,
        "num_key_value_heads": Saved(32),
        "max_position_embeddings": Saved(2048),
        "num_experts": Saved(64),
        "mlp_layer_types": Saved(),
        "routed_scaling_factor": Saved(2.5),
        "no_input_norms": False,
        "post_norms": False,
    },
    in_layer({"mlp.router.choice_bias": "mlp.e_score_correction_bias"}),
    other_names={".gate.e_score_": ".e_score_"},
    refused=OTHER_ROUTING,
)
