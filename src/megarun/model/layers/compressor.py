"""Pools each group of tokens into one cached key, for compressed attention and for indexers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from megarun.model.layers.base import Step
from megarun.model.rope import Rotary
from megarun.model.weights import Weight, Weights
from megarun.ops.types import CacheSpec, Epilogue, Pooling, Rotation, RowSpec


class Compression(NamedTuple):
    name: str  # of its weights and its cache
    size: int  # of a key
    ratio: int
    # 0 takes a group's mean. Otherwise each column has a softmax, over this many groups.
    num_gated_groups: int

    @property
    def width(self) -> int:
        return self.size * max(1, self.num_gated_groups)

    def weights(self, hidden_size: int) -> Iterator[Weight]:
        yield Weight(f"{self.name}.weight", (self.width, hidden_size))
        if self.num_gated_groups:
            yield Weight(f"{self.name}_gate.weight", (self.width, hidden_size))
            yield Weight(f"{self.name}_position_bias", (self.ratio, self.width))
        yield Weight(f"{self.name}_norm.weight", (self.size,))

    def caches(self) -> dict[str, CacheSpec]:
        """A window holds the tokens that wait for a pool, so it forks and rolls back as keys do."""
        width = self.width * (2 if self.num_gated_groups else 1)
        window = self.ratio * max(1, self.num_gated_groups)
        return {
            self.name: RowSpec(self.size, self.ratio),
            f"{self.name}_recent": RowSpec(width, window=window, in_float32=True),
        }

    def rotary(self, of_tokens: Rotary) -> Rotary:
        """A pool rotates as its group's first token does, and is made by the last."""
        return replace(of_tokens, lag=self.ratio - 1)


class Compressor:
    def __init__(
        self, config: Compression, weights: Weights, rotary: Rotary | None, rotates_end: bool
    ) -> None:
        name = config.name
        self.cache_name, self.recent_name = (weights.prefix + each for each in config.caches())
        modules = (name, f"{name}_gate") if config.num_gated_groups else (name,)
        self.projection = weights.linear(*modules, epilogue=Epilogue(in_float32=True))
        bias = weights.optional_vector(f"{name}_position_bias")
        self.pooling = Pooling(config.size, config.ratio, bias)
        self.norm = weights.norm(f"{name}_norm")
        self.rotary = rotary and config.rotary(rotary)
        self.rotation = Rotation(1, config.size, rotates_end)

    def __call__(self, x: Tensor, step: Step) -> None:
        """Caches a key for each group that these tokens complete."""
        ops, (recent, places) = step.ops, step.rows(self.recent_name)
        ops.store_rows(step.linear(x, self.projection), recent, places.slots)
        keys = ops.pool(recent, places, self.pooling)
        ops.norm_heads(keys, self.norm)
        if self.rotary:
            ops.rotate(keys, step.rotations[self.rotary], self.rotation)
        rows, places = step.rows(self.cache_name)
        ops.store_rows(keys, rows, places.slots, self.pooling.ratio)
