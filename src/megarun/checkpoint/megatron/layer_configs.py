"""Megatron Core's settings for RoPE, the rarer kinds of layer, and hybrids' patterns."""

import re

from megarun.checkpoint.huggingface.rope import read_scaled, report_unread_names
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.model.layers.compressed_attention import CompressedAttentionConfig
from megarun.model.layers.indexer import IndexerConfig
from megarun.model.layers.recurrent import DeltaNetConfig, MambaConfig
from megarun.model.rope import (
    LinearScaling,
    Llama3Scaling,
    Rotary,
    Scaling,
    YarnScaling,
    yarn_amplitude,
)
from megarun.model.streams import SinkhornStreams
from megarun.ops.types import Activation

_OWN_SCALINGS = ("rope_scaling", "seq_len_interpolation_factor")

COMPRESSION_RATIOS = {"W": 0, "C": 4, "H": 128}  # by the letters of DeepSeek V4's attention
PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")


def read_rotary(settings: SavedSettings, head_size: int, is_yarn: bool) -> Rotary:
    base = settings.get(float, "rotary_base", default=10000.0)
    if is_yarn:
        settings.refuse("rotary_percent", harmless=[1])
        return _read_yarn(settings, head_size, base)
    num_dims = int(head_size * min(1.0, settings.get(float, "rotary_percent", default=1.0)))
    if theirs := _read_huggingface_rope(settings, num_dims, base):
        return theirs[0]
    scaling: Scaling | None = None
    if settings.get(bool, "rope_scaling"):
        settings.refuse("seq_len_interpolation_factor", harmless=[1])
        scaling = Llama3Scaling(
            settings.get(float, "rope_scaling_factor", default=8.0),
            settings.get(float, "low_freq_factor", default=1.0),
            settings.get(float, "high_freq_factor", default=4.0),
            settings.get(int, "old_context_len", default=8192),
        )
    elif factor := settings.get(float, "seq_len_interpolation_factor"):
        scaling = LinearScaling(factor)
    return Rotary(num_dims, base, scaling)


def read_latent_rotary(settings: SavedSettings, num_dims: int) -> tuple[Rotary, float]:
    """Also gives what the softmax's scale is multiplied by, which applies without YaRN too."""
    settings.refuse("rope_type", harmless=["rope", "yarn"])
    base = settings.get(float, "rotary_base", default=10000.0)
    if theirs := _read_huggingface_rope(settings, num_dims, base):
        return theirs
    factor = settings.get(float, "rotary_scaling_factor", default=40.0)
    is_old = settings.get(bool, "mscale_scales_softmax")
    mscale, mscale_all_dim = (
        yarn_amplitude(factor, settings.get(float, name, default=0.707 if is_old else default))
        for name, default in (("mscale", 1.0), ("mscale_all_dim", 0.0))
    )
    softmax_factor = (mscale if is_old else mscale_all_dim) ** 2
    if settings.get(str, "rope_type", default="yarn") == "rope":
        settings.refuse("rotary_percent", harmless=[1])
        return Rotary(num_dims, base), softmax_factor
    scaling = _read_ramp(settings, "", factor)
    return Rotary(num_dims, base, scaling, mscale / (mscale_all_dim or 1)), softmax_factor


def _read_huggingface_rope(
    settings: SavedSettings, num_dims: int, base: float
) -> tuple[Rotary, float] | None:
    """ms-swift's, unless the user gives a scaling of their own."""
    scaling = settings.get(dict, "hf_rope_scaling")
    if not scaling or any(map(settings.is_overridden, _OWN_SCALINGS)):
        return None
    length = settings.require(int, "max_position_embeddings", "seq_length")
    report_unread_names(settings, "args", "rope_scaling", scaling)
    nested = SavedSettings([SettingsSource("rope_scaling in args", scaling), *settings.layers])
    rope = read_scaled(nested, num_dims, base, length)
    assert rope.rotary
    return rope.rotary, rope.latent_score_gain


