"""Which of a model's matrices run in FP8, and with which scales."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from megarun.model.config import ModelConfig
from megarun.model.schema import weight_shapes
from megarun.ops.types import Fp8, Recipe

logger = logging.getLogger(__name__)

# The input's scale and the weight's, by the weight's canonical name.
SavedScales = Mapping[str, tuple[float, float]]

_PRODUCTS = {"query", "key", "value", "output", "query_down", "latent_down", "gate", "up", "down"}
# Latent attention folds these into its own products, which no recipe quantises.
_ABSORBED = {"key", "value"}


@dataclass(frozen=True)
class Quantization:
    recipe: Recipe
    saved_scales: SavedScales = field(default_factory=dict)

    @property
    def depends_on_batch(self) -> bool:
        return self.recipe == Recipe.TENSORWISE

    def of(self, names: Sequence[str]) -> Fp8:
        """For a product that has one matrix of each name."""
        if self.recipe != Recipe.DELAYED:
            return Fp8(self.recipe)
        return Fp8(self.recipe, [self.saved_scales[name] for name in names])


def is_quantized(config: ModelConfig, name: str) -> bool:
    """As in Transformer Engine: the linear layers inside blocks, but not the routers."""
    if not (name.startswith("layers.") and name.endswith(".weight")):
        return False
    product = name.split(".")[-2]
    return product in _PRODUCTS and not (config.latent and product in _ABSORBED)


def choose_quantization(
    recipe_name: str | None, config: ModelConfig, read_scales: Callable[[], SavedScales]
) -> Quantization | None:
    if not recipe_name:
        return None
    recipe = Recipe[recipe_name.upper()]
    if recipe != Recipe.DELAYED:
        return Quantization(recipe)
    saved = read_scales()
    names = [name for name, _ in weight_shapes(config) if is_quantized(config, name)]
    if problem := _find_problem(saved, names):
        logger.warning("fp8='delayed' runs as 'tensorwise', since the checkpoint %s.", problem)
        return Quantization(Recipe.TENSORWISE)
    return Quantization(recipe, saved)


def _find_problem(saved: SavedScales, names: Sequence[str]) -> str | None:
    # Scales start at 1, and stay there unless training ran in FP8.
    if all(scale == 1 for pair in saved.values() for scale in pair):
        return "has no trained FP8 scales"
    for name in names:
        if name not in saved or not all(0 < scale < math.inf for scale in saved[name]):
            return f"has no usable FP8 scales for {name}"
    return None
