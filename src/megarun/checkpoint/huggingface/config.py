"""From a config.json to a `ModelConfig`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.families import FAMILIES
from megarun.checkpoint.huggingface.family import Family, FamilySettings
from megarun.checkpoint.huggingface.quantized import refuse_other_methods
from megarun.checkpoint.huggingface.sublayers import Sublayers
from megarun.checkpoint.saved_settings import Doubt, SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import Layer, ModelConfig
from megarun.text.tokenizer import Tokenizer

_REFUSED = ("compression_config", "quantization", "use_bidirectional_attention", "per_layer_config")
# The letter of each kind of layer in Nemotron-H's pattern, by the names in its list.
_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}


def read_config(
    saved: SavedSettings, num_tensors: int, tokenizer: Tokenizer, num_predictors: int = 0
) -> ModelConfig:
    """`num_tensors` bounds the number of layers that the file may claim."""
    settings = FamilySettings(find_family(saved), saved, num_predictors=num_predictors)
    num_layers = settings.require(int, "num_hidden_layers")
    if num_layers > num_tensors:
        raise CheckpointError(f"{num_layers} layers cannot be in {num_tensors} tensors")
    num_rows = settings.require(int, "vocab_size")
    keeps_padding = saved.get(bool, "keep_padding_rows")  # as the trainer's softmax does
    return to_model_config(settings, num_rows if keeps_padding else tokenizer.real_rows(num_rows))


def find_family(saved: SavedSettings) -> Family:
    model_type = saved.require(str, "model_type")
    if model_type not in FAMILIES:
        known = ", ".join(dict.fromkeys(family.model_type for family in FAMILIES.values()))
        raise CheckpointError(f"{saved.unsupported('model_type')}; these are: {known}")
    family = FAMILIES[model_type]
    return FAMILIES.get(FamilySettings(family, saved).get(str, "variant") or "", family)


def to_model_config(settings: FamilySettings, vocab_size: int) -> ModelConfig:
    _refuse_other_maths(settings)
    hidden_size = settings.require(int, "hidden_size")
    norm_epsilon = settings.require(float, "norm_epsilon")
    num_layers = settings.require(int, "num_hidden_layers")
    sublayers = Sublayers(settings)
    if "layer_pattern" in settings.family.settings:
        layers = _read_pattern(settings, sublayers, "layer_pattern")
        if len(layers) != num_layers:
            raise CheckpointError(
                f"num_hidden_layers is {num_layers}, but {len(layers)} are listed"
            )
    else:
        layers = tuple(_read_pairs(settings, sublayers, num_layers))
    post_norm_epsilon = settings.saved.get(float, "post_norm_epsilon") or norm_epsilon
    config = ModelConfig(
        layers=layers,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=sublayers.rope.context_length,
        learned_positions=settings.is_on("learned_positions"),
        embedding_scale=abs(hidden_size) ** 0.5 if settings.is_on("scaled_embedding") else 1.0,
        embedding_norm=settings.is_on("embedding_norm"),
        tied_output=settings.is_on("tie_word_embeddings"),
        logit_softcap=settings.get(float, "final_logit_softcapping"),
        layer_norm=settings.is_on("layer_norm"),
        norm_epsilon=norm_epsilon,
        post_norm_epsilon=post_norm_epsilon if settings.is_on("post_norms") else None,
        no_input_norms=settings.is_on("no_input_norms"),
        residual_from_norm=settings.is_on("residual_from_norm"),
        parallel_sublayers=settings.is_on("parallel_attn"),
        shares_input_norm=settings.is_on("shares_input_norm"),
    )
    if not settings.num_predictors:
        return config
    if "layer_pattern" in settings.family.settings:
        predictor = _read_pattern(settings, sublayers, "predictor_pattern")
    else:
        mixer, mlp = layers[-1]
        predictor = ((mixer if mixer.slot == "attention" else sublayers.attention, mlp),)
    return replace(config, predictors=(predictor,) * settings.num_predictors)


def _refuse_other_maths(settings: FamilySettings) -> None:
    saved = settings.saved
    saved.refuse(*_REFUSED)
    refuse_other_methods(saved)
    _doubt_custom_code(settings)
    for name in ("is_causal", *settings.family.required):
        if saved.get(bool, name) is False:
            raise saved.unsupported(name)
    for name, harmless in settings.family.refused.items():
        saved.refuse(name, harmless=harmless)


def _doubt_custom_code(settings: FamilySettings) -> None:
    """A release often ships its family's own class. A class of another name is other code."""
    saved, classes = settings.saved, settings.saved.peek("auto_map")
    own = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
    if not own:
        return
    names = str(own).rpartition(".")[2], settings.family.architecture
    if len({name.replace("_", "").lower() for name in names}) > 1:
        problem = f"The model's auto_map names code of its own, {own!s:.200}, which is never run"
        choices = [f"--ignore-settings auto_map  if that computes what {names[1]} does"]
        saved.doubts.append(Doubt("auto_map", problem, choices))


