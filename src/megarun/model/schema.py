"""The canonical name and shape of every weight that a configuration calls for.

Matrices are [outputs, inputs]. Queries, keys, values, gates and experts are all separate here,
however a checkpoint fuses them. A norm's weight is its whole scale, with any `1 +` already added.
"""

from collections.abc import Iterator

from megarun.model.config import LayerConfig, ModelConfig
from megarun.tensors import Shape

_Shapes = Iterator[tuple[str, Shape]]


def weight_shapes(config: ModelConfig) -> _Shapes:
    """In the order that a token meets them."""
    hidden = config.hidden_size
    yield "embedding.weight", (config.vocab_size, hidden)
    if config.learned_positions:
        yield "positions.weight", (config.context_length, hidden)
    for index, layer in enumerate(config.layers):
        yield from _within(f"layers.{index}", _layer(config, layer))
    yield from _norm(config, "final_norm", hidden)
    if not config.tied_output:
        yield "output.weight", (config.vocab_size, hidden)


def _layer(config: ModelConfig, layer: LayerConfig) -> _Shapes:
    mlp = _experts(config) if layer.has_experts else _mlp(config, config.mlp_size)
    for name, shapes in (("attention", _attention(config)), ("mlp", mlp)):
        yield from _norm(config, f"{name}_norm", config.hidden_size)
        yield from _within(name, shapes)
        if config.post_norm_epsilon is not None:
            yield from _norm(config, f"{name}_post_norm", config.hidden_size)


def _attention(config: ModelConfig) -> _Shapes:
    hidden, heads, size = config.hidden_size, config.num_heads, config.head_size
    if latent := config.latent:
        # Each head of `query` is [rotating, plain], and `latent_down` is [rotating key, latent].
        if latent.query_rank:
            yield from _linear("query_down", latent.query_rank, hidden)
            if latent.has_norms:
                yield from _norm(config, "query_norm", latent.query_rank)
        elif latent.norms_query_input:
            yield from _norm(config, "query_norm", hidden)
        yield from _linear("query", heads * size, latent.query_rank or hidden)
        yield from _linear("latent_down", latent.rotary_size + latent.latent_rank, hidden)
        if latent.has_norms:
            yield from _norm(config, "latent_norm", latent.latent_rank)
        yield from _linear("key", heads * (size - latent.rotary_size), latent.latent_rank)
        yield from _linear("value", heads * latent.value_size, latent.latent_rank)
    else:
        yield from _linear("query", heads * size, hidden, config.qkv_bias)
        yield from _linear("key", config.num_groups * size, hidden, config.qkv_bias)
        yield from _linear("value", config.num_groups * size, hidden, config.qkv_bias)
        if config.qk_norm:
            yield from _norm(config, "query_norm", size)
            yield from _norm(config, "key_norm", size)
    yield from _linear("output", hidden, heads * config.value_size, config.attention_output_bias)


def _mlp(config: ModelConfig, size: int) -> _Shapes:
    if config.gated:
        yield from _linear("gate", size, config.hidden_size, config.mlp_bias)
    yield from _linear("up", size, config.hidden_size, config.mlp_bias)
    yield from _linear("down", config.hidden_size, size, config.mlp_bias)


def _experts(config: ModelConfig) -> _Shapes:
    experts = config.experts
    assert experts
    yield from _linear("router", experts.num_experts, config.hidden_size, experts.router_bias)
    if experts.choice_bias:
        yield "router.choice_bias", (experts.num_experts,)
    for index in range(experts.num_experts):
        yield from _within(f"experts.{index}", _mlp(config, experts.size))
    if experts.shared_size:
        yield from _within("shared", _mlp(config, experts.shared_size))
        if experts.shared_gate:
            yield from _linear("shared_gate", 1, config.hidden_size)


def _linear(name: str, num_outputs: int, num_inputs: int, has_bias: bool = False) -> _Shapes:
    yield f"{name}.weight", (num_outputs, num_inputs)
    if has_bias:
        yield f"{name}.bias", (num_outputs,)


def _norm(config: ModelConfig, name: str, size: int) -> _Shapes:
    yield f"{name}.weight", (size,)
    if config.layer_norm:
        yield f"{name}.bias", (size,)


def _within(prefix: str, shapes: _Shapes) -> _Shapes:
    return ((f"{prefix}.{name}", shape) for name, shape in shapes)
