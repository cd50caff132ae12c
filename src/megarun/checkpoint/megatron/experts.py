"""Megatron Core's mixture-of-experts settings."""

from dataclasses import replace

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.model.config import ExpertsConfig
from megarun.ops.types import Routing

_UNSUPPORTED = (
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_num_hash_layers",
    "moe_router_force_biased",
    "moe_router_force_load_balancing",
    "moe_router_topk_limited_devices",
    "moe_shared_expert_glu_interleave_size",
    "moe_shortcut_connection",
    "moe_use_norm_before_up_proj",
)
_BALANCING = "moe_router_load_balancing_type"
_ONLY_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "none")


def read_experts(settings: SavedSettings, mlp_size: int) -> ExpertsConfig | None:
    settings.refuse(*_UNSUPPORTED)
    num_experts = settings.get(int, "num_moe_experts")
    if not num_experts:
        return None
    for name in ("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor"):
        if capacity := settings.get(float, name):
            settings.notes.append(
                f"Ignoring {name}={capacity:g}: training dropped the tokens past an expert's "
                "capacity, which would make an answer depend on its batch."
            )
    shared_size = settings.get(int, "moe_shared_expert_intermediate_size") or 0
    return ExpertsConfig(
        num_experts=num_experts,
        size=settings.get(int, "moe_ffn_hidden_size", default=mlp_size),
        routing=_read_routing(settings),
        router_bias=bool(settings.get(bool, "moe_router_bias")),
        choice_bias=bool(settings.get(bool, "moe_router_enable_expert_bias")),
        shared_size=shared_size,
        shared_gate=bool(settings.get(bool, "moe_shared_expert_gate") and shared_size),
    )


def _read_routing(settings: SavedSettings) -> Routing:
    top_k = settings.get(int, "moe_router_topk", default=2)
    balancing = settings.get(object, _BALANCING, default="aux_loss")
    kinds = balancing if isinstance(balancing, list) else [balancing]
    if kinds == ["sinkhorn"]:
        return Routing(top_k, sigmoid=top_k == 1, renormalize=False)
    if any(kind not in _ONLY_LOSSES for kind in kinds):
        raise settings.unsupported(_BALANCING)

    settings.refuse("moe_router_score_function", harmless=["softmax", "sigmoid"])
    sigmoid = settings.get(str, "moe_router_score_function", default="softmax") == "sigmoid"
    softmax_first = settings.get(bool, "moe_router_pre_softmax", default=False)
    if not sigmoid:
        settings.refuse("moe_router_enable_expert_bias")
    routing = Routing(
        top_k,
        sigmoid=sigmoid,
        renormalize=top_k > 1 if sigmoid else not softmax_first,
        scale=settings.get(float, "moe_router_topk_scaling_factor") or 1.0,
    )
    num_groups = settings.get(int, "moe_router_num_groups") or 1
    top_groups = settings.get(int, "moe_router_group_topk")
    if not top_groups or top_groups == num_groups:
        return routing
    return replace(
        routing,
        num_groups=num_groups,
        top_groups=top_groups,
        group_score_size=top_k // top_groups,
        groups_by_logits=not sigmoid and not softmax_first,
    )
