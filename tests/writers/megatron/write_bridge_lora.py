"""python write_bridge_lora.py BASE_FIXTURE OUT_DIR

Has Bridge put LoRA and canonical LoRA on the model in BASE_FIXTURE/hf, over two ranks, and save
them as its trainer does. The run_config.yaml has only the sections that concern an adapter.
"""

import importlib
import os
import sys
from pathlib import Path

import write_modern_bridge  # isort: skip  # it makes Bridge importable on a CPU

import cpu

import gpu_libraries
import reference
import torch
import yaml
from megatron.bridge.peft.canonical_lora import CanonicalLoRA
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training.checkpointing import apply_peft_adapter_filter_to_state_dict
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.utils.yaml_utils import safe_yaml_representers
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.utils import unwrap_model
from safetensors.torch import load_file, save_file

ADAPTERS = {"lora": LoRA, "canonical": CanonicalLoRA}


def with_the_norms_output(layer, x, **_):
    """As Transformer Engine's layer does when an adapter asks for it."""
    norm = layer.layer_norm_weight, layer.layer_norm_bias, layer.eps, layer.zero_centered_gamma
    normed = gpu_libraries.normalise(x, *norm)
    result = gpu_libraries.Linear.forward(layer, normed)
    if not getattr(layer, "return_layernorm_output", False):
        return result
    return (*result, normed) if isinstance(result, tuple) else (result, normed)


def write(kind, out):
    RotaryEmbedding._get_cached_emb = lambda self, n, at, *_: self._get_emb_and_scale(n, at)
    gpu_libraries.LayerNormLinear.forward = with_the_norms_output
    recipe = {"provider": {"tensor_model_parallel_size": 2}, "as_provider": True}
    in_float32 = {"bf16": False, "params_dtype": torch.float32, "pipeline_dtype": torch.float32}
    _, _, chunks = write_modern_bridge.build(recipe, True, sequence_parallel=False, **in_float32)
    expected = load_file("expected.safetensors")
    ids, vocab = expected["input_ids"][:1, :12].contiguous(), expected["logits"].shape[2]
    plain = reference.forward(unwrap_model(chunks), ids)[:, :, :vocab]
    torch.testing.assert_close(plain, expected["logits"][:1, :12], atol=1e-4, rtol=0)
    peft = kind(dim=4, alpha=6)
    (chunk,) = unwrap_model(peft(chunks))
    peft.set_params_to_save(chunk)
    torch.manual_seed(torch.distributed.get_rank())
    for name, parameter in chunk.named_parameters():
        if ".adapter." in name:
            parameter.data.normal_(0, 0.15)

    metadata = {"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": chunk.sharded_state_dict(metadata=metadata)}
    save = out / "iter_0000010"
    save.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(apply_peft_adapter_filter_to_state_dict(state, peft), str(save))
    logits = reference.forward([chunk.eval()], ids)[:, :, :vocab].contiguous()
    if torch.distributed.get_rank() == 0:
        save_file({"input_ids": ids, "logits": logits}, out / "expected.safetensors")
        sections = {
            "checkpoint": {"pretrained_checkpoint": f"/models/{Path.cwd().name}"},
            "peft": ConfigContainer._convert_value_to_dict(peft),
        }
        with safe_yaml_representers():
            (save / "run_config.yaml").write_text(yaml.safe_dump(sections))
        (out / "latest_checkpointed_iteration.txt").write_text("10")


if __name__ == "__main__":
    base, out = (Path(argument).resolve() for argument in sys.argv[1:])
    os.chdir(base)
    importlib.import_module("megatron.bridge.models.qwen.qwen3_bridge")
    for name, kind in ADAPTERS.items():
        cpu.run_ranks(2, write, kind, out / f"bridge-{name}")
