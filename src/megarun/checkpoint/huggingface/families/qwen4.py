"""Qwen4: Qwen3.5 with gated residual streams, an indexer of blocks, and n-gram embeddings."""

from dataclasses import replace
from typing import Any

from megarun.checkpoint.huggingface.families.hybrids import QWEN3_5_MOE
from megarun.checkpoint.huggingface.family import (
    FULL,
    LINEAR,
    FamilySettings,
    Saved,
    in_layer,
    like,
    without_mtp,
)
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.indexer import IndexerConfig
from megarun.model.layers.ngram import NgramConfig, with_ngrams
from megarun.model.layers.recurrent import DeltaNetConfig
from megarun.model.streams import GatedStreams

_INDEXED = "indexed_attention"
_OF_BLOCKS = ("n_heads", "head_dim", "budget", "compress_ratio")
_OF_NGRAMS = {
    "longest": "ngram_size",
    "heads_per_length": "heads_per_ngram",
    "least_rows": "ngram_vocab_size_base",
    "rows_multiple": "make_ngram_vocab_size_divisible_by",
    "conv_width": "ple_conv_kernel_size",
}


def _qwen4_kinds(settings: FamilySettings) -> list[str] | None:
    kinds = settings.saved.get(list, "layer_types")
    return kinds and [FULL if kind == _INDEXED else kind for kind in kinds]


def _first_end_id(settings: FamilySettings) -> int:
    match settings.saved.get(object, "ngram_end_id", "eos_token_id"):
        case int(end_id) | [int(end_id), *_]:
            return end_id
    raise settings.saved.unsupported("eos_token_id", "does not say where n-grams end")


def _qwen4(settings: FamilySettings, config: ModelConfig) -> ModelConfig:
    gate = settings.get(str, "output_gate_type") or "silu"
    if gate not in ("silu", "sigmoid"):
        raise settings.unsupported("output_gate_type")
    config = config.changing(DeltaNetConfig, lambda it: replace(it, sigmoid_gate=gate == "sigmoid"))
    if config.first(AttentionConfig):
        indexer = IndexerConfig.of_blocks(
            *(settings.require(int, f"indexer_{name}") for name in _OF_BLOCKS)
        )
        config = config.changing(AttentionConfig, lambda it: replace(it, indexer=indexer))
    count, rank = settings.require(int, "hc_count"), settings.require(int, "hc_lowrank")
    layers = config.layers
    if numbers := settings.get(list, "ple_layer_ids"):
        ngrams = NgramConfig(
            size=settings.get(int, "ple_embed_dim") or config.hidden_size,
            end_id=_first_end_id(settings),
            num_streams=count,
            hidden_size=config.hidden_size,
            **{ours: settings.require(int, theirs) for ours, theirs in _OF_NGRAMS.items()},
        )
        layers = with_ngrams(layers, numbers, ngrams)
    return replace(config, layers=layers, streams=GatedStreams(count=count, gate_rank=rank))


def _write_qwen4(config: ModelConfig) -> dict[str, Any]:
    if not isinstance(streams := config.streams, GatedStreams):
        raise CheckpointError("it has no gated streams")
    attends = [any(isinstance(it, AttentionConfig) for it in layer) for layer in config.layers]
    delta_net, attention = config.first(DeltaNetConfig), config.first(AttentionConfig)
    values: dict[str, Any] = {
        "layer_types": [_INDEXED if each else LINEAR for each in attends],
        "output_gate_type": "sigmoid" if delta_net and delta_net.sigmoid_gate else "silu",
        "hc_count": streams.count,
        "hc_lowrank": streams.gate_rank,
    }
    if attention and (it := attention.indexer):
        sizes = it.num_heads, it.head_size, it.top_k * it.ratio, it.ratio
        values |= {f"indexer_{name}": size for name, size in zip(_OF_BLOCKS, sizes, strict=True)}
        values["indexer_kv_heads"] = 1
    if ngrams := config.first(NgramConfig):
        values |= {theirs: getattr(ngrams, ours) for ours, theirs in _OF_NGRAMS.items()}
        values |= {"ple_embed_dim": ngrams.size, "eos_token_id": ngrams.end_id}
        values["ple_layer_ids"] = [
            number for number, layer in enumerate(config.layers, 1) if layer[0].slot == "ngram"
        ]
    return values


