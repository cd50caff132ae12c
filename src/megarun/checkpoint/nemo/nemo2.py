"""NeMo 2: a folder with `context` and `weights`, which may be only an adapter's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarun.checkpoint.lora import SavedAdapter, warn_of_other_base
from megarun.checkpoint.megatron.config import last_name
from megarun.checkpoint.megatron.lora import take_changes, whole_adapter
from megarun.checkpoint.megatron.run_config import PLAIN_LAYER_SPECS
from megarun.checkpoint.megatron.save import assemble
from megarun.checkpoint.megatron.saved_model import EMBEDDING, SavedModel
from megarun.checkpoint.megatron.spellings import Changes, core_settings
from megarun.checkpoint.nemo.classes import (
    CONFIG_CLASSES,
    gemma2_settings,
    gemma3_settings,
    with_global_rotary,
)
from megarun.checkpoint.nemo.config_files import from_fiddle
from megarun.checkpoint.nemo.files import find_saves, is_nemo2, read_sharded
from megarun.checkpoint.nemo.lora import has_adapters, merge_adapters
from megarun.checkpoint.nemo.nemo1 import WRITERS
from megarun.checkpoint.nemo.tokenizer import nemo2_tokenizer
from megarun.checkpoint.saved_settings import Overrides, SavedSettings, SettingsSource
from megarun.checkpoint.storage.files import DiskFolder, Folder, IncompleteError, parsing
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, OptionError
from megarun.urls import as_path

FULL_CONTEXT, BARE_CONTEXT = "model.yaml", "io.json"

_PACKAGE = "nemo.collections.llm."
_MODEL_CLASSES = re.compile(
    r"(GPT|Llama|LlamaNemotron|MLPerfLoRALlama|Mistral|Mixtral|Qwen[23]|Nemotron|Gemma[23]?|Phi3"
    r"|Starcoder2?|ChatGLM|DeepSeek)Model"
)
_SECTIONS = ("tokenizer", "model_transform")

_ADAPTER_METADATA = "adapter_metadata.json"
_FIRST_PROJECTION = "decoder.layers.0.self_attention.linear_proj.weight"


def read_settings(context: SettingsSource, overrides: Sequence[SettingsSource]) -> SavedSettings:
    """A file among `overrides` may be another `model.yaml`."""
    saved = _flatten(context)._replace(writers=WRITERS)
    said = [_flatten(layer) if "config" in layer.values else layer for layer in overrides]
    classes = SavedSettings([*said, saved])
    model_class = _read_class(classes, "_target_")
    if not _MODEL_CLASSES.fullmatch(model_class):
        raise _unknown_class(classes, "_target_")
    config_class = _read_class(classes, "config._target_")
    defaults = SettingsSource(
        f"the defaults of {config_class}", _class_defaults(config_class, classes)
    )
    if defaults.values.get("multi_latent_attention"):
        # Its version is told from one layer's fields, so that layer needs them all.
        saved = saved._replace(values={**defaults.values, **saved.values})
    settings = core_settings([*map(_respell, said)], [_respell(saved), _respell(defaults)])

    settings.get(str, "_target_")
    settings.get(str, "config._target_")
    settings.refuse("qk_l2_norm")  # only Llama 4's layer spec applies it, and not in every layer
    if context.source == BARE_CONTEXT and config_class.startswith("Mixtral"):
        _check_mixtral_routing(settings)
    if limit := settings.get(int, "max_position_embeddings"):  # only some classes have one
        length = max(limit, settings.get(int, "seq_length") or 0)
        settings.overrule_saved(
            SettingsSource("the longer length", {"max_position_embeddings": length})
        )
    settings.overrule_saved(SettingsSource(model_class, _implied_by_classes(model_class, settings)))
    return settings


def has_gemma3_layers(settings: SavedSettings) -> bool:
    return last_name(settings.peek("transformer_layer_spec")) == "gemma3_layer_spec"


def _flatten(layer: SettingsSource) -> SettingsSource:
    """The config's own fields, and the rest under names such as `tokenizer.model_path`."""
    config = layer.values.get("config")
    if not isinstance(config, Mapping):
        raise CheckpointError(f"{layer.source} does not describe a GPT model: it has no config")
    values = {**config, "_target_": layer.values.get("_target_")}
    values["config._target_"] = config.get("_target_")
    for name in _SECTIONS:
        if isinstance(section := layer.values.get(name), Mapping):
            values |= {f"{name}.{key}": value for key, value in section.items()}
    return layer._replace(values=values)


