"""From the tensor names of pre-core Megatron, NeMo and the forks to Megatron Core's."""

import re
from collections.abc import Mapping

from megarun.tensors import LazyTensor, concat

# Applied in order.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^language_model\.(encoder|transformer)\.", "decoder."),
        (r"^language_model\.(?!decoder\.)", ""),
        (r"^word_embeddings(_for_head)?\.", "output_layer."),
        (r"^(decoder\.)?final_(layer)?norm\.", "decoder.final_layernorm."),
        (r"\.input_norm\.", ".input_layernorm."),
        (r"\.post_attention_(layer)?norm\.", ".pre_mlp_layernorm."),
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
