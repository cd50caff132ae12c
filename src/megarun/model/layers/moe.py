"""A mixture of experts (MoE)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.distributed.layout import Layout
from megarun.model.layers.base import (
    Step,
    either_divides,
    linear_weights,
    multiplier,
    norm_weights,
    prefixed,
    require,
    require_positive,
    sum_over,
    within,
)
from megarun.model.layers.mlp import FeedForwardConfig, Mlps
from megarun.model.weights import ModelWide, Weight, Weights
from megarun.ops.types import Activation, Epilogue, Routing
from megarun.tensors import LazyTensor, in_memory

_SEPARATE_NORMS = ("router", "routed", "routed_post", "shared", "shared_post")


@dataclass(frozen=True, kw_only=True)
class MoeConfig(FeedForwardConfig):
    num_experts: int
    size: int  # of one expert's hidden layer
    routing: Routing
    router_bias: bool = False
    choice_bias: bool = False  # changes which experts are chosen, but not their weights
    shared_size: int = 0  # of an MLP that every token passes through
    shared_gate: bool = False  # scale that MLP by a learned sigmoid
    latent_size: int = 0  # the routed experts work on a projection of this width
    weighs_inputs: bool = False  # expert(weight * x), in place of weight * expert(x)
    shared_glu_limit: float | None = None  # if it is not `glu_limit`; infinity is none
    # Gemma 4's: the router, the routed experts and the shared one each norm the stream themselves,
    # the last two norm their outputs, and each expert's weight has a saved multiplier.
    separate_norms: bool = False
    hash_routing: bool = False  # a table gives each token's id its experts
    router_scale: float | None = None  # multiplies the logits
    # Muse Spark's: the latent is normed, and so is each expert's output, with this epsilon and a
    # weight that comes first.
    output_norm_epsilon: float | None = None
    # What the save gives as a dense MLP's size. It plays no part, but batch records hash it.
    dense_size: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "num_experts", "size")
        require_positive(self, "shared_size", "latent_size", or_zero=True)
        require(
            self.routing.top_k == 1 or not self.weighs_inputs,
            "routing weights can apply to the input only where a token has one expert",
        )
        require(
            not self.separate_norms or bool(self.shared_size and not self.shared_gate),
            "separate norms need a shared expert with no gate",
        )
        require_positive(self, "shared_glu_limit", "output_norm_epsilon")
        require(
            bool(self.latent_size) or not self.output_norm_epsilon,
            "only latent experts can have their outputs normed",
        )
        _check_routing(self.routing, self.num_experts)

    @property
    def has_own_norms(self) -> bool:
        return self.separate_norms

    @property
    def shared_mlp(self) -> FeedForwardConfig:
        limit = self.shared_glu_limit or self.glu_limit
        return replace(self, glu_limit=None if limit == math.inf else limit)

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        count, shape = self.num_experts, (self.num_experts, model.hidden_size)
        yield from linear_weights(
            "router", shape, None, is_quantized=False, has_bias=self.router_bias
        )
        if self.choice_bias:
            yield Weight("router.choice_bias", (count,))
        if self.hash_routing:
            shape = model.vocab_size, self.routing.top_k
            yield Weight("router.experts_by_id", shape, use=1 / shape[0], is_integer=True)
        if self.separate_norms:
            yield Weight("router.expert_scales", (count,))
            for name in _SEPARATE_NORMS:
                yield from norm_weights(model, f"{name}_norm", model.hidden_size)
        width = self.latent_size or model.hidden_size
        if self.latent_size:
            yield Weight("latent_in.weight", (width, model.hidden_size), is_quantized=True)
            yield Weight("latent_out.weight", (model.hidden_size, width), is_quantized=True)
        if self.output_norm_epsilon:
            yield Weight("latent_norm.weight", (width,))
            yield Weight("expert_norm.weight", (width,))
        one = list(self.mlp_weights(width, self.size, "within_expert"))
        for index in range(count):
            for weight in within(f"experts.{index}", one):
                yield weight._replace(expert=(index, count), use=self.routing.top_k / count)
        if self.shared_size:
            shared = self.mlp_weights(model.hidden_size, self.shared_size, "experts")
            yield from within("shared", shared)
            if self.shared_gate:
                yield Weight("shared_gate.weight", (1, model.hidden_size))

    def working_floats(self, model: ModelWide) -> int:
        return self.routing.top_k * (model.hidden_size + self.size) + self.shared_size

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "ep" and self.num_experts % layout.ep:
            return f"it does not divide the model's {self.num_experts} experts"
        if axis == "ep" and not either_divides(layout.ep, layout.tp):
            return f"it neither divides nor is a multiple of tp={layout.tp}"
        if axis == "ep" and layout.ep < layout.tp and self.output_norm_epsilon:
            return f"tp={layout.tp} would cut through experts whose outputs are normed"
        return None

    def describe(self, model: ModelWide) -> dict[str, Any]:
        values = super().describe(model) | {"has_experts": True}
        own = {name: values.pop(name) for name in MoeConfig.__annotations__}
        own |= vars(self.routing) | {"routing": None, "dense_size": None}
        if self.routing.top_groups == self.routing.num_groups:
            del own["num_groups"], own["top_groups"], own["group_score_size"]
        return values | prefixed("experts", own)

    def build(self, weights: Weights, mesh: Mesh) -> "Moe":
        return (SeparatelyNormedMoe if self.separate_norms else Moe)(self, weights, mesh)


class Moe:
    """Tokens are sorted by expert on the device, so the host never waits for the routing.

    Every rank routes every token, and gives the part of the result that its own experts make.
    """

    def __init__(self, config: MoeConfig, weights: Weights, mesh: Mesh) -> None:
        self.routing, self.ranks = config.routing, mesh.experts
        self.router = weights.linear("router", epilogue=Epilogue(in_float32=True))
        self.choice_bias = weights.optional_vector("router.choice_bias")
        self.expert_scales = weights.optional_vector("router.expert_scales")
        self.own = mesh.local_experts(config.num_experts)
        self.experts = Mlps(config, [weights / f"experts.{index}" for index in self.own])
        self.shared = Mlps(config.shared_mlp, [weights / "shared"]) if config.shared_size else None
        self.weighs_inputs = config.weighs_inputs
        self.latent_in = weights.linear("latent_in") if config.latent_size else None
        self.latent_out = weights.linear("latent_out") if config.latent_size else None
        self.shared_gate = None
        if config.shared_gate:
            self.shared_gate = weights.linear("shared_gate", epilogue=Epilogue(Activation.SIGMOID))
        self.router_scale = multiplier(weights.ops, config.router_scale)
        self.latent_norm, self.experts_by_id = None, None
        if epsilon := config.output_norm_epsilon:
            self.latent_norm = weights.norm("latent_norm")
            self.output_scales = weights.vector("expert_norm.weight")
            self.output_norm = weights.weightless_norm(config.latent_size, epsilon=epsilon)
        if config.hash_routing:
            check = partial(_as_experts, config.num_experts)
            self.experts_by_id = weights.vector("router.experts_by_id", change=check)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops = step.ops
        y = self._routed(x, step.linear(x, self.router), step)
        if self.shared:
            shared = self.shared(x, step)
            ops.add(y, shared, step.linear(x, self.shared_gate) if self.shared_gate else None)
        return sum_over(ops, self.ranks, y)

    def _routed(self, x: Tensor, logits: Tensor, step: Step) -> Tensor:
        """This rank's part."""
        ops = step.ops
        if self.router_scale is not None:
            ops.scale(logits, self.router_scale)
        if self.experts_by_id is None:
            chosen, weights, tokens, bounds, rows = ops.route_and_sort(
                logits, self.choice_bias, self.routing, self.own
            )
        else:
            assert step.token_ids is not None
            chosen = ops.take_rows(self.experts_by_id, step.token_ids)
            weights = ops.weigh_experts(logits, chosen, self.routing)
            tokens, bounds, rows = ops.sort_by_expert(chosen, self.own)
        if self.expert_scales is not None:
            scales = ops.take_rows(self.expert_scales[:, None], chosen.flatten())
            ops.gate(weights, scales.view_as(weights), Activation.NONE)
        if step.routes is not None:
            step.routes.append(chosen)
        inputs = step.linear(x, self.latent_in) if self.latent_in else x
        if self.latent_norm:
            inputs = ops.norm(inputs, self.latent_norm)
        if self.weighs_inputs:
            inputs = ops.join(inputs)
            ops.gate(inputs, weights, Activation.NONE)
            weights = ops.position_gains(step.positions, 0.0, 1, 0)  # all 1
        outputs = self.experts.of_rows(inputs, step, tokens, bounds)
        if self.latent_norm:
            ops.scale(outputs, self.output_scales)
            ops.norm_heads(outputs, self.output_norm)
        y = ops.combine(outputs, rows, weights)
        return step.linear(y, self.latent_out) if self.latent_out else y


