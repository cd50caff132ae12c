"""Canonical weights, and the packed linears and vectors that a model declares are made of them.

Each names its source tensors and their rows. Loading, updates, LoRA and FP8 all read that.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from megarun.errors import CheckpointError
from megarun.ops.interface import Ops
from megarun.ops.types import Epilogue, Fp8, Norm, PackedLinear, Recipe
from megarun.tensors import LazyTensor, Shape, concat, interleave
from megarun.util import Advance, ignore_progress

# The input's scale and the weight's, by the weight's canonical name.
SavedScales = Mapping[str, tuple[float, float]]

_PLAIN = Epilogue()
Tensors = Mapping[str, LazyTensor]
Ranks = Literal["tensor", "experts", "within_expert"]  # a group of a `Mesh`


class Split(NamedTuple):
    """A pair of matmuls is split by the first's outputs, which are the second's inputs."""

    dim: int | None  # None gives it whole to the first rank alone, since their results are summed
    over: Ranks = "tensor"
    max_parts: int | None = None  # with more ranks than this, neighbours hold the same part


BY_OUTPUTS, BY_INPUTS = Split(0), Split(1)


class Weight(NamedTuple):
    name: str
    shape: Shape
    split: Split | None = None  # None gives it whole to every rank
    is_quantized: bool = False  # as in Transformer Engine: blocks' matmuls, but not routers
    expert: tuple[int, int] | None = None  # which, and of how many
    use: float = 1.0  # the share of tokens that meet it
    is_integer: bool = False  # a table of indices or hashes, which is never trained or rounded


class ModelWide(Protocol):
    """What a sublayer needs to know of the `ModelConfig` around it."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def layer_norm(self) -> bool: ...

    @property
    def norm_epsilon(self) -> float: ...


@dataclass(frozen=True)
class Quantization:
    recipe: Recipe
    names: frozenset[str]  # of the weights that it applies to
    saved_scales: SavedScales = field(default_factory=dict)

    @property
    def depends_on_batch(self) -> bool:
        return self.recipe == Recipe.TENSORWISE

    def of(self, names: Sequence[str]) -> Fp8:
        """For a matmul that has one matrix of each name."""
        if self.recipe != Recipe.DELAYED:
            return Fp8(self.recipe)
        return Fp8(self.recipe, [self.saved_scales[name] for name in names])


def choose_quantization(
    recipe_name: str | None, weights: Iterable[Weight], read_scales: Callable[[], SavedScales]
) -> Quantization | None:
    if not recipe_name:
        return None
    recipe = Recipe[recipe_name.upper()]
    names = [weight.name for weight in weights if weight.is_quantized]
    if recipe != Recipe.DELAYED:
        return Quantization(recipe, frozenset(names))
    saved = read_scales()
    if problem := _find_problem(saved, names):
        raise CheckpointError(
            f"fp8='delayed' needs saved scales, but the checkpoint {problem}; --fp8 rowwise and "
            "--fp8 tensorwise compute their own"
        )
    return Quantization(recipe, frozenset(names), saved)


def integer_types(quantize: str | None, weights: Iterable[Weight]) -> dict[str, torch.dtype]:
    """By the weight's name. The vocabulary's tables lose too much in 4 bits, and routers in 8."""
    if not quantize:
        return {}
    types = {weight.name: getattr(torch, quantize) for weight in weights if weight.is_quantized}
    return types | dict.fromkeys(("embedding.weight", "output.weight"), torch.int8)


def are_trained(saved: SavedScales) -> bool:
    """Scales start at 1, and stay there unless training ran in FP8."""
    return any(scale != 1 for pair in saved.values() for scale in pair)


def _find_problem(saved: SavedScales, names: Sequence[str]) -> str | None:
    if not are_trained(saved):
        return "has no trained FP8 scales"
    for name in names:
        if name not in saved or not all(0 < scale < math.inf for scale in saved[name]):
            return f"has no usable FP8 scales for {name}"
    return None


class Part(NamedTuple):
    """A canonical module's matrix, or a run of its rows."""

    module: str
    rows: range | None = None  # of this rank's share
    is_transposed: bool = False  # after the rows are taken

    def of(self, tensors: Tensors) -> LazyTensor:
        weight = tensors[f"{self.module}.weight"]
        if self.rows is not None:
            weight = weight.narrow(0, self.rows.start, len(self.rows))
        return weight.transposed() if self.is_transposed else weight


class Matrix(NamedTuple):
    """Parts whose outputs lie end to end or, for a gate and its up half, in turn."""

    parts: tuple[Part, ...]
    is_interleaved: bool = False

    def join(self, pieces: Sequence[LazyTensor]) -> LazyTensor:
        return interleave(*pieces) if self.is_interleaved else concat(pieces)

    def rows_of_parts(self, sizes: Sequence[int]) -> Sequence[Tensor]:
        rows = torch.arange(sum(sizes))
        return rows.view(-1, 2).unbind(1) if self.is_interleaved else rows.split_with_sizes(sizes)


class LoraFactors(NamedTuple):
    """With a group for each of a linear's own groups and each adapter."""

    down: PackedLinear
    up: PackedLinear


