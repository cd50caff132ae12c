"""Tiny models with random weights, one for each kind of layer."""

from dataclasses import replace
from pathlib import Path

import torch

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.types import Checkpoint
from megarun.engine.runner.builder import build_engine
from megarun.llm import LLM
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig, usual_alibi_slopes
from megarun.model.layers.compressed_attention import CompressedAttentionConfig
from megarun.model.layers.indexer import IndexerConfig
from megarun.model.layers.layer_input import LayerInputConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.mlp import MlpConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.layers.ngram import NgramConfig
from megarun.model.layers.recurrent import DeltaNetConfig, MambaConfig
from megarun.model.rope import LongRopeScaling, Rotary
from megarun.model.streams import GatedStreams, SinkhornStreams
from megarun.ops.types import Activation, Routing
from megarun.settings import Settings
from megarun.tensors import in_memory
from megarun.text.tokenizer import MissingTokenizer

ATTENTION = AttentionConfig(num_heads=6, num_kv_heads=2, head_size=24, rotary=Rotary(24))
MLP = MlpConfig(mlp_size=72, activation=Activation.SILU, gated=True)
LATENT = MlaConfig(
    num_heads=6,
    head_size=24,
    rotary=Rotary(8),
    q_lora_rank=20,
    kv_lora_rank=28,
    rotary_size=8,
    value_size=12,
)
EXPERTS = MoeConfig(
    activation=Activation.SILU,
    gated=True,
    num_experts=6,
    size=20,
    routing=Routing(2, True, True, 1.5, num_groups=3, top_groups=2),
    choice_bias=True,
    shared_size=24,
    shared_gate=True,
)
_GPT_LAYER = (
    replace(ATTENTION, rotary=None, num_kv_heads=6, qkv_bias=True, attention_output_bias=True),
    replace(MLP, mlp_bias=True, activation=Activation.GELU, gated=False),
)
_CAPPED = replace(ATTENTION, qk_norm=True, attention_softcap=5.0)
MAMBA = MambaConfig(num_heads=4, num_groups=2, key_size=12, value_size=8, conv_bias=True)
DELTA_NET = DeltaNetConfig(num_heads=4, num_groups=2, key_size=8, value_size=36, conv_width=3)
_GATED = replace(ATTENTION, output_gate=True, sinks=True, qk_norm=True, qk_norm_across_heads=True)
_CHUNKED = replace(
    ATTENTION,
    window=24,
    chunked_window=True,
    qk_norm=True,
    qk_norm_weightless=True,
    query_scale_strength=0.3,
    query_scale_period=16,
    query_scale_offset=1,
    alibi_slopes=usual_alibi_slopes(6),
)
_CLAMPED = replace(
    EXPERTS,
    glu_limit=0.8,
    glu_offset=1.0,
    mlp_bias=True,
    routing=replace(EXPERTS.routing, top_k=1, renormalize=False),
    weighs_inputs=True,
)

