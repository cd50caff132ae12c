"""The dense feed-forward sublayer, and what experts share with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.distributed.layout import Layout
from megarun.model.config import ModelConfig
from megarun.model.layers.base import (
    BY_OUTPUTS,
    Ranks,
    Split,
    Step,
    SublayerConfig,
    Weight,
    linear_weights,
    norm_weights,
    require,
    require_positive,
    sum_over,
)
from megarun.model.weights import Affine, Weights, alternate_outputs
from megarun.ops.types import (
    Activation,
    Epilogue,
    Norm,
    StepCache,
)


@dataclass(frozen=True, kw_only=True)
class FeedForwardConfig(SublayerConfig):
    """Dense, or a mixture of experts."""

    slot = "mlp"

    activation: Activation
    gated: bool
    mlp_bias: bool = False
    glu_limit: float | None = None  # the gate is kept below it, and the up half within +-limit
    glu_offset: float = 0.0  # added to the up half

    def __post_init__(self) -> None:
        require_positive(self, "glu_limit")
        require(
            self.gated or not (self.glu_limit or self.glu_offset),
            "only a gated MLP can have a clamp or an offset",
        )

    def describe(self, model: ModelConfig) -> dict[str, Any]:
        return vars(self) | {"activation": self.activation.name.lower(), "has_experts": False}

    def mlp_weights(self, width: int, size: int, over: Ranks) -> Iterator[Weight]:
        product = partial(linear_weights, is_quantized=True, has_bias=self.mlp_bias)
        if self.gated:
            yield from product("gate", (size, width), Split(0, over))
        yield from product("up", (size, width), Split(0, over))
        yield from product("down", (width, size), Split(1, over))


@dataclass(frozen=True, kw_only=True)
class MlpConfig(FeedForwardConfig):
    mlp_size: int  # of the hidden layer; with a gate, of each half
    inner_norms: int = 0  # NormFormer's: the hidden layer is normed in this many equal runs

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "mlp_size")
        require(
            self.inner_norms >= 0 and self.mlp_size % (self.inner_norms or 1) == 0,
            f"an MLP of size {self.mlp_size} cannot have {self.inner_norms} norms",
        )

    def weights(self, model: ModelConfig) -> Iterator[Weight]:
        yield from self.mlp_weights(model.hidden_size, self.mlp_size, "tensor")
        if self.inner_norms:
            yield from norm_weights(model, "inner_norm", self.mlp_size, BY_OUTPUTS)

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "tp" and self.inner_norms % layout.tp:
            return f"it does not divide the {self.inner_norms} norms inside an MLP"
        return None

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
        self.ops, self.config = weights.ops, config
        self.has_own_glu = bool(config.glu_limit or config.glu_offset)
        if self.has_own_glu:
            epilogue = Epilogue(in_float32=True)
        self.up = weights.pack(list(map(first_layer, groups)), epilogue)
        self.inner_norm: Norm | None = None
        self.down = weights.pack([group.affine("down") for group in groups])

    def __call__(self, x: Tensor) -> Tensor:
        return self._finish(self.ops.linear(x, self.up))

    def of_rows(self, x: Tensor, rows: Tensor, bounds: Tensor) -> Tensor:
        return self._finish(self.ops.linear_of_rows(x, rows, self.up, bounds), bounds)

    def _finish(self, inner: Tensor, bounds: Tensor | None = None) -> Tensor:
        ops, config = self.ops, self.config
        if self.has_own_glu:
            inner = ops.glu(inner, config.activation, config.glu_limit or 0.0, config.glu_offset)
        if self.inner_norm:
            ops.norm_heads(inner, self.inner_norm)
        return ops.linear(inner, self.down, bounds)


class DenseMlp:
    def __init__(self, config: MlpConfig, weights: Weights, mesh: Mesh) -> None:
        self.mlp, self.ranks = Mlps(config, [weights]), mesh.tensor
        if config.inner_norms:
            norm, shape = weights.norm("inner_norm"), (-1, config.mlp_size // config.inner_norms)
            bias = None if norm.bias is None else norm.bias.view(shape)
            self.mlp.inner_norm = replace(norm, weight=norm.weight.view(shape), bias=bias)

    def __call__(self, x: Tensor, step: Step, cache: StepCache | None) -> Tensor:
        return sum_over(self.mlp.ops, self.ranks, self.mlp(x))
