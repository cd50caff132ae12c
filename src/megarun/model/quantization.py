"""Which of a model's matrices run in FP8, with which scales, and which are rounded to integers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.ops.types import Fp8, Recipe

# The input's scale and the weight's, by the weight's canonical name.
SavedScales = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Quantization:
    recipe: Recipe
    names: frozenset[str]  # of the weights that it applies to
    saved_scales: SavedScales = field(default_factory=dict)

    @property
    def depends_on_batch(self) -> bool:
        return self.recipe == Recipe.TENSORWISE

    def of(self, names: Sequence[str]) -> Fp8:
        """For a product that has one matrix of each name."""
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
    weights = (*config.weights(), *config.predictor_weights())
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
