"""A model as Megatron Core would hold it in one process, whatever names it was saved under."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from megarun.tensors import LazyTensor, concat

EMBEDDING = "embedding.word_embeddings.weight"
POSITIONS = "embedding.position_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
OUTPUT = "output_layer.weight"
FREQUENCIES = "rotary_pos_emb.inv_freq"
EXTRA_STATE = "._extra_state"

_WRAPPERS = re.compile(r"((model|module)\.)*")
_TRAINING_ONLY = re.compile(
    r"(optimizer|opt_param_scheduler|mtp_layers)\..*|(chained_|rng_state|rerun_state).*"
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

    @property
    def num_embedding_rows(self) -> int:
        """0 if it has no embedding, which a later check reports."""
        table = self.tensors.get(EMBEDDING)
        return table.shape[0] if table and table.shape else 0


def unwrapped(name: str) -> str:
    """Without the prefixes that training wrappers add."""
    return _WRAPPERS.sub("", name, count=1)


def is_training_only(name: str) -> bool:
    # The whole name counts: an optimizer's keys end with those of the model.
    return bool(_TRAINING_ONLY.fullmatch(name))


# Applied in order.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^language_model\.(encoder|transformer)\.", "decoder."),
        (r"^language_model\.(?!decoder\.)", ""),
        (r"^word_embeddings(_for_head)?\.", "output_layer."),
        (r"^(decoder\.)?final_(layer)?norm\.", "decoder.final_layernorm."),
        (r"\.conv1d_(weight|bias)", r".conv1d.\1"),
        (r"^(mtp\.layers\.\d+)\.transformer_layer\.", r"\1.mtp_model_layer."),
        (r"\.input_norm\.", ".input_layernorm."),
        (r"\.post_(attention|self_attn)_(layer)?norm\.", ".pre_mlp_layernorm."),
        (r"\.attention\.", ".self_attention."),
        (r"attention\.(query_key_value|layernorm_qkv)\.", "attention.linear_qkv."),
        (r"attention\.(dense|proj)\.", "attention.linear_proj."),
        (r"\.mlp\.dense_h_to_4h\.", ".mlp.linear_fc1."),
        (r"\.mlp\.dense_h_to_4h_2\.(weight|bias)$", r".mlp.linear_fc1.\1_v"),
        (r"\.mlp\.dense_4h_to_h\.", ".mlp.linear_fc2."),
        (r"\.layernorm_mlp\.layer_norm_", ".pre_mlp_layernorm."),
        (r"\.layernorm_mlp\.fc([12])_", r".mlp.linear_fc\1."),
        # Pai-Megatron-Patch's older copies of the model.
        (r"\.mlp\.shared_expert\.", ".mlp.shared_experts."),
        (r"\.mlp\.shared_expert_gate\.weight$", ".mlp.shared_experts.gate_weight"),
        # The spellings of one numbered expert.
        (r"\.experts\.(local_)?experts\.(?=\d)", ".experts."),
        (r"\.experts\.(linear_fc[12]\.(?:weight|bias))(\d+)(_[wv])?$", r".experts.\2.\1\3"),
    )
]
_UP_HALF = re.compile(r"(.*\.linear_fc1\.(?:weight|bias))_v")


def to_core_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def join_glu_halves(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Some writers keep the gate in `linear_fc1.weight_w`, and the rest in `weight_v`."""
    joined = dict(tensors)
    for name, up in tensors.items():
        if half := _UP_HALF.fullmatch(name):
            gate_name = next((n for n in (half[1], f"{half[1]}_w") if n in tensors), None)
            if gate_name and up.shape and tensors[gate_name].shape == up.shape:
                joined[half[1]] = concat([joined.pop(gate_name), joined.pop(name)])
    return joined
