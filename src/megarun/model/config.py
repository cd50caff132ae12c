"""Everything that decides a model's maths, in one form for every checkpoint format."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from megarun.model.layers.attention import HeadsConfig
from megarun.model.layers.base import (
    SublayerConfig,
    norm_weights,
    require,
    require_positive,
    within,
)
from megarun.model.layers.layer_input import LayerInputConfig
from megarun.model.layers.ngram import NgramConfig
from megarun.model.rope import LongRopeScaling
from megarun.model.streams import FINAL_STREAMS, StreamsConfig, connection_name
from megarun.model.weights import BY_OUTPUTS, Weight
from megarun.ops.types import CacheSpec

Kind = TypeVar("Kind", bound=SublayerConfig)
Layer = tuple[SublayerConfig, ...]

# The settings that rewire the residual stream. A model has at most one of them.
_WIRINGS = (
    "no_input_norms",
    "post_ln",
    "residual_from_norm",
    "parallel_sublayers",
    "parallel_mixers",
    "depth_scaled_residual",
    "residual_gate_temperature",
    "streams",
)


class Wiring(NamedTuple):
    """How one sublayer joins the residual stream."""

    # Where its norm is: on its input; on the stream, before it adds to that; or after it has.
    norm: Literal["input", "stream", "sum"] | None
    is_parallel: bool  # it reads the stream as the sublayer before it did
    output_norm_epsilon: float | None  # if set, its output is normed too
    output_scale: float | None  # multiplies what it adds
    stream_scale: float | None = None  # multiplies the stream that it adds to
    # Where the output norm has its weight.
    output_norm_weight: Literal["after", "before"] | None = "after"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    layers: tuple[Layer, ...]
    vocab_size: int  # real tokens, without padding rows
    hidden_size: int
    context_length: int

    learned_positions: bool = False  # a table with one row for each position of the context
    position_scale: float | None = None  # multiplies those rows
    embedding_scale: float = 1.0
    embedding_norm: bool = False  # after the positions are added
    weightless_embedding_norm: bool = False
    tied_output: bool = False
    logit_scale: float | None = None  # before the cap
    logit_softcap: float | None = None

    layer_norm: bool = False  # LayerNorm with a bias, else RMSNorm
    norm_epsilon: float = 1e-5
    post_norm_epsilon: float | None = None  # if set, each sublayer's output is normed too
    mixer_post_norm_epsilon: float | None = None  # if a layer's first sublayer has another
    no_input_norms: bool = False  # a sublayer reads the residual stream as it is
    post_ln: bool = False  # a sublayer's norm follows its addition, and there is no final norm
    residual_from_norm: bool = False  # a sublayer adds to the stream's norm, not to the stream
    parallel_sublayers: bool = False  # those of a layer all read the stream before any adds to it
    shares_input_norm: bool = False  # and only the first of them has a norm
    residual_scale: float | None = None  # multiplies what each sublayer adds
    depth_scaled_residual: bool = False  # the n-th term of the stream has 1 / n of its variance
    parallel_mixers: bool = False  # a layer's second sublayer runs beside its first, on one norm
    layer_scalars: bool = False  # each layer ends by multiplying the stream by a saved number
    # Muse Spark's: a learned gate for each channel shares out the variance between the stream and a
    # sublayer's normed output. Only an MLP's norm has a weight, which comes first.
    residual_gate_temperature: float | None = None
    streams: StreamsConfig | None = None  # if there are several residual streams

    # The layers of each depth of multi-token prediction. They leave the model's logits alone.
    mtp_layers: tuple[tuple[Layer, ...], ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        require_positive(self, "vocab_size", "hidden_size", "context_length", "num_layers")
        require_positive(self, "norm_epsilon", "logit_softcap", or_zero=True)
        chosen = [name for name in _WIRINGS if getattr(self, name)]
        require(len(chosen) < 2, f"{' and '.join(chosen)} exclude each other")
        require(
            all(inputs.num_rows >= self.vocab_size for inputs in self.every(LayerInputConfig)),
            "some tokens have no embeddings for each layer",
        )
        require_positive(self, "residual_gate_temperature")
        scaled = self.post_norm_epsilon, self.residual_scale, self.layer_scalars, self.layer_norm
        require(not (self.streams and any(scaled)), "several streams take only plain RMS norms")
        sizes = self.streams and self.streams.count, self.hidden_size
        require(
            all((it.num_streams, it.hidden_size) == sizes for it in self.every(NgramConfig)),
            "n-gram embeddings do not fit the residual streams",
        )
        require(
            not any(each.continues_earlier_layer for each in self.layers[0]),
            "the first layer cannot share the work of an earlier one",
        )
        require(
            self.parallel_sublayers or not self.shares_input_norm,
            "only parallel sublayers can share a norm",
        )

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def residual_size(self) -> int:
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def long_rope_from(self) -> int:
        """With LongRoPE, a sequence of more tokens than this rotates otherwise. Without it, 0."""
        scalings = (each.rotary and each.rotary.scaling for each in self.every(HeadsConfig))
        return next((it.original_length for it in scalings if isinstance(it, LongRopeScaling)), 0)

    @property
    def has_normed_streams(self) -> bool:
        return bool(self.streams and self.streams.norms_inputs)

    def sublayers(self, layers: Iterable[int] | None = None) -> list[SublayerConfig]:
        indices = range(self.num_layers) if layers is None else layers
        return [sublayer for index in indices for sublayer in self.layers[index]]

    def every(self, kind: type[Kind]) -> list[Kind]:
        return [sublayer for sublayer in self.sublayers() if isinstance(sublayer, kind)]

    def first(self, kind: type[Kind]) -> Kind | None:
        return next((s for layer in self.layers for s in layer if isinstance(s, kind)), None)

    def changing(self, kind: type[Kind], change: Callable[[Kind], SublayerConfig]) -> "ModelConfig":
        layers = (tuple(change(s) if isinstance(s, kind) else s for s in it) for it in self.layers)
        return replace(self, layers=tuple(layers))

    def wiring(self, index: int, layer: Layer, place: int) -> Wiring:
        """Of the sublayer at that place in a layer."""
        is_second_mixer = place == 1 and self.parallel_mixers
        is_parallel = is_second_mixer or (place > 0 and self.parallel_sublayers)
        wiring = Wiring("input", is_parallel, self.post_norm_epsilon, self.residual_scale)
        if place == 0 and self.mixer_post_norm_epsilon is not None:
            wiring = wiring._replace(output_norm_epsilon=self.mixer_post_norm_epsilon)
        if self.depth_scaled_residual:
            term = 2 + index * len(layer) + place  # the embedding is the first
            scale = (self.residual_scale or 1) * term**-0.5
            wiring = wiring._replace(output_scale=scale, stream_scale=(1 - 1 / term) ** 0.5)
        if self.residual_gate_temperature:
            is_mlp = layer[place].slot == "mlp"
            wiring = wiring._replace(output_norm_weight="before" if is_mlp else None)
        shares_norm = (
            self.has_normed_streams or is_second_mixer or (place and self.shares_input_norm)
        )
        if self.no_input_norms or shares_norm or layer[place].has_own_norms:
            return wiring._replace(norm=None)
        if self.post_ln:
            return wiring._replace(norm="sum")
        return wiring._replace(norm="stream") if self.residual_from_norm else wiring

    def caches(self, layers: Iterable[int] | None = None, tp: int = 1) -> list[CacheSpec]:
        """Of the sublayers that have one."""
        return [spec for each in self.sublayers(layers) for spec in each.caches(tp).values()]

    def weights(self) -> Iterator[Weight]:
        """By their canonical names, in the order that a token meets them."""
        table = self.vocab_size, self.hidden_size
        yield Weight("embedding.weight", table, BY_OUTPUTS)
        if self.learned_positions:
            yield Weight("positions.weight", (self.context_length, self.hidden_size))
        if self.embedding_norm:
            yield from norm_weights(self, "embedding_norm", self.hidden_size)
        if inputs := self.first(LayerInputConfig):
            yield from within("layer_inputs", inputs.table_weights(self, self.num_layers))
        yield from self._layer_weights(self.layers)
        if self.streams:
            yield from within(FINAL_STREAMS, self.streams.weights(self.hidden_size, is_final=True))
        if not (self.post_ln or self.has_normed_streams):
            yield from norm_weights(self, "final_norm", self.hidden_size)
        if not self.tied_output:
            yield Weight("output.weight", table, BY_OUTPUTS)

    def mtp_weights(self) -> Iterator[Weight]:
        """`join` reads the next token's embedding, then the hidden state."""
        size = self.hidden_size
        for depth, layers in enumerate(self.mtp_layers):
            name = f"mtp_layers.{depth}"
            yield from norm_weights(self, f"{name}.embedding_norm", size)
            yield from norm_weights(self, f"{name}.hidden_norm", size)
            yield Weight(f"{name}.join.weight", (size, 2 * size))
            yield from within(name, self._layer_weights(layers))
            yield from norm_weights(self, f"{name}.final_norm", size)

    def all_weights(self) -> list[Weight]:
        return [*self.weights(), *self.mtp_weights()]

    def _layer_weights(self, layers: Iterable[Layer]) -> Iterator[Weight]:
        for index, layer in enumerate(layers):
            for place, sublayer in enumerate(layer):
                name, wiring = f"layers.{index}.{sublayer.slot}", self.wiring(index, layer, place)
                if self.streams and not sublayer.has_own_norms:
                    connection = self.streams.weights(self.hidden_size, is_final=False)
                    yield from within(f"layers.{index}.{connection_name(sublayer)}", connection)
                if wiring.norm:
                    yield from norm_weights(self, f"{name}_norm", self.hidden_size)
                yield from within(name, sublayer.weights(self))
                if wiring.output_norm_epsilon is not None and wiring.output_norm_weight:
                    yield from norm_weights(self, f"{name}_post_norm", self.hidden_size)
                if self.residual_gate_temperature:
                    yield Weight(f"{name}_residual_gate", (self.hidden_size,))
            if self.layer_scalars:
                yield Weight(f"layers.{index}.scalar", (1,))


