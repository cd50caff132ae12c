"""Gemma 4's embeddings for each layer, and the sublayer that gates one into the stream."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.distributed.layout import Layout
from megarun.model.layers.base import (
    Step,
    SublayerConfig,
    column_multipliers,
    norm_weights,
    prefixed,
    require_positive,
)
from megarun.model.weights import ModelWide, Weight, Weights
from megarun.ops.types import Activation, Epilogue


@dataclass(frozen=True, kw_only=True)
class LayerInputConfig(SublayerConfig):
    """Every rank computes all of it."""

    slot = "layer_input"

    size: int
    num_rows: int  # of the table
    activation: Activation
    index: int  # which of a token's embeddings it takes

    def __post_init__(self) -> None:
        require_positive(self, "size", "num_rows")

    @property
    def has_own_norms(self) -> bool:
        return True

    def table_weights(self, model: ModelWide, num_layers: int) -> Iterator[Weight]:
        """The model has these once."""
        yield Weight("table.weight", (self.num_rows, num_layers * self.size), use=1 / self.num_rows)
        yield Weight("projection.weight", (num_layers * self.size, model.hidden_size))
        yield from norm_weights(model, "projection_norm", self.size)

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        yield Weight("gate.weight", (self.size, model.hidden_size))
        yield Weight("output.weight", (model.hidden_size, self.size))

    def working_floats(self, model: ModelWide) -> int:
        return 3 * (self.index + 1) * self.size  # the last layer's counts those of all

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "pp" and layout.pp > 1:
            return "the embeddings for each layer are not handed between stages"
        return None

    def describe(self, model: ModelWide) -> dict[str, Any]:
        return prefixed("layer_input", vars(self) | {"activation": self.activation.name.lower()})

    def build(self, weights: Weights, mesh: Mesh) -> "LayerInput":
        return LayerInput(self, weights)


class LayerInputTable:
    """A token's rows of the table, averaged with a normed projection of its usual embedding."""

    def __init__(self, config: LayerInputConfig, weights: Weights) -> None:
        self.size = config.size
        self.table = weights.table("table")
        self.projection = weights.linear("projection", epilogue=Epilogue(in_float32=True))
        # The projection is divided by the root of the hidden size, which only the epsilon notices.
        norm = weights.norm("projection_norm")
        self.norm = replace(norm, epsilon=norm.epsilon * weights.config.hidden_size)
        self.average = column_multipliers(weights.ops, [(0.5**0.5, 1)])

    def __call__(self, token_ids: Tensor, embedded: Tensor, step: Step) -> Tensor:
        ops = step.ops
        inputs = step.linear(ops.rounded(embedded), self.projection)
        ops.norm_heads(inputs.view(-1, self.size), self.norm)
        ops.add(inputs, ops.embed(token_ids, self.table.packed, self.size**0.5))
        ops.scale(inputs, self.average)
        return inputs


class LayerInput:
    def __init__(self, config: LayerInputConfig, weights: Weights) -> None:
        self.columns = slice(config.index * config.size, (config.index + 1) * config.size)
        self.gate = weights.linear("gate", epilogue=Epilogue(config.activation))
        self.output = weights.linear("output")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        gates = step.linear(x, self.gate)
        if step.layer_inputs is not None:  # a layer that `verify` runs alone has none
            step.ops.gate(gates, step.layer_inputs[:, self.columns], Activation.NONE)
        return step.linear(gates, self.output)
