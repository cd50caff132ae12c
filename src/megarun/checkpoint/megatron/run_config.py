"""The run_config.yaml of Megatron-Bridge, and of Megatron-LM from 0.21."""

import re
from pathlib import Path
from typing import Any

from megarun.checkpoint.megatron.bridge_families import BY_CLASS
from megarun.checkpoint.megatron.config import last_name
from megarun.checkpoint.megatron.spellings import describes_megatron_model
from megarun.checkpoint.saved_settings import SavedSettings, SettingError, SettingsSource
from megarun.checkpoint.storage.files import Blob, IncompleteError
from megarun.errors import CheckpointError

RUN_CONFIG = "run_config.yaml"
TE_NORM_EPSILON = 1e-5  # post-norms are built with this default, not with the model's own

# Classes whose maths is all in their fields. Any other may add to it in code.
_PLAIN_MODELS = re.compile(
    r"(Bridge)?GPT(MLA)?ModelConfig|GPTModelProvider|GPTProvider\d+[MB]|(MLA|GLMMoE)ModelProvider|KimiK2Provider"
    r"|GLM5ModelConfig|DeepSeekV4ModelConfig"
    r"|(Bridge|Qwen35)?HybridModelConfig|(Hybrid|Mamba|OlMoE)ModelProvider|MambaModelConfig"
    r"|((Code)?Llama(2|3|31|32)?|Qwen(2|25|3|3MoE)|Mistral(Small3)?|Nemotron[34]?"
    r"|DeepSeek(V2|V2Lite|V3)?|Moonlight|GLM45(Air)?)ModelProvider(\d\w*)?"
)
_GEMMA = re.compile(r"(?:Code)?Gemma([23]?)ModelProvider(\d\w*)?")
PLAIN_LAYER_SPECS = re.compile(
    r"(default|local|transformer_engine(_full)?|modelopt_transformer|gemma2)_layer_spec"
    r"|get_gpt_(decoder_block_spec|layer_local_spec|layer_with_transformer_engine_spec)"
    r"|get_deepseek_decoder_block_spec|get_transformer_block_with_experimental_attention_variant_spec"
    r"|((get_default|transformer_engine|modelopt|qwen35)_)?(hybrid|mamba)_stack_spec"
)
_SPECS = (
    *("transformer_layer_spec", "spec"),
    *("hybrid_stack_spec", "mamba_stack_spec", "falconh1_stack_spec"),
)
IMPLIED_BY_SPEC: dict[str, dict[str, Any]] = {
    "olmoe_layer_spec": {"qk_norm_across_heads": True},
    "minimax_m2_layer_spec": {"qk_norm_across_heads": True},
    "ernie45_decoder_block_spec": {"moe_router_gives_log_odds": True},
    "exaone4_layer_spec": {"no_input_norms": True, "post_norm_epsilon": TE_NORM_EPSILON},
}
# Of the classes in `BY_CLASS`.
_OWN_SPECS = {
    "FalconH1ModelProvider": "get_default_falconh1_stack_spec",
    "Gemma4ModelConfig": "gemma4_moe_layer_spec",
    "MiMoV2FlashModelProvider": "mimo_v2_flash_layer_spec",
    "Step35ModelConfig": "build_step35_layer_spec",
}


def read_run_config(path: Path) -> SettingsSource:
    values = Blob.of_file(path).read_written_settings()
    # YAML that was cut still parses, and the fields that it lost would take their defaults.
    if "model" not in values or ("checkpoint" in values and list(values)[-1] == "model"):
        raise IncompleteError(f"{path} is cut short: it lacks all or part of its model section")
    return flatten_run_config(SettingsSource(RUN_CONFIG, values, writers=("megatron",)))


def flatten_run_config(layer: SettingsSource) -> SettingsSource:
    """Its model and tokenizer sections, as one. A layer of any other form is left as it is."""
    model = _section(layer.values, "model")
    if not model and layer.source != RUN_CONFIG:
        return layer
    if layer.values.get("peft"):
        raise CheckpointError(f"peft in {layer.source} is not supported: it holds adapters only")
    tokenizer = _section(layer.values, "tokenizer")
    values = tokenizer | _section(model, "transformer") | model
    if tokenizer.get("tokenizer_type") == "NullTokenizer":
        values["vocab_size"] = tokenizer.get("vocab_size") or model.get("vocab_size")
    return layer._replace(values=values).respelled(_implied_by_fields(model))


