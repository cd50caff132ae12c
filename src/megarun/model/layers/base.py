"""What every kind of sublayer declares, and what it is given in a step.

Matrices are [outputs, inputs]. Queries, keys, values, gates and experts are all separate here,
however a checkpoint fuses them. A norm's weight is its whole scale, with any `1 +` already added.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from megarun.distributed.collectives import Group, Mesh
from megarun.distributed.layout import Layout
from megarun.errors import CheckpointError
from megarun.model.lora import LoraBatch
from megarun.model.rope import Rotary
from megarun.model.weights import Linear, ModelWide, Split, Weight, Weights
from megarun.ops.interface import Ops
from megarun.ops.types import AttentionMetadata, CacheSpec, StepCache
from megarun.tensors import Shape


def linear_weights(
    name: str, shape: Shape, split: Split | None, *, is_quantized: bool, has_bias: bool = False
) -> Iterator[Weight]:
    yield Weight(f"{name}.weight", shape, split, is_quantized)
    if has_bias:
        bias_split = split._replace(dim=None) if split and split.dim == 1 else split
        yield Weight(f"{name}.bias", shape[:1], bias_split)


def norm_weights(
    model: ModelWide, name: str, size: int, split: Split | None = None
) -> Iterator[Weight]:
    yield Weight(f"{name}.weight", (size,), split)
    if model.layer_norm:
        yield Weight(f"{name}.bias", (size,), split)


def within(prefix: str, weights: Iterable[Weight]) -> Iterator[Weight]:
    return (weight._replace(name=f"{prefix}.{weight.name}") for weight in weights)


@dataclass(frozen=True)
class Step:
    """What the sublayers of one step share."""

    ops: Ops
    positions: Tensor  # int32 [tokens]
    caches: Mapping[str, StepCache]  # by the name of the sublayer that declared each
    routes: list[Tensor] | None = None  # gets each MoE's experts, int32 [tokens, top_k]
    lora: LoraBatch | None = None
    rotations: Mapping[Rotary, Tensor] = field(default_factory=dict)
    selection: list[Tensor] = field(default_factory=list)  # the latest indexer's keys, if any
    layer_inputs: Tensor | None = None  # [tokens, each layer's own embedding]
    token_ids: Tensor | None = None  # int32 [tokens]
    # For LongRoPE, int32 [tokens]: twice the token's index, plus 1 if its sequence is a long one.
    rotation_rows: Tensor | None = None

    def rows(self, name: str) -> tuple[Tensor, AttentionMetadata]:
        """The cache of a `RowSpec`."""
        blocks, places = self.caches[name]
        assert isinstance(places, AttentionMetadata)
        return blocks.keys, places

    def linear(
        self,
        x: Tensor,
        linear: Linear,
        bounds: Tensor | None = None,  # of each group's rows; see `Ops.linear`
        tokens: Tensor | None = None,  # of each row; if absent, every group has every token
    ) -> Tensor:
        addend = None
        if linear.lora and self.lora:
            addend = self.lora.addend(x, linear.lora, bounds, tokens)
        return self.ops.linear(x, linear.packed, bounds, addend)

    def linear_of_rows(self, x: Tensor, tokens: Tensor, linear: Linear, bounds: Tensor) -> Tensor:
        if linear.lora:
            return self.linear(self.ops.take_rows(x, tokens), linear, bounds, tokens)
        return self.ops.linear_of_rows(x, tokens, linear.packed, bounds)

    def linear_of_heads(self, x: Tensor, linear: Linear) -> Tensor:
        """Multiply each head of `x`, [tokens, heads, size], by its own matrix."""
        num_tokens, num_heads, _ = x.shape
        rows = self.ops.join(x.transpose(0, 1)).flatten(0, 1)
        y = self.linear(rows, linear, self.ops.even_bounds(num_heads, num_tokens))
        return y.view(num_heads, num_tokens, -1).transpose(0, 1)


class Sublayer(Protocol):
    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """What it adds to the residual stream, given the stream's norm. It calls only `Ops`."""


@dataclass(frozen=True, kw_only=True)
class SublayerConfig(ABC):
    """Sharding, quantisation, `inspect`, `bench`, `verify` and `export` derive from this alone."""

    slot: ClassVar[str]  # its weights are `layers.N.slot.*`, after `layers.N.slot_norm`

    @abstractmethod
    def weights(self, model: ModelWide) -> Iterator[Weight]:
        """In the order that a token meets them."""

    @abstractmethod
    def build(self, weights: Weights, mesh: Mesh) -> Sublayer: ...

    @abstractmethod
    def working_floats(self, model: ModelWide) -> int:
        """About how many activations a token has at once."""

    def cache(self, tp: int = 1) -> CacheSpec | None:
        return None

    def caches(self, tp: int = 1) -> dict[str, CacheSpec]:
        """With those of its parts, by what follows its own name."""
        return {"": spec} if (spec := self.cache(tp)) else {}

    @property
    def continues_earlier_layer(self) -> bool:
        """It reads more of one than the residual stream, so a pipeline cannot be cut before it."""
        return False

    @property
    def has_own_norms(self) -> bool:
        """It reads the residual stream as it is."""
        return False

    def rotaries(self) -> Iterable[Rotary]:
        return ()

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        """Why it cannot run with that size of "tp", "pp", "cp" or "ep"."""
        return None

    def describe(self, model: ModelWide) -> dict[str, Any]:
        """Every field, spelt alike for any two sublayers with the same maths."""
        return dict(vars(self))


def multiplier(ops: Ops, factor: float | None) -> Tensor | None:
    """For `Ops.scale`. Folding it into the weights instead would round them a second time."""
    if factor is None:
        return None
    return torch.tensor([factor], dtype=torch.float32, device=ops.device)


def column_multipliers(ops: Ops, runs: Iterable[tuple[float, int]]) -> Tensor:
    """From each factor, and how many columns in a row have it."""
    factors = [factor for factor, count in runs for _ in range(count)]
    return torch.tensor(factors, dtype=torch.float32, device=ops.device)


def unless_one(factor: float | None) -> float | None:
    """A multiplier as a config holds it."""
    return None if factor == 1 else factor


def sum_over(ops: Ops, ranks: Group, part: Tensor) -> Tensor:
    return part if ranks.size == 1 else ops.collective(partial(ranks.sum, ops.add_in_order), part)


def prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name if prefix in name else f"{prefix}_{name}": value for name, value in values.items()}


def either_divides(a: int, b: int) -> bool:
    return max(a, b) % min(a, b) == 0


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise CheckpointError(f"the model's settings are impossible: {problem}")


def require_positive(owner: object, *names: str, or_zero: bool = False) -> None:
    for name in names:
        value = getattr(owner, name)
        require(value is None or value > 0 or (or_zero and value == 0), f"{name} is {value}")
