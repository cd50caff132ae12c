"""Tiny random models of each Hugging Face family, built and run by transformers."""

import json
from copy import deepcopy

import torch
import transformers
from safetensors.torch import load_file, save_file

import megarun

NUM_TOKENS = 72  # past every window and original context length below
_COMMON = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ORIGINAL = {"original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL}
_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-3,
}
_INDEXER = {"index_topk": 12, "index_head_dim": 16, "index_n_heads": 32}
_GROUPS = {"n_group": 4, "topk_group": 2}
_SIGMOID = {"num_experts_per_tok": 3, "moe_intermediate_size": 16, **_GROUPS}
_THIRD_IS_FULL = {"sliding_window": 9, "sliding_window_pattern": 3}
_DELTA_NET = {
    "head_dim": 16,
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 3,
}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 24}
_QWEN4 = {
    **_DELTA_NET,
    "partial_rotary_factor": 0.5,
    "hc_count": 3,
    "hc_lowrank": 6,
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 15,
    "indexer_compress_ratio": 3,
}
_NGRAMS = {
    "ple_layer_ids": [1, 2],
    "ple_embed_dim": 24,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 2,
    "eos_token_id": 45,  # which `token_ids` has, so that n-grams start again
}
_MAMBA = {"mamba_num_heads": 6, "mamba_head_dim": 8, "ssm_state_size": 12, "n_groups": 2}
_IN_TURN = {
    "num_hidden_layers": 4,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_GEMMA4 = {**_IN_TURN, "head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 96}
_FALCON_H1 = {"mamba_d_ssm": 48, "mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 12}
_LLAMA4 = {
    "head_dim": 8,
    "intermediate_size_mlp": 40,
    "num_local_experts": 4,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 20,
    "floor_scale": 16,
    "attn_scale": 0.5,
}

# Each name starts with its model_type.
CASES = {
    "gpt2": {"n_inner": 48},
    "gpt2-unscaled": {"scale_attn_weights": False, "activation_function": "gelu"},
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "rope_theta": 500.0},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 8.0}},
    "llama-3": {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}, "tie_word_embeddings": True},
    "llama-yarn": {"rope_scaling": {**_YARN, "truncate": False, "attention_factor": 1.3}},
    "mistral": {"sliding_window": 9},
    "ministral": {
        "head_dim": 8,
        "sliding_window": 9,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    },
    "qwen2": {**_WINDOW, "max_window_layers": 1},
    "qwen2-yarn": {"rope_scaling": _YARN, "max_position_embeddings": 32, "sliding_window": 9},
    "qwen3": {"head_dim": 16, "attention_bias": True},
    "nemotron": {"partial_rotary_factor": 0.75, "mlp_bias": True},
    "gemma": {"head_dim": 16, "hidden_act": "gelu"},
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 9,
        "query_pre_attn_scalar": 7,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "starcoder2": {"sliding_window": 9},
    "mixtral": {"num_local_experts": 4, "sliding_window": 9},
    "qwen2_moe": {
        **_EXPERTS,
        **_WINDOW,
        "max_window_layers": 2,
        "shared_expert_intermediate_size": 24,
        "mlp_only_layers": [1],
    },
    "qwen3_moe": {**_EXPERTS, **_WINDOW, "norm_topk_prob": True, "decoder_sparse_step": 2},
    "deepseek_v2": {**_DEEPSEEK, "q_lora_rank": None},
    "deepseek_v2-groups": {
        **_DEEPSEEK,
        **_GROUPS,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 3.0,
        "rope_scaling": {**_YARN, "mscale": 0.9, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": {
        **_DEEPSEEK,
        **_GROUPS,
        "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v3-linear": {
        **_DEEPSEEK,
        **_GROUPS,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v3-halves": {
        **_DEEPSEEK,
        **_GROUPS,
        "rope_interleave": False,
        "norm_topk_prob": False,
    },
    "deepseek_v32": {
        **_DEEPSEEK,
        **_GROUPS,
        **_INDEXER,
        "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm_moe_dsa": {**_DEEPSEEK, **_INDEXER, "index_topk_freq": 2},
    "bloom": {"hidden_size": 48, "num_attention_heads": 6},
    "bloom-residual": {"apply_residual_connection_post_layernorm": True},
    "falcon": {},
    "falcon-two-norms": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-alibi": {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    "gemma3_text": {
        **_THIRD_IS_FULL,
        "head_dim": 16,
        "query_pre_attn_scalar": 7,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "ministral3": {
        "head_dim": 8,
        "rope_theta": 1e4,
        "rope_scaling": {**_YARN, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.5},
    },
    "exaone4": _THIRD_IS_FULL,
    "ernie4_5": {"head_dim": 16, "use_bias": True},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
    "smollm3": {**_WINDOW, "no_rope_layer_interval": 2, "pad_token_id": None},
    "seed_oss": {"head_dim": 16},
    "olmo3": {
        "num_hidden_layers": 4,
        "sliding_window": 9,
        "rope_scaling": {**_YARN, "attention_factor": 1.2},
    },
    "phi3": {"sliding_window": 9, "partial_rotary_factor": 0.75, "pad_token_id": None},
    "phi3-longrope": {
        "pad_token_id": None,
        **_ORIGINAL,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.5],
            "long_factor": [1.1, 2.2, 3.5, 8.0],
        },
    },
    "deepseek_v4": {
        **_INDEXER,
        "num_hidden_layers": 4,
        "num_key_value_heads": 1,
        "intermediate_size": 16,
        "moe_intermediate_size": 16,
        "head_dim": 16,
        "qk_rope_head_dim": 4,
        "q_lora_rank": 12,
        "compress_ratios": [0, 4, 128, 4, 0],
        "compress_rate_hca": 12,
        "index_topk": 5,
        "sliding_window": 9,
        "o_groups": 2,
        "o_lora_rank": 10,
        "num_hash_layers": 1,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
        "hc_mult": 3,
        "rope_scaling": _YARN,
    },
    "qwen4_exp_text": {**_QWEN4, **_SHARED, **_NGRAMS, "output_gate_type": "sigmoid"},
    "qwen4_moe_text": {**_QWEN4, **_SHARED, **_NGRAMS, "num_mtp_layers": 1},
    "qwen4_text": _QWEN4,
    "glm4": {"head_dim": 16, "pad_token_id": None},
    "apertus": {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    "gpt_bigcode": {"n_inner": 48},
    "gpt_bigcode-heads": {"multi_query": False},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 500},
    "glm4_moe": {**_SIGMOID, "n_routed_experts": 12, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _DEEPSEEK,
    "sarvam_moe": {**_SIGMOID, "head_dim": 16, "num_experts": 12, "partial_rotary_factor": 0.5},
    "sarvam_mla": {**_DEEPSEEK, "q_lora_rank": None},
    "hy_v3": {**_EXPERTS, "head_dim": 16},
    "exaone_moe": {**_SIGMOID, **_THIRD_IS_FULL, "num_experts": 12},
    "ernie4_5_moe": {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 16},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2},
    "minimax_m2": {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 10},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 6, "sliding_window": 9, "swiglu_limit": 1.0},
    "llama4_text": {**_LLAMA4, "interleave_moe_layer_step": 2},
    "qwen3_next": {**_DELTA_NET, **_SHARED, "mlp_only_layers": [1]},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_SHARED},
    "mimo_v2_flash": {
        **_IN_TURN,
        **_SIGMOID,
        "num_key_value_heads": 1,
        "head_dim": 24,
        "v_head_dim": 16,
        "n_routed_experts": 12,
    },
    "gemma4_text": {
        **_GEMMA4,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_text-experts": {
        **_GEMMA4,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "beam": {**_IN_TURN, **_SIGMOID, "head_dim": 16, "num_experts": 12},
    "falcon_h1": {
        **_FALCON_H1,
        "mamba_rms_norm": True,
        "embedding_multiplier": 2.5,
        "lm_head_multiplier": 0.6,
        "attention_in_multiplier": 1.2,
        "key_multiplier": 0.8,
        "attention_out_multiplier": 0.9,
        "ssm_in_multiplier": 1.1,
        "ssm_multipliers": [0.7, 1.4, 0.8, 1.25, 0.6],
        "ssm_out_multiplier": 0.75,
        "mlp_multipliers": [0.7, 1.3],
    },
    "falcon_h1-no-norm": _FALCON_H1,
    "kimi_linear": {
        **{name: value for name, value in _DEEPSEEK.items() if name != "n_routed_experts"},
        "q_lora_rank": None,
        "num_experts": 12,
        "pad_token_id": None,
        "linear_attn_config": {
            "head_dim": 8,
            "num_heads": 4,
            "kda_layers": [1, 3],
            "full_attn_layers": [2],
        },
    },
    "nemotron_h": {
        **_MAMBA,
        **_SIGMOID,
        "head_dim": 16,
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*-M",
        "n_routed_experts": 12,
        "moe_latent_size": 20,
        "moe_shared_expert_intermediate_size": 24,
        "layer_norm_epsilon": 1e-3,
    },
    "nemotron_h-biases": {
        **_MAMBA,
        "hybrid_override_pattern": "M*M",
        "use_bias": True,
        "use_conv_bias": False,
        "time_step_limit": [0.5, float("inf")],
    },
}


def settings_of(case):
    """A config.json as transformers 4 wrote them, with the defaults left out."""
    return {"model_type": case.partition("-")[0], **_COMMON, **CASES[case]}


def build(case, **changes):
    config = transformers.AutoConfig.for_model(**deepcopy(settings_of(case) | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomized(model)


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    # transformers starts biases at 0, norms at 1 and matrices small, which would hide mistakes.
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(model.config.n_routed_experts, generator=generator)
        if not tensor.is_floating_point():
            continue
        spread = 0.3 if tensor.ndim == 1 else 0.2
        is_norm = tensor.ndim == 1 and name.endswith("weight")
        tensor.normal_(float(tensor.mean()) if is_norm else 0.0, spread, generator=generator)
    return model.eval()


def token_ids():
    return torch.randint(96, (NUM_TOKENS,), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits_in_transformers(model, ids):
    return model(ids[None]).logits[0]


def load_in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_matches(folder, model, **options):
    ids = token_ids()
    with megarun.load(folder, dtype="float32", **options) as llm:
        actual = llm.logits(ids)
    torch.testing.assert_close(actual, logits_in_transformers(model, ids), atol=2e-4, rtol=0)


def edit_config(folder, edit):
    path = folder / "config.json"
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
