"""Everything that decides a model's maths, in one form for every checkpoint format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from megarun.model.sublayer import (
    BY_OUTPUTS,
    SublayerConfig,
    Weight,
    norm_weights,
    require_positive,
    within,
)
from megarun.ops.types import AttentionSpec

Kind = TypeVar("Kind", bound=SublayerConfig)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    layers: tuple[tuple[SublayerConfig, ...], ...]
    vocab_size: int  # real tokens, without padding rows
    hidden_size: int
    context_length: int

    learned_positions: bool = False  # a table with one row for each position of the context
    embedding_scale: float = 1.0
    tied_output: bool = False
    logit_softcap: float | None = None

    layer_norm: bool = False  # LayerNorm with a bias, else RMSNorm
    norm_epsilon: float = 1e-5
    post_norm_epsilon: float | None = None  # if set, each sublayer's output is normed too

    def __post_init__(self) -> None:
        require_positive(self, "vocab_size", "hidden_size", "context_length", "num_layers")
        require_positive(self, "norm_epsilon", "logit_softcap", or_zero=True)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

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

    def caches(self, layers: Iterable[int] | None = None, tp: int = 1) -> list[AttentionSpec]:
        """Of the sublayers that have one."""
        return [spec for sublayer in self.sublayers(layers) if (spec := sublayer.cache(tp))]

    def weights(self) -> Iterator[Weight]:
        """By their canonical names, in the order that a token meets them."""
        table = self.vocab_size, self.hidden_size
        yield Weight("embedding.weight", table, BY_OUTPUTS)
        if self.learned_positions:
            yield Weight("positions.weight", (self.context_length, self.hidden_size))
        for index, layer in enumerate(self.layers):
            for sublayer in layer:
                name = f"layers.{index}.{sublayer.slot}"
                yield from norm_weights(self, f"{name}_norm", self.hidden_size)
                yield from within(name, sublayer.weights(self))
                if self.post_norm_epsilon is not None:
                    yield from norm_weights(self, f"{name}_post_norm", self.hidden_size)
        yield from norm_weights(self, "final_norm", self.hidden_size)
        if not self.tied_output:
            yield Weight("output.weight", table, BY_OUTPUTS)
