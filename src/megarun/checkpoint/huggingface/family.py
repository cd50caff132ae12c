"""How a family of Hugging Face models is described, and its settings looked up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.errors import CheckpointError
from megarun.ops.types import Activation

T = TypeVar("T")


class Saved(NamedTuple):
    """A setting that config.json holds."""

    default: Any = None  # when it is absent, which is not the same as null; or a function
    spellings: tuple[str, ...] = ()  # if not the name that it has in the table


# An export takes the first name of its activation.
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_accurate": Activation.GELU_TANH,
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
    "relu2": Activation.SQUARED_RELU,
}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    # Each is `Saved`, fixed, or a function of the `FamilySettings`. One that is not listed is off.
    settings: Mapping[str, Any]
    modules: Mapping[str, str]  # canonical name -> saved name; `#` is a layer's or expert's number
    # Pieces of the names that transformers uses in memory, and what the releases have instead.
    other_names: Mapping[str, str] = field(default_factory=dict)
    # Settings that would change the maths, with the values that leave it as described here.
    refused: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    required: tuple[str, ...] = ()  # settings that must not be false
    local_layer_type: str = "sliding_attention"  # what `layer_types` may have besides full ones
    is_exported: bool = True  # false if transformers has no class of its own for it
    activations: Mapping[str, Activation] = field(default_factory=lambda: ACTIVATIONS)
    # Without `layer_types`: is this layer windowed, given `max_window_layers`?
    is_windowed: Callable[[int, int], bool] = lambda index, limit: index >= limit
    needs_whole_heads: bool = False  # transformers insists that the heads divide the hidden size


@dataclass(frozen=True)
class FamilySettings:
    """A config.json as its family reads it."""

    family: Family
    saved: SavedSettings
    is_multimodal: bool = False
    num_predictors: int = 0  # depths of multi-token prediction

    def get(self, kind: type[T], name: str) -> T | None:
        setting: Any = self.family.settings.get(name)
        if not isinstance(setting, Saved):
            fixed: T | None = setting(self) if callable(setting) else setting
            return fixed
        spellings = self.spellings(name)
        default = None if any(map(self.saved.mentions, spellings)) else setting.default
        return self.saved.get(
            kind, *spellings, default=default(self) if callable(default) else default
        )

    def require(self, kind: type[T], name: str) -> T:
        value = self.get(kind, name)
        return self.saved.require(kind, *self.spellings(name)) if value is None else value

    def is_on(self, name: str) -> bool:
        return bool(self.get(bool, name))

    def unsupported(self, name: str) -> CheckpointError:
        spellings = self.spellings(name)
        return self.saved.unsupported(next(filter(self.saved.mentions, spellings), spellings[0]))

    def spellings(self, name: str) -> tuple[str, ...]:
        setting = self.family.settings.get(name)
        return setting.spellings if isinstance(setting, Saved) and setting.spellings else (name,)