def _read_class(settings: SavedSettings, name: str) -> str:
    target = settings.require(str, name)
    if not target.startswith(_PACKAGE):
        raise _unknown_class(settings, name)
    return last_name(target)


def _unknown_class(settings: SavedSettings, name: str) -> CheckpointError:
    return CheckpointError(
        f"{name}={settings.peek(name)[:200]} in {settings.origins[name].source} is not supported: "
        "the class may change the maths in ways that no setting shows. If it does not, add "
        f"--set {name}={_PACKAGE}{'GPTModel' if name == '_target_' else 'GPTConfig'}"
    )


def _class_defaults(config_class: str, settings: SavedSettings) -> Mapping[str, Any]:
    if config_class in CONFIG_CLASSES:
        return CONFIG_CLASSES[config_class]
    # A newer size of a known family needs no defaults, if every field was saved.
    family = re.fullmatch(r"(\w+Config)\d\w*", config_class)
    is_known_family = family and any(name.startswith(family[1]) for name in CONFIG_CLASSES)
    if not is_known_family or settings.origins["config._target_"].source == BARE_CONTEXT:
        raise _unknown_class(settings, "config._target_")
    return {}


def _respell(layer: SettingsSource) -> SettingsSource:
    values = layer.values
    changes: Changes = {}
    if values.get("scale_factor") is not None:  # Llama 3.1 has no flag but this
        changes["rope_scaling"] = ("scale_factor", True)
        changes["rope_scaling_factor"] = ("scale_factor", values["scale_factor"])
    match values.get("rotary_base"):  # Gemma 3's, and its window
        case [local_base, global_base]:
            changes["rotary_base"] = ("rotary_base", local_base)
            changes["global_rotary_base"] = ("rotary_base", global_base)
    if type(values.get("window_size")) is int:
        changes["window_size"] = ("window_size", [values["window_size"], 0])
    return layer.respelled(changes)


def _check_mixtral_routing(settings: SavedSettings) -> None:
    """The default changed in 2.4, which is also when this field of the pipeline appeared."""
    is_from_24 = any("pipeline_model_parallel_layout" in layer.values for layer in settings.layers)
    if settings.peek("moe_router_pre_softmax") is None and not is_from_24:
        raise CheckpointError(
            f"{BARE_CONTEXT} does not say its moe_router_pre_softmax, whose default was true up to "
            "NeMo 2.3 and false after; add --set moe_router_pre_softmax=true, or false"
        )


def _implied_by_classes(model_class: str, settings: SavedSettings) -> dict[str, Any]:
    implied: dict[str, Any] = {}
    if model_class in ("GemmaModel", "Gemma2Model"):
        implied["apply_embedding_scaling"] = True
    if model_class != "Gemma2Model":
        implied["final_logit_softcapping"] = None

    spec = settings.get(object, "transformer_layer_spec", default="default_layer_spec")
    if has_gemma3_layers(settings):
        return implied | gemma3_settings(settings)
    if last_name(spec) == "gemma2_layer_spec":
        return implied | gemma2_settings(settings)
    # DeepSeek's own is a functools.partial, of which model.yaml keeps only that name.
    is_deepseeks = model_class == "DeepSeekModel" and last_name(spec) == "partial"
    if not is_deepseeks and not PLAIN_LAYER_SPECS.fullmatch(last_name(spec)):
        raise CheckpointError(
            f"transformer_layer_spec={last_name(spec)[:200]} is not supported: it is custom code. "
            "If it builds the usual layer, add --set transformer_layer_spec=default_layer_spec"
        )
    return implied | {"query_pre_attn_scalar": None, "attn_logit_softcapping": None}


def refuse_base(path: Path, overrides: Overrides) -> None:
    if overrides.base:
        raise OptionError(f"base is for LoRA adapters, and {path} is not one")