class Difference(NamedTuple):
    name: str
    first: Any
    second: Any


def describe(config: ModelConfig) -> dict[str, Any]:
    """Settings that are off or play no part are left out. One that varies by layer is a list."""
    values = {"num_layers": config.num_layers, **vars(config)}
    del values["layers"], values["mtp_layers"], values["streams"]
    values |= config.streams.describe() if config.streams else {}
    values["embedding_scale"] = None if config.embedding_scale == 1 else config.embedding_scale
    slots = [" ".join(sublayer.slot for sublayer in layer) for layer in config.layers]
    values["sublayers"] = None if set(slots) == {"attention mlp"} else slots

    described = {sublayer: sublayer.describe(config) for sublayer in config.sublayers()}
    kinds = defaultdict(set)  # of the sublayers that have each setting
    for sublayer, own in described.items():
        for name in own:
            kinds[name].add(type(sublayer))
    for name, having in kinds.items():
        by_layer = [
            [described[each].get(name) for each in layer if type(each) in having]
            for layer in config.layers
        ]
        found = [value for layer in by_layer for value in layer]
        is_uniform = found.count(found[0]) == len(found)
        values[name] = found[0] if is_uniform else [next(iter(it), None) for it in by_layer]
    return {name: value for name, value in values.items() if value}


def find_differences(first: ModelConfig, second: ModelConfig) -> list[Difference]:
    """Without a table of positions, the context length is advice and is not compared."""
    a, b = describe(first), describe(second)
    if not first.learned_positions:
        del a["context_length"], b["context_length"]
    pairs = (Difference(name, a.get(name), b.get(name)) for name in a | b)
    return [pair for pair in pairs if not _is_same(pair.first, pair.second)]


def show_setting(value: Any) -> str:
    return "off" if value is None else "on" if value is True else reprlib.repr(value)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=2e-7)  # the models compute with them in fp32
    return bool(a == b)
