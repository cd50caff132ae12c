"""Brings settings into Megatron Core's vocabulary, from Megatron-LM's and from Hugging Face's."""

from collections.abc import Mapping, Sequence
from typing import Any

from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.errors import CheckpointError

Changes = dict[str, tuple[str, Any]]  # as `SettingsSource.respelled` takes them

ACTIVATION_FLAGS = {"swiglu": "silu", "squared_relu": "squared_relu", "quick_geglu": "quick_gelu"}
_FROM_ARGUMENTS = {
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "bias_gelu_fusion": "bias_activation_fusion",
    "model_parallel_size": "tensor_model_parallel_size",
    "norm_epsilon": "layernorm_epsilon",
    "num_experts": "num_moe_experts",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "swiglu": "gated_linear_unit",
    "use_rope_scaling": "rope_scaling",
}
_OPPOSITES = {
    "disable_bias_linear": "add_bias_linear",
    "untie_embeddings_and_output_weights": "share_embeddings_and_output_weights",
}
_FROM_HUGGING_FACE = {
    "head_dim": "kv_channels",
    "intermediate_size": "ffn_hidden_size",
    "layer_norm_epsilon": "layernorm_epsilon",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "n_embd": "hidden_size",
    "n_group": "moe_router_num_groups",
    "n_head": "num_attention_heads",
    "n_inner": "ffn_hidden_size",
    "n_layer": "num_layers",
    "n_positions": "max_position_embeddings",
    "n_routed_experts": "num_moe_experts",
    "norm_eps": "layernorm_epsilon",
    "norm_epsilon": "layernorm_epsilon",
    "num_experts": "num_moe_experts",
    "num_experts_per_tok": "moe_router_topk",
    "num_hidden_layers": "num_layers",
    "num_key_value_heads": "num_query_groups",
    "num_local_experts": "num_moe_experts",
    "partial_rotary_factor": "rotary_percent",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "rms_norm_eps": "layernorm_epsilon",
    "rope_theta": "rotary_base",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
    "scoring_func": "moe_router_score_function",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "tie_word_embeddings": "share_embeddings_and_output_weights",
    "topk_group": "moe_router_group_topk",
}
_FROM_ROPE_PARAMETERS = {
    "rope_theta": "rotary_base",
    "partial_rotary_factor": "rotary_percent",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_position_embeddings": "old_context_len",
}


def core_settings(
    overrides: Sequence[SettingsSource], saved: Sequence[SettingsSource]
) -> SavedSettings:
    """`overrides` may be in any spelling, and `saved` must be in Megatron Core's."""
    return SavedSettings([*map(_from_user, overrides), *map(_date_latent_attention, saved)])


def huggingface_settings(
    overrides: Sequence[SettingsSource], saved: Sequence[SettingsSource]
) -> SavedSettings:
    """For a model that a Hugging Face config describes. Each layer gets both spellings."""

    def add_both(layer: SettingsSource) -> SettingsSource:
        written = layer.values
        core = from_arguments(_with_underscores(layer))
        changes = {
            theirs: (ours, core.values[ours])
            for theirs, ours in _FROM_HUGGING_FACE.items()
            if ours in core.values and theirs not in written
        }
        if "use_rope_scaling" in written:  # the name is taken, by a mapping
            core = core._replace(
                values={n: v for n, v in core.values.items() if n != "rope_scaling"}
            )
        # Megatron's other settings mean nothing to that reader, and may not be dropped in silence.
        is_strict = layer.is_explicit or not describes_huggingface_model(layer)
        return core.respelled(changes)._replace(is_explicit=is_strict)

    return SavedSettings([*map(add_both, overrides), *saved])


def describes_huggingface_model(layer: SettingsSource) -> bool:
    model_type = layer.values.get("model_type")  # Megatron's arguments have one too, an enum
    return isinstance(model_type, str) and "encoder_or_decoder" not in model_type


def describes_megatron_model(layer: SettingsSource) -> bool:
    sizes = ("num_layers", "hidden_size", "num_attention_heads")
    return all(name in _with_underscores(layer).values for name in sizes)


