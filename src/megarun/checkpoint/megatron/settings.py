"""Finds what says which model a save is: its arguments, a run config, or a config.json."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megarun.checkpoint.huggingface.config import find_family
from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.huggingface.save import is_multimodal, language_settings
from megarun.checkpoint.megatron.layer_configs import read_patterns
from megarun.checkpoint.megatron.run_config import (
    RUN_CONFIG,
    TE_NORM_EPSILON,
    check_classes,
    flatten_run_config,
    read_run_config,
)
from megarun.checkpoint.megatron.saved_model import SavedModel
from megarun.checkpoint.megatron.slime import read_spec
from megarun.checkpoint.megatron.spellings import (
    Changes,
    core_settings,
    describes_huggingface_model,
    describes_megatron_model,
    from_arguments,
    huggingface_settings,
)
from megarun.checkpoint.saved_settings import (
    Doubt,
    Origin,
    SavedSettings,
    SettingsSource,
    is_about_training,
    set_flag,
)
from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.storage.pickles import InertObject
from megarun.errors import CheckpointError
from megarun.urls import is_file

# The arguments that say how the files were written, and not which architecture they hold.
_ABOUT_FILES = re.compile(
    r".*(parallel_size|tokenizer|tiktoken|special_tokens|_file|interleaved|centered|1p|extend_ep).*"
    r"|sft|chat_template"
)

# Their meaning lies in the code of a fork.
_UNSUPPORTED = (
    "add_output_layer_bias",
    "add_rmsnorm_offset",
    "dim_model_base",
    "geglu",
    "gelu_tanh",
    "glu_activation",
    "input_embeds_norm",
    "interleave_sliding_window",
    "moe_zerc",
    "multi_head_latent_attention",
    "noop_layers",
    "norm_topk_prob",
    "output_logit_softcapping",
    "parallel_attn",
    "position_encoding_2d",
    "post_norm",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "retro_add_retriever",
    "rope_scaling_type",
    "scale_depth",
    "shared_moe_ffn_hidden_size",
    "sliding_window",
    "tp_2d",
    "use_glm_rope",
    "use_mistral_rotary_position_embeddings",
)
_UNSUPPORTED_FACTORS = (
    "cla_share_factor",
    "embedding_multiplier_scale",
    "output_multiplier_scale",
    "routed_scaling_factor",
    "scale_emb",
)

# Each changes the maths. Every `args` has the first group, and from 0.11 on the second too.
_ALWAYS_SAVED = ("layernorm_epsilon",)
_SAVED_SINCE_011 = """
    add_bias_linear add_qkv_bias ffn_hidden_size gated_linear_unit kv_channels
    layernorm_zero_centered_gamma moe_router_pre_softmax moe_router_score_function moe_router_topk
    moe_router_topk_scaling_factor moe_router_num_groups moe_router_group_topk
    moe_router_load_balancing_type multi_latent_attention normalization num_query_groups
    position_embedding_type qk_layernorm rope_scaling rotary_base rotary_interleaved rotary_percent
    seq_len_interpolation_factor share_embeddings_and_output_weights
""".split()
_SIGNS_OF_019 = ("freeze_all_layers", "dataloader_inter_document_masking")
_SIGNS_OF_020 = ("use_gigatoken", "train_full_dataset")
_USUAL_ROTARY_BASE = 10000
_SIGNS_OF_011 = ("moe_router_score_function", "moe_router_enable_expert_bias")
# A run_config.yaml also has the fields that the arguments lack or spell otherwise.
_IN_RUN_CONFIGS = """
    activation_func beta_fast beta_slow bias_activation_fusion mscale mscale_all_dim no_rope_freq
    original_max_position_embeddings qk_head_dim qk_pos_emb_head_dim rope_scaling_factor rope_type
    rotary_scaling_factor softmax_scale v_head_dim window_size
""".split()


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
    path = next(filter(is_file, paths), None)
    return SettingsSource(path.name, Blob.of_file(path).read_settings()) if path else None


def _read_arguments(args: object) -> SettingsSource:
    values = args.fields if isinstance(args, InertObject) else args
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
    if reason := family.family.megatron_differs:
        raise CheckpointError(
            f"Megatron's tensors cannot be read by a {family.family.model_type} config.json, since "
            f"{reason}. They need the run_config.yaml that was saved with them"
        )
    is_mla = "kv_lora_rank" in family.family.settings  # always interleaved in Megatron
    values: dict[str, object] = {
        "layernorm_zero_centered_gamma": family.is_on("zero_centered_norms"),
        "rotary_interleaved": family.is_on("rope_interleave") and not is_mla,
        "dsa_indexer_rope_interleaved": family.is_on("indexer_rope_interleave"),
        "use_normhead": family.is_on("norm_head"),
    }
    if is_mla:
        values["attention_latent_norm_epsilon"] = family.require(float, "norm_epsilon")
    if family.family.model_type in ("gemma2", "gemma3_text", "exaone4"):
        values["post_norm_epsilon"] = TE_NORM_EPSILON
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


def expect_settings(settings: SavedSettings) -> None:
    """An older writer's save rightly lacks newer fields, whose defaults are what it did."""
    saved = {layer.source: layer.values for layer in settings.layers if not layer.is_override}
    if RUN_CONFIG in saved:
        names = [*_ALWAYS_SAVED, *_SAVED_SINCE_011, *_IN_RUN_CONFIGS]
        if read_patterns(settings) or settings.peek("parallel_mixers"):
            names.remove("rope_scaling")  # a hybrid has no such field
        settings.expect([name for name in names if f"yarn_{name}" not in saved[RUN_CONFIG]])
    elif "args" in saved:
        is_recent = any(name in saved["args"] for name in _SIGNS_OF_011)
        settings.expect([*_ALWAYS_SAVED, *(_SAVED_SINCE_011 if is_recent else ())])