def _read_yarn(settings: SavedSettings, num_dims: int, base: float) -> Rotary:
    # Megatron-LM's arguments lack the prefix on these three.
    factor = settings.require(float, "yarn_rotary_scaling_factor", "rotary_scaling_factor")
    mscale = settings.get(float, "yarn_mscale", "mscale")
    mscale_all_dim = settings.get(float, "yarn_mscale_all_dim", "mscale_all_dim")
    amplitude = yarn_amplitude(factor)
    if mscale is not None and mscale_all_dim is not None:
        amplitude = yarn_amplitude(factor, mscale) / (yarn_amplitude(factor, mscale_all_dim) or 1)
    return Rotary(num_dims, base, _read_ramp(settings, "yarn_", factor), amplitude)


def _read_ramp(settings: SavedSettings, prefix: str, factor: float) -> YarnScaling:
    return YarnScaling(
        factor,
        settings.get(int, f"{prefix}original_max_position_embeddings", default=4096),
        settings.get(float, f"{prefix}beta_fast", default=32.0),
        settings.get(float, f"{prefix}beta_slow", default=1.0),
        settings.get(bool, f"{prefix}correction_range_round_to_int") is not False,
    )


def read_patterns(settings: SavedSettings) -> list[str]:
    """A hybrid's main stack, then each depth of multi-token prediction. Empty for a GPT model."""
    name = next((name for name in PATTERNS if settings.peek(name)), None)
    if not name:
        settings.refuse("is_hybrid_model")
        return []
    patterns = settings.require(str, name).replace("|", "").split("/")
    attention = next((kinds for kinds in ("*", "D") if kinds in patterns[0]), "WCH")
    if unknown := re.search(f"[^MG{attention}E-]", patterns[0]):
        raise settings.unsupported(name, f"is not supported: it has a layer of kind {unknown[0]}")
    return patterns


def sublayers_per_layer(pattern: str) -> int:
    """Qwen3.5 is saved both as GPT layers and as `GEGE*E`, and either should give one model."""
    return 2 if re.fullmatch(r"([GDWCH*][E-])+", pattern) else 1


def read_indexer(settings: SavedSettings) -> IndexerConfig | None:
    """Its Hadamard rotation turns queries and keys alike, and so changes no score."""
    is_variant = settings.get(str, "experimental_attention_variant") == "dsa"
    if not is_variant and not any("D" in pattern for pattern in read_patterns(settings)):
        return None
    for needed in ("multi_latent_attention", "dsa_indexer_topk"):
        if not settings.peek(needed):
            name = "experimental_attention_variant" if is_variant else PATTERNS[0]
            raise settings.unsupported(name, f"is not supported without {needed}")
    settings.refuse("dsa_fwd_use_dense_attn")
    settings.refuse("dsa_indexer_kpool", harmless=[1])
    settings.refuse("dsa_indexer_mode", harmless=["standard"])
    if settings.get(bool, "dsa_indexer_scoring_relu") is False:
        raise settings.unsupported("dsa_indexer_scoring_relu")
    usual_epsilon = settings.get(float, "layernorm_epsilon", default=1e-5)
    return IndexerConfig(
        num_heads=settings.require(int, "dsa_indexer_n_heads"),
        head_size=settings.require(int, "dsa_indexer_head_dim"),
        top_k=settings.require(int, "dsa_indexer_topk"),
        norm_epsilon=settings.get(float, "dsa_indexer_k_norm_epsilon", default=usual_epsilon),
    )


