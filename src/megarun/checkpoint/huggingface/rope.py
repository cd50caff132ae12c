"""Rotary settings, as transformers 4 (`rope_scaling`) and 5 (`rope_parameters`) write them."""

import math
from typing import Any, NamedTuple

from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.saved_settings import Layer, SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.rotary import LinearScaling, Llama3Scaling, Rotary, YarnScaling, yarn_amplitude

_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rope(NamedTuple):
    rotary: Rotary | None
    context_length: int
    latent_score_gain: float = 1.0  # DeepSeek's YaRN also sharpens the softmax


def read_rope(settings: FamilySettings, head_size: int) -> Rope:
    length = settings.require(int, "max_position_embeddings")
    if settings.is_on("learned_positions"):
        return Rope(None, length)
    rope = _flatten(settings.saved)
    with_rope = FamilySettings(settings.family, rope)
    if "partial_rotary_factor" not in settings.family.settings:
        rope.refuse("partial_rotary_factor", harmless=[1])
    num_dims = int(head_size * (with_rope.get(float, "partial_rotary_factor") or 1))
    result = _read_scaled(rope, num_dims, with_rope.require(float, "rope_theta"), length)
    for name, origin in rope.origins.items():
        settings.saved.get(object, name)  # so that it can be given with --set
        settings.saved.origins[name] = origin
    return result


def _flatten(saved: SavedSettings) -> SavedSettings:
    """The nested settings beat the top-level ones of their own file, but not the user's."""
    nested = saved.get(dict, "rope_scaling", "rope_parameters")
    if nested is None:
        return SavedSettings(saved.layers)
    name = "rope_scaling" if "rope_scaling" in saved.origins else "rope_parameters"
    if any(isinstance(value, dict) for value in nested.values()):
        raise saved.unsupported(name)
    source = saved.origins.pop(name).source
    layers = list(saved.layers)
    position = next(index for index, layer in enumerate(layers) if layer.source == source)
    layers.insert(position, Layer(source, nested))
    return SavedSettings(layers)


def _read_scaled(rope: SavedSettings, num_dims: int, base: float, length: int) -> Rope:
    kind = rope.get(str, "rope_type", "type", default="default")
    if kind == "default":
        return Rope(Rotary(num_dims, base), length)
    if kind == "linear":
        factor = rope.require(float, "factor")
        rotary = Rotary(num_dims, base, LinearScaling(factor))
        return Rope(rotary, max(length, int(length * factor)))
    original = rope.get(int, _ORIGINAL_LENGTH) or length
    if kind == "llama3":
        names = ("factor", "low_freq_factor", "high_freq_factor")
        factor, low, high = (rope.require(float, name) for name in names)
        return Rope(Rotary(num_dims, base, Llama3Scaling(factor, low, high, original)), length)
    if kind == "yarn":
        return _read_yarn(rope, num_dims, base, length, original)
    raise CheckpointError(f"rope_type={kind!r} is not supported")


def _read_yarn(rope: SavedSettings, num_dims: int, base: float, length: int, original: int) -> Rope:
    factor = rope.get(float, "factor") or length / max(1, original)
    scaling = YarnScaling(
        factor,
        original,
        rope.get(float, "beta_fast") or 32.0,
        rope.get(float, "beta_slow") or 1.0,
        rope.get(bool, "truncate", default=True),
    )
    strength, all_dims_strength = rope.get(float, "mscale"), rope.get(float, "mscale_all_dim")
    all_dims = yarn_amplitude(factor, all_dims_strength or 0.0)
    amplitude = rope.get(float, "attention_factor")
    if amplitude is None and strength and all_dims_strength:
        amplitude = yarn_amplitude(factor, strength) / all_dims
    elif amplitude is None:
        amplitude = yarn_amplitude(factor)
    rotary = Rotary(num_dims, base, scaling, amplitude)
    return Rope(rotary, max(length, int(original * factor)), all_dims**2)


def write_rope_scaling(rotary: Rotary, config: ModelConfig) -> dict[str, Any] | None:
    match rotary.scaling:
        case None:
            return None
        case LinearScaling(factor):
            return {"rope_type": "linear", "factor": float(factor)}
        case Llama3Scaling(factor, low, high, original):
            return {
                "rope_type": "llama3",
                "factor": float(factor),
                "low_freq_factor": float(low),
                "high_freq_factor": float(high),
                _ORIGINAL_LENGTH: original,
            }
        case YarnScaling(factor, original, beta_fast, beta_slow, whole_dims):
            return {
                "rope_type": "yarn",
                "factor": float(factor),
                "beta_fast": float(beta_fast),
                "beta_slow": float(beta_slow),
                "truncate": whole_dims,
                _ORIGINAL_LENGTH: original,
                **_write_yarn_strengths(factor, rotary.amplitude, config),
            }


def _write_yarn_strengths(factor: float, amplitude: float, config: ModelConfig) -> dict[str, float]:
    if not config.latent or factor <= 1:
        return {"attention_factor": amplitude}
    all_dims = math.sqrt(config.softmax_scale * config.head_size**0.5)
    gains = {"mscale": amplitude * all_dims, "mscale_all_dim": all_dims}
    per_strength = yarn_amplitude(factor) - 1
    strengths = {name: round((gain - 1) / per_strength, 10) for name, gain in gains.items()}
    return {"attention_factor": amplitude, **strengths}
