"""Muse Spark: learned residual gates, weightless norms and latent experts."""

from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.family import (
    ATTENTION_BIAS,
    BASE,
    FULL,
    SLIDING,
    FamilySettings,
    Saved,
    in_layer,
    like,
    without_mtp,
)
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.moe import MoeConfig


def _every_fourth_from_the_end(settings: FamilySettings, last: Any, others: Any) -> list[Any]:
    count = settings.require(int, "num_hidden_layers")
    return [others if (count - 1 - index) % 4 else last for index in range(count)]


def _muse_spark_layer(settings: FamilySettings, index: int, kinds: list[str]) -> dict[str, Any]:
    """transformers reads only whether a layer's base is 0."""
    bases = settings.require(list, "layer_rope_theta")
    if len(bases) != len(kinds):
        raise settings.unsupported("layer_rope_theta")
    return {"has_no_rope": not bases[index]}


def _muse_spark(settings: FamilySettings, config: ModelConfig) -> ModelConfig:
    config = replace(config, post_norm_epsilon=settings.require(float, "post_norm_eps"))
    return with_muse_sparks_norms(config, settings.require(float, "residual_gate_temperature"))


def with_muse_sparks_norms(config: ModelConfig, temperature: float) -> ModelConfig:
    """Its routers' logits are scaled as the model's are."""
    scale, epsilon = config.logit_scale, config.post_norm_epsilon
    config = config.changing(
        MoeConfig, lambda it: replace(it, router_scale=scale, output_norm_epsilon=epsilon)
    )
    config = config.changing(
        AttentionConfig,
        lambda it: replace(it, qk_norm=True, qk_norm_weightless=True, head_output_norm=True),
    )
    return replace(config, weightless_embedding_norm=True, residual_gate_temperature=temperature)


MUSE_SPARK = like(
    without_mtp(BASE),
    "muse_spark_text",
    "MuseSparkForConditionalGeneration",
    {
        **ATTENTION_BIAS,
        "head_dim": Saved(64),
        "num_key_value_heads": Saved(16),
        "max_position_embeddings": Saved(1 << 20),
        "norm_epsilon": Saved(1e-5, ("rms_norm_eps",)),
        "post_norm_eps": Saved(1e-8),
        "rope_theta": Saved(500000.0),
        "sliding_window": Saved(2048),
        "layer_types": Saved(lambda it: _every_fourth_from_the_end(it, FULL, SLIDING)),
        "layer_rope_theta": Saved(lambda it: _every_fourth_from_the_end(it, 0, 1)),
        "score_gain": Saved(5.4730064863875, ("qk_scale_factor",)),
        "lm_head_multiplier": Saved(0.1767766952966369, ("output_multiplier",)),
        "final_logit_softcapping": Saved(20.0),
        "residual_gate_temperature": Saved(0.3),
        "mlp_layer_types": Saved(),
        "num_experts": Saved(256, ("num_local_experts",)),
        "num_experts_per_tok": Saved(8),
        "moe_intermediate_size": Saved(4096),
        "moe_latent_size": Saved(4096, ("moe_hidden_size",)),
        "routed_scaling_factor": Saved(1.0),
        **dict.fromkeys(("sigmoid_routing", "norm_topk_prob", "choice_bias"), True),
        **dict.fromkeys(("output_gate", "zero_centered_norms", "plain_final_norm"), True),
        **dict.fromkeys(("stacked_experts", "stacked_as_linears"), True),
    },
    in_layer(
        {
            "attention.gate": "self_attn.gate_proj",
            "attention_residual_gate": "post_attention_residual_gate.gate",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp.latent_in": "mlp.pre_expert_proj",
            "mlp.latent_norm": "mlp.pre_expert_norm",
            "mlp.expert_norm": "mlp.experts.post_expert_norm",
            "mlp.latent_out": "mlp.post_expert_proj",
            "mlp_post_norm": "post_feedforward_layernorm",
            "mlp_residual_gate": "post_feedforward_residual_gate.gate",
        }
    ),
    refused={"attention_bias": ()},
    in_layer=_muse_spark_layer,
    own_maths=_muse_spark,
    is_exported=False,
)
