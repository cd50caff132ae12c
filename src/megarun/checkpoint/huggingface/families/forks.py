"""Dense families that forks of Megatron train."""

from megarun.checkpoint.huggingface.families.dense import EXAONE4, GPT2, LLAMA
from megarun.checkpoint.huggingface.family import (
    ACTIVATIONS,
    ATTENTION_BIAS,
    BASE,
    Family,
    Saved,
    biases,
    fused,
    in_layer,
    like,
)
from megarun.ops.types import Activation

GRANITE = like(
    LLAMA,
    "granite",
    "GraniteForCausalLM",
    {
        "embedding_multiplier": Saved(1.0),
        "attention_multiplier": Saved(1.0),
        "residual_multiplier": Saved(1.0),
        "logits_scaling": Saved(1.0),
    },
    needs_whole_heads=False,
)

SMOLLM3 = like(
    BASE,
    "smollm3",
    "SmolLM3ForCausalLM",
    {
        **ATTENTION_BIAS,
        "mlp_bias": Saved(False),
        "num_key_value_heads": Saved(4),
        "tie_word_embeddings": Saved(True),
        "rope_theta": Saved(2e6),
        "no_rope_layers": Saved(),
        "no_rope_layer_interval": Saved(4),
        "use_sliding_window": Saved(False),
        "sliding_window": Saved(),
        "layer_types": Saved(),
        "windows_without_rope": True,
    },
)

SEED_OSS = like(
    BASE,
    "seed_oss",
    "SeedOssForCausalLM",
    {
        "head_dim": Saved(128),
        "num_key_value_heads": Saved(8),
        "max_position_embeddings": Saved(524288),
        "qkv_bias": Saved(True, ("attention_bias",)),
        "attention_output_bias": Saved(False, ("attention_out_bias",)),
        "mlp_bias": Saved(False),
    },
)

OLMO3 = like(
    EXAONE4,
    "olmo3",
    "Olmo3ForCausalLM",
    {
        **ATTENTION_BIAS,
        "num_key_value_heads": Saved(),
        "rope_theta": Saved(5e5),
        # The releases give one base, and scale it in the full layers alone.
        "rope_local_base_freq": lambda it: it.require(float, "rope_theta"),
        "rope_by_layer_type": True,
        "full_attention_interval": 4,
        "rope_only_in_windows": False,
        "qk_norm_across_heads": True,
    },
)

APERTUS = like(
    BASE,
    "apertus",
    "ApertusForCausalLM",
    {
        **ATTENTION_BIAS,
        "max_position_embeddings": Saved(65536),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "hidden_act": Saved("xielu"),
        "rope_theta": Saved(1.2e7),
        "default_rope": {
            "rope_type": "llama3",
            "factor": 8.0,
            "original_max_position_embeddings": 8192,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
        "qk_norm": True,
        "gated": False,
    },
    in_layer(
        {
            "attention_norm": "attention_layernorm",
            "mlp_norm": "feedforward_layernorm",
            **{
                f"mlp.xielu_{it}": f"mlp.act_fn.{it}"
                for it in ("alpha_p", "alpha_n", "beta", "eps")
            },
        }
    ),
    activations={**ACTIVATIONS, "xielu": Activation.NONE},
    refused={"mlp_bias": (), "post_norm": ()},
    required=("qk_norm",),
)

_FUSED_MLP = fused("mlp", "mlp.gate_up_proj", "gate", "up")
PHI3 = like(
    BASE,
    "phi3",
    "Phi3ForCausalLM",
    {
        "max_position_embeddings": Saved(4096),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "partial_rotary_factor": Saved(1.0),
        "sliding_window": Saved(),
        "original_max_position_embeddings": Saved(4096),
        "may_be_longrope": True,
    },
    in_layer(fused("attention", "self_attn.qkv_proj") | _FUSED_MLP),
)

GLM4 = like(
    BASE,
    "glm4",
    "Glm4ForCausalLM",
    {
        "head_dim": Saved(128),
        "num_key_value_heads": Saved(2),
        "max_position_embeddings": Saved(131072),
        "norm_epsilon": Saved(1.5625e-7, ("rms_norm_eps",)),
        "partial_rotary_factor": Saved(0.5),
        "qkv_bias": Saved(True, ("attention_bias",)),
        "rope_interleave": True,
        "post_norms": True,
    },
    in_layer(
        {
            "attention_post_norm": "post_self_attn_layernorm",
            "mlp_post_norm": "post_mlp_layernorm",
            **_FUSED_MLP,
        }
    ),
)

GPT_BIGCODE = like(
    GPT2,
    "gpt_bigcode",
    "GPTBigCodeForCausalLM",
    {
        "hidden_act": Saved("gelu_pytorch_tanh", ("activation_function",)),
        "multi_query": Saved(True),
        "num_key_value_heads": lambda it: 1 if it.is_on("multi_query") else None,
        "transposed_matrices": False,
        "fused_by_group": True,
    },
    refused={"add_cross_attention": ()},
)

GPT_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    settings={
        **biases(Saved(True, ("attention_bias",))),
        "vocab_size": Saved(50432),
        "num_hidden_layers": Saved(44),
        "hidden_size": Saved(6144),
        "intermediate_size": Saved(24576),
        "num_attention_heads": Saved(64),
        "max_position_embeddings": Saved(2048),
        "tie_word_embeddings": Saved(False),
        "norm_epsilon": Saved(1e-5, ("layer_norm_eps",)),
        "hidden_act": Saved("gelu"),
        "rope_theta": Saved(10000.0, ("rotary_emb_base", "rope_theta")),
        "partial_rotary_factor": Saved(0.25, ("rotary_pct", "partial_rotary_factor")),
        "parallel_attn": Saved(True, ("use_parallel_residual",)),
        **dict.fromkeys(("layer_norm", "mlp_bias", "fused_by_group", "scale_attn_weights"), True),
    },
    modules={
        "embedding": "gpt_neox.embed_in",
        "final_norm": "gpt_neox.final_layer_norm",
        "output": "embed_out",
        **in_layer(
            {
                "attention_norm": "input_layernorm",
                **fused("attention", "attention.query_key_value"),
                "attention.output": "attention.dense",
                "mlp_norm": "post_attention_layernorm",
                "mlp.up": "mlp.dense_h_to_4h",
                "mlp.down": "mlp.dense_4h_to_h",
            },
            "gpt_neox.layers",
        ),
    },
    other_names={"lm_head.": "embed_out."},
    needs_whole_heads=True,
)
