"""The defaults of NeMo 2's config classes, as of 2.4, which `io.json` leaves out."""

from dataclasses import replace
from typing import Any

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import HeadsConfig
from megarun.model.rope import LinearScaling

Defaults = dict[str, Any]

_SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups")
_TIED = "share_embeddings_and_output_weights"

_POST_NORM_EPSILON = 1e-5  # those norms are built without the model's own
_MAX_LAYERS = 10_000


def _like(base: Defaults, *sizes: int | None, **others: Any) -> Defaults:
    """`sizes` are the first few of `_SIZES`."""
    return {**base, **dict(zip(_SIZES, sizes, strict=False)), **others}


_GPT: Defaults = {"seq_length": 1024}
_GPT3 = _like(_GPT, seq_length=2048, bias_activation_fusion=True)
_ROTARY = _like(
    {_TIED: False}, seq_length=4096, position_embedding_type="rope", add_bias_linear=False
)
_SWIGLU = _like(_ROTARY, normalization="RMSNorm", activation_func="silu", gated_linear_unit=True)
_LLAMA = _like(_SWIGLU, bias_activation_fusion=True)
_LLAMA3 = _like(_LLAMA, num_query_groups=8)
_LLAMA3_SIZED = _like(_LLAMA3, rotary_base=500_000, seq_length=8192)
_LLAMA31 = _like(
    _LLAMA3, scale_factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, old_context_len=8192
)
_LLAMA31_SIZED = _like(_LLAMA31, rotary_base=500_000, seq_length=131_072)
_CODE_LLAMA = _like(_LLAMA, rotary_base=1e6, seq_length=16384)
_MISTRAL_NEMO = _like(_SWIGLU, kv_channels=128, rotary_base=1e6)
_MIXTRAL = _like(
    _SWIGLU,
    32,
    4096,
    14336,
    32,
    8,
    rotary_base=1e6,
    num_moe_experts=8,
    max_position_embeddings=4096,
)
_QWEN2 = _like(_SWIGLU, add_qkv_bias=True, rotary_base=1e6, layernorm_epsilon=1e-6)
_QWEN25 = _like(_QWEN2, seq_length=131_072)
_QWEN3 = _like(
    _QWEN2,
    add_qkv_bias=False,
    qk_layernorm=True,
    kv_channels=128,
    num_query_groups=8,
    max_position_embeddings=40960,
)
_QWEN3_MOE = _like(_QWEN3, num_moe_experts=128, moe_router_topk=8)
_NEMOTRON = _like(
    _ROTARY, activation_func="squared_relu", rotary_percent=0.5, layernorm_zero_centered_gamma=True
)
_GEMMA = _like(
    _SWIGLU | {_TIED: True},
    activation_func="openai_gelu",
    layernorm_zero_centered_gamma=True,
    kv_channels=256,
    seq_length=8192,
)
_GEMMA2 = _like(
    _GEMMA,
    transformer_layer_spec="gemma2_layer_spec",
    layernorm_epsilon=1e-6,
    window_size=[4096, 0],
    query_pre_attn_scalar=224,
    attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
)
_GEMMA3 = _like(
    _GEMMA,
    transformer_layer_spec="gemma3_layer_spec",
    layernorm_epsilon=1e-6,
    seq_length=131_072,
    rotary_base=[10_000, 1_000_000],
    interleaved_attn_pattern=[5, 1],
    window_size=512,
)
_GEMMA3_LARGE = _like(_GEMMA3, window_size=1024, rope_scaling_factor=8.0)
_STARCODER = _like(_GPT3 | {_TIED: False}, seq_length=8192, num_query_groups=1)
_STARCODER2 = _like(
    _STARCODER, seq_length=16384, num_query_groups=None, position_embedding_type="rope"
)
_CHATGLM = _like(
    _SWIGLU | _GPT | {"add_qkv_bias": True, "rotary_percent": 0.5, "rotary_interleaved": True},
    *(28, 4096, 13696, 32, 2),
)
_DEEPSEEK = _like(
    _SWIGLU,
    num_attention_heads=128,
    layernorm_epsilon=1e-6,
    multi_latent_attention=True,
    qk_layernorm=True,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_head_dim=128,
    qk_pos_emb_head_dim=64,
    v_head_dim=128,
    max_position_embeddings=4096,
    rotary_scaling_factor=40,
    mscale=1.0,
    mscale_all_dim=1.0,
    moe_router_pre_softmax=True,
    moe_router_score_function="softmax",
)
_DEEPSEEK_V2 = _like(_DEEPSEEK, mscale=0.707, mscale_all_dim=0.707, moe_router_topk=6)

