"""From a `ModelConfig` to the config.json of the Hugging Face model with the same maths.

Each family is given the settings that it has a place for, and the result is read back. So whatever
a family cannot say shows up as a difference, and no list of conditions has to be kept in step.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.config import find_family, to_model_config
from megarun.checkpoint.huggingface.families import FAMILIES
from megarun.checkpoint.huggingface.family import FULL, SLIDING, Family, FamilySettings, Saved
from megarun.checkpoint.huggingface.rope import write_rope_scaling
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, summarize
from megarun.model.config import Difference, Layer, ModelConfig, find_differences, show_setting
from megarun.model.layers.attention import AttentionConfig, HeadsConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.mlp import FeedForwardConfig, MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.recurrent import MambaConfig, RecurrentConfig


class NoEquivalentError(CheckpointError):
    """No class in transformers computes exactly what this model does."""


def equivalent_of(checkpoint: Checkpoint) -> FamilySettings:
    """Of several families with the same maths, the one that it came from."""
    saved = checkpoint.settings
    # Bridge writes Qwen3.5 as a pattern of layers, and Qwen3-Next as a GPT model.
    usual = "qwen3_5_moe_text" if saved.peek("hybrid_layer_pattern") else None
    if saved.peek("dsa_indexer_rope_interleaved"):  # DeepSeek V3.2 orders those rows otherwise
        usual = "glm_moe_dsa"
    return find_equivalent(checkpoint.config, saved.peek("model_type") or usual)


def find_equivalent(config: ModelConfig, preferred: str | None = None) -> FamilySettings:
    """The settings have one layer, which is the content of config.json."""
    nearest: list[tuple[Family, list[Difference]]] = []
    families = [family for family in FAMILIES.values() if family.is_exported]
    for family in sorted(families, key=lambda family: family.model_type != preferred):
        try:
            settings = _written(config, family, 0)
            differences = find_differences(config, to_model_config(settings, config.vocab_size))
        except CheckpointError:  # it needs settings that this model does not have
            continue
        heads = config.first(HeadsConfig)
        if family.needs_whole_heads and heads and config.hidden_size % heads.num_heads:
            differences.append(Difference("hidden_size", config.hidden_size, "a multiple of heads"))
        if not differences:
            return _written(config, family, _count_kept_mtp_layers(config, family))
        nearest.append((family, differences))
    if not nearest:
        raise NoEquivalentError(
            "this model has no exact Hugging Face equivalent, and no family is near it"
        )
    family, differences = min(nearest, key=lambda candidate: len(candidate[1]))
    reasons = [
        f"{name} ({show_setting(own)} here, {show_setting(its)} there)"
        for name, own, its in differences
    ]
    raise NoEquivalentError(
        "this model has no exact Hugging Face equivalent. The nearest is "
        f"{family.architecture}, which differs in {summarize(reasons)}"
    )


def _written(config: ModelConfig, family: Family, num_mtp_layers: int) -> FamilySettings:
    layer = SettingsSource("config.json", _write_settings(config, family, num_mtp_layers))
    settings = FamilySettings(family, SavedSettings([layer]), num_mtp_layers=num_mtp_layers)
    if find_family(settings.saved) is not family:
        raise CheckpointError(f"these settings would not be read as {family.architecture}")
    return settings


def _count_kept_mtp_layers(config: ModelConfig, family: Family) -> int:
    """How many depths the family has a place for."""
    join = family.modules.get("mtp_layers.#.join")
    if not (join and config.mtp_layers):
        return 0
    try:
        (its,) = to_model_config(_written(config, family, 1), config.vocab_size).mtp_layers
    except CheckpointError:
        return 0
    fits = [
        not find_differences(replace(config, layers=own), replace(config, layers=its))
        for own in config.mtp_layers[: None if "#" in join else 1]
    ]
    return [*fits, False].index(False)


def _write_settings(config: ModelConfig, family: Family, num_mtp_layers: int) -> dict[str, Any]:
    is_parallel = config.parallel_sublayers
    wanted: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "max_position_embeddings": config.context_length,
        "original_max_position_embeddings": config.long_rope_from or config.context_length,
        "tie_word_embeddings": config.tied_output,
        "norm_epsilon": config.norm_epsilon,
        "final_logit_softcapping": config.logit_softcap or None,
        "embedding_multiplier": float(config.embedding_scale),
        "lm_head_multiplier": float(config.logit_scale or 1),
        "logits_scaling": 1 / (config.logit_scale or 1),
        "residual_multiplier": float(config.residual_scale or 1),
        "residual_from_norm": config.residual_from_norm,
        "parallel_attn": is_parallel,
        "new_decoder_architecture": is_parallel,
        "num_ln_in_parallel_attn": 2 - config.shares_input_norm if is_parallel else None,
        "layer_pattern": _pattern(config.layers),
    }
    if num_mtp_layers or family.settings.get("num_nextn_predict_layers", Saved()).default:
        wanted["num_nextn_predict_layers"] = num_mtp_layers
    if num_mtp_layers:
        wanted["mtp_pattern"] = _pattern(config.mtp_layers[0])
    if heads := config.first(HeadsConfig):
        wanted |= _attention_settings(heads) | _by_layer_settings(config, family)
    if recurrent := config.first(RecurrentConfig):
        wanted |= _recurrent_settings(recurrent)
    if mlp := config.first(FeedForwardConfig):
        activations = [name for name, kind in family.activations.items() if kind == mlp.activation]
        wanted |= {"hidden_act": [*activations, "silu"][0], "mlp_bias": mlp.mlp_bias}
        wanted["swiglu_limit"] = mlp.glu_limit and float(mlp.glu_limit)
    if experts := config.first(MoeConfig):
        wanted |= _expert_settings(config, experts)
    if dense := config.first(MlpConfig):
        wanted["intermediate_size"] = dense.mlp_size
    values: dict[str, Any] = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
    }
    # The older spelling, since every version of transformers reads it.
    rotating = [each for each in config.every(HeadsConfig) if each.rotary]
    rotating.sort(key=lambda each: each.window is not None)
    if rotating and "rope_theta" in family.settings:
        full, windowed = rotating[0], rotating[-1]
        assert full.rotary and windowed.rotary
        wanted["rope_theta"] = float(full.rotary.base)
        wanted["rope_local_base_freq"] = float(windowed.rotary.base)
        wanted["partial_rotary_factor"] = _fraction(full.rotary.num_dims, full.head_size)
        wanted["rotary_dim"] = full.rotary.num_dims
        if family.settings.get("rope_by_layer_type"):
            values["rope_parameters"] = {
                FULL: _rope_parameters(full, family),
                SLIDING: _rope_parameters(windowed, family),
            }
        else:
            values["rope_scaling"] = write_rope_scaling(full.rotary, full, family)
    for name, setting in family.settings.items():
        if isinstance(setting, Saved) and name in wanted:
            values.setdefault(setting.spellings[0] if setting.spellings else name, wanted[name])
    return values | (family.written(config) if family.written else {})


def _rope_parameters(heads: HeadsConfig, family: Family) -> dict[str, Any]:
    """Of one type of layer."""
    rotary = heads.rotary
    assert rotary
    values: dict[str, Any] = {"rope_type": "default", "rope_theta": float(rotary.base)}
    if "local_rotary_factor" in family.settings:
        values["partial_rotary_factor"] = _fraction(rotary.num_dims, heads.head_size)
    return values | (write_rope_scaling(rotary, heads, family) or {})


def _pattern(layers: Sequence[Layer]) -> str:
    letters = {MambaConfig: "M", AttentionConfig: "*", MlpConfig: "-", MoeConfig: "E"}
    return "".join(letters.get(type(layer[0]), "?") for layer in layers)


def _fraction(part: int, whole: int) -> float:
    """One that still gives `part` when multiplied by `whole` and rounded down."""
    return part / whole if int(whole * (part / whole)) == part else (part + 0.5) / whole


def _by_layer_settings(config: ModelConfig, family: Family) -> dict[str, Any]:
    mixers = [layer[0] if isinstance(layer[0], HeadsConfig) else None for layer in config.layers]
    windows = [heads and heads.window for heads in mixers]
    window = next(filter(None, windows), None)
    plain = config.every(AttentionConfig)
    scaled = next((heads for heads in plain if heads.query_scale_strength), None)
    values: dict[str, Any] = {
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "max_window_layers": windows.index(window) if window else config.num_layers,
        "layer_types": [
            FULL if heads and not heads.window else family.local_layer_type for heads in mixers
        ],
        "no_rope_layers": [int(bool(heads and heads.rotary)) for heads in mixers],
        "indexer_types": [
            "shared" if it and it.continues_earlier_layer else "full" for it in mixers
        ],
        "qk_norm": any(heads.qk_norm for heads in plain),
        "attn_temperature_tuning": scaled is not None,
    }
    if scaled:
        values["attn_scale"] = float(scaled.query_scale_strength)
        values["floor_scale"] = scaled.query_scale_period
    return values


def _recurrent_settings(recurrent: RecurrentConfig) -> dict[str, Any]:
    sizes = {
        ("mamba_num_heads", "linear_num_value_heads"): recurrent.num_heads,
        ("n_groups", "linear_num_key_heads"): recurrent.num_groups,
        ("ssm_state_size", "linear_key_head_dim"): recurrent.key_size,
        ("mamba_head_dim", "linear_value_head_dim"): recurrent.value_size,
        ("conv_kernel", "linear_conv_kernel_dim"): recurrent.conv_width,
    }
    values: dict[str, Any] = {name: size for names, size in sizes.items() for name in names}
    if recurrent.min_dt:
        values["time_step_limit"] = [float(recurrent.min_dt), math.inf]
    return values | {"use_conv_bias": recurrent.conv_bias, "mamba_bias": recurrent.projection_bias}


def _attention_settings(heads: HeadsConfig) -> dict[str, Any]:
    values = {
        "num_attention_heads": heads.num_heads,
        "num_key_value_heads": heads.num_heads,
        "head_dim": heads.head_size,
        "qkv_bias": False,
        "attention_output_bias": heads.attention_output_bias,
        "scale_attn_weights": heads.softmax_scale != 1,
        "query_pre_attn_scalar": round((heads.softmax_scale or 1) ** -2),
        "attention_multiplier": float(heads.softmax_scale),
        "attn_logit_softcapping": heads.attention_softcap or None,
    }
    if isinstance(heads, AttentionConfig):
        values |= {
            "num_key_value_heads": heads.num_kv_heads,
            "num_kv_heads": heads.num_kv_heads,
            "multi_query": heads.num_kv_heads == 1,
            "qkv_bias": heads.qkv_bias,
            "v_head_dim": heads.value_size or heads.head_size,
            "attention_value_scale": float(heads.value_scale or 1),
            "alibi": heads.alibi_slopes is not None,
        }
    if isinstance(heads, MlaConfig):
        values |= {
            "q_lora_rank": heads.q_lora_rank,
            "kv_lora_rank": heads.kv_lora_rank,
            "qk_nope_head_dim": heads.head_size - heads.rotary_size,
            "qk_rope_head_dim": heads.rotary_size,
            "v_head_dim": heads.value_size,
            "rope_interleave": True,
        }
    if isinstance(heads, MlaConfig) and (indexer := heads.indexer):
        values["index_topk"] = indexer.top_k
        values |= {"index_n_heads": indexer.num_heads, "index_head_dim": indexer.head_size}
    return values


def _expert_settings(config: ModelConfig, experts: MoeConfig) -> dict[str, Any]:
    routing = experts.routing
    has_experts = [any(isinstance(it, MoeConfig) for it in layer) for layer in config.layers]
    sparse = [index for index, has in enumerate(has_experts) if has] or [0]
    step = math.gcd(*(index + 1 for index in sparse)) if len(sparse) > 1 else 1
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
        "moe_latent_size": experts.latent_size or None,
        "decoder_sparse_step": step,
        "moe_layer_end_index": sparse[-1],
        "moe_layers": sparse,
        "mlp_layer_types": ["sparse" if has else "dense" for has in has_experts],
        "mlp_only_layers": [index for index, has in enumerate(has_experts) if not has],
        "first_k_dense_replace": [*has_experts, True].index(True),
    }
