"""The dense feed-forward sublayer, and what experts share with it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.distributed.layout import Layout
from megarun.model.layers.base import (
    Step,
    SublayerConfig,
    column_multipliers,
    linear_weights,
    multiplier,
    norm_weights,
    require,
    require_positive,
    sum_over,
    unless_one,
)
from megarun.model.weights import BY_OUTPUTS, ModelWide, Ranks, Split, Weight, Weights
from megarun.ops.types import Activation, Epilogue, Norm

_XIELU = ("xielu_alpha_p", "xielu_alpha_n", "xielu_beta", "xielu_eps")


@dataclass(frozen=True, kw_only=True)
class FeedForwardConfig(SublayerConfig):
    """Dense, or a mixture of experts."""

    slot = "mlp"

    activation: Activation
    gated: bool
    mlp_bias: bool = False
    glu_limit: float | None = None  # the gate is kept below it, and the up half within +-limit
    glu_offset: float = 0.0  # added to the up half
    limits_activation: bool = False  # the limit is on the gate's SiLU, not on the gate
    gate_scale: float | None = None  # multiplies the gate
    up_scale: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "glu_limit")
        require(
            self.gated or not self.has_own_glu,
            "only a gated MLP can have a clamp, an offset or multipliers",
        )
        require(
            not self.limits_activation
            or (self.activation == Activation.SILU and not self.glu_offset),
            "only a plain SwiGLU can be clamped after its activation",
        )

    @property
    def has_own_glu(self) -> bool:
        """One that a matmul's epilogue cannot do."""
        scales = self.gate_scale, self.up_scale
        return bool(self.glu_limit or self.glu_offset) or scales != (None, None)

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
    xielu: bool = False  # Apertus's activation, with learned constants, follows `activation`

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "mlp_size")
        require(
            self.inner_norms >= 0 and self.mlp_size % (self.inner_norms or 1) == 0,
            f"an MLP of size {self.mlp_size} cannot have {self.inner_norms} norms",
        )

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        yield from self.mlp_weights(model.hidden_size, self.mlp_size, "tensor")
        if self.xielu:
            yield from (Weight(name, (1,)) for name in _XIELU)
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
        if config.has_own_glu:
            epilogue = Epilogue(in_float32=True)
        halves = ("gate", "up") if config.gated else ("up",)
        ups = [group.matrix(*halves, is_interleaved=config.gated) for group in groups]
        self.up = weights.grouped_linear(ups, epilogue)
        self.xielu = weights.optional_vector(*_XIELU)
        self.inner_norm: Norm | None = None
        self.down = weights.grouped_linear([group.matrix("down") for group in groups])

        self.limit, stretch = config.glu_limit or 0.0, 1.0
        if config.limits_activation and self.limit:
            # Clamping a SiLU is clamping its input further out. The up half is stretched to match.
            stretch = _inverse_silu(self.limit) / self.limit
            self.limit *= stretch
        self.shrink = multiplier(weights.ops, unless_one(1 / stretch))
        gate, up = (1.0 if it is None else it for it in (config.gate_scale, config.up_scale))
        self.scales = None
        if (gate, up * stretch) != (1, 1):
            pairs = [(gate, 1), (up * stretch, 1)] * (self.up.packed.num_rows // 2)
            self.scales = column_multipliers(weights.ops, pairs)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return step.linear(self._activate(step.linear(x, self.up), step), self.down)

    def of_rows(self, x: Tensor, step: Step, tokens: Tensor, bounds: Tensor) -> Tensor:
        inner = self._activate(step.linear_of_rows(x, tokens, self.up, bounds), step)
        return step.linear(inner, self.down, bounds, tokens)

    def _activate(self, inner: Tensor, step: Step) -> Tensor:
        """What the matmul's own epilogue cannot do."""
        ops, config = step.ops, self.config
        if self.scales is not None:
            ops.scale(inner, self.scales)
        if config.has_own_glu:
            inner = ops.glu(inner, config.activation, self.limit, config.glu_offset)
        if self.shrink is not None:
            ops.scale(inner, self.shrink)
        if self.xielu is not None:
            ops.xielu(inner, self.xielu)
        if self.inner_norm:
            ops.norm_heads(inner, self.inner_norm)
        return inner


def _inverse_silu(y: float) -> float:
    """Of a positive value, by bisection."""
    low, high = y, y + 1
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if middle / (1 + math.exp(-middle)) < y else (low, middle)
    return low


class DenseMlp:
    def __init__(self, config: MlpConfig, weights: Weights, mesh: Mesh) -> None:
        self.mlp, self.ranks = Mlps(config, [weights]), mesh.tensor
        if config.inner_norms:
            size = config.mlp_size // config.inner_norms
            self.mlp.inner_norm = weights.norm_in_runs(size, "inner_norm")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return sum_over(step.ops, self.ranks, self.mlp(x, step))
