"""A model as Megatron Core would hold it in one process."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from megarun.tensors import LazyTensor

EMBEDDING = "embedding.word_embeddings.weight"
POSITIONS = "embedding.position_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
OUTPUT = "output_layer.weight"
FREQUENCIES = "rotary_pos_emb.inv_freq"
EXTRA_STATE = "._extra_state"

_WRAPPERS = re.compile(r"((model|module)\.)*")
_TRAINING_ONLY = re.compile(
    r"(optimizer|opt_param_scheduler|mtp|mtp_layers)\..*|(chained_|rng_state|rerun_state).*"
    r"|(.*\.)?_extra_state|.*\.router\.local_tokens_per_expert"
    r"|.*attention\.rotary_emb\.inv_freq"  # Pai-Megatron-Patch's copies of what the settings give
)


@dataclass(frozen=True)
class SavedModel:
    """Tensors are whole, and named `decoder.layers.3.mlp.experts.5.linear_fc1.weight` and so on.

    A gated `linear_fc1` is every gate row, then every up row. Unknown names are kept as they are.
    """

    tensors: Mapping[str, LazyTensor]
    ignored: Sequence[str] = ()
    layout: Mapping[str, int] = field(default_factory=dict)  # where the files show it
    # By module, each rank's `_extra_state`: a blob that holds it, or the unpickled value.
    extra_states: Mapping[str, Sequence[object]] = field(default_factory=dict)
    precore_layers: str | None = None  # who built the layers: "megatron" or "transformer_engine"


def unwrapped(name: str) -> str:
    """Without the prefixes that training wrappers add."""
    return _WRAPPERS.sub("", name, count=1)


def is_training_only(name: str) -> bool:
    # The whole name counts: an optimizer's keys end with those of the model.
    return bool(_TRAINING_ONLY.fullmatch(name))