def _read_pattern(settings: FamilySettings, sublayers: Sublayers, name: str) -> tuple[Layer, ...]:
    """Layers of one sublayer each, given as a text or a list."""
    kinds = {"M": "mamba", "*": "attention", "-": "mlp", "E": "experts"}
    pattern: Any = settings.require(object, name)
    letters = [_LETTERS.get(str(it), str(it)) for it in pattern] if _has_items(pattern) else [""]
    if not set(letters) <= kinds.keys():
        raise settings.unsupported(name)
    return tuple((getattr(sublayers, kinds[letter]),) for letter in letters)


def _has_items(value: object) -> bool:
    return isinstance(value, str | list) and len(value) > 0


def _read_pairs(settings: FamilySettings, sublayers: Sublayers, count: int) -> Iterator[Layer]:
    rotates = _read_rotating(settings, count)
    kinds, sparse = _read_layer_types(settings, rotates), _find_experts(settings, count)
    for kind, has_rope, has_experts in zip(kinds, rotates, sparse, strict=True):
        is_recurrent = kind == "linear_attention"
        mixer = sublayers.delta_net if is_recurrent else sublayers.attention_of(kind, has_rope)
        yield mixer, sublayers.experts if has_experts else sublayers.mlp


def _read_rotating(settings: FamilySettings, count: int) -> list[bool]:
    # Despite its name, the list has 1 for a layer that rotates.
    if settings.get(list, "no_rope_layers"):
        return list(map(bool, _by_layer(settings, "no_rope_layers", count, (0, 1)) or ()))
    period = settings.get(int, "no_rope_layer_interval")
    return [not period or (index + 1) % period != 0 for index in range(count)]


def _read_layer_types(settings: FamilySettings, rotates: list[bool]) -> list[str]:
    local = settings.family.local_layer_type
    if types := _by_layer(settings, "layer_types", len(rotates), ("full_attention", local)):
        return types
    indices = range(len(rotates))
    if local == "chunked_attention":
        is_local = rotates
    elif period := settings.get(int, "full_attention_interval"):
        is_local = [(index + 1) % period != 0 for index in indices]
    else:
        limit = settings.get(int, "max_window_layers") or 0
        is_local = [settings.family.is_windowed(index, limit) for index in indices]
    return [local if it else "full_attention" for it in is_local]


def _find_experts(settings: FamilySettings, count: int) -> list[bool]:
    if not settings.get(int, "num_experts"):
        return [False] * count
    if types := _by_layer(settings, "mlp_layer_types", count, ("dense", "sparse")):
        return [kind == "sparse" for kind in types]
    if (listed := settings.get(list, "moe_layers")) is not None:
        return [index in listed for index in range(count)]
    first, last = (settings.get(int, it) for it in ("first_k_dense_replace", "moe_layer_end_index"))
    span = range(first or 0, count if last is None or last == -1 else last + 1)
    step = settings.get(int, "decoder_sparse_step") or 1
    dense = settings.get(list, "mlp_only_layers") or []
    return [i in span and (i + 1) % step == 0 and i not in dense for i in range(count)]


def _by_layer(
    settings: FamilySettings, name: str, count: int, allowed: tuple[Any, ...]
) -> list[Any] | None:
    values = settings.get(list, name)
    if values is not None and len(values) != count:
        raise CheckpointError(f"{name} has {len(values)} entries for {count} layers")
    if any(value not in allowed for value in values or ()):
        raise settings.unsupported(name)
    return values
