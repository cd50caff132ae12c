"""How a family of Hugging Face models is described, and its settings looked up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.ops.types import Activation

T = TypeVar("T")

# transformers' names in `layer_types`.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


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
    local_layer_type: str = SLIDING  # what `layer_types` may have besides full ones
    is_exported: bool = True  # false if transformers has no class of its own for it
    activations: Mapping[str, Activation] = field(default_factory=lambda: ACTIVATIONS)
    # Without `layer_types`: is this layer windowed, given `max_window_layers`?
    is_windowed: Callable[[int, int], bool] = lambda index, limit: index >= limit
    needs_whole_heads: bool = False  # transformers insists that the heads divide the hidden size
    copies: tuple[str, ...] = ()  # settings that are harmless where nothing reads them
    # The settings that differ in a layer, given its index and every layer's type.
    in_layer: Callable[["FamilySettings", int, list[str]], dict[str, Any]] | None = None
    # Adds what only this family's code has to the model that the usual settings describe.
    own_maths: Callable[["FamilySettings", ModelConfig], ModelConfig] | None = None
    # What an export must say in the family's own way, where its settings are derived.
    written: Callable[[ModelConfig], dict[str, Any]] | None = None
    # Why Megatron's tensors under its config.json would not give the model that was trained.
    megatron_differs: str = ""


@dataclass(frozen=True)
class FamilySettings:
    """A config.json as its family reads it."""

    family: Family
    saved: SavedSettings
    is_multimodal: bool = False
    num_mtp_layers: int = 0  # depths of multi-token prediction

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

    def by_layer(self, name: str, count: int, allowed: tuple[Any, ...]) -> list[Any] | None:
        values = self.get(list, name)
        if values is not None and len(values) != count:
            raise CheckpointError(f"{name} has {len(values)} entries for {count} layers")
        if any(value not in allowed for value in values or ()):
            raise self.unsupported(name)
        return values

    def with_fixed(self, values: Mapping[str, Any]) -> "FamilySettings":
        return replace(
            self, family=replace(self.family, settings={**self.family.settings, **values})
        )

    def is_on(self, name: str) -> bool:
        return bool(self.get(bool, name))

    def unsupported(self, name: str) -> CheckpointError:
        spellings = self.spellings(name)
        return self.saved.unsupported(next(filter(self.saved.mentions, spellings), spellings[0]))

    def spellings(self, name: str) -> tuple[str, ...]:
        setting = self.family.settings.get(name)
        return setting.spellings if isinstance(setting, Saved) and setting.spellings else (name,)


def like(
    parent: Family,
    model_type: str,
    architecture: str,
    settings: Mapping[str, Any],
    modules: Mapping[str, str] | None = None,
    **rest: Any,
) -> Family:
    return replace(
        parent,
        model_type=model_type,
        architecture=architecture,
        settings={**parent.settings, **settings},
        modules={**parent.modules, **(modules or {})},
        **rest,
    )


def without_mtp(family: Family) -> Family:
    """For those whose layers of multi-token prediction differ from megarun's, and are not read."""
    modules = {ours: it for ours, it in family.modules.items() if not ours.startswith("mtp_layers")}
    return replace(family, modules=modules)


def in_layer(names: Mapping[str, str], prefix: str = "model.layers") -> dict[str, str]:
    return {f"layers.#.{ours}": f"{prefix}.#.{theirs}" for ours, theirs in names.items()}


def mlp_modules(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{part}": f"{theirs}.{part}_proj" for part in ("gate", "up", "down")}


def mtp_modules(prefix: str, *names: str, layers: str = "") -> dict[str, str]:
    """`names` are of the embedding's norm, the hidden state's, the join and the last norm."""
    ours = ("embedding_norm", "hidden_norm", "join", "final_norm")
    modules = {f"mtp_layers.#.{own}": f"{prefix}.{it}" for own, it in zip(ours, names, strict=True)}
    return modules | {"mtp_layers.#.layers": layers or prefix}


def fused(slot: str, theirs: str, *parts: str) -> dict[str, str]:
    return {f"{slot}.{part}": theirs for part in parts or ("query", "key", "value")}


def biases(saved: Saved, *names: str) -> dict[str, Saved]:
    return dict.fromkeys(("qkv_bias", "attention_output_bias", *names), saved)


def share_of_rotary_dim(settings: FamilySettings) -> float:
    """For families whose releases give either that or a `partial_rotary_factor`."""
    head_dim = max(1, settings.require(int, "head_dim"))
    return (settings.get(int, "rotary_dim") or head_dim) / head_dim


MTP_COUNT = ("num_nextn_predict_layers", "num_mtp_layers")
ATTENTION_BIAS = biases(Saved(False, ("attention_bias",)))

BASE = Family(
    model_type="",
    architecture="",
    settings={
        "vocab_size": Saved(),
        "num_hidden_layers": Saved(),
        "hidden_size": Saved(),
        "intermediate_size": Saved(),
        "num_attention_heads": Saved(),
        "num_key_value_heads": Saved(),
        "head_dim": Saved(),
        "max_position_embeddings": Saved(32768),
        "tie_word_embeddings": Saved(False),
        "norm_epsilon": Saved(1e-6, ("rms_norm_eps",)),
        "hidden_act": Saved("silu"),
        "rope_theta": Saved(10000.0),
        "num_nextn_predict_layers": Saved(0, MTP_COUNT),
        "gated": True,
        "scale_attn_weights": True,
        "use_sliding_window": True,
    },
    modules={
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "output": "lm_head",
        **mtp_modules("model.layers.#", "enorm", "hnorm", "eh_proj", "shared_head.norm"),
        **in_layer(
            {
                "attention_norm": "input_layernorm",
                "attention.query": "self_attn.q_proj",
                "attention.key": "self_attn.k_proj",
                "attention.value": "self_attn.v_proj",
                "attention.output": "self_attn.o_proj",
                "attention.query_norm": "self_attn.q_norm",
                "attention.key_norm": "self_attn.k_norm",
                "mlp_norm": "post_attention_layernorm",
                "mlp.router": "mlp.gate",
                "mlp.router.choice_bias": "mlp.gate.e_score_correction_bias",
                **mlp_modules("mlp.shared", "mlp.shared_experts"),
                **mlp_modules("mlp", "mlp"),
                **mlp_modules("mlp.experts.#", "mlp.experts.#"),
            }
        ),
    },
)
