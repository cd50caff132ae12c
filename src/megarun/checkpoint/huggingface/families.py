"""What each of transformers' model classes reads from config.json, and what its code fixes.

Reading and exporting both follow these tables.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.family import ACTIVATIONS, Family, Saved
from megarun.ops.types import Activation


def _like(
    parent: Family,
    model_type: str,
    architecture: str,
    settings: Mapping[str, Any],
    modules: Mapping[str, str] | None = None,
    **rest: Any,
) -> Family:
    return replace(
        parent,
        model_type=model_type,
        architecture=architecture,
        settings={**parent.settings, **settings},
        modules={**parent.modules, **(modules or {})},
        **rest,
    )


def _in_layer(names: Mapping[str, str], prefix: str = "model.layers") -> dict[str, str]:
    return {f"layers.#.{ours}": f"{prefix}.#.{theirs}" for ours, theirs in names.items()}


def _mlp(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{part}": f"{theirs}.{part}_proj" for part in ("gate", "up", "down")}


def _biases(saved: Saved, *names: str) -> dict[str, Saved]:
    return dict.fromkeys(("qkv_bias", "attention_output_bias", *names), saved)


_ATTENTION_BIAS = _biases(Saved(False, ("attention_bias",)))

_BASE = Family(
    model_type="",
    architecture="",
    settings={
        "vocab_size": Saved(),
        "num_hidden_layers": Saved(),
        "hidden_size": Saved(),
        "intermediate_size": Saved(),
        "num_attention_heads": Saved(),
        "num_key_value_heads": Saved(),
        "head_dim": Saved(),
        "max_position_embeddings": Saved(32768),
        "tie_word_embeddings": Saved(False),
        "norm_epsilon": Saved(1e-6, ("rms_norm_eps",)),
        "hidden_act": Saved("silu"),
        "rope_theta": Saved(10000.0),
        "gated": True,
        "scale_attn_weights": True,
        "use_sliding_window": True,
    },
    modules={
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "output": "lm_head",
        **_in_layer(
            {
                "attention_norm": "input_layernorm",
                "attention.query": "self_attn.q_proj",
                "attention.key": "self_attn.k_proj",
                "attention.value": "self_attn.v_proj",
                "attention.output": "self_attn.o_proj",
                "attention.query_norm": "self_attn.q_norm",
                "attention.key_norm": "self_attn.k_norm",
                "mlp_norm": "post_attention_layernorm",
                "mlp.router": "mlp.gate",
                **_mlp("mlp", "mlp"),
                **_mlp("mlp.experts.#", "mlp.experts.#"),
            }
        ),
    },
)

_GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    settings={
        "vocab_size": Saved(50257),
        "num_hidden_layers": Saved(12, ("n_layer", "num_hidden_layers")),
        "hidden_size": Saved(768, ("n_embd", "hidden_size")),
        "intermediate_size": Saved(None, ("n_inner",)),
        "num_attention_heads": Saved(12, ("n_head", "num_attention_heads")),
        "max_position_embeddings": Saved(1024, ("n_positions", "max_position_embeddings")),
        "tie_word_embeddings": Saved(True),
        "norm_epsilon": Saved(1e-5, ("layer_norm_epsilon",)),
        "hidden_act": Saved("gelu_new", ("activation_function",)),
        "scale_attn_weights": Saved(True),
        "learned_positions": True,
        "layer_norm": True,
        "qkv_bias": True,
        "attention_output_bias": True,
        "mlp_bias": True,
        "transposed_matrices": True,
    },
    modules={
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "output": "lm_head",
        **_in_layer(
            {
                "attention_norm": "ln_1",
                "attention.query": "attn.c_attn",
                "attention.key": "attn.c_attn",
                "attention.value": "attn.c_attn",
                "attention.output": "attn.c_proj",
                "mlp_norm": "ln_2",
                "mlp.up": "mlp.c_fc",
                "mlp.down": "mlp.c_proj",
            },
            "transformer.h",
        ),
    },
    refused={"scale_attn_by_inverse_layer_idx": (), "add_cross_attention": ()},
)

_LLAMA = _like(
    _BASE,
    "llama",
    "LlamaForCausalLM",
    {"max_position_embeddings": Saved(2048), "mlp_bias": Saved(False), **_ATTENTION_BIAS},
    needs_whole_heads=True,
)

_MISTRAL = _like(
    _BASE,
    "mistral",
    "MistralForCausalLM",
    {
        "max_position_embeddings": Saved(131072),
        "num_key_value_heads": Saved(8),
        "sliding_window": Saved(4096),
    },
)
_MINISTRAL = _like(_MISTRAL, "ministral", "MinistralForCausalLM", {"layer_types": Saved()})
_MIXTRAL = _like(
    _MISTRAL,
    "mixtral",
    "MixtralForCausalLM",
    {
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "rope_theta": Saved(1e6),
        "sliding_window": Saved(),
        "num_experts": Saved(8, ("num_local_experts", "num_experts")),
        "num_experts_per_tok": Saved(2),
        "norm_topk_prob": True,
    },
    _in_layer(
        {
            "mlp.router": "block_sparse_moe.gate",
            "mlp.experts.#.gate": "block_sparse_moe.experts.#.w1",
            "mlp.experts.#.down": "block_sparse_moe.experts.#.w2",
            "mlp.experts.#.up": "block_sparse_moe.experts.#.w3",
        }
    ),
)

_QWEN_WINDOW = {"use_sliding_window": Saved(False), "sliding_window": Saved(4096)}
_QWEN_WINDOW_BY_LAYER = {**_QWEN_WINDOW, "max_window_layers": Saved(28), "layer_types": Saved()}
_QWEN_EXPERTS = {
    "num_experts": Saved(None, ("num_experts", "num_local_experts")),
    "moe_intermediate_size": Saved(),
    "norm_topk_prob": Saved(False),
    "decoder_sparse_step": Saved(1),
    "mlp_only_layers": Saved(),
}
_QWEN2 = _like(_BASE, "qwen2", "Qwen2ForCausalLM", {**_QWEN_WINDOW_BY_LAYER, "qkv_bias": True})
_QWEN3 = _like(
    _QWEN2,
    "qwen3",
    "Qwen3ForCausalLM",
    {"head_dim": Saved(128), "qk_norm": True, **_ATTENTION_BIAS},
)
_QWEN2_MOE = _like(
    _QWEN2,
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    {
        **_QWEN_EXPERTS,
        "qkv_bias": Saved(True),
        "num_experts_per_tok": Saved(4),
        "shared_expert_intermediate_size": Saved(5632),
        "shared_gate": True,
    },
    _in_layer(
        {"mlp.shared_gate": "mlp.shared_expert_gate", **_mlp("mlp.shared", "mlp.shared_expert")}
    ),
    is_windowed=lambda index, limit: index % 2 == 0 and index < limit,
)
_QWEN3_MOE = _like(
    _BASE,
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    {
        **_QWEN_WINDOW,
        **_QWEN_EXPERTS,
        **_ATTENTION_BIAS,
        "num_key_value_heads": Saved(4),
        "num_experts_per_tok": Saved(8),
        "qk_norm": True,
    },
)

_NEMOTRON = _like(
    _BASE,
    "nemotron",
    "NemotronForCausalLM",
    {
        **_ATTENTION_BIAS,
        "mlp_bias": Saved(False),
        "max_position_embeddings": Saved(4096),
        "norm_epsilon": Saved(1e-5, ("norm_eps",)),
        "hidden_act": Saved("relu2"),
        "partial_rotary_factor": Saved(0.5),
        "gated": False,
        "layer_norm": True,
        "zero_centered_norms": True,
    },
)

_GEMMA = _like(
    _BASE,
    "gemma",
    "GemmaForCausalLM",
    {
        **_ATTENTION_BIAS,
        "head_dim": Saved(256),
        "max_position_embeddings": Saved(8192),
        "tie_word_embeddings": Saved(True),
        "hidden_act": Saved("gelu_pytorch_tanh"),
        "scaled_embedding": True,
        "zero_centered_norms": True,
    },
    # The first releases say "gelu" and mean the tanh form.
    activations={**ACTIVATIONS, "gelu": Activation.GELU_TANH},
)
_GEMMA2 = _like(
    _GEMMA,
    "gemma2",
    "Gemma2ForCausalLM",
    {
        "hidden_act": Saved("gelu_pytorch_tanh", ("hidden_activation",)),
        "query_pre_attn_scalar": Saved(256),
        "sliding_window": Saved(4096),
        "layer_types": Saved(),
        "final_logit_softcapping": Saved(30.0),
        "attn_logit_softcapping": Saved(50.0),
        "post_norms": True,
    },
    _in_layer(
        {
            "attention_post_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_post_norm": "post_feedforward_layernorm",
        }
    ),
    activations=ACTIVATIONS,
    is_windowed=lambda index, limit: index % 2 == 0,
    needs_whole_heads=True,
)

_STARCODER2 = _like(
    _BASE,
    "starcoder2",
    "Starcoder2ForCausalLM",
    {
        **_biases(Saved(True, ("use_bias",)), "mlp_bias"),
        "max_position_embeddings": Saved(4096),
        "tie_word_embeddings": Saved(True),
        "norm_epsilon": Saved(1e-5),
        "hidden_act": Saved("gelu_pytorch_tanh"),
        "sliding_window": Saved(),
        "gated": False,
        "layer_norm": True,
    },
    _in_layer({"mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}),
)

_DEEPSEEK_REFUSED = {"attention_bias": (), "mlp_bias": (), "moe_layer_freq": (1,)}
_DEEPSEEK_V2 = _like(
    _BASE,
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
        "latent_norm_epsilon": 1e-6,
        "rope_interleave": True,
        "num_experts": Saved(64, ("n_routed_experts", "num_experts", "num_local_experts")),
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
    _in_layer(
        {
            "attention.query_down": "self_attn.q_a_proj",
            "attention.query_norm": "self_attn.q_a_layernorm",
            "attention.query_up": "self_attn.q_b_proj",
            "attention.latent_down": "self_attn.kv_a_proj_with_mqa",
            "attention.latent_norm": "self_attn.kv_a_layernorm",
            "attention.key": "self_attn.kv_b_proj",
            "attention.value": "self_attn.kv_b_proj",
            **_mlp("mlp.shared", "mlp.shared_experts"),
        }
    ),
    # transformers ignores norm_topk_prob here and DeepSeek's own code does not.
    refused={**_DEEPSEEK_REFUSED, "scoring_func": ("softmax",), "norm_topk_prob": ()},
    needs_whole_heads=True,
)
_DEEPSEEK_V3 = _like(
    _DEEPSEEK_V2,
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    {
        "max_position_embeddings": Saved(4096),
        "rope_interleave": Saved(True),
        "num_experts_per_tok": Saved(8),
        "n_shared_experts": Saved(1),
        "first_k_dense_replace": Saved(3),
        "routed_scaling_factor": Saved(2.5),
        "norm_topk_prob": Saved(True),
        "topk_method": "group_limited_greedy",
        "n_group": Saved(8),
        "topk_group": Saved(4),
        "group_score_size": 2,
        "sigmoid_routing": True,
        "num_nextn_predict_layers": Saved(1, ("num_nextn_predict_layers", "num_mtp_layers")),
    },
    refused={**_DEEPSEEK_REFUSED, "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
    needs_whole_heads=False,
)

# An export becomes the first of these that computes the same thing.
FAMILIES = {
    family.model_type: family
    for family in (
        *(_GPT2, _LLAMA, _MISTRAL, _QWEN2, _QWEN3, _MINISTRAL, _NEMOTRON, _GEMMA, _GEMMA2),
        *(_STARCODER2, _MIXTRAL, _QWEN2_MOE, _QWEN3_MOE, _DEEPSEEK_V2, _DEEPSEEK_V3),
    )
}
