"""Well-known models' shapes with random weights, which need no download."""

import zlib
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.types import Checkpoint
from megarun.errors import refuse_unknown
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig
from megarun.model.layers.mlp import MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.recurrent import MambaConfig
from megarun.model.rope import Rotary
from megarun.ops.types import Activation, Routing
from megarun.tensors import Shape, in_memory
from megarun.text.tokenizer import MissingTokenizer


def _attention(num_heads: int, num_kv_heads: int, size: int, base: float = 5e5) -> AttentionConfig:
    rotary = Rotary(size, base)
    return AttentionConfig(
        num_heads=num_heads, num_kv_heads=num_kv_heads, head_size=size, rotary=rotary
    )


def _mlp(size: int) -> MlpConfig:
    return MlpConfig(mlp_size=size, activation=Activation.SILU, gated=True)


_QWEN3_LAYER = (
    replace(_attention(32, 4, 128, 1e6), qk_norm=True),
    MoeConfig(
        num_experts=128, size=768, routing=Routing(top_k=8), activation=Activation.SILU, gated=True
    ),
)
_LLAMA3_8B = ModelConfig(
    layers=((_attention(32, 8, 128), _mlp(14336)),) * 32,
    vocab_size=128256,
    hidden_size=4096,
    context_length=8192,
)
_SMALL = ModelConfig(
    layers=((_attention(12, 4, 64), _mlp(2048)),) * 16,
    vocab_size=32000,
    hidden_size=768,
    context_length=16384,
)
# Nemotron-H's proportions: a twelfth is attention, and Mamba-2 and MLPs share the rest.
_NEMOTRON_H_LAYERS = {
    "M": MambaConfig(num_heads=24, num_groups=2, key_size=128, value_size=64, conv_bias=True),
    "*": AttentionConfig(num_heads=12, num_kv_heads=4, head_size=64),
    "-": MlpConfig(mlp_size=3072, activation=Activation.SQUARED_RELU, gated=False),
}
_SMALL_EXPERTS = replace(_QWEN3_LAYER[1], num_experts=32, size=256, routing=Routing(top_k=4))
SHAPES = {
    "llama-150m": _SMALL,
    "hybrid-150m": replace(
        _SMALL, layers=tuple((_NEMOTRON_H_LAYERS[kind],) for kind in "M-M-M-M*-M-M-M-M*-M-M-M-M")
    ),
    "moe-210m": replace(
        _SMALL, layers=((replace(_attention(12, 4, 64), qk_norm=True), _SMALL_EXPERTS),) * 8
    ),
    "llama3-1b": replace(
        _LLAMA3_8B,
        layers=((_attention(32, 8, 64), _mlp(8192)),) * 16,
        hidden_size=2048,
        tied_output=True,
    ),
    "llama3-8b": _LLAMA3_8B,
    "qwen3-30b-a3b": replace(
        _LLAMA3_8B,
        layers=(_QWEN3_LAYER,) * 48,
        vocab_size=151936,
        hidden_size=2048,
        norm_epsilon=1e-6,
    ),
    "tiny": ModelConfig(
        layers=((_attention(4, 2, 16), _mlp(128)),) * 2,
        vocab_size=512,
        hidden_size=64,
        context_length=64,
    ),
}


def random_checkpoint(shape_name: str) -> Checkpoint:
    refuse_unknown("shape", [shape_name], SHAPES)
    return with_random_weights(shape_name, SHAPES[shape_name])


def with_random_weights(shape_name: str, config: ModelConfig) -> Checkpoint:
    return Checkpoint(
        path=Path(shape_name),
        format="random",
        config=config,
        weights={name: in_memory(_weight(name, shape)) for name, shape, *_ in config.weights()},
        tokenizer=MissingTokenizer("the weights are random"),
        settings=SavedSettings([]),
    )


def _weight(name: str, shape: Shape) -> Tensor:
    """A matrix's rows are overlapping windows on one short random run, so billions cost nothing."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    run: Tensor = torch.randn(sum(shape), generator=generator) * shape[1] ** -0.5
    return run.bfloat16().as_strided(shape, (1, 1))
