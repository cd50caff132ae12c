"""From a `ModelConfig` to the config.json of the Hugging Face model with the same maths.

Each family is given the settings that it has a place for, and the result is read back. So whatever
a family cannot say shows up as a difference, and no list of conditions has to be kept in step.
"""

from typing import Any

from megarun.checkpoint.huggingface.config import LAYER_TYPES, to_model_config
from megarun.checkpoint.huggingface.families import FAMILIES
from megarun.checkpoint.huggingface.family import Family, FamilySettings, Saved
from megarun.checkpoint.huggingface.rope import write_rope_scaling
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.errors import CheckpointError, summarize
from megarun.model.config import ModelConfig
from megarun.model.description import Difference, find_differences, show_setting
from megarun.model.layers.attention import AttentionConfig, HeadsConfig
from megarun.model.layers.experts import ExpertsConfig
from megarun.model.layers.latent import LatentConfig
from megarun.model.layers.mlp import FeedForwardConfig, MlpConfig


class NoTwinError(CheckpointError):
    """No class in transformers computes exactly what this model does."""


def find_twin(config: ModelConfig) -> FamilySettings:
    """The settings have one layer, which is the content of config.json."""
    nearest: list[tuple[Family, list[Difference]]] = []
    for family in FAMILIES.values():
        layer = SettingsSource("config.json", _write_settings(config, family))
        settings = FamilySettings(family, SavedSettings([layer]))
        try:
            differences = find_differences(config, to_model_config(settings, config.vocab_size))
        except CheckpointError:  # it needs settings that this model does not have
            continue
        heads = config.first(HeadsConfig)
        if family.needs_whole_heads and heads and config.hidden_size % heads.num_heads:
            differences.append(Difference("hidden_size", config.hidden_size, "a multiple of heads"))
        if not differences:
            return settings
        nearest.append((family, differences))
    family, differences = min(nearest, key=lambda candidate: len(candidate[1]))
    reasons = [
        f"{name} ({show_setting(own)} here, {show_setting(its)} there)"
        for name, own, its in differences
    ]
    raise NoTwinError(
        "this model has no exact Hugging Face twin. The nearest is "
        f"{family.architecture}, which differs in {summarize(reasons)}"
    )


def _write_settings(config: ModelConfig, family: Family) -> dict[str, Any]:
    wanted: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "max_position_embeddings": config.context_length,
        "tie_word_embeddings": config.tied_output,
        "norm_epsilon": config.norm_epsilon,
        "final_logit_softcapping": config.logit_softcap or None,
    }
    if heads := config.first(HeadsConfig):
        wanted |= _attention_settings(heads) | _window_settings(config)
    if mlp := config.first(FeedForwardConfig):
        activations = [name for name, kind in family.activations.items() if kind == mlp.activation]
        wanted |= {"hidden_act": [*activations, "silu"][0], "mlp_bias": mlp.mlp_bias}
    if experts := config.first(ExpertsConfig):
        wanted |= _expert_settings(config, experts)
    if dense := config.first(MlpConfig):
        wanted["intermediate_size"] = dense.mlp_size
    values: dict[str, Any] = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
    }
    # The older spelling, since every version of transformers reads it.
    if heads and (rotary := heads.rotary) and "rope_theta" in family.settings:
        wanted["rope_theta"] = float(rotary.base)
        wanted["partial_rotary_factor"] = _fraction(rotary.num_dims, heads.head_size)
        values["rope_scaling"] = write_rope_scaling(rotary, heads)
    for name, setting in family.settings.items():
        if isinstance(setting, Saved) and name in wanted:
            values.setdefault(setting.spellings[0] if setting.spellings else name, wanted[name])
    return values


def _fraction(part: int, whole: int) -> float:
    """One that still gives `part` when multiplied by `whole` and rounded down."""
    return part / whole if int(whole * (part / whole)) == part else (part + 0.5) / whole


def _window_settings(config: ModelConfig) -> dict[str, Any]:
    windows = [heads.window for heads in config.every(HeadsConfig)]
    window = next(filter(None, windows), None)
    return {
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "max_window_layers": windows.index(window) if window else config.num_layers,
        "layer_types": [LAYER_TYPES[bool(size)] for size in windows],
    }


def _attention_settings(heads: HeadsConfig) -> dict[str, Any]:
    values = {
        "num_attention_heads": heads.num_heads,
        "num_key_value_heads": heads.num_heads,
        "head_dim": heads.head_size,
        "qkv_bias": False,
        "attention_output_bias": heads.attention_output_bias,
        "scale_attn_weights": heads.softmax_scale != 1,
        "query_pre_attn_scalar": round((heads.softmax_scale or 1) ** -2),
        "attn_logit_softcapping": heads.attention_softcap or None,
    }
    if isinstance(heads, AttentionConfig):
        values |= {"num_key_value_heads": heads.num_groups, "qkv_bias": heads.qkv_bias}
    if isinstance(heads, LatentConfig):
        values |= {
            "q_lora_rank": heads.query_rank,
            "kv_lora_rank": heads.latent_rank,
            "qk_nope_head_dim": heads.head_size - heads.rotary_size,
            "qk_rope_head_dim": heads.rotary_size,
            "v_head_dim": heads.value_size,
            "rope_interleave": True,
        }
    return values


def _expert_settings(config: ModelConfig, experts: ExpertsConfig) -> dict[str, Any]:
    routing = experts.routing
    has_experts = [isinstance(layer[-1], ExpertsConfig) for layer in config.layers]
    is_grouped = routing.top_groups < routing.num_groups
    return {
        "intermediate_size": experts.size,
        "num_experts": experts.num_experts,
        "num_experts_per_tok": routing.top_k,
        "moe_intermediate_size": experts.size,
        "norm_topk_prob": routing.renormalize,
        "routed_scaling_factor": float(routing.scale),
        "topk_method": "group_limited_greedy" if is_grouped else "greedy",
        "n_group": routing.num_groups if is_grouped else 1,
        "topk_group": routing.top_groups if is_grouped else 1,
        "shared_expert_intermediate_size": experts.shared_size,
        "n_shared_experts": experts.shared_size // experts.size,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [index for index, has in enumerate(has_experts) if not has],
        "first_k_dense_replace": [*has_experts, True].index(True),
        "num_nextn_predict_layers": 0,
    }
