"""From Megatron's arguments to a `ModelConfig`."""

from collections.abc import Collection

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import LayerConfig, ModelConfig
from megarun.model.rotary import LinearScaling, Llama3Scaling, Rotary, Scaling
from megarun.ops.types import Activation

_UNSUPPORTED = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "attn_logit_softcapping",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_linear_offset",
    "heterogeneous_layers_config_path",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "multi_latent_attention",
    "no_rope_freq",
    "num_experts",
    "qk_l2_norm",
    "quick_geglu",
    "spec",
    "use_mup",
    "window_size",
)


def read_config(args: SavedSettings, names: Collection[str], vocab_size: int) -> ModelConfig:
    """`names` are the saved tensors, which say better than the arguments which biases exist."""
    args.refuse(*_UNSUPPORTED)
    args.refuse("softmax_type", harmless=["vanilla"])
    args.refuse("position_embedding_type", harmless=["learned_absolute", "rope", "none"])
    args.refuse("normalization", harmless=["LayerNorm", "RMSNorm"])

    def has(suffix: str) -> bool:
        return any(name.endswith(suffix) for name in names)

    num_layers = args.require(int, "num_layers", "encoder_num_layers")
    if num_layers > len(names):
        raise CheckpointError(f"num_layers is {num_layers}, but there are {len(names)} tensors")
    hidden_size = args.require(int, "hidden_size")
    num_heads = args.require(int, "num_attention_heads")
    head_size = args.get(int, "kv_channels", default=hidden_size // max(1, num_heads))
    is_grouped = args.get(bool, "group_query_attention", default=False)
    positions = args.get(str, "position_embedding_type", default="learned_absolute")
    rotary = _read_rotary(args, head_size) if positions == "rope" else None
    gated = args.get(bool, "swiglu", default=False)
    return ModelConfig(
        layers=(LayerConfig(rotary),) * num_layers,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=args.require(int, "max_position_embeddings", "seq_length"),
        learned_positions=positions == "learned_absolute",
        tied_output=not args.get(bool, "untie_embeddings_and_output_weights", default=False),
        layer_norm=args.get(str, "normalization", default="LayerNorm") == "LayerNorm",
        norm_epsilon=args.get(float, "norm_epsilon", "layernorm_epsilon", default=1e-5),
        num_heads=num_heads,
        num_groups=args.require(int, "num_query_groups") if is_grouped else num_heads,
        head_size=head_size,
        attention_scale=args.get(float, "softmax_scale"),
        qk_norm=args.get(bool, "qk_layernorm", default=False),
        qkv_bias=has("linear_qkv.bias"),
        attention_output_bias=has("linear_proj.bias"),
        mlp_size=args.get(int, "ffn_hidden_size", default=4 * hidden_size),
        activation=Activation.SILU if gated else _read_plain_activation(args),
        gated=gated,
        mlp_bias=has("linear_fc2.bias"),
    )


def _read_plain_activation(args: SavedSettings) -> Activation:
    if args.get(bool, "squared_relu"):
        return Activation.SQUARED_RELU
    # The fused kernel computes the tanh form, and the unfused one the exact form.
    return Activation.GELU_TANH if args.get(bool, "bias_gelu_fusion") else Activation.GELU


def _read_rotary(args: SavedSettings, head_size: int) -> Rotary:
    scaling: Scaling | None = None
    if args.get(bool, "use_rope_scaling"):
        args.refuse("rotary_seq_len_interpolation_factor")
        scaling = Llama3Scaling(args.get(float, "rope_scaling_factor", default=8.0))
    elif factor := args.get(float, "rotary_seq_len_interpolation_factor"):
        scaling = LinearScaling(factor)
    num_dims = int(head_size * args.get(float, "rotary_percent", default=1.0))
    return Rotary(num_dims, args.get(float, "rotary_base", default=10000.0), scaling)