def apply_conventions(settings: SavedSettings, saved: SavedModel) -> None:
    read_spec(settings, saved.tensors)
    check_classes(settings)
    _refuse_forks(settings)
    has_biases = any(name.endswith("linear_fc2.bias") for name in saved.tensors)
    defaults: dict[str, Any] = {"bias_activation_fusion": has_biases}
    has_run_config = any(layer.source == RUN_CONFIG for layer in settings.layers)
    if not has_run_config:
        defaults["rotary_scaling_factor"] = 1.0
    settings.layers = [*settings.layers, SettingsSource("default", defaults)]
    if saved.precore_layers:
        _choose_precore_gelu(settings)
        _read_precore_layers(settings)
    else:
        settings.refuse("embed_layernorm", "use_alibi_mask")
    _read_pai_rotation(settings)
    _read_forks_base(settings)
    if not (has_run_config or saved.precore_layers or settings.peek("hf_rope_scaling")):
        _doubt_unapplied_scaling(settings)


def _read_forks_base(settings: SavedSettings) -> None:
    """Forks add a `rope_theta` beside the stock argument. The one that was changed is in use."""
    if settings.source_of("rope_theta") != "args":
        return
    theta = settings.require(float, "rope_theta")
    base = settings.peek("rotary_base") or _USUAL_ROTARY_BASE
    if settings.is_overridden("rotary_base") or theta == _USUAL_ROTARY_BASE:
        return
    if base == _USUAL_ROTARY_BASE:
        settings.overrule_saved(SettingsSource("rope_theta in args", {"rotary_base": theta}))
    else:
        origins = Origin(base, "args"), Origin(theta, "the args' rope_theta")
        settings.doubt_unless_equal("rotary_base", *origins)


def _doubt_unapplied_scaling(settings: SavedSettings) -> None:
    """Stock pretrain_gpt.py long saved these and never used them, where forks did."""
    if not settings.peek("consumed_train_samples"):  # converted, and never trained
        return
    cases = [("seq_len_interpolation_factor", 1, "0.18", _SIGNS_OF_019)]
    if settings.peek("rope_scaling"):
        cases.append(("rope_scaling_factor", 8, "0.19", _SIGNS_OF_020))
    for name, unscaled, version, signs_of_fix in cases:
        factor = settings.peek(name)
        is_saved = factor and factor != unscaled and settings.source_of(name) == "args"
        if is_saved and not all(map(settings.mentions, signs_of_fix)):
            problem = (
                f"The save has {name}={factor}, but up to {version} Megatron-LM's own "
                "pretrain_gpt.py never handed that to the model"
            )
            choices = [
                f"{set_flag(name, unscaled)}  if that script trained it",
                f"{set_flag(name, factor)}  if a fork or a script of your own applied the factor",
            ]
            settings.doubts.append(Doubt(name, problem, choices))


def _refuse_forks(settings: SavedSettings) -> None:
    # Some share a name with a Hugging Face setting, which is honoured when the user gives it.
    overrides = [layer for layer in settings.layers if layer.is_override]
    translated = {name for layer in overrides for name in layer.written_as.values()}
    settings.refuse(*(name for name in _UNSUPPORTED if name not in translated))
    settings.refuse(
        *(name for name in _UNSUPPORTED_FACTORS if name not in translated), harmless=[1]
    )
    caps = ("attn_logit_softcapping", "final_logit_softcapping")
    settings.refuse(*(name for name in caps if settings.source_of(name) == "args"))


def _read_precore_layers(settings: SavedSettings) -> None:
    """Megatron Core saves the first and ignores it. The others are BLOOM's and Baichuan's."""
    if settings.get(bool, name := "apply_residual_connection_post_layernorm"):
        settings.overrule_saved(SettingsSource(name, {"residual_from_norm": True}))
    if settings.get(bool, "use_alibi_mask") or settings.peek("position_embedding_type") == "alibi":
        settings.overrule_saved(SettingsSource("ALiBi", {"has_alibi": True}))
    if settings.get(bool, "embed_layernorm"):  # that norm keeps its default
        settings.refuse("layernorm_epsilon", harmless=[1e-5])


def _read_pai_rotation(settings: SavedSettings) -> None:
    """Pai-Megatron-Patch's own rotation is the usual one, and the only one that it scales."""
    if not settings.get(bool, name := "use_llama2_rotary_position_embeddings"):
        settings.refuse("rotary_scale_factor", harmless=[1])
        return
    factor = settings.get(float, "rotary_scale_factor")
    values = {"seq_len_interpolation_factor": None if factor == 1 else factor}
    settings.overrule_saved(SettingsSource(name, values | {"position_embedding_type": "rope"}))


def _choose_precore_gelu(settings: SavedSettings) -> None:
    if settings.get(bool, "openai_gelu"):
        flags = {"swiglu": False, "squared_relu": False, "activation_func": "openai_gelu"}
        settings.overrule_saved(SettingsSource("openai_gelu", flags))
    # Until swiglu was added, the fused kernel came before onnx_safe's exact form.
    elif settings.mentions("swiglu") and settings.get(bool, "onnx_safe"):
        settings.overrule_saved(SettingsSource("onnx_safe", {"bias_activation_fusion": False}))
