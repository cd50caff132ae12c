"""Everything that decides a model's maths, in one form for every checkpoint format."""

from dataclasses import dataclass

from megarun.errors import CheckpointError
from megarun.model.rotary import Llama3Scaling, Rotary
from megarun.ops.types import Activation, Routing


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one layer to the next."""

    rotary: Rotary | None = None
    window: int | None = None  # how many keys a query sees, its own included
    has_experts: bool = False


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention. A head's first dims rotate; the rest come from the latent."""

    query_rank: int | None  # None projects queries in one step
    latent_rank: int
    rotary_size: int
    value_size: int
    has_norms: bool = True
    norm_epsilon: float | None = None  # None is the model's
    norms_query_input: bool = False  # with no `query_rank`: queries get a second norm of the input


@dataclass(frozen=True)
class ExpertsConfig:
    num_experts: int
    size: int  # of one expert's hidden layer
    routing: Routing
    router_bias: bool = False
    choice_bias: bool = False  # changes which experts are chosen, but not their weights
    shared_size: int = 0  # of an MLP that every token passes through
    shared_gate: bool = False  # scale that MLP by a learned sigmoid


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    layers: tuple[LayerConfig, ...]
    vocab_size: int  # real tokens, without padding rows
    hidden_size: int
    context_length: int

    learned_positions: bool = False  # a table with one row for each position of the context
    embedding_scale: float = 1.0
    tied_output: bool = False
    logit_softcap: float | None = None

    layer_norm: bool = False  # LayerNorm with a bias, else RMSNorm
    norm_epsilon: float = 1e-5
    post_norm_epsilon: float | None = None  # if set, attention and MLP outputs are normed too

    num_heads: int
    num_groups: int  # key and value heads
    head_size: int  # of queries and keys
    attention_scale: float | None = None  # None is 1 / sqrt(head_size)
    attention_softcap: float | None = None
    qk_norm: bool = False  # norm each query and key head before it rotates
    qkv_bias: bool = False
    attention_output_bias: bool = False
    latent: LatentConfig | None = None

    mlp_size: int  # of the hidden layer; with a gate, of each half
    activation: Activation
    gated: bool
    mlp_bias: bool = False
    experts: ExpertsConfig | None = None

    def __post_init__(self) -> None:
        _check_positive(self, "vocab_size", "hidden_size", "context_length", "num_layers")
        _check_positive(self, "num_heads", "num_groups", "head_size", "mlp_size")
        _require(
            self.num_heads % self.num_groups == 0,
            f"{self.num_heads} heads do not divide into {self.num_groups} key/value groups",
        )
        _check_positive(self, "norm_epsilon", "logit_softcap", "attention_softcap", or_zero=True)
        if self.latent:
            _check_positive(self.latent, "query_rank", "latent_rank", "rotary_size", "value_size")
            _require(self.latent.rotary_size < self.head_size, "a latent head has no plain dims")
        for layer in self.layers:
            if layer.rotary:
                _check_rotary(layer.rotary)
            dims = layer.rotary.num_dims if layer.rotary else 0
            _require(
                dims % 2 == 0 and 0 <= dims <= self.head_size,
                f"{dims} dims of a {self.head_size}-dim head cannot rotate",
            )
            _require(layer.window is None or layer.window > 0, f"the window is {layer.window}")
            _require(bool(self.experts) or not layer.has_experts, "a layer has undescribed experts")
        if self.experts:
            _check_positive(self.experts, "num_experts", "size")
            _check_positive(self.experts, "shared_size", or_zero=True)
            _check_routing(self.experts.routing, self.experts.num_experts)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def value_size(self) -> int:
        return self.latent.value_size if self.latent else self.head_size

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5 if self.attention_scale is None else self.attention_scale


def _check_positive(owner: object, *names: str, or_zero: bool = False) -> None:
    for name in names:
        value = getattr(owner, name)
        _require(value is None or value > 0 or (or_zero and value == 0), f"{name} is {value}")


def _check_rotary(rotary: Rotary) -> None:
    _require(rotary.base > 1, f"the rotary base is {rotary.base}")
    if scaling := rotary.scaling:
        _check_positive(scaling, *(name for name in vars(scaling) if name != "whole_dims"))
    if isinstance(scaling, Llama3Scaling):
        _require(
            scaling.low_frequency_factor <= scaling.high_frequency_factor,
            "the low frequency factor is above the high one",
        )


def _check_routing(routing: Routing, num_experts: int) -> None:
    _require(
        0 < routing.top_groups <= routing.num_groups and num_experts % routing.num_groups == 0,
        f"{num_experts} experts cannot be routed by {routing.top_groups} of "
        f"{routing.num_groups} groups",
    )
    group_size = num_experts // routing.num_groups
    _require(
        0 < routing.top_k <= routing.top_groups * group_size
        and 0 < routing.group_score_size <= group_size,
        f"a token cannot choose {routing.top_k} of {routing.top_groups * group_size} experts",
    )


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise CheckpointError(f"the model's settings are impossible: {problem}")
