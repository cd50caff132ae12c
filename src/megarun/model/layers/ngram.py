"""Qwen's n-gram embeddings: rows of a hashed table, gated into each residual stream."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.distributed.layout import Layout
from megarun.model.layers.base import (
    Step,
    SublayerConfig,
    prefixed,
    require,
    require_positive,
    sum_over,
)
from megarun.model.weights import BY_OUTPUTS, ModelWide, Weight, Weights
from megarun.ops.types import Activation, Epilogue, Ngrams, Runs, StateSpec
from megarun.tensors import LazyTensor, in_memory

_MOST_ROWS, _MOST_HEADS = 2**31 - 1, 1024  # a row's index is an int32


@dataclass(frozen=True, kw_only=True)
class NgramConfig(SublayerConfig):
    """Each head hashes the n-grams of one length into a prime number of rows of its own."""

    slot = "ngram"

    size: int  # of a token's rows, end to end
    longest: int  # tokens in an n-gram; the shortest has 2
    heads_per_length: int
    least_rows: int  # of a head. The model's heads take the primes from here on, in turn.
    rows_multiple: int  # that the table is padded to
    index: int = 0  # among the model's sublayers of this kind
    end_id: int  # no n-gram reaches back past this token
    conv_width: int  # in taps, which are `longest` tokens apart
    num_streams: int
    hidden_size: int

    def __post_init__(self) -> None:
        require_positive(self, "size", "heads_per_length", "least_rows", "rows_multiple")
        require_positive(self, "index", "end_id", or_zero=True)
        require(self.longest > 1 and self.conv_width > 1, "an n-gram embedding spans one token")
        require(
            self.size % self.num_heads == 0 and self.num_heads * (self.index + 1) <= _MOST_HEADS,
            f"an n-gram embedding of size {self.size} cannot have {self.num_heads} heads",
        )
        require(
            self.least_rows <= _MOST_ROWS and self.num_rows <= _MOST_ROWS,
            f"a table of n-grams has more than {_MOST_ROWS} rows",
        )

    @property
    def has_own_norms(self) -> bool:
        return True

    @property
    def num_heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length

    @cached_property
    def num_rows(self) -> int:
        primes = filter(_is_prime, count(max(2, self.least_rows)))
        total = sum(islice(primes, self.index * self.num_heads, (self.index + 1) * self.num_heads))
        return total + -total % self.rows_multiple

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        width, heads = self.num_streams * model.hidden_size, self.num_heads
        yield Weight("multipliers", (self.longest,), is_integer=True)
        yield Weight("moduli", (heads,), is_integer=True)
        yield Weight("offsets", (heads,), is_integer=True)
        shape = self.num_rows, self.size // heads
        yield Weight("table.weight", shape, BY_OUTPUTS, use=heads / self.num_rows)
        yield Weight("key.weight", (width, self.size))
        yield Weight("value.weight", (model.hidden_size, self.size))
        yield from (Weight(f"{name}_norm.weight", (width,)) for name in ("query", "key", "value"))
        yield Weight("conv_value.weight", (width, self.conv_width))

    def cache(self, tp: int = 1) -> StateSpec:
        reach = (self.conv_width - 1) * self.longest
        return StateSpec((reach, self.num_streams * self.hidden_size), (self.longest - 1,))

    def working_floats(self, model: ModelWide) -> int:
        return self.size + 5 * self.num_streams * model.hidden_size

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "cp" and layout.cp > 1:
            return "the state of an n-gram embedding cannot be split by position"
        return None

    def describe(self, model: ModelWide) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in NgramConfig.__annotations__}
        return prefixed("ngram", own | {"num_streams": None, "hidden_size": None})

    def build(self, weights: Weights, mesh: Mesh) -> "NgramEmbedding":
        return NgramEmbedding(self, weights, mesh)


def with_ngrams(
    layers: Sequence[tuple[SublayerConfig, ...]], numbers: Sequence[object], ngrams: NgramConfig
) -> tuple[tuple[SublayerConfig, ...], ...]:
    """They come first in the layers with those `numbers`, which count from 1."""
    known = range(1, len(layers) + 1)
    require(all(it in known for it in numbers), f"n-gram embeddings are in layers {numbers!r:.80}")
    places = [number for number in known if number in numbers]
    return tuple(
        (replace(ngrams, index=places.index(number)), *layer) if number in places else layer
        for number, layer in zip(known, layers, strict=True)
    )


class NgramEmbedding:
    """It reads all the streams, and adds to each."""

    def __init__(self, config: NgramConfig, weights: Weights, mesh: Mesh) -> None:
        self.cache_name, self.ranks = weights.prefix, mesh.tensor
        self.num_streams = config.num_streams
        self.first_row = mesh.tensor.share(config.num_rows).start

        def widened(integers: LazyTensor) -> LazyTensor:
            return in_memory(integers.read().long())

        def checked(both: LazyTensor) -> LazyTensor:
            moduli, offsets = both.read().long().chunk(2)
            fits = (moduli > 0) & (offsets >= 0) & (offsets + moduli <= config.num_rows)
            require(bool(fits.all()), "a head of n-grams has no rows, or rows outside the table")
            return widened(both)

        def dilated(taps: LazyTensor) -> LazyTensor:
            spread = torch.zeros((config.conv_width - 1) * config.longest + 1, taps.shape[0])
            spread[:: config.longest] = taps.read().T
            return in_memory(spread)

        multipliers = weights.vector("multipliers", change=widened)
        moduli, offsets = weights.vector("moduli", "offsets", change=checked).chunk(2)
        self.ngrams = Ngrams(multipliers, moduli, offsets, config.end_id)
        self.table = weights.table("table")
        self.key = weights.linear("key", epilogue=Epilogue(in_float32=True))
        self.value = weights.linear("value", epilogue=Epilogue(in_float32=True))
        self.query_norm, self.key_norm, self.value_norm = (
            weights.norm_in_runs(config.hidden_size, f"{name}_norm")
            for name in ("query", "key", "value")
        )
        self.taps = weights.vector("conv_value.weight", change=dilated)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, ((recent_values, recent_ids), runs) = step.ops, step.caches[self.cache_name]
        assert isinstance(runs, Runs) and step.token_ids is not None
        rows = ops.hash_ngrams(step.token_ids, self.ngrams, recent_ids, runs)
        own = ops.embed(rows.flatten(), self.table.packed, 1.0, self.first_row)
        embedded = ops.rounded(sum_over(ops, self.ranks, own.view(len(x), -1)))

        queries, keys = ops.join(x), step.linear(embedded, self.key)
        ops.norm_heads(queries, self.query_norm)
        ops.norm_heads(keys, self.key_norm)
        values = ops.join(*[step.linear(embedded, self.value)] * self.num_streams)
        ops.gate(values, ops.match_streams(queries, keys, self.num_streams), Activation.SIGMOID)

        normed = ops.join(values)
        ops.norm_heads(normed, self.value_norm)
        ops.add(values, ops.convolve(normed, self.taps, None, recent_values, runs))
        return values


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
