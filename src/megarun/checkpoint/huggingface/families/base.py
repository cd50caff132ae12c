"""What most families share, and the means to write one as its differences from another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.family import Family, FamilySettings, Saved


def like(
    parent: Family,
    model_type: str,
    architecture: str,
    settings: Mapping[str, Any],
    modules: Mapping[str, str] | None = None,
    **rest: Any,
) -> Family:
    return replace(
        parent,
        model_type=model_type,
        architecture=architecture,
        settings={**parent.settings, **settings},
        modules={**parent.modules, **(modules or {})},
        **rest,
    )


def in_layer(names: Mapping[str, str], prefix: str = "model.layers") -> dict[str, str]:
    return {f"layers.#.{ours}": f"{prefix}.#.{theirs}" for ours, theirs in names.items()}


def mlp_modules(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{part}": f"{theirs}.{part}_proj" for part in ("gate", "up", "down")}


def predictor_modules(prefix: str, *names: str, layers: str = "") -> dict[str, str]:
    """`names` are of the embedding's norm, the hidden state's, the join and the last norm."""
    ours = ("embedding_norm", "hidden_norm", "join", "final_norm")
    modules = {f"predictors.#.{own}": f"{prefix}.{it}" for own, it in zip(ours, names, strict=True)}
    return modules | {"predictors.#.layers": layers or prefix}


def fused(slot: str, theirs: str, *parts: str) -> dict[str, str]:
    return {f"{slot}.{part}": theirs for part in parts or ("query", "key", "value")}


def biases(saved: Saved, *names: str) -> dict[str, Saved]:
    return dict.fromkeys(("qkv_bias", "attention_output_bias", *names), saved)


def share_of_rotary_dim(settings: FamilySettings) -> float:
    """For families whose releases give either that or a `partial_rotary_factor`."""
    head_dim = max(1, settings.require(int, "head_dim"))
    return (settings.get(int, "rotary_dim") or head_dim) / head_dim


PREDICTOR_COUNT = ("num_nextn_predict_layers", "num_mtp_layers")
ATTENTION_BIAS = biases(Saved(False, ("attention_bias",)))

BASE = Family(
    model_type="",
    architecture="",
    settings={
        "vocab_size": Saved(),
        "num_hidden_layers": Saved(),
        "hidden_size": Saved(),
        "intermediate_size": Saved(),
        "num_attention_heads": Saved(),
        "num_key_value_heads": Saved(),
        "head_dim": Saved(),
        "max_position_embeddings": Saved(32768),
        "tie_word_embeddings": Saved(False),
        "norm_epsilon": Saved(1e-6, ("rms_norm_eps",)),
        "hidden_act": Saved("silu"),
        "rope_theta": Saved(10000.0),
        "num_nextn_predict_layers": Saved(0, PREDICTOR_COUNT),
        "gated": True,
        "scale_attn_weights": True,
        "use_sliding_window": True,
    },
    modules={
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "output": "lm_head",
        **predictor_modules("model.layers.#", "enorm", "hnorm", "eh_proj", "shared_head.norm"),
        **in_layer(
            {
                "attention_norm": "input_layernorm",
                "attention.query": "self_attn.q_proj",
                "attention.key": "self_attn.k_proj",
                "attention.value": "self_attn.v_proj",
                "attention.output": "self_attn.o_proj",
                "attention.query_norm": "self_attn.q_norm",
                "attention.key_norm": "self_attn.k_norm",
                "mlp_norm": "post_attention_layernorm",
                "mlp.router": "mlp.gate",
                "mlp.router.choice_bias": "mlp.gate.e_score_correction_bias",
                **mlp_modules("mlp.shared", "mlp.shared_experts"),
                **mlp_modules("mlp", "mlp"),
                **mlp_modules("mlp.experts.#", "mlp.experts.#"),
            }
        ),
    },
)
