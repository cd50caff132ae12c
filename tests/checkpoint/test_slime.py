"""Saves under the specs of slime's plugins, with the tensor names that their modules have."""

import json
import re
from argparse import Namespace

import pytest
import torch
from torch.distributed import checkpoint as distributed

import megarun
from support import twins

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

ARGS = {
    "num_layers": 3,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 16,
    "vocab_size": 96,
    "max_position_embeddings": 128,
    "position_embedding_type": "rope",
    "rotary_percent": 0.5,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-6,
    "swiglu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
}
QWEN = {
    "qk_layernorm": True,
    "apply_layernorm_1p": True,
    "rotary_percent": 0.25,
    "use_gated_attention": True,
    "attention_output_gate": True,
    "linear_key_head_dim": 128,  # Megatron's default, which the plugin never reads
}
CASES = {
    "glm4": {
        "spec": ["slime_plugins.models.glm4", "get_glm_spec"],
        "norm_epsilon": 1.5625e-7,
        "post_self_attn_layernorm": True,
        "post_mlp_layernorm": True,
        "rotary_interleaved": True,
    },
    "minimax_m2": {
        "spec": ["slime_plugins.models.minimax_m2", "get_minimax_m2_layer_spec"],
        "rotary_base": 5e6,
        "qk_layernorm": True,
        "num_experts": 10,
        "moe_router_topk": 8,
    },
    "qwen3_5_text": {"spec": ["slime_plugins.models.qwen3_5", "get_qwen3_5_spec"], **QWEN},
    "qwen3_next": {"spec": ["slime_plugins.models.qwen3_next", "get_qwen3_next_spec"], **QWEN},
}
RENAMES = {
    "model.embed_tokens": "embedding.word_embeddings",
    "model.norm": "decoder.final_layernorm",
    "model.layers": "decoder.layers",
    "lm_head": "output_layer",
    "linear_attn": "self_attention.linear_attn",
    "self_attn.o_proj": "self_attention.linear_proj",
    "post_attention_layernorm": "pre_mlp_layernorm",
    "mlp.gate_up_proj": "mlp.linear_fc1",
    "mlp.down_proj": "mlp.linear_fc2",
    "mlp.gate.": "mlp.router.",
    "mlp.e_score_correction_bias": "mlp.router.expert_bias",
}


def under_slimes_names(state, case):
    tensors, norm = {}, "norm" if case == "minimax_m2" else "layernorm"
    for name, tensor in state.items():
        if re.search(r"\.([kv]|gate)_proj\.", name):
            continue
        if ".q_proj." in name:
            parts = [
                state[name.replace("q_proj", f"{it}_proj")].unflatten(0, (2, -1)) for it in "qkv"
            ]
            if "qwen" in case:  # from each head's query and gate, to a group's queries, then gates
                parts[0] = parts[0].view(2, 2, 2, 16, -1).transpose(1, 2).flatten(1, 3)
            name = name.replace("self_attn.q_proj", "self_attention.linear_qkv")
            tensor = torch.cat(parts, 1).flatten(0, 1)
        elif ".up_proj." in name:
            tensor = torch.cat([state[name.replace("up_proj", "gate_proj")], tensor])
            name = name.replace("up_proj", "linear_fc1")
        elif name.replace("input_layernorm", "linear_attn.norm") in state.keys() - {name}:
            name = name.replace("input_layernorm", "self_attention.input_layernorm")
        name = name.replace("experts.gate_up_proj", "experts.experts.linear_fc1.weight")
        name = name.replace("experts.down_proj", "experts.experts.linear_fc2.weight")
        name = re.sub(r"self_attn\.([qk])_norm", rf"self_attention.\1_{norm}", name)
        for theirs, own in RENAMES.items():
            name = name.replace(theirs, own)
        tensors[name] = tensor
    return tensors


def save(case, folder):
    model = twins.build(case, **({"mlp_only_layers": [0, 1, 2]} if case == "qwen3_next" else {}))
    model.config.save_pretrained(folder / "release")
    args = ARGS | CASES[case] | {"hf_checkpoint": str(folder / "release")}
    iteration = folder / "iter_0000001"
    distributed.save(under_slimes_names(model.state_dict(), case), checkpoint_id=iteration)
    torch.save({"args": Namespace(**args), "checkpoint_version": 3.0}, iteration / "common.pt")
    (iteration / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return model, iteration


@pytest.mark.parametrize("case", CASES)
def test_a_save_gives_the_logits_of_the_release(case, tmp_path):
    model, path = save(case, tmp_path)
    config = {"moe_router_score_function": "sigmoid"} if case == "minimax_m2" else {}
    twins.assert_matches(path, model, config=config)


def test_sizes_are_not_guessed_when_the_release_has_moved(tmp_path):
    model, path = save("qwen3_5_text", tmp_path)
    moved = (tmp_path / "release").rename(tmp_path / "moved")
    with pytest.raises(megarun.MegarunError, match="--set hf_checkpoint="):
        megarun.load(path)
    twins.assert_matches(path, model, config={"hf_checkpoint": str(moved)})
