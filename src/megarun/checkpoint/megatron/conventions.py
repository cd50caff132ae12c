"""What Megatron-LM's scripts and its forks add to the settings of Megatron Core."""

import logging
from typing import Any

from megarun.checkpoint.megatron.run_config import RUN_CONFIG
from megarun.checkpoint.megatron.saved_model import SavedModel
from megarun.checkpoint.saved_settings import Layer, SavedSettings

logger = logging.getLogger(__name__)

# Their meaning lies in the code of a fork.
_UNSUPPORTED = (
    "add_output_layer_bias",
    "add_rmsnorm_offset",
    "dim_model_base",
    "embed_layernorm",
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
    "use_alibi_mask",
    "use_glm_rope",
    "use_llama2_rotary_position_embeddings",
    "use_mistral_rotary_position_embeddings",
    "use_normhead",
)
_UNSUPPORTED_FACTORS = (
    "cla_share_factor",
    "embedding_multiplier_scale",
    "output_multiplier_scale",
    "rotary_scale_factor",
    "routed_scaling_factor",
    "scale_emb",
)


def apply_conventions(settings: SavedSettings, saved: SavedModel) -> None:
    _refuse_forks(settings)
    has_biases = any(name.endswith("linear_fc2.bias") for name in saved.tensors)
    defaults: dict[str, Any] = {"bias_activation_fusion": has_biases}
    has_run_config = any(layer.source == RUN_CONFIG for layer in settings.layers)
    if not has_run_config:
        defaults["rotary_scaling_factor"] = 1.0
    settings.layers = [*settings.layers, Layer("default", defaults)]
    if saved.precore_layers:
        settings.refuse("apply_residual_connection_post_layernorm")
        _choose_precore_gelu(settings)
    if not has_run_config:
        _warn_of_unapplied_scaling(settings)


def _warn_of_unapplied_scaling(settings: SavedSettings) -> None:
    """Converted weights want the saved value, and a run of the stock script may not."""
    advice = (
        "Using the saved %s of %s. Up to %s, pretrain_gpt.py trained with %s whatever was saved: "
        "for such a run, add --set %s=%s."
    )
    cases = [("seq_len_interpolation_factor", "0.18", 1)]
    if settings.peek("rope_scaling"):
        cases.append(("rope_scaling_factor", "0.19", 8))
    for name, version, trained in cases:
        factor = settings.peek(name)
        if factor and factor != trained and settings.source_of(name) == "args":
            logger.warning(advice, name, factor, version, trained, name, trained)


def _refuse_forks(settings: SavedSettings) -> None:
    # Some share a name with a Hugging Face setting, which is honoured when the user gives it.
    overrides = [layer for layer in settings.layers if layer.is_override]
    translated = {name for layer in overrides for name in layer.written_as.values()}
    settings.refuse(*(name for name in _UNSUPPORTED if name not in translated))
    settings.refuse(
        *(name for name in _UNSUPPORTED_FACTORS if name not in translated), harmless=[1]
    )
    settings.refuse("spec", harmless=[["local"]])
    caps = ("attn_logit_softcapping", "final_logit_softcapping")
    settings.refuse(*(name for name in caps if settings.source_of(name) == "args"))


def _choose_precore_gelu(settings: SavedSettings) -> None:
    if settings.get(bool, "openai_gelu"):
        flags = {"swiglu": False, "squared_relu": False, "activation_func": "openai_gelu"}
        settings.overrule_saved(Layer("openai_gelu", flags))
    # Until swiglu was added, the fused kernel came before onnx_safe's exact form.
    elif settings.mentions("swiglu") and settings.get(bool, "onnx_safe"):
        settings.overrule_saved(Layer("onnx_safe", {"bias_activation_fusion": False}))