def from_arguments(layer: SettingsSource) -> SettingsSource:
    values = layer.values
    changes = _renamed(values, _FROM_ARGUMENTS)
    changes |= {
        new: (old, _negate(values[old])) for old, new in _OPPOSITES.items() if old in values
    }
    if values.get("quick_geglu"):
        changes["gated_linear_unit"] = ("quick_geglu", True)
    if "position_embedding_type" in values:
        changes["add_position_embedding"] = ("position_embedding_type", None)
    elif values.get("use_rotary_position_embeddings"):
        # Before 0.4, rotation did not replace the table of positions.
        changes["position_embedding_type"] = ("use_rotary_position_embeddings", "rope")
    elif values.get("add_position_embedding") is False:
        changes["position_embedding_type"] = ("add_position_embedding", "none")
    return layer.respelled(changes)


def _from_user(layer: SettingsSource) -> SettingsSource:
    layer = from_arguments(_from_hugging_face(_with_underscores(layer)))
    values = layer.values
    changes: Changes = {}
    # What the user switches on replaces what was saved, even under another name.
    chosen = [name for name in (*ACTIVATION_FLAGS, "activation_func") if values.get(name)]
    if chosen:
        changes = {flag: (chosen[0], None) for flag in ACTIVATION_FLAGS if flag not in values}
    if "num_query_groups" in values and "group_query_attention" not in values:
        changes["group_query_attention"] = ("num_query_groups", True)
    return layer.respelled(changes)


def _from_hugging_face(layer: SettingsSource) -> SettingsSource:
    values = layer.values
    changes = _renamed(values, _FROM_HUGGING_FACE)
    for name in {"hidden_act", "activation_function"} & values.keys():
        changes |= {
            "activation_func": (name, values[name]),
            "bias_activation_fusion": (name, False),
        }
    if "norm_topk_prob" in values:
        changes["moe_router_pre_softmax"] = ("norm_topk_prob", _negate(values["norm_topk_prob"]))
    if "sliding_window" in values:
        size = values["sliding_window"]
        changes["window_size"] = ("sliding_window", [size - 1, 0] if type(size) is int else size)
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := values.get(name), Mapping):
            changes |= {new: (name, value) for new, value in _from_rope(name, rope).items()}
    return layer.respelled(changes)


def _from_rope(name: str, rope: Mapping[str, Any]) -> dict[str, Any]:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise CheckpointError(f"{name} of type {kind!r} needs a whole config.json, with model_type")
    return {new: rope[old] for old, new in _FROM_ROPE_PARAMETERS.items() if old in rope} | {
        "rope_scaling": kind == "llama3",
        "rope_scaling_factor": rope.get("factor"),
        "seq_len_interpolation_factor": rope.get("factor") if kind == "linear" else None,
    }


def _date_latent_attention(layer: SettingsSource) -> SettingsSource:
    """Its maths changed in 0.14, and only the presence of other fields shows a save's version."""
    values = layer.values
    if not values.get("multi_latent_attention") or "cache_mla_latents" in values:
        return layer
    changes: Changes = {"mscale_scales_softmax": ("multi_latent_attention", True)}
    is_from_011 = "moe_router_score_function" in values
    if is_from_011 and values.get("original_max_position_embeddings") is None:
        length = values.get("max_position_embeddings")
        changes["original_max_position_embeddings"] = ("max_position_embeddings", length)
    return layer.respelled(changes)


def _with_underscores(layer: SettingsSource) -> SettingsSource:
    """People copy names from command lines: `--num-layers`."""
    values = {str(name).strip("-").replace("-", "_"): v for name, v in layer.values.items()}
    return layer._replace(values=values)


def _renamed(values: Mapping[str, Any], table: Mapping[str, str]) -> Changes:
    return {new: (old, values[old]) for old, new in table.items() if old in values}


def _negate(value: Any) -> Any:
    """Anything but a truth value is left for the reader to refuse."""
    return not value if value in (0, 1) else value