@dataclass(eq=False)
class Linear:
    """The weights of one matmul: one matrix, or one for each expert or head."""

    groups: Sequence[Matrix]
    sources: frozenset[str]  # the canonical weights and biases that it is made of
    packed: PackedLinear
    lora: LoraFactors | None = None
    is_table: bool = False  # its rows are only looked up, so LoRA has no matmul to add to


@dataclass(eq=False)
class Vector:
    """Small canonical tensors end to end, in fp32 unless they are integers."""

    names: Sequence[str]
    change: Callable[[LazyTensor], LazyTensor] | None
    values: Tensor

    @property
    def sources(self) -> frozenset[str]:
        return frozenset(self.names)


@dataclass(frozen=True)
class Weights:
    """The part of this rank's weights under one prefix."""

    config: ModelWide
    tensors: Tensors
    ops: Ops
    dtype: torch.dtype | None  # of the matrices; None keeps each as it was saved
    advance: Advance = ignore_progress  # told how many matrix elements were read
    prefix: str = ""
    fp8: Quantization | None = None
    rounded: Mapping[str, torch.dtype] = field(default_factory=dict)  # of `integer_types`
    declared: list[Linear | Vector] = field(default_factory=list)  # so far, under any prefix

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def matrix(self, *modules: str, is_interleaved: bool = False) -> Matrix:
        return Matrix(tuple(Part(self.prefix + module) for module in modules), is_interleaved)

    def linear(self, *modules: str, epilogue: Epilogue = _PLAIN) -> Linear:
        """One matmul that gives the outputs of all `modules`, end to end."""
        return self.grouped_linear([self.matrix(*modules)], epilogue)

    def table(self, module: str) -> Linear:
        """A matrix for `Ops.embed` alone."""
        table = self.linear(module)
        table.is_table = True
        return table

    def linear_of_heads(self, module: str, num_heads: int, is_transposed: bool = False) -> Linear:
        """Each equal run of the module's rows is a matrix of its own."""
        size = self.tensors[f"{self.prefix}{module}.weight"].shape[0] // num_heads
        runs = (range(head * size, (head + 1) * size) for head in range(num_heads))
        parts = (Part(self.prefix + module, rows, is_transposed) for rows in runs)
        return self.grouped_linear([Matrix((part,)) for part in parts])

    def grouped_linear(self, groups: Sequence[Matrix], epilogue: Epilogue = _PLAIN) -> Linear:
        modules = {part.module for group in groups for part in group.parts}
        names = (f"{module}.{kind}" for module in modules for kind in ("weight", "bias"))
        sources = frozenset(name for name in names if name in self.tensors)
        linear = Linear(groups, sources, self.pack(groups, epilogue))
        self.declared.append(linear)
        return linear

    def vector(
        self, *names: str, change: Callable[[LazyTensor], LazyTensor] | None = None
    ) -> Tensor:
        whole_names = [self.prefix + name for name in names]
        vector = Vector(whole_names, change, self.read_vector(whole_names, change))
        self.declared.append(vector)
        return vector.values

    def optional_vector(self, *names: str) -> Tensor | None:
        return self.vector(*names) if names[0] in self else None

    def norm(self, *modules: str, epsilon: float | None = None) -> Norm:
        """Of several modules, their weights end to end."""
        return Norm(
            self.vector(*(f"{module}.weight" for module in modules)),
            self.optional_vector(*(f"{module}.bias" for module in modules)),
            self.config.norm_epsilon if epsilon is None else epsilon,
            centered=self.config.layer_norm,
        )

    def norm_in_runs(self, size: int, *modules: str) -> Norm:
        """For `Ops.norm_heads`, which norms each run of `size` by itself."""
        norm = self.norm(*modules)
        bias = None if norm.bias is None else norm.bias.view(-1, size)
        return replace(norm, weight=norm.weight.view(-1, size), bias=bias)

    def weightless_norm(self, *shape: int, epsilon: float | None = None) -> Norm:
        ones = torch.ones(shape, dtype=torch.float32, device=self.ops.device)
        return Norm(ones, None, self.config.norm_epsilon if epsilon is None else epsilon, False)

    def read_vector(
        self, names: Sequence[str], change: Callable[[LazyTensor], LazyTensor] | None
    ) -> Tensor:
        joined = concat([self.tensors[name] for name in names])
        return self.ops.vector(change(joined) if change else joined)

    def pack(self, groups: Sequence[Matrix], epilogue: Epilogue) -> PackedLinear:
        tensors, fp8 = self.tensors, self.fp8
        weights = [group.join([part.of(tensors) for part in group.parts]) for group in groups]
        biases = [
            group.join([tensors[f"{part.module}.bias"] for part in group.parts])
            for group in groups
            if f"{group.parts[0].module}.bias" in tensors
        ]
        names = [f"{group.parts[0].module}.weight" for group in groups]
        if fp8 and names[0] in fp8.names:
            packed = self.ops.pack_fp8(weights, biases, epilogue, fp8.of(names))
        else:
            dtype = self.rounded.get(names[0], self.dtype)
            packed = self.ops.pack(weights, biases, epilogue, dtype)
        self.advance(sum(weight.numel for weight in weights))
        return packed