class SeparatelyNormedMoe(Moe):
    def __init__(self, config: MoeConfig, weights: Weights, mesh: Mesh) -> None:
        super().__init__(config, weights, mesh)
        self.norms = {name: weights.norm(f"{name}_norm") for name in _SEPARATE_NORMS}
        self.router_scale = multiplier(weights.ops, weights.config.hidden_size**-0.5)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, norms = step.ops, self.norms
        assert self.shared
        logits = step.linear(ops.norm(x, norms["router"]), self.router)
        routed = self._routed(ops.norm(x, norms["routed"]), logits, step)
        y = ops.norm(sum_over(ops, self.ranks, routed), norms["routed_post"])
        shared = self.shared(ops.norm(x, norms["shared"]), step)
        ops.add(y, ops.norm(sum_over(ops, self.ranks, shared), norms["shared_post"]))
        return y


def _as_experts(num_experts: int, table: LazyTensor) -> LazyTensor:
    experts = table.read()
    require(
        bool(((experts >= 0) & (experts < num_experts)).all()),
        f"a table of hash routing names experts outside the {num_experts}",
    )
    return in_memory(experts.int())


def _check_routing(routing: Routing, num_experts: int) -> None:
    require(
        0 < routing.top_groups <= routing.num_groups and num_experts % routing.num_groups == 0,
        f"{num_experts} experts cannot be routed by {routing.top_groups} of "
        f"{routing.num_groups} groups",
    )
    group_size = num_experts // routing.num_groups
    require(
        0 < routing.top_k <= routing.top_groups * group_size
        and 0 < routing.group_score_size <= group_size,
        f"a token cannot choose {routing.top_k} of {routing.top_groups * group_size} experts",
    )