CONFIG_CLASSES: dict[str, Defaults] = {
    "GPTConfig": _GPT,
    "GPTConfig126M": _like(_GPT3, 12, 768, 3072, 12),
    "GPTConfig5B": _like(_GPT3, 24, 4096, 16384, 32),
    "GPTConfig7B": _like(_GPT3, 32, 4096, 10880, 32),
    "GPTConfig20B": _like(_GPT3, 44, 6144, 24576, 48),
    "GPTConfig40B": _like(_GPT3, 48, 8192, 32768, 64),
    "GPTConfig175B": _like(_GPT3, 96, 12288, 49152, 96, layernorm_zero_centered_gamma=True),
    "LlamaConfig": _LLAMA,
    "Llama2Config7B": _like(_LLAMA, 32, 4096, 11008, 32, 32),
    "Llama2Config13B": _like(_LLAMA, 40, 5120, 13824, 40, 40),
    "Llama2Config70B": _like(_LLAMA, 80, 8192, 28672, 64, 8),
    "CodeLlamaConfig7B": _like(_CODE_LLAMA, 32, 4096, 11008, 32, 32),
    "CodeLlamaConfig13B": _like(_CODE_LLAMA, 40, 5120, 13824, 40, 40),
    "CodeLlamaConfig34B": _like(_CODE_LLAMA, 48, 8192, 22016, 64, 8),
    "CodeLlamaConfig70B": _like(_LLAMA, 80, 8192, 28672, 64, 8),
    "Llama3Config": _LLAMA3,
    "Llama3Config8B": _like(_LLAMA3_SIZED, 32, 4096, 14336, 32),
    "Llama3Config70B": _like(_LLAMA3_SIZED, 80, 8192, 28672, 64),
    "Llama31Config": _LLAMA31,
    "Llama31Config8B": _like(_LLAMA31_SIZED, 32, 4096, 14336, 32),
    "Llama31Config70B": _like(_LLAMA31_SIZED, 80, 8192, 28672, 64),
    "Llama31Config405B": _like(_LLAMA31_SIZED, 126, 16384, 53248, 128),
    "Llama31NemotronNano8BConfig": _like(_LLAMA31_SIZED, 32, 4096, 14336, 32, kv_channels=128),
    "Llama31Nemotron70BConfig": _like(_LLAMA31_SIZED, 80, 8192, 28672, 64),
    "Llama32Config1B": _like(_LLAMA31_SIZED | {_TIED: True}, 16, 2048, 8192, 32, scale_factor=32),
    "Llama32Config3B": _like(_LLAMA31_SIZED | {_TIED: True}, 28, 3072, 8192, 24, scale_factor=32),
    "MistralConfig7B": _like(
        _SWIGLU, 32, 4096, 14336, 32, 8, seq_length=32768, window_size=[4096, 0]
    ),
    "MistralNeMoConfig12B": _like(_MISTRAL_NEMO, 40, 5120, 14336, 32, 8),
    "MistralNeMoConfig123B": _like(_MISTRAL_NEMO, 88, 12288, 28672, 96, 8),
    "MixtralConfig": _MIXTRAL,
    "MixtralConfig8x3B": _like(_MIXTRAL, 32, 2560, 8960),
    "MixtralConfig8x7B": _MIXTRAL,
    "MixtralConfig8x22B": _like(_MIXTRAL, 56, 6144, 16384, 48),
    "Qwen2Config": _QWEN2,
    "Qwen2Config500M": _like(_QWEN2, 24, 896, 4864, 14, 2),
    "Qwen2Config1P5B": _like(_QWEN2, 28, 1536, 8960, 12, 2),
    "Qwen2Config7B": _like(_QWEN2, 28, 3584, 18944, 28, 4),
    "Qwen2Config72B": _like(_QWEN2, 80, 8192, 29568, 64, 8, layernorm_epsilon=1e-5),
    "Qwen25Config500M": _like(_QWEN25, 24, 896, 4864, 14, 2, seq_length=32768),
    "Qwen25Config1P5B": _like(_QWEN25, 28, 1536, 8960, 12, 2),
    "Qwen25Config7B": _like(_QWEN25, 28, 3584, 18944, 28, 4),
    "Qwen25Config14B": _like(_QWEN25, 48, 5120, 13824, 40, 8, layernorm_epsilon=1e-5),
    "Qwen25Config32B": _like(_QWEN25, 64, 5120, 27648, 40, 8, layernorm_epsilon=1e-5),
    "Qwen25Config72B": _like(_QWEN25, 80, 8192, 29568, 64, 8, layernorm_epsilon=1e-5),
    "Qwen3Config": _QWEN3,
    "Qwen3Config600M": _like(_QWEN3 | {_TIED: True}, 28, 1024, 3072, 16),
    "Qwen3Config1P7B": _like(_QWEN3 | {_TIED: True}, 28, 2048, 6144, 16),
    "Qwen3Config4B": _like(_QWEN3 | {_TIED: True}, 36, 2560, 9728, 32),
    "Qwen3Config8B": _like(_QWEN3, 36, 4096, 12288, 32),
    "Qwen3Config14B": _like(_QWEN3, 40, 5120, 17408, 40),
    "Qwen3Config32B": _like(_QWEN3, 64, 5120, 25600, 64),
    "Qwen3MoEConfig": _QWEN3_MOE,
    "Qwen3Config30B_A3B": _like(_QWEN3_MOE, 48, 2048, 6144, 32, 4, moe_ffn_hidden_size=768),
    "Qwen3Config235B_A22B": _like(_QWEN3_MOE, 94, 4096, 12288, 64, 4, moe_ffn_hidden_size=1536),
    "NemotronConfig": _like(_NEMOTRON, 32, 3072, 9216, 24, 8, kv_channels=128),
    "Nemotron3Config4B": _like(_NEMOTRON, 32, 3072, 9216, 24, 8, kv_channels=128),
    "Nemotron3Config8B": _like(_NEMOTRON, 32, 4096, 16384, 32),
    "Nemotron3Config22B": _like(_NEMOTRON, 40, 6144, 24576, 48),
    "Nemotron4Config15B": _like(_NEMOTRON, 32, 6144, 24576, 48, 8),
    "Nemotron4Config340B": _like(_NEMOTRON, 96, 18432, 73728, 96, 8),
    "GemmaConfig": _GEMMA,
    "GemmaConfig2B": _like(_GEMMA, 18, 2048, 16384, 8, 1),
    "GemmaConfig7B": _like(_GEMMA, 28, 3072, 24576, 16, 16),
    "CodeGemmaConfig2B": _like(_GEMMA, 18, 2048, 16384, 8, 1),
    "CodeGemmaConfig7B": _like(_GEMMA, 28, 3072, 24576, 16, 16),
    "Gemma2Config": _GEMMA2,
    "Gemma2Config2B": _like(_GEMMA2, 26, 2304, 9216, 8, 4, query_pre_attn_scalar=256),
    "Gemma2Config9B": _like(_GEMMA2, 42, 3584, 14336, 16, 8, query_pre_attn_scalar=256),
    "Gemma2Config27B": _like(_GEMMA2, 46, 4608, 36864, 32, 16, query_pre_attn_scalar=144),
    "Gemma3Config": _GEMMA3 | {"kv_channels": None},
    "Gemma3Config1B": _like(_GEMMA3, 26, 1152, 6912, 4, 1, seq_length=32768),
    "Gemma3Config4B": _like(_GEMMA3_LARGE, 34, 2560, 10240, 8, 4),
    "Gemma3Config12B": _like(_GEMMA3_LARGE, 48, 3840, 15360, 16, 8),
    "Gemma3Config27B": _like(
        _GEMMA3_LARGE, 62, 5376, 21504, 32, 16, kv_channels=128, softmax_scale=168**-0.5
    ),
    "Phi3Config": _SWIGLU,
    "Phi3ConfigMini": _like(_SWIGLU, 32, 3072, 8192, 32, 32),
    "StarcoderConfig": _STARCODER,
    "StarcoderConfig15B": _like(_STARCODER, 40, 6144, 24576, 48),
    "Starcoder2Config": _STARCODER2,
    "Starcoder2Config3B": _like(_STARCODER2, 30, 3072, 12288, 24, 2, rotary_base=999999.4420358813),
    "Starcoder2Config7B": _like(_STARCODER2, 32, 4608, 18432, 36, 4, rotary_base=1e6),
    "Starcoder2Config15B": _like(_STARCODER2, 40, 6144, 24576, 48, 4, rotary_base=1e5),
    "ChatGLMConfig": _CHATGLM,
    "ChatGLM2Config6B": _like(_CHATGLM, seq_length=32768),
    "ChatGLM3Config6B": _like(_CHATGLM, seq_length=8192),
    "DeepSeekConfig": _DEEPSEEK,
    "DeepSeekV2Config": _like(
        _DEEPSEEK_V2,
        *(60, 5120, 12288),
        moe_layer_freq=[0] + [1] * 59,
        num_moe_experts=160,
        moe_ffn_hidden_size=1536,
        moe_shared_expert_intermediate_size=3072,
        moe_router_num_groups=8,
        moe_router_group_topk=3,
        moe_router_topk_scaling_factor=16.0,
    ),
    "DeepSeekV2LiteConfig": _like(
        _DEEPSEEK_V2,
        *(27, 2048, 10944, 16),
        q_lora_rank=None,
        moe_layer_freq=[0] + [1] * 26,
        num_moe_experts=64,
        moe_ffn_hidden_size=1408,
        moe_shared_expert_intermediate_size=2816,
    ),
    "DeepSeekV3Config": _like(
        _DEEPSEEK,
        *(61, 7168, 18432),
        moe_layer_freq=[0] * 3 + [1] * 58,
        num_moe_experts=256,
        moe_ffn_hidden_size=2048,
        moe_shared_expert_intermediate_size=2048,
        moe_router_topk=8,
        moe_router_num_groups=8,
        moe_router_group_topk=4,
        moe_router_topk_scaling_factor=2.5,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
    ),
}


