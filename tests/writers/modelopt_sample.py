"""Writes tests/checkpoint/modelopt.safetensors. It needs nvidia-modelopt, and no GPU.

Each format has the tensors that Model Optimizer exports, and what it restores from them.
"""

from pathlib import Path

import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

weight = torch.randn(10, 48, generator=torch.Generator().manual_seed(0))
codes, scales, overall = NVFP4QTensor.quantize(weight, 16)
tensors = {
    "nvfp4.weight": codes._quantized_data,
    "nvfp4.weight_scale": scales,
    "nvfp4.weight_scale_2": overall,
    "nvfp4.restored": codes.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16}),
}
for name, axis in (("fp8", None), ("fp8_by_row", 0)):
    codes, scales = FP8QTensor.quantize(weight, axis=axis)
    tensors[f"{name}.weight"] = codes._quantized_data
    tensors[f"{name}.weight_scale"] = scales.squeeze()
    tensors[f"{name}.restored"] = codes.dequantize(scale=scales)
save_file(tensors, Path(__file__).parents[1] / "checkpoint" / "modelopt.safetensors")
