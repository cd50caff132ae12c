"""Usage: compressed_tensors_sample.py OUT.safetensors

A matrix in each of compressed-tensors' usual schemes, and what that library restores from it.
"""

import sys

import torch
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization import initialize_module_for_quantization
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from safetensors.torch import save_file

SCHEMES = "W4A16 W4A16_ASYM W8A16 W8A8 FP8 FP8_DYNAMIC FP8_BLOCK NVFP4 MXFP4A16".split()

torch.manual_seed(0)
torch.set_grad_enabled(False)
tensors, metadata = {}, {}
for name in SCHEMES:
    scheme = preset_name_to_scheme(name, ["Linear"])
    if scheme.weights.block_structure:
        scheme.weights.block_structure = [4, 32]
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = 32
    linear = torch.nn.Linear(64, 12, bias=False, dtype=torch.bfloat16)
    linear.weight.normal_()
    initialize_module_for_quantization(linear, scheme)
    scale = linear.weight_scale
    scale.copy_(torch.rand(scale.shape) * 0.3 + 0.1)
    if name == "MXFP4A16":
        scale.copy_(scale.log2().round().exp2())
    if name == "NVFP4":
        linear.weight_global_scale.fill_(0.7)
    if not scheme.weights.symmetric:
        linear.weight_zero_point.random_(-3, 4)
    compress_module(linear)
    saved = linear.state_dict()
    tensors |= {f"{name}.{n}": t.clone() for n, t in saved.items() if n.startswith("weight")}
    decompress_module(linear)
    tensors[f"{name}.restored"] = linear.weight.data.contiguous()
    metadata[name] = scheme.weights.model_dump_json(
        include={"num_bits", "group_size", "block_structure"}
    )
save_file({name: t.contiguous() for name, t in tensors.items()}, sys.argv[1], metadata)
