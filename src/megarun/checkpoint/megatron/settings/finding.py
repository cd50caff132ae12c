"""Finds what says which model a save is: its arguments, a run config, or a config.json."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megarun.checkpoint.huggingface.config import find_family
from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.huggingface.multimodal import is_multimodal, language_settings
from megarun.checkpoint.megatron.settings.run_config import (
    RUN_CONFIG,
    TE_NORM_EPSILON,
    flatten_run_config,
    read_run_config,
)
from megarun.checkpoint.megatron.settings.spellings import (
    Changes,
    core_settings,
    describes_huggingface_model,
    describes_megatron_model,
    from_arguments,
    huggingface_settings,
)
from megarun.checkpoint.saved_settings import (
    Doubt,
    SavedSettings,
    SettingsSource,
    is_about_training,
)
from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.storage.pickles import Record
from megarun.errors import CheckpointError

# The arguments that say how the files were written, and not which architecture they hold.
_ABOUT_FILES = re.compile(
    r".*(parallel_size|tokenizer|tiktoken|special_tokens|_file|interleaved|centered|1p|extend_ep).*"
    r"|sft|chat_template"
)


class Description(NamedTuple):
    writer: str
    settings: SavedSettings
    is_huggingface: bool  # else the settings are in Megatron Core's spelling


def describe(
    folders: Sequence[Path],
    elsewhere: Path | None,
    args: object,
    overrides: Sequence[SettingsSource],
) -> Description | None:
    """`folders` are the iteration's and the run's. A config.json may also be `elsewhere`."""
    overrides = [flatten_run_config(_language_part(layer)) for layer in overrides]
    saved = [] if args is None else [_read_arguments(args)]
    writer = "Megatron-LM"
    if (folders[0] / RUN_CONFIG).is_file():
        writer = writer if saved else "Megatron-Bridge"
        saved.append(read_run_config(folders[0] / RUN_CONFIG))

    # ms-swift 4's arguments have no architecture, only the folder of the model that it began with.
    origin = saved[0].values.get("model_dir") if saved else None
    places = [elsewhere, *folders, Path(origin) if isinstance(origin, str) else None]
    beside = [folder / "config.json" for folder in places if folder]
    is_described = any(layer.values.get("hidden_size") for layer in saved)
    is_described |= any(map(describes_megatron_model, overrides))
    if not is_described and (config := _read_first(beside)):
        config = _language_part(config)
        is_theirs = describes_huggingface_model(config)
        saved.insert(
            0, config._replace(writers=("huggingface",)) if is_theirs else from_arguments(config)
        )
    if any(map(describes_huggingface_model, [*overrides, *saved])):
        return Description(writer, _over_huggingface(overrides, saved), True)
    if not saved and not overrides:
        return None
    settings = core_settings(overrides, saved)
    if settings.peek("patch_tokenizer_type"):
        _doubt_hidden_scaling(settings, _read_first(beside))
    return Description(writer, settings, False)


def _language_part(layer: SettingsSource) -> SettingsSource:
    is_whole = is_multimodal(layer.values)
    return layer._replace(values=language_settings(layer.values)) if is_whole else layer


def _read_first(paths: Sequence[Path]) -> SettingsSource | None:
    path = next(filter(os.path.isfile, paths), None)
    return SettingsSource(path.name, Blob.of_file(path).read_settings()) if path else None


def _read_arguments(args: object) -> SettingsSource:
    values = args.fields if isinstance(args, Record) else args
    if not isinstance(values, Mapping):
        raise CheckpointError("the saved args are damaged: they are not named settings")
    # Where the defaults of the arguments are not those of the config classes.
    defaults: dict[str, Any] = {"group_query_attention": False}
    if "model_parallel_size" in values:  # from before the fused kernel
        defaults["bias_gelu_fusion"] = False
    if "cache_mla_latents" not in values:
        defaults |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    if "use_rotary_position_embeddings" in values:
        defaults["add_position_embedding"] = True
    layer = SettingsSource(
        "args", defaults | dict(values) | {"model_type": None}, writers=("megatron",)
    )
    return from_arguments(_from_swift(layer))


def _from_swift(layer: SettingsSource) -> SettingsSource:
    """ms-swift adds Hugging Face's fields to the arguments, and takes its rotation from those."""
    values = layer.values
    changes: Changes = {}
    if isinstance(values.get("rope_scaling"), Mapping):
        changes["hf_rope_scaling"] = ("rope_scaling", values["rope_scaling"])
    if values.get("partial_rotary_factor"):
        changes["rotary_percent"] = ("partial_rotary_factor", values["partial_rotary_factor"])
    if values.get("model_dir") and not values.get("tokenizer_model"):
        changes["tokenizer_model"] = ("model_dir", values["model_dir"])
    return layer.respelled(changes)


def _over_huggingface(
    overrides: Sequence[SettingsSource], saved: Sequence[SettingsSource]
) -> SavedSettings:
    """A Hugging Face config replaces the saved architecture."""

    def about_files(layer: SettingsSource) -> SettingsSource:
        names = filter(_ABOUT_FILES.fullmatch, map(str, layer.values))
        return layer._replace(values={name: layer.values[name] for name in names})

    below = [layer if describes_huggingface_model(layer) else about_files(layer) for layer in saved]
    # ms-swift 4 lays these of its arguments over the config of the model that it began with.
    swift = next((layer.values for layer in saved if layer.values.get("model_dir")), {})
    if isinstance(swift.get("rope_scaling"), Mapping):
        below.insert(0, SettingsSource("args", {"rope_scaling": swift["rope_scaling"]}))
    settings = huggingface_settings(overrides, below)
    extra = swift.get("megatron_extra_kwargs")
    if extra and not (isinstance(extra, Mapping) and all(map(is_about_training, map(str, extra)))):
        problem = f"Training laid megatron_extra_kwargs={extra!r:.200} over the model's config"
        choices = [
            "--ignore-settings megatron_extra_kwargs  with a --set for any that changes the maths"
        ]
        settings.doubts.append(Doubt("megatron_extra_kwargs", problem, choices))

    family = FamilySettings(find_family(settings), settings)
    settings.layers = [*settings.layers, megatron_conventions(family)]
    return settings


def megatron_conventions(family: FamilySettings) -> SettingsSource:
    """Converters copy a family's tensors as they are, and have Megatron read them its way."""
    is_mla = "kv_lora_rank" in family.family.settings  # always interleaved in Megatron
    values: dict[str, object] = {
        "layernorm_zero_centered_gamma": family.is_on("zero_centered_norms"),
        "rotary_interleaved": family.is_on("rope_interleave") and not is_mla,
        "use_normhead": family.is_on("norm_head"),
    }
    if family.family.model_type in ("gemma2", "gemma3_text", "exaone4"):
        return SettingsSource("the model_type", values | {"post_norm_epsilon": TE_NORM_EPSILON})
    return SettingsSource("the model_type", values)


def _doubt_hidden_scaling(settings: SavedSettings, config: SettingsSource | None) -> None:
    """Pai-Megatron-Patch's own copies of a model can scale the rotation in code."""
    scalings = ("rope_scaling", "seq_len_interpolation_factor", "multi_latent_attention")
    if config and config.values.get("rope_scaling") and not any(map(settings.peek, scalings)):
        problem = "The config.json beside the save has a rope_scaling, but the saved args have none"
        choices = [
            "--config CONFIG_JSON  if the model's code scaled the rotation as that file says",
            "--ignore-settings rope_scaling  if not",
        ]
        settings.doubts.append(Doubt("rope_scaling", problem, choices))
