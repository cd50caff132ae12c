"""The settings of recurrent layers, and the patterns of hybrid stacks."""

import re

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.model.layers.recurrent import DeltaNetConfig, MambaConfig
from megarun.ops.types import Activation

PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")


def read_patterns(settings: SavedSettings) -> list[str]:
    """A hybrid's main stack, then each depth of multi-token prediction. None for a GPT model."""
    name = next((name for name in PATTERNS if settings.peek(name)), None)
    if not name:
        settings.refuse("is_hybrid_model")
        return []
    patterns = settings.require(str, name).replace("|", "").split("/")
    if unknown := re.search(r"[^MG*E-]", patterns[0]):
        raise settings.unsupported(name, f"is not supported: it has a layer of kind {unknown[0]}")
    return patterns


def sublayers_per_layer(pattern: str) -> int:
    """Qwen3.5 is saved both as GPT layers and as `GEGE*E`, and either should give one model."""
    return 2 if re.fullmatch(r"([G*][E-])+", pattern) else 1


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
