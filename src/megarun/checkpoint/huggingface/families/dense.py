"""Families whose layers are attention and one MLP."""

from megarun.checkpoint.huggingface.family import (
    ACTIVATIONS,
    ATTENTION_BIAS,
    BASE,
    Family,
    FamilySettings,
    Saved,
    biases,
    fused,
    in_layer,
    like,
    mtp_modules,
)
from megarun.ops.types import Activation

GPT2 = Family(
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
        **in_layer(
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

LLAMA = like(
    BASE,
    "llama",
    "LlamaForCausalLM",
    {"max_position_embeddings": Saved(2048), "mlp_bias": Saved(False), **ATTENTION_BIAS},
    needs_whole_heads=True,
)

MISTRAL = like(
    BASE,
    "mistral",
    "MistralForCausalLM",
    {
        "max_position_embeddings": Saved(131072),
        "num_key_value_heads": Saved(8),
        "sliding_window": Saved(4096),
        # As AutoConfig has it.
        "variant": lambda it: "ministral" * (it.saved.get(list, "layer_types") is not None),
    },
)
MINISTRAL = like(MISTRAL, "ministral", "MinistralForCausalLM", {"layer_types": Saved()})
MINISTRAL3 = like(
    MISTRAL,
    "ministral3",
    "Ministral3ForCausalLM",
    {
        "variant": None,
        "head_dim": Saved(128),
        "max_position_embeddings": Saved(262144),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "sliding_window": Saved(),
        "rope_theta": Saved(),
        "llama_4_scaling_beta": Saved(),
        "default_rope": {},
    },
)
QWEN_WINDOW = {"use_sliding_window": Saved(False), "sliding_window": Saved(4096)}
_QWEN_WINDOW_BY_LAYER = {**QWEN_WINDOW, "max_window_layers": Saved(28), "layer_types": Saved()}
QWEN2 = like(BASE, "qwen2", "Qwen2ForCausalLM", {**_QWEN_WINDOW_BY_LAYER, "qkv_bias": True})
QWEN3 = like(
    QWEN2,
    "qwen3",
    "Qwen3ForCausalLM",
    {"head_dim": Saved(128), "qk_norm": True, **ATTENTION_BIAS},
)
NEMOTRON = like(
    BASE,
    "nemotron",
    "NemotronForCausalLM",
    {
        **ATTENTION_BIAS,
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

GEMMA = like(
    BASE,
    "gemma",
    "GemmaForCausalLM",
    {
        **ATTENTION_BIAS,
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
GEMMA2 = like(
    GEMMA,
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
    in_layer(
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

STARCODER2 = like(
    BASE,
    "starcoder2",
    "Starcoder2ForCausalLM",
    {
        **biases(Saved(True, ("use_bias",)), "mlp_bias"),
        "max_position_embeddings": Saved(4096),
        "tie_word_embeddings": Saved(True),
        "norm_epsilon": Saved(1e-5),
        "hidden_act": Saved("gelu_pytorch_tanh"),
        "sliding_window": Saved(),
        "gated": False,
        "layer_norm": True,
    },
    in_layer({"mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}),
)

GEMMA3 = like(
    GEMMA2,
    "gemma3_text",
    "Gemma3ForCausalLM",
    {
        "vocab_size": Saved(262208),
        "num_hidden_layers": Saved(26),
        "hidden_size": Saved(2304),
        "intermediate_size": Saved(9216),
        "num_attention_heads": Saved(8),
        "num_key_value_heads": Saved(4),
        "max_position_embeddings": Saved(131072),
        "rope_theta": Saved(1e6),
        "rope_local_base_freq": Saved(10000.0),
        "full_attention_interval": Saved(6, ("sliding_window_pattern", "_sliding_window_pattern")),
        "final_logit_softcapping": Saved(),
        "attn_logit_softcapping": None,
        "qk_norm": True,
    },
    refused={"attn_logit_softcapping": ()},
)

MIMO = like(
    QWEN2,
    "mimo",
    "MiMoForCausalLM",
    {"joins_hidden_first": True},
    mtp_modules(
        "model.mtp_layers.#", "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"
    ),
    is_exported=False,
)

ERNIE = like(
    BASE,
    "ernie4_5",
    "Ernie4_5ForCausalLM",
    {
        **biases(Saved(False, ("use_bias",)), "mlp_bias"),
        "head_dim": Saved(128),
        "num_key_value_heads": Saved(2),
        "max_position_embeddings": Saved(131072),
        "tie_word_embeddings": Saved(True),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "rope_theta": Saved(5e5),
        "rope_interleave": True,
    },
)

EXAONE4 = like(
    BASE,
    "exaone4",
    "Exaone4ForCausalLM",
    {
        "num_key_value_heads": Saved(32),
        "max_position_embeddings": Saved(2048),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "sliding_window": Saved(4096),
        "full_attention_interval": Saved(4, ("sliding_window_pattern",)),
        "layer_types": Saved(),
        "rope_only_in_windows": True,
        "qk_norm": True,
        "no_input_norms": True,
        "post_norms": True,
    },
    in_layer(
        {
            "attention_post_norm": "post_attention_layernorm",
            "mlp_post_norm": "post_feedforward_layernorm",
        }
    ),
)

BLOOM = Family(
    model_type="bloom",
    architecture="BloomForCausalLM",
    settings={
        "vocab_size": Saved(250880),
        "num_hidden_layers": Saved(2, ("n_layer", "num_hidden_layers")),
        "hidden_size": Saved(64, ("hidden_size", "n_embed")),
        "num_attention_heads": Saved(8, ("n_head", "num_attention_heads")),
        "max_position_embeddings": Saved(2048, ("seq_length", "max_position_embeddings")),
        "tie_word_embeddings": Saved(True),
        "norm_epsilon": Saved(1e-5, ("layer_norm_epsilon",)),
        "residual_from_norm": Saved(False, ("apply_residual_connection_post_layernorm",)),
        "hidden_act": "gelu_pytorch_tanh",
        **dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias", "layer_norm"), True),
        **dict.fromkeys(("alibi", "embedding_norm", "fused_by_group", "scale_attn_weights"), True),
    },
    modules={
        "embedding": "transformer.word_embeddings",
        "embedding_norm": "transformer.word_embeddings_layernorm",
        "final_norm": "transformer.ln_f",
        "output": "lm_head",
        **in_layer(
            {
                "attention_norm": "input_layernorm",
                **fused("attention", "self_attention.query_key_value"),
                "attention.output": "self_attention.dense",
                "mlp_norm": "post_attention_layernorm",
                "mlp.up": "mlp.dense_h_to_4h",
                "mlp.down": "mlp.dense_4h_to_h",
            },
            "transformer.h",
        ),
    },
    refused={"slow_but_exact": ()},  # transformers then leaves out two biases
    needs_whole_heads=True,
)


def _falcon_groups(settings: FamilySettings) -> int | None:
    if settings.is_on("new_decoder_architecture"):
        return settings.get(int, "num_kv_heads")
    return 1 if settings.is_on("multi_query") else None


def _falcon_variant(settings: FamilySettings) -> str | None:
    has_two_norms = settings.get(int, "num_ln_in_parallel_attn") != 1
    is_new = settings.is_on("new_decoder_architecture")
    if is_new and not settings.is_on("parallel_attn"):
        raise settings.unsupported("parallel_attn")
    return "falcon, two norms" if is_new and has_two_norms else None


FALCON = like(
    BLOOM,
    "falcon",
    "FalconForCausalLM",
    {
        **biases(Saved(False, ("bias",)), "mlp_bias"),
        "variant": _falcon_variant,
        "vocab_size": Saved(65024),
        "num_hidden_layers": Saved(32),
        "hidden_size": Saved(4544, ("hidden_size", "n_embed")),
        "intermediate_size": Saved(None, ("ffn_hidden_size",)),
        "num_attention_heads": Saved(71),
        "num_key_value_heads": _falcon_groups,
        "num_kv_heads": Saved(),
        "multi_query": Saved(True),
        "new_decoder_architecture": Saved(False),
        "num_ln_in_parallel_attn": Saved(),
        "parallel_attn": Saved(True),
        "shares_input_norm": lambda it: it.is_on("parallel_attn"),
        "max_position_embeddings": Saved(2048),
        "hidden_act": Saved("gelu", ("activation",)),
        "rope_theta": Saved(10000.0),
        "alibi": Saved(False),
        "alibi_before_scale": True,
        "embedding_norm": False,
        "residual_from_norm": False,
    },
    refused={"apply_residual_connection_post_layernorm": ()},
)
FALCON_TWO_NORMS = like(
    FALCON,
    FALCON.model_type,
    FALCON.architecture,
    {"shares_input_norm": False},
    in_layer({"attention_norm": "ln_attn", "mlp_norm": "ln_mlp"}, "transformer.h"),
)

# Its config.json says neither which positions it has nor whether its head is normed: the code
# of each release does. These go by the sizes of the releases, and other sizes need `--set`.
_BAICHUAN_ALIBI = {4096: False, 5120: True}
_BAICHUAN_NORM_HEAD = {64000: False, 125696: True}
BAICHUAN = like(
    BASE,
    "baichuan",
    "BaichuanForCausalLM",
    {
        "max_position_embeddings": Saved(4096, ("model_max_length", "max_position_embeddings")),
        "alibi": lambda it: _told_by_size(it, "alibi", "hidden_size", _BAICHUAN_ALIBI),
        "norm_head": lambda it: _told_by_size(it, "norm_head", "vocab_size", _BAICHUAN_NORM_HEAD),
    },
    in_layer(fused("attention", "self_attn.W_pack")),
    is_exported=False,
)


def _told_by_size(settings: FamilySettings, name: str, size: str, known: dict[int, bool]) -> bool:
    value = settings.saved.get(bool, name, default=known.get(settings.require(int, size)))
    return settings.saved.require(bool, name) if value is None else value
