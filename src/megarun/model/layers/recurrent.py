"""Mamba-2 and the gated delta net: a short convolution, then a matrix of state for each head.

Both are written as attention is. Mamba's C, B, x and z are query, key, value and gate.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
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
    prefixed,
    require,
    require_positive,
    sum_over,
)
from megarun.model.weights import BY_INPUTS, BY_OUTPUTS, ModelWide, Weight, Weights
from megarun.ops.types import STATE_PANEL, Activation, Epilogue, Norm, Runs, Scan, StateSpec
from megarun.tensors import LazyTensor

CONVOLVED = ("query", "key", "value")
_THROUGH_LATENT = ("dt", "gate")
_UNIT_LENGTH_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig(SublayerConfig):
    slot = "recurrent"

    num_heads: int  # of values
    num_groups: int  # query and key heads
    key_size: int
    value_size: int
    conv_width: int = 4
    conv_bias: bool = False
    projection_bias: bool = False
    min_dt: float = 0.0  # after the softplus

    def __post_init__(self) -> None:
        require_positive(self, "num_heads", "num_groups", "key_size", "value_size")
        require(self.conv_width > 1, f"the convolution's width is {self.conv_width}")
        require(
            self.num_heads % self.num_groups == 0,
            f"{self.num_heads} recurrent heads do not divide into {self.num_groups} groups",
        )

    @property
    def latent_size(self) -> int:
        """If set, `dt` and `gate` are each a projection of a latent of their own."""
        return 0

    def projections(self) -> dict[str, int]:
        """How many rows each has."""
        keys, values = self.num_groups * self.key_size, self.num_heads * self.value_size
        return {"query": keys, "key": keys, "value": values, "dt": self.num_heads, "gate": values}

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        rows, has_bias = self.projections(), self.projection_bias
        for name, count in rows.items():
            shape = count, model.hidden_size
            if self.latent_size and name in _THROUGH_LATENT:
                down = self.latent_size, model.hidden_size
                yield Weight(f"{name}_down.weight", down, is_quantized=True)
                shape = count, self.latent_size
            yield from linear_weights(name, shape, BY_OUTPUTS, is_quantized=True, has_bias=has_bias)
        for name in CONVOLVED:
            yield from linear_weights(
                f"conv_{name}",
                (rows[name], self.conv_width),
                BY_OUTPUTS,
                is_quantized=False,
                has_bias=self.conv_bias,
            )
        yield Weight("a_log", (self.num_heads,), BY_OUTPUTS)
        yield Weight("dt_bias", (rows["dt"],), BY_OUTPUTS)
        yield from self.extra_weights(model)
        shape = model.hidden_size, rows["value"]
        yield from linear_weights("output", shape, BY_INPUTS, is_quantized=True, has_bias=has_bias)

    def extra_weights(self, model: ModelWide) -> Iterator[Weight]:
        return norm_weights(model, "output_norm", self.value_size)

    def cache(self, tp: int = 1) -> StateSpec:
        channels = sum(self.projections()[name] for name in CONVOLVED) // tp
        num_panels = -(-self.value_size // STATE_PANEL)
        state_shape = self.num_heads // tp, num_panels, self.key_size, STATE_PANEL
        return StateSpec((self.conv_width - 1, channels), state_shape)

    def working_floats(self, model: ModelWide) -> int:
        return 2 * sum(self.projections().values())

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "tp" and self.num_groups % layout.tp:
            return f"it does not divide the {self.num_groups} groups of the recurrent layers"
        if axis == "cp" and layout.cp > 1:
            return "a recurrent layer's state cannot be split by position"
        return None


@dataclass(frozen=True, kw_only=True)
class MambaConfig(RecurrentConfig):
    norm_epsilon: float = 1e-5  # of the RMS norm over each group's gated outputs
    has_norm: bool = True
    norms_before_gate: bool = False
    projection_scales: tuple[float, ...] | None = None  # a multiplier for each of `projections`
    output_scale: float | None = None

    def extra_weights(self, model: ModelWide) -> Iterator[Weight]:
        yield Weight("D", (self.num_heads,), BY_OUTPUTS)
        if self.has_norm:
            yield Weight("output_norm.weight", (self.num_heads * self.value_size,), BY_OUTPUTS)

    def describe(self, model: ModelWide) -> dict[str, Any]:
        return prefixed(
            "mamba", vars(self) | {"projection_scales": list(self.projection_scales or ())}
        )

    def build(self, weights: Weights, mesh: Mesh) -> "Mamba":
        return Mamba(self, weights, mesh)


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(RecurrentConfig):
    # Kimi's delta attention (KDA): each key dim has its own decay, and the gate is a sigmoid.
    # Both come through a latent of `key_size`.
    decays_by_key: bool = False
    sigmoid_gate: bool = False  # in place of the SiLU

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.decays_by_key or (self.num_groups == self.num_heads and not self.min_dt),
            "a decay for each key dim needs a key for each head, and no least step",
        )

    @property
    def latent_size(self) -> int:
        return self.key_size if self.decays_by_key else 0

    def projections(self) -> dict[str, int]:
        rows = super().projections() | {"beta": self.num_heads}
        return rows | {"dt": rows["key"]} if self.decays_by_key else rows

    def describe(self, model: ModelWide) -> dict[str, Any]:
        return prefixed("delta", vars(self))

    def build(self, weights: Weights, mesh: Mesh) -> "DeltaNet":
        return (KimiDeltaNet if self.decays_by_key else DeltaNet)(self, weights, mesh)


class Recurrent:
    """Everything between the two matmuls is in fp32."""

    def __init__(self, config: RecurrentConfig, weights: Weights, mesh: Mesh) -> None:
        self.ranks = ranks = mesh.tensor
        self.cache_name = weights.prefix
        self.num_heads = config.num_heads // ranks.size
        self.num_groups = config.num_groups // ranks.size
        self.columns, start = {}, 0
        for name, count in config.projections().items():
            count //= ranks.size
            if config.latent_size and name in _THROUGH_LATENT:
                name, count = f"{name}_down", config.latent_size
            self.columns[name] = slice(start, start := start + count)
        self.projections = weights.linear(*self.columns, epilogue=Epilogue(in_float32=True))
        taps = (f"conv_{name}.weight" for name in CONVOLVED)
        self.taps = weights.vector(*taps, change=LazyTensor.transposed)
        self.conv_bias = weights.optional_vector(*(f"conv_{name}.bias" for name in CONVOLVED))
        self.scan = Scan(
            self.num_groups,
            config.value_size,
            config.min_dt,
            weights.vector("a_log"),
            weights.vector("dt_bias"),
            weights.optional_vector("D"),
        )
        self.output = weights.linear("output")
        self.projection_scales: Tensor | None = None

    def _convolve(self, x: Tensor, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        blocks, runs = step.caches[self.cache_name]
        assert isinstance(runs, Runs)
        projected = step.linear(x, self.projections)
        if self.projection_scales is not None:
            step.ops.scale(projected, self.projection_scales)
        qkv = step.ops.convolve(projected, self.taps, self.conv_bias, blocks.keys, runs)
        return qkv, {name: projected[:, columns] for name, columns in self.columns.items()}

    def _scan(self, qkv: Tensor, parts: dict[str, Tensor], step: Step) -> Tensor:
        blocks, runs = step.caches[self.cache_name]
        assert isinstance(runs, Runs)
        return step.ops.scan(qkv, parts["dt"], parts.get("beta"), self.scan, blocks.values, runs)

    def _project(self, y: Tensor, step: Step) -> Tensor:
        return sum_over(step.ops, self.ranks, step.linear(step.ops.rounded(y), self.output))


class Mamba(Recurrent):
    def __init__(self, config: MambaConfig, weights: Weights, mesh: Mesh) -> None:
        super().__init__(config, weights, mesh)
        self.output_norm, self.norms_before_gate = None, config.norms_before_gate
        if config.has_norm:
            scales = weights.vector("output_norm.weight").view(self.num_groups, -1)
            self.output_norm = Norm(scales, None, config.norm_epsilon, centered=False)
        if config.projection_scales:
            counts = [columns.stop - columns.start for columns in self.columns.values()]
            runs = zip(config.projection_scales, counts, strict=True)
            self.projection_scales = column_multipliers(weights.ops, runs)
        self.output_scale = multiplier(weights.ops, config.output_scale)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        qkv, parts = self._convolve(x, step)
        y = self._scan(qkv, parts, step)
        if self.output_norm and self.norms_before_gate:
            step.ops.norm_heads(y, self.output_norm)
        step.ops.gate(y, parts["gate"], Activation.SILU)
        if self.output_norm and not self.norms_before_gate:
            step.ops.norm_heads(y, self.output_norm)
        y = self._project(y, step)
        if self.output_scale is not None:
            step.ops.scale(y, self.output_scale)
        return y


class DeltaNet(Recurrent):
    def __init__(self, config: DeltaNetConfig, weights: Weights, mesh: Mesh) -> None:
        super().__init__(config, weights, mesh)
        # An RMS norm that leaves keys with length 1, and queries with attention's usual scale.
        size = config.key_size
        scales = torch.tensor([1 / size, size**-0.5], device=weights.ops.device)
        scales = scales.repeat_interleave(self.num_groups * size).view(-1, size)
        self.qk_norm = Norm(scales, None, _UNIT_LENGTH_EPSILON / size, centered=False)
        self.output_norm = weights.norm("output_norm")
        self.gate_activation = Activation.SIGMOID if config.sigmoid_gate else Activation.SILU

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        qkv, parts = self._convolve(x, step)
        step.ops.norm_heads(qkv, self.qk_norm)
        y = self._scan(qkv, parts, step)
        step.ops.norm_heads(y.view(len(y) * self.num_heads, -1), self.output_norm)
        step.ops.gate(y, parts["gate"], self.gate_activation)
        return self._project(y, step)


class KimiDeltaNet(DeltaNet):
    def __init__(self, config: DeltaNetConfig, weights: Weights, mesh: Mesh) -> None:
        super().__init__(config, weights, mesh)
        self.scan = self.scan._replace(decays_by_key=True)
        self.dt, self.gate = (
            weights.linear(name, epilogue=Epilogue(in_float32=True)) for name in _THROUGH_LATENT
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops = step.ops
        qkv, parts = self._convolve(x, step)
        ops.norm_heads(qkv, self.qk_norm)
        dt = step.linear(ops.rounded(ops.join(parts["dt_down"])), self.dt)
        both = ops.join(dt, parts["beta"])  # the scan takes one stride for the two
        y = self._scan(qkv, {"dt": both[:, : dt.shape[1]], "beta": both[:, dt.shape[1] :]}, step)
        ops.norm_heads(y.view(len(y) * self.num_heads, -1), self.output_norm)
        gate = step.linear(ops.rounded(ops.join(parts["gate_down"])), self.gate)
        ops.gate(y, gate, Activation.SIGMOID)
        return self._project(y, step)
