"""What NeMo's Gemma layers do in code, which no setting says."""

from dataclasses import replace
from typing import Any

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import HeadsConfig
from megarun.model.rotary import LinearScaling

_POST_NORM_EPSILON = 1e-5  # those norms are built without the model's own
_MAX_LAYERS = 10_000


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
