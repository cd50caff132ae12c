"""Finds what says which model a save is: its arguments, a run config, or a config.json."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megarun.checkpoint.megatron.run_config import RUN_CONFIG, flatten_run_config
from megarun.checkpoint.megatron.saved_model import SavedModel
from megarun.checkpoint.megatron.spellings import (
    core_settings,
    describes_huggingface_model,
    describes_megatron_model,
    from_arguments,
    huggingface_settings,
)
from megarun.checkpoint.saved_settings import Layer, SavedSettings
from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.storage.pickles import Record
from megarun.errors import CheckpointError

logger = logging.getLogger(__name__)

# Fields whose meaning lies in the code of Megatron-LM's scripts, or of a fork.
_UNSUPPORTED = (
    "add_output_layer_bias",
    "add_rmsnorm_offset",
    "dim_model_base",
    "geglu",
    "gelu_tanh",
    "input_embeds_norm",
    "interleave_sliding_window",
    "multi_head_latent_attention",
    "noop_layers",
    "norm_topk_prob",
    "parallel_attn",
    "post_norm",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "retro_add_retriever",
    "rope_scaling_type",
    "scale_depth",
    "shared_moe_ffn_hidden_size",
    "sliding_window",
    "spec",
    "use_alibi_mask",
    "use_glm_rope",
    "use_normhead",
)
_UNSUPPORTED_FACTORS = (
    "embedding_multiplier_scale",
    "output_multiplier_scale",
    "routed_scaling_factor",
    "scale_emb",
)
_ZERO_CENTERED_FAMILIES = ("gemma", "gemma2", "nemotron")


class Description(NamedTuple):
    writer: str
    settings: SavedSettings
    is_huggingface: bool  # else the settings are in Megatron Core's spelling


def describe(folders: Sequence[Path], args: object, overrides: Sequence[Layer]) -> Description:
    """`folders` are the iteration's and the run's."""
    overrides = [flatten_run_config(layer) for layer in overrides]
    saved = [] if args is None else [_read_arguments(args)]
    writer = "Megatron-LM"
    if (folders[0] / RUN_CONFIG).is_file():
        values = Blob.of_file(folders[0] / RUN_CONFIG).read_settings()
        writer = writer if saved else "Megatron-Bridge"
        saved.append(flatten_run_config(Layer(RUN_CONFIG, values)))

    beside = next((f / "config.json" for f in folders if (f / "config.json").is_file()), None)
    if beside and not saved and not any(map(describes_megatron_model, overrides)):
        saved = [Layer("config.json", Blob.of_file(beside).read_settings())]
        if not describes_huggingface_model(saved[0]):
            saved = [from_arguments(saved[0])]
    theirs = next(filter(describes_huggingface_model, [*overrides, *saved]), None)
    if theirs:
        return Description(writer, _over_huggingface(theirs, overrides, saved), True)
    if not saved and not overrides:
        raise CheckpointError(
            f"{folders[0]} does not say which model it is: it has no args, {RUN_CONFIG} or "
            "config.json. Give a --config file, or --set KEY=VALUE for each setting"
        )
    return Description(writer, core_settings(overrides, saved), False)


def apply_conventions(settings: SavedSettings, saved: SavedModel) -> None:
    """Honour or refuse what Megatron-LM's scripts and the forks add to Megatron Core."""
    capped = [n for layer in settings.layers if layer.source == "args" for n in layer.values]
    capped = [name for name in capped if re.fullmatch(r"\w+_logit_softcapping", str(name))]
    said = {name for layer in settings.layers if layer.is_override for name in layer.values}
    settings.refuse(*(name for name in (*_UNSUPPORTED, *capped) if name not in said - {"spec"}))
    settings.refuse(*(name for name in _UNSUPPORTED_FACTORS if name not in said), harmless=[1])

    has_biases = any(name.endswith("linear_fc2.bias") for name in saved.tensors)
    defaults: dict[str, Any] = {"bias_activation_fusion": has_biases}
    if not any(layer.source == RUN_CONFIG for layer in settings.layers):
        defaults["rotary_scaling_factor"] = 1.0
    settings.layers = [*settings.layers, Layer("default", defaults)]
    if saved.precore_layers:
        settings.refuse("apply_residual_connection_post_layernorm")
        _choose_precore_gelu(settings)

    factor = settings.peek("use_rope_scaling") and settings.peek("rope_scaling_factor")
    if factor and factor != 8 and "rope_scaling_factor" not in said:
        logger.warning(
            "Using the saved rope_scaling_factor of %s. Up to 0.19, pretrain_gpt.py trained with 8 "
            "whatever was saved: for such a run, add --set rope_scaling_factor=8.",
            factor,
        )


def _choose_precore_gelu(settings: SavedSettings) -> None:
    if settings.get(bool, "openai_gelu"):
        flags = {"swiglu": False, "squared_relu": False, "activation_func": "openai_gelu"}
        settings.overrule_saved(Layer("openai_gelu", flags))
    elif settings.peek("swiglu") is not None and settings.get(bool, "onnx_safe"):
        settings.overrule_saved(Layer("onnx_safe", {"bias_activation_fusion": False}))


def _read_arguments(args: object) -> Layer:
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
    return from_arguments(Layer("args", defaults | dict(values) | {"model_type": None}))


def _over_huggingface(
    theirs: Layer, overrides: Sequence[Layer], saved: Sequence[Layer]
) -> SavedSettings:
    """A Hugging Face config replaces the architecture, but not how the files were written."""
    kept = re.compile(r".*(parallel|token|vocab_file|merge_file|interleaved|centered|_ep).*")
    below = [
        layer
        if describes_huggingface_model(layer)
        else layer._replace(
            values={n: v for n, v in layer.values.items() if kept.fullmatch(str(n))}
        )
        for layer in saved
    ]
    is_zero_centered = theirs.values["model_type"] in _ZERO_CENTERED_FAMILIES
    family = Layer("the model_type", {"layernorm_zero_centered_gamma": is_zero_centered})
    return huggingface_settings(overrides, [*below, family])