def check_classes(settings: SavedSettings) -> None:
    """Code may change the maths in ways that no field shows, unless the user vouches for it."""
    target = settings.get(str, "model._target_", "_target_")
    specs = {name: settings.get(object, name) for name in _SPECS}
    if settings.source_of("spec") == "args":
        del specs["hybrid_stack_spec"]  # the same, as a whole tree of classes
    layer_spec = last_name(specs["transformer_layer_spec"])
    if gemma := _GEMMA.fullmatch(last_name(target)):
        implied = (
            _implied_by_gemma3(settings)
            if gemma[1] == "3"
            else _implied_by_gemma(settings, bool(gemma[1]))
        )
        settings.overrule_saved(SettingsSource(gemma[0], implied))
        if gemma[1] == "3" and layer_spec == "gemma3_layer_spec":
            del specs["transformer_layer_spec"]
    elif (name := last_name(target)) in BY_CLASS:
        settings.overrule_saved(SettingsSource(name, _implied_by_class(settings, name)))
        specs = {key: it for key, it in specs.items() if last_name(it) != _OWN_SPECS.get(name)}
    elif layer_spec in IMPLIED_BY_SPEC:
        settings.overrule_saved(SettingsSource(layer_spec, IMPLIED_BY_SPEC[layer_spec]))
        del specs["transformer_layer_spec"]
    if any(layer.is_override and describes_megatron_model(layer) for layer in settings.layers):
        return
    if target and not is_known_class(last_name(target)):
        source = settings.source_of("_target_")
        raise _unknown_code(
            settings, f"model._target_={target[:200]} in {source}", "_target_=GPTModelProvider"
        )
    for name, spec in specs.items():
        label = last_name(spec[-1] if isinstance(spec, list) and spec else spec)
        if spec and label != "local" and not PLAIN_LAYER_SPECS.fullmatch(label):
            shown = str(spec) if isinstance(spec, list) else label
            raise _unknown_code(
                settings, f"{name}={shown[:200]} in {settings.source_of(name)}", f"{name}=none"
            )


def is_known_class(name: str) -> bool:
    return bool(_PLAIN_MODELS.fullmatch(name) or _GEMMA.fullmatch(name)) or name in BY_CLASS


def _unknown_code(settings: SavedSettings, what: str, remedy: str) -> CheckpointError:
    return SettingError(
        f"{what} is not supported: its code may change the maths in ways that no field shows. If "
        f"it does not, add --set {remedy}; or describe the model with --config",
        settings,
    )


def _implied_by_class(settings: SavedSettings, name: str) -> dict[str, Any]:
    """As much of it as Megatron's own settings can say."""
    if name == "FalconH1ModelProvider":
        return {"parallel_mixers": True}
    if name == "Qwen4ExpModelConfig":  # each letter of its pattern is a whole GPT layer
        return {"hybrid_layer_pattern": None, "rope_scaling": settings.peek("rope_scaling")}
    if name == "Gemma4ModelConfig":
        return _implied_by_gemma3(settings)
    if name == "Gemma4DenseModelConfig":
        return {
            "apply_embedding_scaling": settings.get(bool, "scale_embeddings_by_hidden_size"),
            "windowed_rotary_base": settings.require(float, "sliding_window_rope_base"),
            "rotary_base": settings.require(float, "full_attention_rope_base"),
            "rotary_percent": 1.0,
            "softmax_scale": settings.get(float, "softmax_scale", default=1.0),
            "post_norm_epsilon": settings.require(float, "layernorm_epsilon"),
        }
    if name == "MiMoV2FlashModelProvider":
        settings.refuse("rope_scaling", "seq_len_interpolation_factor")
        windowed = settings.require(list, "hybrid_attention_pattern")
        return _window_and_bases(settings) | {"window_attn_skip_freq": windowed}
    return {}


def _window_and_bases(settings: SavedSettings) -> dict[str, Any]:
    """From a count of tokens, and a base for the windowed layers and for the full ones."""
    saved = SavedSettings([layer for layer in settings.layers if not layer.is_override])
    bases = saved.require(list, "rotary_base")
    if len(bases) != 2:
        raise saved.unsupported("rotary_base", "is not a pair")
    return {
        "window_size": [saved.require(int, "window_size") - 1, 0],
        "windowed_rotary_base": bases[0],
        "rotary_base": bases[1],
    }


def _implied_by_gemma(settings: SavedSettings, is_gemma2: bool) -> dict[str, Any]:
    if not is_gemma2:
        return {"apply_embedding_scaling": True}
    # Bridge windowed the wrong layers until 0.6, which also added this field.
    first_windowed = 0 if settings.mentions("hf_model_revision") else 1
    count = min(settings.require(int, "num_layers"), 1000)
    return {
        "apply_embedding_scaling": True,
        "window_attn_skip_freq": [int(index % 2 == first_windowed) for index in range(count)],
        "post_norm_epsilon": TE_NORM_EPSILON,
    }


def _implied_by_gemma3(settings: SavedSettings) -> dict[str, Any]:
    """It gives three of Megatron's names other meanings."""
    settings.refuse("rope_scaling", "seq_len_interpolation_factor")
    count = min(settings.require(int, "num_layers"), 1000)
    match settings.require(list, "interleaved_attn_pattern"):
        case [int(local), int(full)] if local + full > 0:
            windowed = [int(index % (local + full) < local) for index in range(count)]
        case [str(), *_] as kinds:
            windowed = [int(kind == "sliding_attention") for kind in kinds]
        case _:
            raise settings.unsupported("interleaved_attn_pattern")
    return {
        "apply_embedding_scaling": True,
        **_window_and_bases(settings),
        "window_attn_skip_freq": windowed,
        "rotary_percent": 1.0,
        "seq_len_interpolation_factor": settings.get(float, "rope_scaling_factor"),
        "post_norm_epsilon": TE_NORM_EPSILON,
    }


def _implied_by_fields(model: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    if "scale_factor" not in model:  # Llama 3.1's, before Bridge used Megatron Core's rope_scaling
        return {}
    factor = model["scale_factor"]
    return {"rope_scaling": ("scale_factor", True), "rope_scaling_factor": ("scale_factor", factor)}


def _section(values: Any, name: str) -> dict[str, Any]:
    section = values.get(name)
    return section if isinstance(section, dict) else {}
