"""The dense feed-forward sublayer, and what experts share with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.distributed.layout import Layout
from megarun.model.layers.base import (
    Step,
    SublayerConfig,
    linear_weights,
    norm_weights,
    require,
    require_positive,
    sum_over,
)
from megarun.model.weights import BY_OUTPUTS, ModelWide, Ranks, Split, Weight, Weights
from megarun.ops.types import (
    Activation,
    Epilogue,
    Norm,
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

    def describe(self, model: ModelWide) -> dict[str, Any]:
        return vars(self) | {"activation": self.activation.name.lower(), "has_experts": False}

    def mlp_weights(self, width: int, size: int, over: Ranks) -> Iterator[Weight]:
        projection = partial(linear_weights, is_quantized=True, has_bias=self.mlp_bias)
        if self.gated:
            yield from projection("gate", (size, width), Split(0, over))
        yield from projection("up", (size, width), Split(0, over))
        yield from projection("down", (width, size), Split(1, over))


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

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        yield from self.mlp_weights(model.hidden_size, self.mlp_size, "tensor")
        if self.inner_norms:
            yield from norm_weights(model, "inner_norm", self.mlp_size, BY_OUTPUTS)

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "tp" and self.inner_norms % layout.tp:
            return f"it does not divide the {self.inner_norms} norms inside an MLP"
        return None

    def working_floats(self, model: ModelWide) -> int:
        return self.mlp_size

    def build(self, weights: Weights, mesh: Mesh) -> "DenseMlp":
        return DenseMlp(self, weights, mesh)


class Mlps:
    """One MLP, or several that each take a run of the rows."""

    def __init__(self, config: FeedForwardConfig, groups: Sequence[Weights]) -> None:
        weights, epilogue = groups[0], Epilogue(config.activation, config.gated)
        self.config = config
        self.has_own_glu = bool(config.glu_limit or config.glu_offset)
        if self.has_own_glu:
            epilogue = Epilogue(in_float32=True)
        halves = ("gate", "up") if config.gated else ("up",)
        ups = [group.matrix(*halves, is_interleaved=config.gated) for group in groups]
        self.up = weights.grouped_linear(ups, epilogue)
        self.inner_norm: Norm | None = None
        self.down = weights.grouped_linear([group.matrix("down") for group in groups])

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return step.linear(self._activate(step.linear(x, self.up), step), self.down)

    def of_rows(self, x: Tensor, step: Step, tokens: Tensor, bounds: Tensor) -> Tensor:
        inner = self._activate(step.linear_of_rows(x, tokens, self.up, bounds), step)
        return step.linear(inner, self.down, bounds, tokens)

    def _activate(self, inner: Tensor, step: Step) -> Tensor:
        """What the matmul's own epilogue cannot do."""
        ops, config = step.ops, self.config
        if self.has_own_glu:
            inner = ops.glu(inner, config.activation, config.glu_limit or 0.0, config.glu_offset)
        if self.inner_norm:
            ops.norm_heads(inner, self.inner_norm)
        return inner


class DenseMlp:
    def __init__(self, config: MlpConfig, weights: Weights, mesh: Mesh) -> None:
        self.mlp, self.ranks = Mlps(config, [weights]), mesh.tensor
        if config.inner_norms:
            norm, shape = weights.norm("inner_norm"), (-1, config.mlp_size // config.inner_norms)
            bias = None if norm.bias is None else norm.bias.view(shape)
            self.mlp.inner_norm = replace(norm, weight=norm.weight.view(shape), bias=bias)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return sum_over(step.ops, self.ranks, self.mlp(x, step))
