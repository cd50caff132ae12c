"""Megatron Core's rotary settings."""

from megarun.checkpoint.huggingface.rope import read_scaled, report_unread_names
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.model.rotary import (
    LinearScaling,
    Llama3Scaling,
    Rotary,
    Scaling,
    YarnScaling,
    yarn_amplitude,
)

_OWN_SCALINGS = ("rope_scaling", "seq_len_interpolation_factor")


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
