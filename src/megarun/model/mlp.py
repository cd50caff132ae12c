"""Feed-forward layers: dense, and mixtures of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megarun.model.weights import Affine, Weights, alternate_outputs
from megarun.ops.types import Activation, Epilogue
from megarun.parallel.mesh import Mesh


class Mlp:
    """One MLP, or several that each take a run of the rows."""

    def __init__(self, groups: Sequence[Weights]) -> None:
        weights = groups[0]
        self.ops = weights.ops
        epilogue = Epilogue(weights.config.activation, weights.config.gated)
        self.up = weights.pack([_first_layer(group) for group in groups], epilogue)
        self.down = weights.pack([group.affine("down") for group in groups])

    def __call__(self, x: Tensor, bounds: Tensor | None = None) -> Tensor:
        return self.ops.linear(self.ops.linear(x, self.up, bounds), self.down, bounds)


def _first_layer(weights: Weights) -> Affine:
    up = weights.affine("up")
    return alternate_outputs(weights.affine("gate"), up) if weights.config.gated else up


class MixtureOfExperts:
    """Tokens are sorted by expert on the device, so the host never waits for the routing.

    Every rank routes every token, and gives the part of the result that its own experts make.
    """

    def __init__(self, weights: Weights, mesh: Mesh) -> None:
        config = weights.config.experts
        assert config
        self.ops = weights.ops
        self.routing = config.routing
        self.router = weights.matrix("router", Epilogue(in_float32=True))
        choice_bias = weights.get("router.choice_bias")
        self.choice_bias = self.ops.vector(choice_bias) if choice_bias else None
        own = mesh.own_experts(config.num_experts)
        self.experts = Mlp([weights / f"experts.{index}" for index in own])
        self.edges = torch.tensor([*own, own.stop], dtype=torch.int32, device=self.ops.device)
        self.has_all_experts = len(own) == config.num_experts
        self.shared = Mlp([weights / "shared"]) if config.shared_size else None
        self.shared_gate = None
        if config.shared_gate:
            self.shared_gate = weights.matrix("shared_gate", Epilogue(Activation.SIGMOID))

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        chosen, weights = ops.route(ops.linear(x, self.router), self.choice_bias, self.routing)
        ordered, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(ordered, self.edges, out_int32=True)
        outputs = self.experts(x.index_select(0, order // self.routing.top_k), bounds)
        rows = order.argsort().int().view_as(chosen)
        if not self.has_all_experts:
            rows = rows.where((bounds[0] <= rows) & (rows < bounds[-1]), -1)
        y = ops.combine(outputs, rows, weights)
        if self.shared:
            shared = self.shared(x)
            y += shared * ops.linear(x, self.shared_gate) if self.shared_gate else shared
        return y
