"""From transformers' tensor names to canonical ones."""

import re
from collections.abc import Mapping

from megarun.checkpoint.matching import check_shape
from megarun.model.config import ModelConfig
from megarun.tensors import LazyTensor

_BUFFERS = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_NAME = re.compile(r"(?:model\.|transformer\.)?(?:(?:layers|h)\.(\d+)\.)?(.*)\.(weight|bias)")
_MODULES = {
    "embed_tokens": "embedding",
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.down_proj": "mlp.down",
    "norm": "final_norm",
    "lm_head": "output",
    # GPT-2
    "wte": "embedding",
    "wpe": "positions",
    "ln_1": "attention_norm",
    "attn.c_attn": "attention.qkv",
    "attn.c_proj": "attention.output",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp.up",
    "mlp.c_proj": "mlp.down",
    "ln_f": "final_norm",
}


def is_irrelevant(name: str, config: ModelConfig) -> bool:
    return bool(_BUFFERS.fullmatch(name)) or (config.tied_output and name == "lm_head.weight")


def to_canonical(tensors: Mapping[str, LazyTensor], config: ModelConfig) -> dict[str, LazyTensor]:
    """A tensor that is not recognised keeps its name."""
    weights = {}
    for name, tensor in tensors.items():
        match = _NAME.fullmatch(name)
        if not match or match[2] not in _MODULES:
            weights[name] = tensor
            continue
        layer, module, kind = (
            f"layers.{match[1]}." if match[1] else "",
            _MODULES[match[2]],
            match[3],
        )
        if ".c_" in match[2] and kind == "weight":  # GPT-2's matrices are [inputs, outputs]
            tensor = tensor.transposed()
        if module == "attention.qkv":
            check_shape(name, tensor, 3 * config.hidden_size, *tensor.shape[1:])
            for part, rows in zip(("query", "key", "value"), tensor.chunks(3), strict=True):
                weights[f"{layer}attention.{part}.{kind}"] = rows
        else:
            weights[f"{layer}{module}.{kind}"] = tensor
    return weights