def read(path: Path, overrides: Overrides) -> Checkpoint:
    folder = DiskFolder(path)
    settings = read_settings(_read_context(folder / "context"), overrides.settings)
    model, backend = read_sharded(folder / "weights")
    format = f"NeMo 2 {backend}"
    base_path = None
    if _is_adapter(path, model):
        base_path = _find_base(path, overrides.base)
        warn_of_other_base(path, _named_base(path) if overrides.base else None, base_path)
        base, _ = read_sharded(DiskFolder(base_path / "weights"))
        ignored = [*base.ignored, *model.ignored]
        model = replace(base, tensors={**base.tensors, **model.tensors}, ignored=ignored)
        format += " LoRA"
    else:
        refuse_base(path, overrides)
    model = replace(model, tensors=merge_adapters(model.tensors, settings))
    _correct_head_size(settings, model)

    tokenizer = nemo2_tokenizer(
        settings, path / "context", overrides.tokenizer, model.num_embedding_rows
    )
    checkpoint = assemble(model, settings, tokenizer, path=path, format=format)
    checkpoint = replace(checkpoint, base=base_path)
    if has_gemma3_layers(settings):
        return replace(checkpoint, config=with_global_rotary(checkpoint.config, settings))
    return checkpoint


def read_adapter(path: Path) -> SavedAdapter | None:
    """None if it is a whole model."""
    folder = DiskFolder(path)
    model, _ = read_sharded(folder / "weights")
    if not _is_adapter(path, model):
        return None
    settings, left = read_settings(_read_context(folder / "context"), ()), dict(model.tensors)
    changes = take_changes(left, settings, "model_transform")
    return whole_adapter(SavedAdapter(path, "NeMo 2 LoRA", changes, left, _named_base(path)))


def _is_adapter(path: Path, model: SavedModel) -> bool:
    return _names_a_base(path) or (has_adapters(model.tensors) and EMBEDDING not in model.tensors)


def _named_base(path: Path) -> str | None:
    if not _names_a_base(path):
        return None
    saved = (DiskFolder(path) / "weights").blob(_ADAPTER_METADATA).read_settings()
    return str(saved.get("model_ckpt_path"))


def _read_context(context: Folder) -> SettingsSource:
    """`model.yaml` is preferred, since it has the defaults of the version that wrote it."""
    if FULL_CONTEXT in context:
        values = context.blob(FULL_CONTEXT).read_settings()
        # Most of the file is the config, and what is left of that would still parse.
        if BARE_CONTEXT in context and not values.keys() & {"optim", "tokenizer"}:
            raise IncompleteError(
                f"{context}/{FULL_CONTEXT} is cut short; remove it to use {BARE_CONTEXT}"
            )
        return SettingsSource(FULL_CONTEXT, values)
    if BARE_CONTEXT not in context:
        raise IncompleteError(f"{context} has neither {FULL_CONTEXT} nor {BARE_CONTEXT}")
    graph = context.blob(BARE_CONTEXT)
    with parsing(graph.name):
        return SettingsSource(BARE_CONTEXT, dict(from_fiddle(graph.read_settings())))


def _names_a_base(path: Path) -> bool:
    return (path / "weights" / _ADAPTER_METADATA).is_file()


def _find_base(adapter: Path, override: str | None) -> Path:
    """Only where it was said to be: another model of the same shape would merge just as well."""
    if override is None:
        saved = (DiskFolder(adapter) / "weights").blob(_ADAPTER_METADATA).read_settings()
        name = str(saved.get("model_ckpt_path"))
        places = list(dict.fromkeys([adapter / name, Path(name).absolute()]))
    else:
        places = [as_path(override).expanduser().absolute()]
    for place in places:
        try:
            found = find_saves(place)
        except OSError:  # a saved path may lie in another user's home
            continue
        if len(found) == 1 and is_nemo2(found[0]) and not _names_a_base(found[0]):
            return found[0]
    raise CheckpointError(
        f"{adapter} is a LoRA adapter, and there is no whole NeMo 2 model at "
        f"{' or '.join(map(str, places))}; name its base model's folder with --base"
    )


def _correct_head_size(settings: SavedSettings, model: SavedModel) -> None:
    """A class's default may have changed since, as that of Gemma 2 27B did."""
    is_saved = any("kv_channels" in layer.values for layer in settings.layers[:-1])
    projection = model.tensors.get(_FIRST_PROJECTION)
    if not is_saved and settings.peek("kv_channels") and projection and projection.shape:
        size = projection.shape[-1] // max(1, settings.require(int, "num_attention_heads"))
        settings.overrule_saved(SettingsSource("the tensors", {"kv_channels": size}))
