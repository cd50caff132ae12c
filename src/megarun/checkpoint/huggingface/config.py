"""From a config.json to a `ModelConfig`."""

from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.families import FAMILIES
from megarun.checkpoint.huggingface.family import Family, FamilySettings
from megarun.checkpoint.huggingface.quantized import refuse_other_methods
from megarun.checkpoint.huggingface.rope import Rope, read_rope
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig, HeadsConfig
from megarun.model.layers.experts import ExpertsConfig
from megarun.model.layers.latent import LatentConfig
from megarun.model.layers.mlp import MlpConfig
from megarun.ops.types import Activation, Routing
from megarun.text.tokenizer import Tokenizer

_REFUSED = (
    "compression_config",
    "quantization",
    "use_bidirectional_attention",
    "per_layer_config",
)
LAYER_TYPES = ("full_attention", "sliding_attention")


def read_config(saved: SavedSettings, num_tensors: int, tokenizer: Tokenizer) -> ModelConfig:
    """`num_tensors` bounds the number of layers that the file may claim."""
    settings = FamilySettings(find_family(saved), saved)
    num_layers = settings.require(int, "num_hidden_layers")
    if num_layers > num_tensors:
        raise CheckpointError(f"{num_layers} layers cannot be in {num_tensors} tensors")
    num_rows = settings.require(int, "vocab_size")
    keeps_padding = saved.get(bool, "keep_padding_rows")  # as the trainer's softmax does
    return to_model_config(settings, num_rows if keeps_padding else tokenizer.real_rows(num_rows))


def find_family(saved: SavedSettings) -> Family:
    model_type = saved.require(str, "model_type")
    if (
        model_type == "mistral" and saved.get(list, "layer_types") is not None
    ):  # as AutoConfig has it
        model_type = "ministral"
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"{saved.unsupported('model_type')}; these are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]


def to_model_config(settings: FamilySettings, vocab_size: int) -> ModelConfig:
    _refuse_other_maths(settings)
    hidden_size = settings.require(int, "hidden_size")
    attention, rope = _read_attention(settings, hidden_size)
    mlp = MlpConfig(
        mlp_size=settings.get(int, "intermediate_size") or 4 * hidden_size,
        activation=_read_activation(settings),
        gated=settings.is_on("gated"),
        mlp_bias=settings.is_on("mlp_bias"),
    )
    norm_epsilon = settings.require(float, "norm_epsilon")
    num_layers = settings.require(int, "num_hidden_layers")
    windows, sparse = _read_windows(settings, num_layers), _find_experts(settings, num_layers)
    experts = _read_experts(settings, mlp) if any(sparse) else mlp
    return ModelConfig(
        layers=tuple(
            (replace(attention, window=window), experts if has_experts else mlp)
            for window, has_experts in zip(windows, sparse, strict=True)
        ),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=rope.context_length,
        learned_positions=settings.is_on("learned_positions"),
        embedding_scale=abs(hidden_size) ** 0.5 if settings.is_on("scaled_embedding") else 1.0,
        tied_output=settings.is_on("tie_word_embeddings"),
        logit_softcap=settings.get(float, "final_logit_softcapping"),
        layer_norm=settings.is_on("layer_norm"),
        norm_epsilon=norm_epsilon,
        post_norm_epsilon=norm_epsilon if settings.is_on("post_norms") else None,
    )


def _refuse_other_maths(settings: FamilySettings) -> None:
    saved = settings.saved
    saved.refuse(*_REFUSED)
    refuse_other_methods(saved)
    if saved.get(bool, "is_causal") is False:
        raise saved.unsupported("is_causal")
    for name, harmless in settings.family.refused.items():
        saved.refuse(name, harmless=harmless)


def _read_activation(settings: FamilySettings) -> Activation:
    activation = settings.family.activations.get(settings.require(str, "hidden_act"))
    if activation is None:
        raise settings.saved.unsupported(settings.spellings("hidden_act")[0])
    return activation


def _read_attention_scale(
    settings: FamilySettings, head_size: int, rope: Rope, is_latent: bool
) -> float | None:
    if not settings.is_on("scale_attn_weights"):
        return 1.0
    if (scalar := settings.get(float, "query_pre_attn_scalar")) is not None:
        if scalar <= 0:
            raise settings.saved.unsupported("query_pre_attn_scalar")
        return float(scalar**-0.5)
    if is_latent and head_size > 0:
        return float(head_size**-0.5 * rope.latent_score_gain)
    return None


