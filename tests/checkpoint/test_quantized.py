"""Quantised releases, against the dequantisation of their own libraries."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import megarun
from megarun.checkpoint.huggingface.quantized import dequantize
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.tensors import in_memory
from support import twins

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 16]}
# By Model Optimizer 0.49, as tests/writers/modelopt_sample.py says.
MODELOPT = Path(__file__).parent / "modelopt.safetensors"
# By compressed-tensors 0.21, as tests/writers/compressed_tensors_sample.py says.
COMPRESSED = Path(__file__).parent / "compressed_tensors.safetensors"


def lazily(tensors, **config):
    settings = SavedSettings([SettingsSource("config.json", {"dtype": "float32", **config})])
    return dequantize({name: in_memory(t) for name, t in tensors.items()}, settings)[0]


def assert_any_box_is(lazy, expected):
    generator = torch.Generator().manual_seed(0)
    assert torch.equal(lazy.read(), expected)
    for _ in range(30):
        ends = [torch.randint(n, (2,), generator=generator).sort()[0] for n in expected.shape]
        box = tuple(range(first, last + 1) for first, last in ends)
        assert torch.equal(lazy.read_box(box), expected[tuple(slice(r[0], r.stop) for r in box)])


def as_fp8(name, weight):
    """Its tensors, and what transformers makes of them."""
    rows, columns = weight.shape
    blocks = weight.view(rows // 8, 8, columns // 16, 16)
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).view_as(weight).to(torch.float8_e4m3fn)
    restored = Fp8Dequantize(None)._dequantize_one(codes, scales)
    return {name: codes, f"{name}_scale_inv": scales}, restored


def as_mxfp4(name, weight):
    num_experts, num_inputs, num_outputs = weight.shape
    shape, generator = (num_experts, num_outputs, num_inputs // 32), torch.Generator()
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
    restored = convert_moe_packed_tensors(blocks, scales)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, restored


def test_fp8_blocks_that_the_edge_cuts_short():
    tensors, restored = as_fp8("w", torch.randn(24, 48, generator=torch.Generator()))
    tensors["w"] = tensors["w"][:19, :41]
    assert_any_box_is(lazily(tensors, quantization_config=FP8)["w"], restored[:19, :41])


def test_deepseek_v4s_scales_and_experts():
    generator, restore = torch.Generator().manual_seed(0), Fp8Dequantize(None)._dequantize_one
    pairs = torch.randint(-128, 128, (8, 32), generator=generator, dtype=torch.int8)
    scales = torch.randint(121, 125, (8, 2), generator=generator, dtype=torch.uint8)
    scales = scales.view(torch.float8_e8m0fnu)
    codes = torch.randn(64, 32, generator=generator).to(torch.float8_e4m3fn)
    saved = {"w1.weight": pairs, "w1.scale": scales, "wkv.weight": codes, "wkv.scale": scales}
    found = lazily(saved, quantization_config=FP8)
    assert list(found) == ["w1.weight", "wkv.weight"]
    for name, lazy in found.items():
        assert_any_box_is(lazy, restore(saved[name], scales, torch.float32))


def test_mxfp4_is_exact():
    tensors, restored = as_mxfp4("w", torch.empty(3, 96, 10))
    assert_any_box_is(lazily(tensors)["w"], restored)


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "fp8_by_row"])
def test_model_optimizers_formats(name):
    stored = load_file(MODELOPT)
    assert_any_box_is(lazily(stored)[f"{name}.weight"], stored[f"{name}.restored"])


@pytest.mark.parametrize(
    "scheme",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4",
        "MXFP4A16",
    ],
)
def test_compressed_tensors_formats(scheme):
    with safe_open(COMPRESSED, "pt") as file:
        weights = json.loads(file.metadata()[scheme])
    stored = {n: t for n, t in load_file(COMPRESSED).items() if n.startswith(f"{scheme}.")}
    expected = stored.pop(f"{scheme}.restored")
    config = {"config_groups": {"group_0": {"weights": weights}}}
    ((name, weight),) = lazily(stored, quantization_config=config, dtype="bfloat16").items()
    assert name == f"{scheme}.weight"
    assert_any_box_is(weight, expected)


def write_quantized(case, folder, quantize, ending, config, **changes):
    """Gives the model that transformers runs once it has dequantised."""
    twins.build(case, **changes).save_pretrained(folder)
    plain, quantized = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        own, restored = (
            quantize(name, weight) if name.endswith(ending) else ({name: weight}, weight)
        )
        quantized |= own
        plain[name] = restored.float()
    save_file(plain, folder / "model.safetensors")
    model = twins.load_in_transformers(folder)
    save_file(quantized, folder / "model.safetensors")
    twins.edit_config(folder, lambda values: values | {"quantization_config": config})
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "quantize", "ending", "config", "format"),
    [
        ("qwen3_moe", as_fp8, "_proj.weight", FP8, "in FP8"),
        ("gpt_oss", as_mxfp4, "_proj", {"quant_method": "mxfp4"}, "in MXFP4"),
    ],
)
def test_a_whole_release(case, quantize, ending, config, format, tmp_path):
    model = write_quantized(case, tmp_path, quantize, ending, config, intermediate_size=64)
    assert open_checkpoint(tmp_path).format.endswith(format)
    twins.assert_matches(tmp_path, model)


@pytest.mark.slow
def test_scales_that_do_not_fit_are_named(tmp_path):
    write_quantized("llama", tmp_path, as_fp8, "up_proj.weight", FP8)
    other = FP8 | {"weight_block_size": [128, 128]}
    with pytest.raises(megarun.MegarunError, match="up_proj.weight_scale_inv has shape"):
        open_checkpoint(tmp_path, config={"quantization_config": other})
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(megarun.MegarunError, match="layers.1.mlp.up.weight is torch.float8"):
        open_checkpoint(tmp_path)