def gemma2_settings(settings: SavedSettings) -> dict[str, Any]:
    num_layers = min(settings.require(int, "num_layers"), _MAX_LAYERS)
    settings.require(float, "query_pre_attn_scalar")
    return {
        "post_norm_epsilon": _POST_NORM_EPSILON,
        "window_attn_skip_freq": [index % 2 for index in range(num_layers)],
    }


def gemma3_settings(settings: SavedSettings) -> dict[str, Any]:
    """With every layer rotating as the windowed ones do: see `with_global_rotary`."""
    return {
        "apply_embedding_scaling": True,
        "post_norm_epsilon": _POST_NORM_EPSILON,
        "qk_layernorm": True,
        "rotary_percent": 1.0,
        "window_attn_skip_freq": sum(_pair(settings, "interleaved_attn_pattern")),
    }


def with_global_rotary(config: ModelConfig, settings: SavedSettings) -> ModelConfig:
    """Gemma 3's layers that have no window turn more slowly."""
    base = settings.require(float, "global_rotary_base")
    factor = settings.get(float, "rope_scaling_factor", default=1.0)
    factor *= settings.get(float, "seq_len_interpolation_factor") or 1
    if factor <= 0:
        raise settings.unsupported("rope_scaling_factor")
    scaling = None if factor == 1 else LinearScaling(factor)

    def turn_slowly(attention: HeadsConfig) -> HeadsConfig:
        if attention.window or not attention.rotary:
            return attention
        return replace(attention, rotary=replace(attention.rotary, base=base, scaling=scaling))

    return config.changing(HeadsConfig, turn_slowly)


def _pair(settings: SavedSettings, name: str) -> tuple[int, int]:
    match settings.get(object, name):
        case [int(first), int(second)]:
            return first, second
    raise settings.unsupported(name, "is not two numbers")
