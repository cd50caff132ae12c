"""RoPE settings, as transformers 4 (`rope_scaling`) and 5 (`rope_parameters`) write them."""

import math
from typing import Any, NamedTuple

from megarun.checkpoint.huggingface.family import FULL, SLIDING, Family, FamilySettings
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.errors import CheckpointError
from megarun.model.layers.attention import AttentionConfig, HeadsConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rotary,
    YarnScaling,
    yarn_amplitude,
)

_ORIGINAL_LENGTH = "original_max_position_embeddings"
SCALING_NAMES = (
    *("rope_type", "type", "factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor"),
)
_NESTED_NAMES = {
    *SCALING_NAMES,
    *("rope_theta", "partial_rotary_factor", "short_factor", "long_factor"),
    *("mrope_section", "mrope_interleaved"),  # for images: text has one position
}
_QUERY_SCALE = "llama_4_scaling_beta"
_LONGROPE = ("longrope", "su", "yarn")  # as Phi-3's releases have called it
_OTHER_SPELLINGS = {"mrope": "default", "deepseek_yarn": "yarn"}


class Rope(NamedTuple):
    rotary: Rotary | None
    context_length: int
    latent_score_gain: float = 1.0  # DeepSeek's scalings also sharpen the softmax
    query_scale: tuple[float, int] = (0.0, 0)  # Ministral 3's strength and period


