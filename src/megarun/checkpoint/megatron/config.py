"""From Megatron Core's settings to a `ModelConfig`."""

import re

from megarun.checkpoint.megatron.experts import read_experts
from megarun.checkpoint.megatron.patterns import read_layer_pattern
from megarun.checkpoint.megatron.positions import read_latent_rotary, read_rotary
from megarun.checkpoint.megatron.spellings import ACTIVATION_FLAGS
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.model.config import LatentConfig, LayerConfig, ModelConfig
from megarun.model.rotary import Rotary
from megarun.ops.types import Activation

_MAX_LAYERS = 10_000
_UNSUPPORTED = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "attention_output_gate",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_linear_offset",
    "heterogeneous_block_specs",
    "heterogeneous_layers_config_encoded_json",
    "heterogeneous_layers_config_path",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "is_hybrid_model",
    "qk_l2_norm",
    "use_mup",
    "wide_residual",
    "wide_residual_num_streams",
)
_ACTIVATIONS = {
    "fast_gelu": Activation.GELU_TANH,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "openai_gelu": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
    "relu2": Activation.SQUARED_RELU,
    "silu": Activation.SILU,
    "squared_relu": Activation.SQUARED_RELU,
}


def read_config(settings: SavedSettings, vocab_size: int) -> ModelConfig:
    settings.refuse(*_UNSUPPORTED)
    settings.refuse("softmax_type", harmless=["vanilla"])
    settings.refuse("normalization", harmless=["LayerNorm", "RMSNorm"])
    settings.refuse(
        "position_embedding_type", harmless=["learned_absolute", "rope", "yarn", "none"]
    )

    num_layers = settings.require(int, "num_layers", "encoder_num_layers")
    if num_layers > _MAX_LAYERS:
        raise settings.unsupported("num_layers", f"is more than {_MAX_LAYERS}")
    hidden_size = settings.require(int, "hidden_size")
    num_heads = settings.require(int, "num_attention_heads")
    mlp_size = settings.get(int, "ffn_hidden_size", default=4 * hidden_size)
    has_bias = settings.get(bool, "add_bias_linear", default=True)
    has_qkv_bias = settings.get(bool, "add_qkv_bias") or has_bias
    has_qk_norm = settings.get(bool, "qk_layernorm", default=False)
    positions = settings.get(str, "position_embedding_type", default="learned_absolute")
    experts = read_experts(settings, mlp_size)

    latent, rotary = None, None
    if settings.get(bool, "multi_latent_attention"):
        latent = _read_latent(settings, has_qk_norm)
        num_groups = num_heads
        head_size = settings.get(int, "qk_head_dim", default=128) + latent.rotary_size
        rotary, factor = read_latent_rotary(settings, latent.rotary_size)
        scale: float | None = factor / max(1, head_size) ** 0.5
    else:
        # Without group_query_attention, Megatron-LM saves a num_query_groups of 1 and ignores it.
        is_grouped = settings.get(bool, "group_query_attention") is not False
        num_groups = (is_grouped and settings.get(int, "num_query_groups")) or num_heads
        head_size = settings.get(int, "kv_channels", default=hidden_size // max(1, num_heads))
        if positions in ("rope", "yarn"):
            rotary = read_rotary(settings, head_size, is_yarn=positions == "yarn")
        scale = _read_softmax_scale(settings)

    return ModelConfig(
        layers=_read_layers(settings, num_layers, rotary, experts is not None),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=settings.require(int, "max_position_embeddings", "seq_length"),
        learned_positions=settings.get(bool, "add_position_embedding")
        or positions == "learned_absolute",
        embedding_scale=abs(hidden_size) ** 0.5
        if settings.get(bool, "apply_embedding_scaling")
        else 1.0,
        tied_output=settings.get(bool, "share_embeddings_and_output_weights", default=True),
        logit_softcap=settings.get(float, "final_logit_softcapping") or None,
        layer_norm=settings.get(str, "normalization", default="LayerNorm") == "LayerNorm",
        norm_epsilon=settings.get(float, "layernorm_epsilon", default=1e-5),
        post_norm_epsilon=settings.get(float, "post_norm_epsilon"),
        num_heads=num_heads,
        num_groups=num_groups,
        head_size=head_size,
        attention_scale=scale,
        attention_softcap=settings.get(float, "attn_logit_softcapping") or None,
        qk_norm=has_qk_norm and not latent,
        qkv_bias=has_qkv_bias and not latent,
        attention_output_bias=settings.get(bool, "add_dense_bias") or has_bias,
        latent=latent,
        mlp_size=mlp_size,
        activation=_read_activation(settings),
        gated=settings.get(bool, "gated_linear_unit", default=False),
        mlp_bias=has_bias,
        experts=experts,
    )


def last_name(target: object) -> str:
    """`silu`, from that, `torch.nn.functional.silu` or `{_target_: ...}`. It is only a label."""
    name = target.get("_target_") if isinstance(target, dict) else target
    return str(name).rpartition(".")[2]


def _read_layers(
    settings: SavedSettings, count: int, rotary: Rotary | None, has_experts: bool
) -> tuple[LayerConfig, ...]:
    window = _read_window(settings)
    windowed = read_layer_pattern(
        settings, "window_attn_skip_freq", count, lambda i, n: (i + 1) % n
    )
    unrotated = read_layer_pattern(settings, "no_rope_freq", count, lambda i, n: (i + 1) % n == 0)
    sparse = has_experts and read_layer_pattern(
        settings, "moe_layer_freq", count, lambda i, n: i % n == 0
    )
    return tuple(
        LayerConfig(
            rotary=None if unrotated and unrotated[index] else rotary,
            window=None if windowed and not windowed[index] else window,
            has_experts=sparse[index] if sparse else has_experts,
        )
        for index in range(count)
    )


def _read_window(settings: SavedSettings) -> int | None:
    """`window_size` counts the keys before and after a query's own, and -1 is all of them."""
    sides = settings.get(object, "window_size")
    if isinstance(sides, str):
        sides = [side.strip() for side in sides.strip("()[]").split(",")]
    match sides:
        case None:
            return None
        case [before, after] if re.fullmatch(r"(-1|[0-9]{1,9}) (0|-1)", f"{before} {after}"):
            return int(str(before)) + 1 or None
    raise settings.unsupported("window_size", "is not [keys before, 0]")


def _read_latent(settings: SavedSettings, has_norms: bool) -> LatentConfig:
    settings.refuse("rotary_interleaved", "no_rope_freq")
    # Megatron saves this one, but its latent attention takes the model's epsilon.
    epsilon = "attention_latent_norm_epsilon"
    return LatentConfig(
        query_rank=settings.get(int, "q_lora_rank"),
        latent_rank=settings.require(int, "kv_lora_rank"),
        rotary_size=settings.get(int, "qk_pos_emb_head_dim", default=64),
        value_size=settings.get(int, "v_head_dim", default=128),
        has_norms=has_norms,
        norm_epsilon=settings.get(float, epsilon) if settings.is_overridden(epsilon) else None,
        norms_query_input=bool(settings.get(bool, "q_proj_layernorm")),
    )


def _read_softmax_scale(settings: SavedSettings) -> float | None:
    if scalar := settings.get(float, "query_pre_attn_scalar"):
        return float(abs(scalar) ** -0.5)
    return settings.get(float, "softmax_scale")


def _read_activation(settings: SavedSettings) -> Activation:
    flagged = [name for flag, name in ACTIVATION_FLAGS.items() if settings.get(bool, flag)]
    name = flagged[0] if flagged else settings.get(object, "activation_func", default="gelu")
    activation = _ACTIVATIONS.get(last_name(name))
    if activation is None:
        raise settings.unsupported("activation_func")
    # The fused kernels compute the tanh form, and PyTorch the exact one.
    fused = [
        settings.get(bool, key) for key in ("bias_activation_fusion", "use_te_activation_func")
    ]
    return Activation.GELU_TANH if activation == Activation.GELU and any(fused) else activation
