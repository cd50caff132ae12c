"""Reading canonical weights into the form that the operations take."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.ops.interface import Ops
from megarun.ops.types import Epilogue, Fp8, Norm, PackedLinear, Recipe
from megarun.tensors import LazyTensor, concat, interleave
from megarun.util import Advance, ignore_progress

# The input's scale and the weight's, by the weight's canonical name.
SavedScales = Mapping[str, tuple[float, float]]

_PLAIN = Epilogue()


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
    recipe_name: str | None, config: ModelConfig, read_scales: Callable[[], SavedScales]
) -> Quantization | None:
    if not recipe_name:
        return None
    recipe = Recipe[recipe_name.upper()]
    names = [weight.name for weight in config.weights() if weight.is_quantized]
    if recipe != Recipe.DELAYED:
        return Quantization(recipe, frozenset(names))
    saved = read_scales()
    if problem := _find_problem(saved, names):
        raise CheckpointError(
            f"fp8='delayed' needs saved scales, but the checkpoint {problem}; --fp8 rowwise and "
            "--fp8 tensorwise compute their own"
        )
    return Quantization(recipe, frozenset(names), saved)


def integer_types(quantize: str | None, config: ModelConfig) -> dict[str, torch.dtype]:
    """By the weight's name. The vocabulary's tables lose too much in 4 bits, and routers in 8."""
    if not quantize:
        return {}
    weights = (*config.weights(), *config.mtp_weights())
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


class Affine(NamedTuple):
    """A weight and its bias, not yet read."""

    weight: LazyTensor
    bias: LazyTensor | None = None
    name: str = ""  # the weight's canonical name; of its first part, if it joins several


def stack_outputs(*parts: Affine) -> Affine:
    """One matmul that gives the outputs of several, end to end."""
    biases = [part.bias for part in parts if part.bias]
    weight = concat([part.weight for part in parts])
    return Affine(weight, concat(biases) if biases else None, parts[0].name)


def alternate_outputs(even: Affine, odd: Affine) -> Affine:
    """One matmul that gives the outputs of two, in turn."""
    bias = interleave(even.bias, odd.bias) if even.bias and odd.bias else None
    return Affine(interleave(even.weight, odd.weight), bias, even.name)


@dataclass(frozen=True)
class Weights:
    """The part of a model's weights under one prefix."""

    config: ModelConfig
    tensors: Mapping[str, LazyTensor]
    ops: Ops
    dtype: torch.dtype | None  # of the matrices; None keeps each as it was saved
    advance: Advance = ignore_progress  # told how many matrix elements were read
    prefix: str = ""
    fp8: Quantization | None = None
    rounded: Mapping[str, torch.dtype] = field(default_factory=dict)  # of `integer_types`
    packer: "Callable[[Packing], PackedLinear] | None" = None  # is asked instead of `Packing.read`

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str) -> LazyTensor | None:
        return self.tensors.get(self.prefix + name)

    def affine(self, name: str) -> Affine:
        weight_name = f"{self.prefix}{name}.weight"
        return Affine(self.tensors[weight_name], self.get(f"{name}.bias"), weight_name)

    def pack(self, groups: Sequence[Affine], epilogue: Epilogue = _PLAIN) -> PackedLinear:
        packing = Packing(self, groups, epilogue)
        return self.packer(packing) if self.packer else packing.read()

    def matrix(self, name: str, epilogue: Epilogue = _PLAIN) -> PackedLinear:
        return self.pack([self.affine(name)], epilogue)

    def norm(self, name: str, epsilon: float | None = None) -> Norm:
        weight, bias, _ = self.affine(name)
        return Norm(
            self.ops.vector(weight),
            self.ops.vector(bias) if bias else None,
            self.config.norm_epsilon if epsilon is None else epsilon,
            centered=self.config.layer_norm,
        )


class Packing(NamedTuple):
    """One matmul's matrices, not yet read."""

    weights: Weights
    groups: Sequence[Affine]
    epilogue: Epilogue

    def read(self) -> PackedLinear:
        ops, fp8 = self.weights.ops, self.weights.fp8
        weights = [group.weight for group in self.groups]
        biases = [group.bias for group in self.groups if group.bias]
        if fp8 and self.groups[0].name in fp8.names:
            how = fp8.of([group.name for group in self.groups])
            matrices = ops.pack_fp8(weights, biases, self.epilogue, how)
        else:
            dtype = self.weights.rounded.get(self.groups[0].name, self.weights.dtype)
            matrices = ops.pack(weights, biases, self.epilogue, dtype)
        self.weights.advance(sum(weight.numel for weight in weights))
        return matrices