def read_rope(settings: FamilySettings, head_size: int) -> Rope:
    length = settings.require(int, "max_position_embeddings")
    if "rope_theta" not in settings.family.settings or settings.is_on("alibi"):
        return Rope(None, length)
    rope = _flatten(settings)
    with_rope = FamilySettings(settings.family, rope)
    if "partial_rotary_factor" not in settings.family.settings:
        rope.refuse("partial_rotary_factor", harmless=[1])
    share = with_rope.get(float, "partial_rotary_factor") or 1
    is_proportional = rope.peek("rope_type") == "proportional" and settings.is_on(
        "may_be_proportional"
    )
    is_long = settings.is_on("may_be_longrope") and rope.get(str, "rope_type", "type") in _LONGROPE
    base = with_rope.require(float, "rope_theta")
    if is_proportional:  # the slower pairs of a whole head stand still
        rope.refuse("factor", harmless=[1])
        num_turning = int(share * head_size // 2)
        result = Rope(
            Rotary(head_size, base, num_turning=num_turning if share < 1 else None), length
        )
    elif is_long:
        # Phi-3's own setting beats a nested one.
        original = settings.require(int, _ORIGINAL_LENGTH)
        result = _read_longrope(rope, int(head_size * share), base, length, original)
    elif share != 1 and settings.is_on("may_be_proportional"):  # transformers would ignore it
        raise rope.unsupported("partial_rotary_factor")
    else:
        result = read_scaled(rope, int(head_size * share), base, length)
    if strength := with_rope.get(float, _QUERY_SCALE):
        result = result._replace(query_scale=(strength, rope.require(int, _ORIGINAL_LENGTH)))
    if "rope_local_base_freq" in settings.family.settings:  # Gemma 3's is always the stretched one
        result = result._replace(context_length=length)
    for name, origin in rope.origins.items():
        settings.saved.get(object, name)  # so that it can be given with --set
        settings.saved.origins[name] = origin
    return result


def read_local_rotary(settings: FamilySettings, head_size: int) -> Rotary | None:
    """Of the windowed layers, where they have one of their own."""
    if "rope_local_base_freq" not in settings.family.settings:
        return None
    saved = settings.saved
    nested = (saved.get(dict, "rope_parameters") or {}).get(SLIDING) or {}
    if not isinstance(nested, dict):
        raise saved.unsupported("rope_parameters")
    own = SavedSettings([SettingsSource("rope_parameters", nested)])
    if usual_share := settings.get(float, "local_rotary_factor"):
        head_size = int(head_size * (own.get(float, "partial_rotary_factor") or usual_share))
    else:
        own.refuse("partial_rotary_factor", harmless=[1])
    base = None if saved.is_overridden("rope_local_base_freq") else own.get(float, "rope_theta")
    usual = settings.require(float, "rope_local_base_freq")
    length = settings.require(int, "max_position_embeddings")
    return read_scaled(own, head_size, usual if base is None else base, length).rotary


def _flatten(settings: FamilySettings) -> SavedSettings:
    """The nested settings beat the top-level ones of their own file, but not the user's."""
    saved, own = settings.saved, settings.family.settings
    nested = saved.get(dict, "rope_scaling", "rope_parameters")
    if nested is None:
        return SavedSettings(
            [*saved.layers, SettingsSource("default", own.get("default_rope", {}))]
        )
    name = "rope_scaling" if "rope_scaling" in saved.origins else "rope_parameters"
    if "rope_local_base_freq" in own and name == "rope_parameters":
        nested = nested.get(FULL) or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise saved.unsupported(name)
    source = saved.origins.pop(name).source
    layers = list(saved.layers)
    position = next(index for index, layer in enumerate(layers) if layer.source == source)
    layers.insert(position, SettingsSource(source, nested))
    read_here = (_QUERY_SCALE, "max_position_embeddings") if _QUERY_SCALE in own else ()
    others = {key: value for key, value in nested.items() if key not in read_here}
    report_unread_names(saved, source, name, others)
    return SavedSettings(layers)


def report_unread_names(
    saved: SavedSettings, source: str, name: str, nested: dict[str, Any]
) -> None:
    """No lookup matches these names, so each counts as unknown."""
    names = {f"{name}.{key}": value for key, value in nested.items() if key not in _NESTED_NAMES}
    saved.layers = [*saved.layers, SettingsSource(source, names, writers=("huggingface",))]


def read_scaled(rope: SavedSettings, num_dims: int, base: float, length: int) -> Rope:
    kind = rope.get(str, "rope_type", "type", default="default")
    kind = _OTHER_SPELLINGS.get(kind, kind)
    if kind == "default":
        return Rope(Rotary(num_dims, base), length)
    if kind == "linear":
        factor = rope.require(float, "factor")
        rotary = Rotary(num_dims, base, LinearScaling(factor))
        # Most configs state the stretched length, and only this field marks one that does not.
        stretched = int((rope.get(int, _ORIGINAL_LENGTH) or 0) * factor)
        return Rope(rotary, max(length, stretched), _all_dims(rope, factor) ** 2)
    original = rope.get(int, _ORIGINAL_LENGTH) or length
    if kind == "llama3":
        names = ("factor", "low_freq_factor", "high_freq_factor")
        factor, low, high = (rope.require(float, name) for name in names)
        rotary = Rotary(num_dims, base, Llama3Scaling(factor, low, high, original))
        return Rope(rotary, length, _all_dims(rope, factor) ** 2)
    if kind == "yarn":
        return _read_yarn(rope, num_dims, base, length, original)
    raise CheckpointError(f"rope_type={kind!r} is not supported")


def _read_longrope(
    rope: SavedSettings, num_dims: int, base: float, length: int, original: int
) -> Rope:
    def factors(name: str) -> tuple[float, ...]:
        values = rope.require(list, name)
        if not all(isinstance(value, int | float) for value in values):
            raise rope.unsupported(name)
        return tuple(map(float, values))

    factor = rope.get(float, "factor") or length / max(1, original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    scaling = LongRopeScaling(factors("short_factor"), factors("long_factor"), original)
    return Rope(
        Rotary(num_dims, base, scaling, rope.get(float, "attention_factor") or usual), length
    )


def _all_dims(rope: SavedSettings, factor: float) -> float:
    return yarn_amplitude(factor, rope.get(float, "mscale_all_dim") or 0.0)


def _read_yarn(rope: SavedSettings, num_dims: int, base: float, length: int, original: int) -> Rope:
    factor = rope.get(float, "factor") or length / max(1, original)
    scaling = YarnScaling(
        factor,
        original,
        rope.get(float, "beta_fast") or 32.0,
        rope.get(float, "beta_slow") or 1.0,
        rope.get(bool, "truncate", default=True),
    )
    strength, all_dims = rope.get(float, "mscale"), _all_dims(rope, factor)
    amplitude = rope.get(float, "attention_factor")
    if amplitude is None and strength and rope.get(float, "mscale_all_dim"):
        amplitude = yarn_amplitude(factor, strength) / all_dims
    elif amplitude is None:
        amplitude = yarn_amplitude(factor)
    rotary = Rotary(num_dims, base, scaling, amplitude)
    return Rope(rotary, max(length, int(original * factor)), all_dims**2)


def write_rope_scaling(rotary: Rotary, heads: HeadsConfig, family: Family) -> dict[str, Any] | None:
    values = _write_scaling(rotary, heads)
    if rotary.num_turning is not None:
        share = (2 * rotary.num_turning + 0.5) / rotary.num_dims
        exact = 2 * rotary.num_turning / rotary.num_dims
        is_exact = int(exact * rotary.num_dims // 2) == rotary.num_turning
        return {"rope_type": "proportional", "partial_rotary_factor": exact if is_exact else share}
    if "default_rope" in family.settings:
        values = values or {"rope_type": "default"}
    if values and _QUERY_SCALE in family.settings and isinstance(heads, AttentionConfig):
        values[_QUERY_SCALE] = heads.query_scale_strength
        values.setdefault(_ORIGINAL_LENGTH, heads.query_scale_period or 1)
    return values


def _write_scaling(rotary: Rotary, heads: HeadsConfig) -> dict[str, Any] | None:
    match rotary.scaling:
        case None:
            return None
        case LongRopeScaling(short, long, original):
            return {
                "rope_type": "longrope",
                "short_factor": list(short),
                "long_factor": list(long),
                "attention_factor": rotary.amplitude,
                _ORIGINAL_LENGTH: original,
            }
        case LinearScaling(factor):
            return {"rope_type": "linear", "factor": float(factor), **_write_gain(factor, heads)}
        case Llama3Scaling(factor, low, high, original):
            return {
                "rope_type": "llama3",
                "factor": float(factor),
                "low_freq_factor": float(low),
                "high_freq_factor": float(high),
                _ORIGINAL_LENGTH: original,
                **_write_gain(factor, heads),
            }
        case YarnScaling(factor, original, beta_fast, beta_slow, whole_dims):
            return {
                "rope_type": "yarn",
                "factor": float(factor),
                "beta_fast": float(beta_fast),
                "beta_slow": float(beta_slow),
                "truncate": whole_dims,
                _ORIGINAL_LENGTH: original,
                **_write_yarn_strengths(factor, rotary.amplitude, heads),
            }


def _write_gain(factor: float, heads: HeadsConfig) -> dict[str, float]:
    strength = _write_yarn_strengths(factor, 1.0, heads).get("mscale_all_dim")
    return {"mscale_all_dim": strength} if strength else {}


def _write_yarn_strengths(factor: float, amplitude: float, heads: HeadsConfig) -> dict[str, float]:
    if not isinstance(heads, MlaConfig) or factor <= 1:
        return {"attention_factor": amplitude}
    all_dims = math.sqrt(heads.softmax_scale * heads.head_size**0.5)
    gains = {"mscale": amplitude * all_dims, "mscale_all_dim": all_dims}
    per_strength = yarn_amplitude(factor) - 1
    strengths = {name: round((gain - 1) / per_strength, 10) for name, gain in gains.items()}
    return {"attention_factor": amplitude, **strengths}