def _read_attention(settings: FamilySettings, hidden_size: int) -> tuple[HeadsConfig, Rope]:
    num_heads = settings.require(int, "num_attention_heads")
    if is_latent := "kv_lora_rank" in settings.family.settings:
        rotary_size = settings.require(int, "qk_rope_head_dim")
        head_size = rotary_size + settings.require(int, "qk_nope_head_dim")
    else:
        rotary_size = head_size = settings.get(int, "head_dim") or hidden_size // max(1, num_heads)
    rope = read_rope(settings, rotary_size)
    heads: dict[str, Any] = {
        "num_heads": num_heads,
        "head_size": head_size,
        "rotary": rope.rotary,
        "attention_scale": _read_attention_scale(settings, head_size, rope, is_latent),
        "attention_softcap": settings.get(float, "attn_logit_softcapping"),
        "attention_output_bias": settings.is_on("attention_output_bias"),
    }
    if is_latent:
        return LatentConfig(
            **heads,
            query_rank=settings.get(int, "q_lora_rank"),
            latent_rank=settings.require(int, "kv_lora_rank"),
            rotary_size=rotary_size,
            value_size=settings.require(int, "v_head_dim"),
            norm_epsilon=settings.get(float, "latent_norm_epsilon"),
        ), rope
    return AttentionConfig(
        **heads,
        num_groups=settings.get(int, "num_key_value_heads") or num_heads,
        qk_norm=settings.is_on("qk_norm"),
        qkv_bias=settings.is_on("qkv_bias"),
    ), rope


def _read_windows(settings: FamilySettings, num_layers: int) -> list[int | None]:
    window = settings.get(int, "sliding_window") if settings.is_on("use_sliding_window") else None
    types = settings.get(list, "layer_types")
    if types is None:
        limit = settings.get(int, "max_window_layers") or 0
        is_windowed = settings.family.is_windowed
        return [window if is_windowed(index, limit) else None for index in range(num_layers)]
    if len(types) != num_layers:
        raise CheckpointError(f"layer_types has {len(types)} entries for {num_layers} layers")
    if any(kind not in LAYER_TYPES for kind in types):
        raise settings.saved.unsupported("layer_types")
    return [window if kind == "sliding_attention" else None for kind in types]


def _find_experts(settings: FamilySettings, num_layers: int) -> list[bool]:
    if not settings.get(int, "num_experts"):
        return [False] * num_layers
    first = settings.get(int, "first_k_dense_replace") or 0
    step = settings.get(int, "decoder_sparse_step") or 1
    dense = settings.get(list, "mlp_only_layers") or []
    return [i >= first and (i + 1) % step == 0 and i not in dense for i in range(num_layers)]


def _read_experts(settings: FamilySettings, mlp: MlpConfig) -> ExpertsConfig:
    size = settings.get(int, "moe_intermediate_size") or mlp.mlp_size
    shared_size = settings.get(int, "shared_expert_intermediate_size")
    is_sigmoid = settings.is_on("sigmoid_routing")
    scale = settings.get(float, "routed_scaling_factor")
    routing = Routing(
        settings.require(int, "num_experts_per_tok"),
        is_sigmoid,
        settings.is_on("norm_topk_prob"),
        1.0 if scale is None else scale,
        *_read_expert_groups(settings),
    )
    return ExpertsConfig(
        num_experts=settings.require(int, "num_experts"),
        size=size,
        dense_size=mlp.mlp_size,
        activation=mlp.activation,
        gated=mlp.gated,
        mlp_bias=mlp.mlp_bias,
        routing=routing,
        choice_bias=is_sigmoid,
        shared_size=shared_size or size * (settings.get(int, "n_shared_experts") or 0),
        shared_gate=settings.is_on("shared_gate"),
    )


def _read_expert_groups(settings: FamilySettings) -> tuple[int, int, int]:
    method = settings.get(str, "topk_method") or "greedy"
    if method not in ("greedy", "group_limited_greedy"):
        raise settings.saved.unsupported("topk_method")
    if method == "greedy":
        return 1, 1, 1
    return (
        settings.require(int, "n_group"),
        settings.require(int, "topk_group"),
        settings.require(int, "group_score_size"),
    )