def _gated_modules(ours: str, theirs: str) -> dict[str, str]:
    parts = {
        "stream_norm": "hc_norm",
        "gate_down": "input_mix_weight_down",
        "gate_up": "input_mix_weight_up",
        "write": "block_inject_weight",
    }
    return {f"{ours}.{part}": f"{theirs}.{saved}" for part, saved in parts.items()}


QWEN4_EXP = like(
    without_mtp(QWEN3_5_MOE),
    "qwen4_exp_text",
    "Qwen4ExpForCausalLM",
    {
        "partial_rotary_factor": Saved(1.0),
        "layer_types": _qwen4_kinds,
        "num_experts": Saved(512),
        "num_experts_per_tok": Saved(10),
        "norm_topk_prob": Saved(True),
        "output_gate_type": Saved(),
        "hc_count": Saved(4),
        "hc_lowrank": Saved(320),
        **{f"indexer_{name}": Saved() for name in _OF_BLOCKS},
        "ple_layer_ids": Saved(),
        "ple_embed_dim": Saved(),
        "ple_conv_kernel_size": Saved(4),
        "ngram_size": Saved(3),
        "heads_per_ngram": Saved(8),
        "ngram_vocab_size_base": Saved(20_000_000),
        "make_ngram_vocab_size_divisible_by": Saved(128),
    },
    _gated_modules("final_streams", "model.hyper_connection_mixer")
    | in_layer(
        {
            **_gated_modules("mixer_streams", "attn_hyper_connection"),
            **_gated_modules("mlp_streams", "mlp_hyper_connection"),
            "attention.index_query": "self_attn.indexer.index_qk_proj",
            "attention.index_key": "self_attn.indexer.index_qk_proj",
            "attention.index_query_norm": "self_attn.indexer.q_layernorm",
            "attention.index_key_norm": "self_attn.indexer.k_layernorm",
            "ngram.multipliers": "ple.ple_embedding.layer_multipliers",
            "ngram.moduli": "ple.ple_embedding.ngram_heads_vocab_sizes",
            "ngram.offsets": "ple.ple_embedding.ngram_heads_offsets",
            "ngram.table": "ple.ple_embedding.ngram_embedding",
            "ngram.key": "ple.key_proj",
            "ngram.value": "ple.value_proj",
            "ngram.query_norm": "ple.norm_query",
            "ngram.key_norm": "ple.norm_key",
            "ngram.value_norm": "ple.norm_conv",
            "ngram.conv_value": "ple.conv1d",
        }
    ),
    refused={"indexer_kv_heads": (1,)},
    copies=(
        *("seed", "split_ngram_parts", "number_of_conv_states"),  # the tensors hold their effect
        *("ple_embed_dim", *_OF_NGRAMS.values()),  # which a model without n-grams saves too
    ),
    own_maths=_qwen4,
    written=_write_qwen4,
)
QWEN4_MOE = like(
    QWEN4_EXP,
    "qwen4_moe_text",
    "Qwen4MoeForCausalLM",
    {
        "indexer_n_heads": Saved(4),
        "indexer_head_dim": Saved(256),
        "indexer_budget": Saved(2048),
        "indexer_compress_ratio": Saved(4),
    },
    copies=(*QWEN4_EXP.copies, "num_mtp_layers", "mtp_layer_types", "mtp"),
)
QWEN4 = like(
    QWEN4_MOE,
    "qwen4_text",
    "Qwen4ForCausalLM",
    {"indexer_n_heads": Saved(16), "num_experts": None, "ple_layer_ids": None},
)
