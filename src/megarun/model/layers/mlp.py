"""The dense feed-forward sublayer, and what experts share with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from megarun.model.config import ModelConfig
from megarun.model.sublayer import (
    Ranks,
    Split,
    Step,
    SublayerConfig,
    Weight,
    linear_weights,
    require_positive,
    sum_over,
)
from megarun.model.weights import Affine, Weights, alternate_outputs
from megarun.ops.types import (
    Activation,
    Epilogue,
    StepCache,
)
from megarun.parallel.mesh import Mesh


@dataclass(frozen=True, kw_only=True)
class FeedForwardConfig(SublayerConfig):
    """Dense, or a mixture of experts."""

    slot = "mlp"

    activation: Activation
    gated: bool
    mlp_bias: bool = False

    def describe(self, model: ModelConfig) -> dict[str, Any]:
        return vars(self) | {"activation": self.activation.name.lower(), "has_experts": False}

    def mlp_weights(self, model: ModelConfig, size: int, over: Ranks) -> Iterator[Weight]:
        product = partial(linear_weights, is_quantized=True, has_bias=self.mlp_bias)
        if self.gated:
            yield from product("gate", (size, model.hidden_size), Split(0, over))
        yield from product("up", (size, model.hidden_size), Split(0, over))
        yield from product("down", (model.hidden_size, size), Split(1, over))


@dataclass(frozen=True, kw_only=True)
class MlpConfig(FeedForwardConfig):
    mlp_size: int  # of the hidden layer; with a gate, of each half

    def __post_init__(self) -> None:
        require_positive(self, "mlp_size")

    def weights(self, model: ModelConfig) -> Iterator[Weight]:
        return self.mlp_weights(model, self.mlp_size, "tensor")

    def working_floats(self, model: ModelConfig) -> int:
        return self.mlp_size

    def build(self, weights: Weights, mesh: Mesh) -> "DenseMlp":
        return DenseMlp(self, weights, mesh)


class Mlps:
    """One MLP, or several that each take a run of the rows."""

    def __init__(self, config: FeedForwardConfig, groups: Sequence[Weights]) -> None:
        def first_layer(group: Weights) -> Affine:
            up = group.affine("up")
            return alternate_outputs(group.affine("gate"), up) if config.gated else up

        weights, epilogue = groups[0], Epilogue(config.activation, config.gated)
        self.ops = weights.ops
        self.up = weights.pack(list(map(first_layer, groups)), epilogue)
        self.down = weights.pack([group.affine("down") for group in groups])

    def __call__(self, x: Tensor, bounds: Tensor | None = None) -> Tensor:
        return self.ops.linear(self.ops.linear(x, self.up, bounds), self.down, bounds)


class DenseMlp:
    def __init__(self, config: MlpConfig, weights: Weights, mesh: Mesh) -> None:
        self.mlp, self.ranks = Mlps(config, [weights]), mesh.tensor

    def __call__(self, x: Tensor, step: Step, cache: StepCache | None) -> Tensor:
        return sum_over(self.mlp.ops, self.ranks, self.mlp(x))