LLAMA = ModelConfig(
    layers=((ATTENTION, MLP),) * 2, vocab_size=101, hidden_size=48, context_length=512
)
HYBRID = replace(LLAMA, layers=((MAMBA,), (ATTENTION,), (DELTA_NET, MLP), (MAMBA,)))
ARCHITECTURES = {
    "llama": LLAMA,
    "gpt": replace(
        LLAMA, layers=(_GPT_LAYER,) * 2, learned_positions=True, tied_output=True, layer_norm=True
    ),
    "windows": replace(
        LLAMA,
        layers=((replace(_CAPPED, rotary=Rotary(12), window=20), MLP), (_CAPPED, MLP)),
        logit_softcap=10.0,
        post_norm_epsilon=1e-6,
    ),
    "latent-experts": replace(LLAMA, layers=((LATENT, MLP), (LATENT, EXPERTS))),
    "hybrid": HYBRID,
    "gates": replace(
        LLAMA, layers=((_CHUNKED, _CLAMPED), (_GATED, replace(EXPERTS, latent_size=16)))
    ),
}
_NORMFORMER = replace(ATTENTION, attention_output_norm=True), replace(MLP, inner_norms=2)
# Each puts the norms elsewhere.
NORM_ORDERS = {
    "post-ln": replace(LLAMA, post_ln=True, embedding_norm=True, layer_norm=True),
    "normformer": replace(LLAMA, layers=(_NORMFORMER,) * 2, residual_from_norm=True),
    "parallel": replace(LLAMA, parallel_sublayers=True, shares_input_norm=True),
    "outputs-only": replace(LLAMA, no_input_norms=True, post_norm_epsilon=1e-6),
}
_SPARSE = replace(LATENT, indexer=IndexerConfig(num_heads=3, head_size=16, top_k=20))
_NARROW = replace(ATTENTION, value_size=16, value_scale=0.7, output_gate=True, gate_per_head=True)
_POWERED = replace(
    _NARROW,
    gate_bias=True,
    query_scale_strength=0.1,
    query_scale_period=16,
    query_scale_is_power=True,
)
_SCALED_MAMBA = replace(MAMBA, projection_scales=(0.7, 1.4, 0.8, 1.2, 0.6), output_scale=0.8)
_LIMITED = replace(EXPERTS, glu_limit=0.5, shared_glu_limit=0.9, limits_activation=True)
_NORMED = replace(ATTENTION, qk_norm=True, value_norm=True, values_from_keys=True, window=40)
_APART = replace(EXPERTS, shared_gate=False, separate_norms=True)
_INPUT = LayerInputConfig(size=8, num_rows=104, activation=Activation.GELU_TANH, index=0)
_WINDOWED = CompressedAttentionConfig(
    num_heads=6,
    head_size=24,
    rotary=Rotary(8),
    window=20,
    q_lora_rank=20,
    num_output_groups=2,
    output_rank=10,
)
_INDEX_OF_POOLS = IndexerConfig(num_heads=3, head_size=16, top_k=6, norm_epsilon=None, ratio=4)
_POOLED = replace(_WINDOWED, ratio=4, indexer=_INDEX_OF_POOLS)
_ROOTED = replace(EXPERTS, routing=replace(EXPERTS.routing, sigmoid=False, sqrt_softplus=True))
_NGRAMS = NgramConfig(
    size=16,
    longest=3,
    heads_per_length=2,
    least_rows=50,
    rows_multiple=8,
    end_id=7,
    conv_width=3,
    num_streams=3,
    hidden_size=LLAMA.hidden_size,
)
_IN_BLOCKS = replace(ATTENTION, qk_norm=True, indexer=IndexerConfig.of_blocks(3, 24, 20, 4))
_NORMED_EXPERTS = replace(EXPERTS, latent_size=16, router_scale=0.7, output_norm_epsilon=1e-8)
_LONG_ROPE = Rotary(4, scaling=LongRopeScaling((1.0, 1.2), (1.5, 4.0), 50), amplitude=1.1)
# With three heads many scores tie at 0, so a batch that changed a tie's winner would show.
FRONTIER = {
    "sparse": replace(
        LLAMA,
        layers=((_SPARSE, MLP), (_SPARSE.sharing_indexer(True), EXPERTS), (_SPARSE, MLP)),
        residual_scale=0.7,
        logit_scale=1.5,
    ),
    "beside": replace(
        LLAMA,
        layers=(
            (_NARROW, _SCALED_MAMBA, replace(MLP, gate_scale=0.7)),
            (_POWERED, MAMBA, _LIMITED),
        ),
        parallel_mixers=True,
    ),
    "kimi-apertus": replace(
        LLAMA,
        layers=(
            (replace(DELTA_NET, num_groups=4, decays_by_key=True), EXPERTS),
            (ATTENTION, replace(MLP, gated=False, activation=Activation.NONE, xielu=True)),
        ),
    ),
    "shared-cache": replace(
        LLAMA,
        layers=(
            (_NORMED, MLP, _INPUT),
            (replace(_NORMED, shares_cache_of=0), _APART, replace(_INPUT, index=1)),
        ),
        layer_scalars=True,
        post_norm_epsilon=1e-6,
    ),
    # Pools of 64 tokens are longer than a CPU's blocks.
    "compressed": replace(
        LLAMA,
        layers=(
            (_POOLED, _ROOTED),
            (replace(_WINDOWED, ratio=64), MLP),
            (_WINDOWED, replace(_ROOTED, choice_bias=False, hash_routing=True)),
        ),
        streams=SinkhornStreams(count=3, num_iterations=4),
    ),
    "n-grams": replace(
        LLAMA,
        layers=((_IN_BLOCKS, MLP), (_NGRAMS, replace(DELTA_NET, sigmoid_gate=True), EXPERTS)),
        streams=GatedStreams(count=3, gate_rank=6),
    ),
    "gated-residual": replace(
        LLAMA,
        layers=((replace(ATTENTION, head_output_norm=True), _NORMED_EXPERTS), (ATTENTION, MLP)),
        weightless_embedding_norm=True,
        post_norm_epsilon=1e-8,
        residual_gate_temperature=0.3,
    ),
}
LONG_ROPE = replace(LLAMA, layers=((replace(ATTENTION, rotary=_LONG_ROPE), MLP),) * 2)


def _integers(name, shape, generator):
    least, most = {"experts_by_id": (0, EXPERTS.num_experts), "multipliers": (1, 2**55)}.get(
        name.rpartition(".")[2], (20, 100)
    )
    return torch.randint(least, most, shape, generator=generator)


def random_checkpoint(config=LLAMA, tokenizer=None, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(1)
    weights = {}
    for name, shape, *_, is_integer in config.all_weights():
        if is_integer:
            weights[name] = in_memory(_integers(name, shape, generator))
            continue
        values = torch.randn(shape, generator=generator)
        if len(shape) == 2:
            values *= shape[1] ** -0.5
        else:
            values = 0.2 * values + name.endswith("norm.weight")
        weights[name] = in_memory(values.to(dtype))
    return Checkpoint(
        path=Path("random"),
        format="random",
        config=config,
        weights={weight.name: weights.pop(weight.name) for weight in config.weights()},
        mtp_weights=weights,
        tokenizer=tokenizer or MissingTokenizer("the weights are random"),
        settings=SavedSettings([]),
    )


def run_on(ops, checkpoint, **settings):
    """An `LLM` on the given kernels."""
    chosen = Settings(**{"cache_tokens": 4096} | settings)
    return LLM(checkpoint, build_engine(checkpoint, chosen, ops=ops))


def random_prompts(*lengths, vocab_size=LLAMA.vocab_size):
    return [torch.randint(vocab_size, (length,)).tolist() for length in lengths]
