"""From Megatron Core's tensor names to canonical ones."""

import re
from collections.abc import Mapping

from megarun.checkpoint.matching import check_shape
from megarun.checkpoint.rearranging import add_one, unpair_rotary_rows
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.tensors import LazyTensor, concat

EMBEDDING = "embedding.word_embeddings.weight"

_IRRELEVANT = re.compile(r"(optimizer\.|chained_|rng_state|rerun_state|mtp\.).*|.*_extra_state.*")
_STACKED = re.compile(r"decoder\.layers\.(\D.*)")
_NAME = re.compile(r"(?:decoder\.(layers\.\d+\.))?(.*)[._](weight|bias)")
_MODULES = {
    "embedding.word_embeddings": "embedding",
    "embedding.position_embeddings": "positions",
    "decoder.final_layernorm": "final_norm",
    "output_layer": "output",
    "input_layernorm": "attention_norm",
    "self_attention.linear_qkv.layer_norm": "attention_norm",
    "self_attention.linear_qkv": "attention.qkv",
    "self_attention.q_layernorm": "attention.query_norm",
    "self_attention.k_layernorm": "attention.key_norm",
    "self_attention.linear_proj": "attention.output",
    "pre_mlp_layernorm": "mlp_norm",
    "mlp.linear_fc1.layer_norm": "mlp_norm",
    "mlp.linear_fc1": "mlp.up",
    "mlp.linear_fc2": "mlp.down",
}


def is_irrelevant(name: str) -> bool:
    return bool(_IRRELEVANT.fullmatch(name))


def unstack_layers(saved: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A name with no layer number holds every layer, along its first dim."""
    tensors = {}
    for name, tensor in saved.items():
        if (stacked := _STACKED.fullmatch(name)) and tensor.shape and tensor.numel:
            for layer in range(tensor.shape[0]):
                tensors[f"decoder.layers.{layer}.{stacked[1]}"] = tensor.select(layer)
        else:
            tensors[name] = tensor
    return tensors


def to_canonical(
    tensors: Mapping[str, LazyTensor], config: ModelConfig, args: SavedSettings
) -> dict[str, LazyTensor]:
    """A tensor that is not recognised keeps its name."""
    is_zero_centered = args.get(bool, "apply_layernorm_1p", "layernorm_zero_centered_gamma")
    rotary = config.layers[0].rotary
    num_paired = rotary.num_dims if rotary and args.get(bool, "rotary_interleaved") else 0
    weights: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        match = _NAME.fullmatch(name)
        if not match or match[2] not in _MODULES:
            weights[name] = tensor
            continue
        layer, module, kind = match[1] or "", _MODULES[match[2]], match[3]
        parts = {module: tensor}
        if module == "attention.qkv":
            parts = _split_qkv(name, tensor, config)
        elif module == "mlp.up" and config.gated:
            check_shape(name, tensor, 2 * config.mlp_size, *tensor.shape[1:])
            parts = dict(zip(("mlp.gate", "mlp.up"), tensor.chunks(2), strict=True))
        for module, part in parts.items():
            if is_zero_centered and module.endswith("norm") and kind == "weight":
                part = add_one(part)
            if num_paired and module.startswith(("attention.query", "attention.key")):
                part = unpair_rotary_rows(part, config.head_size, num_paired)
            if weights.setdefault(f"{layer}{module}.{kind}", part) is not part:
                raise CheckpointError(f"{name} is saved under two names")
    return weights


def _split_qkv(name: str, fused: LazyTensor, config: ModelConfig) -> dict[str, LazyTensor]:
    """Each group's rows are its query heads, then its key, then its value."""
    size = config.head_size
    query_rows = config.num_heads // config.num_groups * size
    check_shape(name, fused, config.num_groups * (query_rows + 2 * size), *fused.shape[1:])
    groups = fused.chunks(config.num_groups)
    runs = {"query": (0, query_rows), "key": (query_rows, size), "value": (query_rows + size, size)}
    return {
        f"attention.{part}": concat([group.narrow(0, *run) for group in groups])
        for part, run in runs.items()
    }
