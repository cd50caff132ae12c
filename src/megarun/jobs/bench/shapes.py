"""Well-known models' shapes with random weights, which need no download."""

import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.types import Checkpoint
from megarun.engine.build import build_engine
from megarun.errors import refuse_unknown
from megarun.launch.job import current_job
from megarun.launch.starting import start_ranks
from megarun.llm import LLM
from megarun.model.config import ExpertsConfig, LayerConfig, ModelConfig
from megarun.model.layouts import check_layout
from megarun.model.rotary import Rotary
from megarun.model.schema import weight_shapes
from megarun.ops.types import Activation, Routing
from megarun.parallel.layout import Layout
from megarun.settings import Settings
from megarun.tensors import Shape, in_memory
from megarun.text.tokenizer import MissingTokenizer

_LLAMA3_8B = ModelConfig(
    layers=(LayerConfig(Rotary(128, 500000.0)),) * 32,
    vocab_size=128256,
    hidden_size=4096,
    context_length=8192,
    num_heads=32,
    num_groups=8,
    head_size=128,
    mlp_size=14336,
    activation=Activation.SILU,
    gated=True,
)
SHAPES = {
    "llama3-1b": replace(
        _LLAMA3_8B,
        layers=(LayerConfig(Rotary(64, 500000.0)),) * 16,
        hidden_size=2048,
        head_size=64,
        mlp_size=8192,
        tied_output=True,
    ),
    "llama3-8b": _LLAMA3_8B,
    "qwen3-30b-a3b": replace(
        _LLAMA3_8B,
        layers=(LayerConfig(Rotary(128, 1000000.0), has_experts=True),) * 48,
        vocab_size=151936,
        hidden_size=2048,
        num_groups=4,
        qk_norm=True,
        norm_epsilon=1e-6,
        mlp_size=6144,
        experts=ExpertsConfig(num_experts=128, size=768, routing=Routing(top_k=8)),
    ),
    "tiny": replace(
        _LLAMA3_8B,
        layers=(LayerConfig(Rotary(16, 500000.0)),) * 2,
        vocab_size=512,
        hidden_size=64,
        context_length=64,
        num_heads=4,
        num_groups=2,
        head_size=16,
        mlp_size=128,
    ),
}


def load_shape(name: str, settings: Settings) -> LLM:
    checkpoint, layout, job = random_checkpoint(name), Layout.of(settings), current_job()
    check_layout(checkpoint.config, layout)
    if job or layout.num_ranks > 1:
        return LLM(checkpoint, start_ranks(partial(random_checkpoint, name), settings, job))
    return LLM(checkpoint, build_engine(checkpoint, settings))


def random_checkpoint(shape_name: str) -> Checkpoint:
    refuse_unknown("shape", [shape_name], SHAPES)
    config = SHAPES[shape_name]
    return Checkpoint(
        path=Path(shape_name),
        format="random",
        config=config,
        weights={name: in_memory(_weight(name, shape)) for name, shape in weight_shapes(config)},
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
