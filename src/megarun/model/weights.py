"""Reading canonical weights into the form that the operations take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from megarun.model.config import ModelConfig
from megarun.ops.reference import Ops
from megarun.ops.types import Epilogue, Matrices, Norm
from megarun.progress import Advance, ignore_progress
from megarun.tensors import LazyTensor, concat, interleave

_PLAIN = Epilogue()


class Affine(NamedTuple):
    """A weight and its bias, not yet read."""

    weight: LazyTensor
    bias: LazyTensor | None = None


def stack_outputs(*parts: Affine) -> Affine:
    """One product that gives the outputs of several, end to end."""
    biases = [part.bias for part in parts if part.bias]
    return Affine(concat([part.weight for part in parts]), concat(biases) if biases else None)


def alternate_outputs(even: Affine, odd: Affine) -> Affine:
    """One product that gives the outputs of two, in turn."""
    bias = interleave(even.bias, odd.bias) if even.bias and odd.bias else None
    return Affine(interleave(even.weight, odd.weight), bias)


@dataclass(frozen=True)
class Weights:
    """The part of a model's weights under one prefix."""

    config: ModelConfig
    tensors: Mapping[str, LazyTensor]
    ops: Ops
    dtype: torch.dtype | None  # of the matrices; None keeps each as it was saved
    advance: Advance = ignore_progress  # told how many matrix elements were read
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str) -> LazyTensor | None:
        return self.tensors.get(self.prefix + name)

    def affine(self, name: str) -> Affine:
        return Affine(self.tensors[f"{self.prefix}{name}.weight"], self.get(f"{name}.bias"))

    def pack(self, groups: Sequence[Affine], epilogue: Epilogue = _PLAIN) -> Matrices:
        weights = [group.weight for group in groups]
        biases = [group.bias for group in groups if group.bias]
        matrices = self.ops.pack(weights, biases, epilogue, self.dtype)
        self.advance(sum(weight.numel for weight in weights))
        return matrices

    def matrix(self, name: str, epilogue: Epilogue = _PLAIN) -> Matrices:
        return self.pack([self.affine(name)], epilogue)

    def norm(self, name: str, epsilon: float | None = None) -> Norm:
        weight, bias = self.affine(name)
        return Norm(
            self.ops.vector(weight),
            self.ops.vector(bias) if bias else None,
            self.config.norm_epsilon if epsilon is None else epsilon,
            centered=self.config.layer_norm,
        )
