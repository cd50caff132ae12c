"""Hyper-connections: several residual streams, and how each sublayer reads and writes them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from megarun.model.layers.base import Step, SublayerConfig, prefixed, require
from megarun.model.weights import Weight, Weights
from megarun.ops.types import Activation, Epilogue, Norm, Sinkhorn

FINAL_STREAMS = "final_streams"  # the connection that only reads, after the last layer
_MOST_STREAMS = 64


class Connection(Protocol):
    def __call__(self, streams: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """What a sublayer reads, in fp32, and the weights for `Ops.write_streams`."""


def connection_name(sublayer: SublayerConfig) -> str:
    return "mlp_streams" if sublayer.slot == "mlp" else "mixer_streams"


@dataclass(frozen=True, kw_only=True)
class StreamsConfig(ABC):
    """Each stream starts as a copy of the embedding. Every rank computes every connection."""

    norms_inputs: ClassVar[bool]  # so that sublayers and the output have no norm of their own

    count: int

    def __post_init__(self) -> None:
        require(0 < self.count <= _MOST_STREAMS, f"there are {self.count} residual streams")

    @abstractmethod
    def weights(self, hidden_size: int, is_final: bool) -> Iterator[Weight]: ...

    @abstractmethod
    def build(self, weights: Weights, is_final: bool) -> Connection: ...

    def describe(self) -> dict[str, Any]:
        return prefixed("streams", vars(self))


@dataclass(frozen=True, kw_only=True)
class SinkhornStreams(StreamsConfig):
    """Manifold-constrained hyper-connections (mHC), which also carry streams into each other."""

    norms_inputs = False

    num_iterations: int = 20
    epsilon: float = 1e-6  # keeps the weights and their sums above 0
    epsilon_outside_root: float | None = None  # if set, in place of the model's in the RMS
    ends_with_mean: bool = False  # else with learned weights

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.num_iterations <= 1000, f"{self.num_iterations} Sinkhorn iterations")
        require(self.epsilon > 0, f"the hyper-connections' epsilon is {self.epsilon}")

    def weights(self, hidden_size: int, is_final: bool) -> Iterator[Weight]:
        if is_final and self.ends_with_mean:
            return
        num_logits = self.count if is_final else self.count * (2 + self.count)
        yield Weight("projection.weight", (num_logits, self.count * hidden_size))
        yield Weight("logit_bias", (num_logits,))
        yield from (Weight(name, (1,)) for name in _scale_names(is_final))

    def build(self, weights: Weights, is_final: bool) -> Connection:
        if is_final and self.ends_with_mean:
            return _Mean(self.count, weights)
        return _SinkhornConnection(self, weights, is_final)


@dataclass(frozen=True, kw_only=True)
class GatedStreams(StreamsConfig):
    """Qwen's: a sublayer reads the mean of the normed streams, through low-rank gates."""

    norms_inputs = True

    gate_rank: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.gate_rank > 0, f"the streams' gates have a rank of {self.gate_rank}")

    def weights(self, hidden_size: int, is_final: bool) -> Iterator[Weight]:
        width = self.count * hidden_size
        yield Weight("stream_norm.weight", (width,))
        yield Weight("gate_down.weight", (self.gate_rank, width))
        yield Weight("gate_up.weight", (width, self.gate_rank))
        if not is_final:
            yield Weight("write.weight", (self.count, width))

    def build(self, weights: Weights, is_final: bool) -> Connection:
        return _GatedConnection(self.count, weights, is_final)


def _scale_names(is_final: bool) -> tuple[str, ...]:
    return ("read_scale",) if is_final else ("read_scale", "write_scale", "carry_scale")


class _Mean:
    def __init__(self, count: int, weights: Weights) -> None:
        self.shares = torch.full((count,), 1 / count, device=weights.ops.device)

    def __call__(self, streams: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        shares = self.shares.expand(len(streams), -1)
        return step.ops.read_streams(streams, shares), shares


class _SinkhornConnection:
    def __init__(self, config: SinkhornStreams, weights: Weights, is_final: bool) -> None:
        self.projection = weights.linear("projection", epilogue=Epilogue(in_float32=True))
        outside = None if is_final else config.epsilon_outside_root
        self.sinkhorn = Sinkhorn(
            config.count,
            weights.vector(*_scale_names(is_final)),
            weights.vector("logit_bias"),
            config.num_iterations,
            config.epsilon,
            norm_epsilon=outside or weights.config.norm_epsilon,
            is_inside_root=not outside,
        )

    def __call__(self, streams: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        ops, count = step.ops, self.sinkhorn.num_streams
        logits = step.linear(ops.rounded(streams), self.projection)
        weights = ops.stream_weights(streams, logits, self.sinkhorn)
        return ops.read_streams(streams, weights[:, :count]), weights[:, count:]


class _GatedConnection:
    def __init__(self, count: int, weights: Weights, is_final: bool) -> None:
        # Both projections divide by the number of streams, as the mean does, so the norm does it.
        scales = weights.vector(
            "stream_norm.weight", change=lambda it: it.in_float32(lambda values: values / count)
        )
        self.norm = Norm(scales.view(count, -1), None, weights.config.norm_epsilon, centered=False)
        self.gate_down = weights.linear("gate_down", epilogue=Epilogue(Activation.SILU))
        self.gate_up = weights.linear("gate_up")
        to_weights = Epilogue(Activation.SIGMOID, in_float32=True)
        self.write = None if is_final else weights.linear("write", epilogue=to_weights)
        self.ones = torch.ones(count, device=weights.ops.device)
        self.two = torch.full((1,), 2.0, device=weights.ops.device)

    def __call__(self, streams: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        ops, normed = step.ops, step.ops.join(streams)
        ops.norm_heads(normed, self.norm)
        x, ones = ops.rounded(normed), self.ones.expand(len(streams), -1)
        gates = step.linear(step.linear(x, self.gate_down), self.gate_up)
        weights = ones
        if self.write:
            weights = step.linear(x, self.write)
            ops.scale(weights, self.two)
        ops.gate(normed, gates, Activation.SIGMOID)
        return ops.read_streams(normed, ones), weights