def read_compressed(
    settings: SavedSettings, num_heads: int, ratio: object
) -> CompressedAttentionConfig:
    """Layers with pools are always stretched by YaRN, though never amplified."""
    if not isinstance(ratio, int) or ratio not in COMPRESSION_RATIOS.values():
        raise settings.unsupported("csa_compress_ratios")
    settings.refuse("csa_dense_mode", "add_bias_linear", "add_qkv_bias", "qk_l2_norm", "use_mup")
    settings.refuse("rotary_interleaved", "attention_output_gate", "window_size", "no_rope_freq")
    settings.refuse("rotary_percent", "dsa_indexer_kpool", harmless=[1])
    num_dims = settings.get(int, "qk_pos_emb_head_dim", default=64)
    rotary = Rotary(num_dims, settings.get(float, "rotary_base", default=10000.0))
    if ratio:
        scaling = _read_ramp(
            settings, "", settings.get(float, "rotary_scaling_factor", default=40.0)
        )
        base = settings.get(float, "csa_compress_rotary_base", default=40000.0)
        rotary = Rotary(num_dims, base, scaling)
    indexer = None
    if ratio == COMPRESSION_RATIOS["C"]:
        indexer = IndexerConfig(
            num_heads=settings.require(int, "dsa_indexer_n_heads"),
            head_size=settings.require(int, "dsa_indexer_head_dim"),
            top_k=settings.require(int, "dsa_indexer_topk"),
            norm_epsilon=None,
            ratio=ratio,
        )
    return CompressedAttentionConfig(
        num_heads=num_heads,
        head_size=settings.get(int, "v_head_dim", default=128),
        rotary=rotary,
        window=settings.get(int, "csa_window_size", default=128),
        indexer=indexer,
        q_lora_rank=settings.require(int, "q_lora_rank"),
        num_output_groups=settings.get(int, "output_projection_groups", default=8),
        output_rank=settings.get(int, "output_projection_lora_rank", default=1024),
        ratio=ratio,
        norm_epsilon=settings.get(float, "attention_latent_norm_epsilon"),
    )


def read_streams(settings: SavedSettings) -> SinkhornStreams | None:
    """Only a hybrid model can end with learned weights."""
    if not settings.get(bool, "enable_mhc_connections"):
        return None
    settings.get(bool, "mhc_keep_mappings_in_fp32")  # they always are here
    is_learned = settings.get(bool, "mhc_learned_output_contract") is not False
    return SinkhornStreams(
        count=settings.get(int, "mhc_num_residual_streams", default=4),
        num_iterations=settings.get(int, "mhc_sinkhorn_iterations", default=20),
        epsilon_outside_root=None if settings.get(bool, "mhc_norm_eps_inside_sqrt") else 1e-6,
        ends_with_mean=not (is_learned and read_patterns(settings)),
    )


def shares_indexer(settings: SavedSettings, index: int) -> bool:
    period = max(1, settings.get(int, "dsa_indexer_topk_freq") or 1)
    offset = max(1, settings.get(int, "dsa_indexer_skip_topk_offset") or 0)
    return max(index + 1 - offset, 0) % period != 0


def read_mamba(settings: SavedSettings, hidden_size: int) -> MambaConfig:
    head_size = settings.get(int, "mamba_head_dim", default=64)
    return MambaConfig(
        num_heads=settings.get(int, "mamba_num_heads") or 2 * hidden_size // max(1, head_size),
        num_groups=settings.get(int, "mamba_num_groups", default=8),
        key_size=settings.get(int, "mamba_state_dim", default=128),
        value_size=head_size,
        conv_bias=True,
    )


def read_delta_net(settings: SavedSettings, activation: Activation) -> DeltaNetConfig:
    if activation != Activation.SILU:
        raise settings.unsupported("activation_func", "is not supported in a gated delta net")
    return DeltaNetConfig(
        num_heads=settings.get(int, "linear_num_value_heads", default=32),
        num_groups=settings.get(int, "linear_num_key_heads", default=16),
        key_size=settings.get(int, "linear_key_head_dim", default=128),
        value_size=settings.get(int, "linear_value_head_dim", default=128),
        conv_width=settings.get(int, "linear_conv_kernel_dim", default=4),
    )
