"""Each kind of sublayer, as a config.json describes it."""

import math
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.huggingface.rope import Rope, read_local_rotary, read_rope
from megarun.errors import CheckpointError
from megarun.model.layers.attention import AttentionConfig, HeadsConfig, usual_alibi_slopes
from megarun.model.layers.experts import ExpertsConfig
from megarun.model.layers.latent import LatentConfig
from megarun.model.layers.mlp import FeedForwardConfig, MlpConfig
from megarun.model.layers.recurrent import DeltaNetConfig, MambaConfig
from megarun.ops.types import Routing

_MOST_ALIBI_HEADS = 1 << 16  # each gets a slope before any tensor has been checked
_NO_LIMIT = (math.inf, {"__float__": "Infinity"})


class Sublayers:
    """Each is read when a layer first needs it, so a kind that none has needs no settings."""

    def __init__(self, settings: FamilySettings) -> None:
        self._settings = settings
        self._hidden_size = settings.require(int, "hidden_size")
        self._num_heads = settings.require(int, "num_attention_heads")
        self._is_latent = "kv_lora_rank" in settings.family.settings
        if self._is_latent:
            self._rotary_size = settings.require(int, "qk_rope_head_dim")
            self._head_size = self._rotary_size + settings.require(int, "qk_nope_head_dim")
        else:
            usual_size = self._hidden_size // max(1, self._num_heads)
            self._rotary_size = self._head_size = settings.get(int, "head_dim") or usual_size
        self.rope: Rope = read_rope(settings, self._rotary_size)

    @cached_property
    def attention(self) -> HeadsConfig:
        """Of a layer that sees every token."""
        settings = self._settings
        heads: dict[str, Any] = {
            "num_heads": self._num_heads,
            "head_size": self._head_size,
            "rotary": self.rope.rotary,
            "attention_scale": self._attention_scale(),
            "attention_softcap": settings.get(float, "attn_logit_softcapping"),
            "attention_output_bias": settings.is_on("attention_output_bias"),
        }
        if self._is_latent:
            return LatentConfig(
                **heads,
                query_rank=settings.get(int, "q_lora_rank"),
                latent_rank=settings.require(int, "kv_lora_rank"),
                rotary_size=self._rotary_size,
                value_size=settings.require(int, "v_head_dim"),
                norm_epsilon=settings.get(float, "latent_norm_epsilon"),
            )
        qk_norm = settings.is_on("qk_norm")
        is_weightless = qk_norm and settings.is_on("qk_norm_weightless")
        if is_weightless and self.rope.rotary and self.rope.rotary.amplitude != 1:
            raise CheckpointError("use_qk_norm is not supported with YaRN's attention_factor")
        return AttentionConfig(
            **heads,
            num_groups=settings.get(int, "num_key_value_heads") or self._num_heads,
            qk_norm=qk_norm,
            qk_norm_weightless=is_weightless,
            qk_norm_across_heads=settings.is_on("qk_norm_across_heads"),
            qkv_bias=settings.is_on("qkv_bias"),
            output_gate=settings.is_on("output_gate"),
            sinks=settings.is_on("sinks"),
            alibi_slopes=self._alibi_slopes(),
            query_scale_strength=self.rope.query_scale[0],
            query_scale_period=self.rope.query_scale[1],
        )

    def attention_of(self, layer_type: str, rotates: bool) -> HeadsConfig:
        settings, heads = self._settings, self.attention
        has_window = settings.is_on("use_sliding_window")
        window = settings.get(int, "sliding_window") if has_window else None
        if layer_type != "full_attention":
            is_chunked = layer_type == "chunked_attention" and window is not None
            rotary = read_local_rotary(settings, self._rotary_size) or heads.rotary
            heads = replace(heads, window=window, chunked_window=is_chunked, rotary=rotary)
        elif window is not None and settings.is_on("rope_only_in_windows"):
            heads = replace(heads, rotary=None)
        if rotates or not isinstance(heads, AttentionConfig):
            return heads
        heads = replace(heads, rotary=None, qk_norm=False, qk_norm_weightless=False)
        if not settings.get(object, "attn_temperature_tuning"):  # a number, in the first releases
            return heads
        return replace(
            heads,
            query_scale_strength=settings.require(float, "attn_scale"),
            query_scale_period=settings.require(int, "floor_scale"),
            query_scale_offset=1,
        )

    @cached_property
    def delta_net(self) -> DeltaNetConfig:
        settings = self._settings
        if settings.require(str, "hidden_act") not in ("silu", "swish"):
            raise settings.unsupported("hidden_act")
        return DeltaNetConfig(
            num_heads=settings.require(int, "linear_num_value_heads"),
            num_groups=settings.require(int, "linear_num_key_heads"),
            key_size=settings.require(int, "linear_key_head_dim"),
            value_size=settings.require(int, "linear_value_head_dim"),
            conv_width=settings.require(int, "linear_conv_kernel_dim"),
        )

    @cached_property
    def mamba(self) -> MambaConfig:
        settings = self._settings
        match settings.get(list, "time_step_limit") or [0, math.inf]:
            case [int() | float() as least, most] if 0 <= least < 1e30 and most in _NO_LIMIT:
                min_step = float(least)
            case _:
                raise settings.unsupported("time_step_limit")
        return MambaConfig(
            num_heads=settings.require(int, "mamba_num_heads"),
            num_groups=settings.require(int, "n_groups"),
            key_size=settings.require(int, "ssm_state_size"),
            value_size=settings.require(int, "mamba_head_dim"),
            conv_width=settings.require(int, "conv_kernel"),
            conv_bias=settings.is_on("use_conv_bias"),
            projection_bias=settings.is_on("mamba_bias"),
            norm_epsilon=settings.require(float, "norm_epsilon"),
            min_step=min_step,
        )

    @cached_property
    def mlp(self) -> MlpConfig:
        settings = self._settings
        activation = settings.family.activations.get(settings.require(str, "hidden_act"))
        if activation is None:
            raise settings.unsupported("hidden_act")
        is_clamped = "swiglu_limit" in settings.family.settings
        return MlpConfig(
            mlp_size=settings.get(int, "intermediate_size") or 4 * self._hidden_size,
            activation=activation,
            gated=settings.is_on("gated"),
            mlp_bias=settings.is_on("mlp_bias"),
            glu_limit=settings.require(float, "swiglu_limit") if is_clamped else None,
            glu_offset=settings.get(float, "glu_offset") or 0.0,
        )

    @cached_property
    def experts(self) -> ExpertsConfig:
        settings, dense_size = self._settings, self.mlp.mlp_size
        shared = {each.name: getattr(self.mlp, each.name) for each in fields(FeedForwardConfig)}
        size = settings.get(int, "moe_intermediate_size") or dense_size
        shared_size = settings.get(int, "shared_expert_intermediate_size")
        scale = settings.get(float, "routed_scaling_factor")
        routing = Routing(
            settings.require(int, "num_experts_per_tok"),
            settings.is_on("sigmoid_routing"),
            settings.is_on("norm_topk_prob"),
            1.0 if scale is None else scale,
            *self._expert_groups(),
        )
        return ExpertsConfig(
            **shared,
            num_experts=settings.require(int, "num_experts"),
            size=size,
            dense_size=dense_size,
            routing=routing,
            router_bias=settings.is_on("router_bias"),
            choice_bias=settings.is_on("choice_bias"),
            shared_size=shared_size or size * (settings.get(int, "n_shared_experts") or 0),
            shared_gate=settings.is_on("shared_gate"),
            latent_size=settings.get(int, "moe_latent_size") or 0,
            weighs_inputs=settings.is_on("weighs_inputs"),
        )

    def _attention_scale(self) -> float | None:
        settings = self._settings
        if settings.saved.is_overridden("softmax_scale"):  # Megatron's, which no family has
            return settings.saved.get(float, "softmax_scale")
        if not settings.is_on("scale_attn_weights"):
            return 1.0
        if (scalar := settings.get(float, "query_pre_attn_scalar")) is not None:
            if scalar <= 0:
                raise settings.unsupported("query_pre_attn_scalar")
            return float(scalar**-0.5)
        if self._is_latent and self._head_size > 0:
            return float(self._head_size**-0.5 * self.rope.latent_score_gain)
        return None

    def _alibi_slopes(self) -> tuple[float, ...] | None:
        if not self._settings.is_on("alibi"):
            return None
        if not 0 < self._num_heads <= _MOST_ALIBI_HEADS:
            raise self._settings.unsupported("num_attention_heads")
        is_scaled = self._settings.is_on("alibi_before_scale")
        gain = max(1, self._head_size) ** -0.5 if is_scaled else 1
        return tuple(slope * gain for slope in usual_alibi_slopes(self._num_heads))

    def _expert_groups(self) -> tuple[int, int, int]:
        settings = self._settings
        method = settings.get(str, "topk_method") or "greedy"
        if method not in ("greedy", "group_limited_greedy"):
            raise settings.unsupported("topk_method")
        if method == "greedy":
            return 1, 1, 1
        return (
            settings.require(int, "n_group"),
            settings.require(int, "topk_group"),
            settings.require(int, "group_score_size"),
        )
