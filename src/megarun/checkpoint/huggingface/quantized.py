"""Quantised releases, as tensors that multiply their codes by their scales when they are read."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.types import check_shape
from megarun.errors import CheckpointError
from megarun.tensors import Box, Derived, LazyTensor, Shape, as_slices

_METHODS = ("fp8", "mxfp4", "modelopt", "compressed-tensors")
_TYPES = {"float32": torch.float32, "float16": torch.float16}
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_E2M1_PAIRS = torch.cartesian_prod(_E2M1, _E2M1).flip(1)  # by byte; its low half comes first
_MXFP4_BLOCK, _NVFP4_BLOCK = 32, 16
# For quantising activations and the cache, which megarun keeps in the type that it is asked for.
_ACTIVATION_SCALES = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
    *(".k_scale", ".v_scale", ".kv_scale"),
)


def refuse_other_methods(saved: SavedSettings) -> None:
    if not (config := saved.get(dict, "quantization_config")):
        return
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    if method not in _METHODS:
        raise CheckpointError(
            f"quantization_config has quant_method={method!r:.40}, which is not supported; "
            f"these are: {', '.join(_METHODS)}"
        )
    for name in ("sparsity_config", "transform_config"):  # compressed-tensors'
        value = config.get(name)
        if value and not (isinstance(value, dict) and value.get("format") == "dense"):
            raise CheckpointError(f"quantization_config has a {name}, which is not supported")


def is_activation_scale(name: str) -> bool:
    return name.endswith(_ACTIVATION_SCALES)


def dequantize(
    tensors: Mapping[str, LazyTensor], saved: SavedSettings
) -> tuple[dict[str, LazyTensor], list[str]]:
    """With the names of the formats that it met.

    The tensors say which are quantised, since Model Optimizer may leave config.json as it was.
    """
    dtype = _TYPES.get(str(saved.peek("dtype") or saved.peek("torch_dtype")), torch.bfloat16)
    result, formats = dict(tensors), {}
    for name, codes in tensors.items():
        if name.endswith("_blocks") and (other := name[:-6] + "scales") in tensors:
            del result[name]
            result[name[:-7]] = _from_mxfp4(name, codes, result.pop(other))
            formats["MXFP4"] = True
        elif name.endswith(".weight_packed") or (
            codes.dtype == torch.int8 and f"{name}_scale" in tensors
        ):
            weight = name.removesuffix("_packed")
            kind, result[weight] = _from_compressed(weight, result.pop(name), result, saved, dtype)
            formats[kind] = True
        elif codes.dtype == torch.uint8 and {f"{name}_scale", f"{name}_scale_2"} <= result.keys():
            scales = result.pop(f"{name}_scale"), result.pop(f"{name}_scale_2")
            result[name] = _from_nvfp4(name, codes, *scales, dtype)
            formats["NVFP4"] = True
        elif codes.dtype == torch.int8 and (other := _scales_beside(name, result)):
            result[name] = _from_fp4(other, codes, result.pop(other), dtype)
            formats["MXFP4"] = True
        elif codes.dtype == torch.float8_e4m3fn and (other := _scales_beside(name, result)):
            result[name] = _from_fp8(other, codes, result.pop(other), saved, dtype)
            formats["FP8"] = True
    return result, list(formats)


def _scales_beside(name: str, tensors: Mapping[str, LazyTensor]) -> str:
    """Despite its name, `scale_inv` multiplies too. The last is DeepSeek V4's."""
    names = f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale"
    return next(filter(tensors.get, names), "")


def _from_fp4(name: str, pairs: LazyTensor, scales: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """DeepSeek V4's experts, whose bytes are saved as signed ones."""
    if len(pairs.shape) != 2:
        raise CheckpointError(f"{name} does not scale a matrix in MXFP4")
    unsigned = Derived(pairs.shape, torch.uint8, lambda box: pairs.read_box(box).view(torch.uint8))
    return _scaled(name, _unpacked(unsigned), scales, (1, _MXFP4_BLOCK), dtype)


def _from_fp8(
    name: str, codes: LazyTensor, scales: LazyTensor, saved: SavedSettings, dtype: torch.dtype
) -> LazyTensor:
    if scales.numel == 1:
        return _scaled(name, codes, _as_one(scales, len(codes.shape)), codes.shape, dtype)
    block = (saved.get(dict, "quantization_config") or {}).get("weight_block_size")
    block = block or _of_every_group(saved, "block_structure")
    if block is None:  # one for each row
        block = [1, *codes.shape[-1:]]
        scales = _as_column(scales) if len(scales.shape) == 1 else scales
    is_pair = isinstance(block, list) and len(block) == 2 <= len(codes.shape)
    if not (is_pair and all(isinstance(size, int) and 0 < size < 2**31 for size in block)):
        raise CheckpointError(f"{name} cannot scale blocks of weight_block_size={block!r:.40}")
    return _scaled(name, codes, scales, (*[1] * (len(codes.shape) - 2), *block), dtype)


def _of_every_group(saved: SavedSettings, name: str) -> Any:
    """A setting of compressed-tensors' weights, if any of its groups of modules has it."""
    groups = (saved.get(dict, "quantization_config") or {}).get("config_groups")
    values = []
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": dict(weights)} if weights.get(name) is not None:
                values.append(weights[name])
    if any(value != values[0] for value in values):
        raise CheckpointError(f"config_groups that differ in {name} are not supported")
    return next(iter(values), None)


def _from_compressed(
    name: str,
    codes: LazyTensor,
    others: dict[str, LazyTensor],
    saved: SavedSettings,
    dtype: torch.dtype,
) -> tuple[str, LazyTensor]:
    """A format of compressed-tensors, by name. What goes with `codes` is taken out of `others`."""
    scales = others.pop(f"{name}_scale", None)
    if scales is None or len(codes.shape) != 2:
        raise CheckpointError(f"{name} is not a packed matrix with a {name}_scale")
    if f"{name}_g_idx" in others:
        raise CheckpointError(f"{name}_g_idx is not supported: it reorders columns (actorder)")
    others.pop(f"{name}_shape", None)  # the settings give it too
    if codes.dtype == torch.uint8:
        kind, size, by_block = "MXFP4", _MXFP4_BLOCK, scales
        if overall := others.pop(f"{name}_global_scale", None):
            check_shape(f"{name}_global_scale", overall, 1)
            by_block = scales.in_float32(lambda values: values / overall.read().float())
            kind, size = "NVFP4", _NVFP4_BLOCK
        return kind, _scaled(f"{name}_scale", _unpacked(codes), by_block, (1, size), dtype)

    bits, zeros = 8, others.pop(f"{name}_zero_point", None)
    if codes.dtype != torch.int8:
        bits = _of_every_group(saved, "num_bits")
        if codes.dtype != torch.int32 or bits not in (4, 8):
            raise CheckpointError(f"{name} is not supported: {codes.dtype}, num_bits={bits!r:.40}")
        codes = _unpacked_integers(codes, int(bits))
        if zeros and zeros.dtype == torch.int32 and len(zeros.shape) == 2:  # packed down columns
            zeros = _unpacked_integers(zeros.transposed(), int(bits)).transposed()
            zeros = zeros.narrow(0, 0, min(zeros.shape[0], codes.shape[0]))
    block: Shape = 1, codes.shape[1]
    if scales.numel == 1:
        scales, zeros, block = _as_one(scales, 2), zeros and _as_one(zeros, 2), codes.shape
    elif scales.shape[1:] != (1,):
        size = _of_every_group(saved, "group_size")
        if not isinstance(size, int) or not 0 < size < 2**31:
            raise CheckpointError(f"{name}_scale cannot scale groups of group_size={size!r:.40}")
        block = 1, size
    if zeros:
        codes = _scaled(f"{name}_zero_point", codes, zeros, block, torch.float32, torch.sub)
    return f"INT{bits}", _scaled(f"{name}_scale", codes, scales, block, dtype)


def _unpacked_integers(words: LazyTensor, bits: int) -> LazyTensor:
    """Each int32 holds a run of columns, the first in its low bits, raised to start at 0."""
    count, shifts = 32 // bits, torch.arange(0, 32, bits, dtype=torch.int32)

    def read_box(box: Box) -> Tensor:
        rows, run = box
        packed = words.read_box((rows, range(run.start // count, -(-run.stop // count))))
        values: Tensor = (packed[..., None] >> shifts & 2**bits - 1) - 2 ** (bits - 1)
        return values.flatten(1).narrow(1, run.start % count, len(run))

    return Derived((words.shape[0], count * words.shape[1]), torch.int32, read_box)


def _from_mxfp4(name: str, blocks: LazyTensor, exponents: LazyTensor) -> LazyTensor:
    """From [experts, outputs, blocks, bytes] to [experts, inputs, outputs], exactly."""
    if blocks.dtype != torch.uint8 or blocks.shape[3:] != (_MXFP4_BLOCK // 2,):
        raise CheckpointError(f"{name} is not MXFP4: {blocks.dtype} {list(blocks.shape)}")
    *outer, num_blocks, size = blocks.shape

    def read_bytes(box: Box) -> Tensor:
        run = box[2]
        whole = range(run.start // size, -(-run.stop // size))
        values = blocks.read_box((*box[:2], whole, range(size))).flatten(2)
        return values.narrow(2, run.start % size, len(run))

    codes = _unpacked(Derived((*outer, num_blocks * size), torch.uint8, read_bytes))
    scales = _scaled(name[:-6] + "scales", codes, exponents, (1, 1, _MXFP4_BLOCK), torch.bfloat16)
    return scales.transposed()


def _from_nvfp4(
    name: str, pairs: LazyTensor, scales: LazyTensor, overall: LazyTensor, dtype: torch.dtype
) -> LazyTensor:
    if len(pairs.shape) != 2 or overall.numel != 1 or scales.dtype != torch.float8_e4m3fn:
        raise CheckpointError(f"{name} is not a matrix in NVFP4 with one overall scale")
    whole = scales.in_float32(lambda values: values * overall.read().float().view(()))
    return _scaled(f"{name}_scale", _unpacked(pairs), whole, (1, _NVFP4_BLOCK), dtype)


def _scaled(
    name: str,
    codes: LazyTensor,
    scales: LazyTensor,
    block: Shape,
    dtype: torch.dtype,
    apply: Callable[[Tensor, Tensor], Tensor] = torch.mul,
) -> LazyTensor:
    """Each of `scales` covers a `block` of `codes`. Those at the edges may be cut short."""
    counts = (math.ceil(size / max(1, step)) for size, step in zip(codes.shape, block, strict=True))
    check_shape(name, scales, *counts)

    def read_box(box: Box) -> Tensor:
        pairs = list(zip(box, block, strict=True))
        covering = tuple(range(run.start // step, -(-run.stop // step)) for run, step in pairs)
        factors = scales.read_box(covering)
        factors = (factors.float() - 127).exp2() if scales.dtype == torch.uint8 else factors.float()
        for dim, (run, step) in reversed(list(enumerate(pairs))):
            if step > 1 and len(covering[dim]) > 1:
                places = torch.arange(run.start, run.stop) // step - covering[dim].start
                factors = factors.index_select(dim, places)
        return apply(codes.read_box(box).float(), factors).to(dtype)

    return Derived(codes.shape, dtype, read_box)


def _unpacked(pairs: LazyTensor) -> LazyTensor:
    def read_box(box: Box) -> Tensor:
        *outer, run = box
        packed = pairs.read_box((*outer, range(run.start // 2, (run.stop + 1) // 2)))
        values = torch.embedding(_E2M1_PAIRS, packed.int()).flatten(-2)
        return values.narrow(-1, run.start % 2, len(run))

    return Derived((*pairs.shape[:-1], 2 * pairs.shape[-1]), torch.float32, read_box)


def _as_one(scale: LazyTensor, num_dims: int) -> LazyTensor:
    shape = (1,) * num_dims
    return Derived(shape, scale.dtype, lambda box: scale.read().view(shape)[as_slices(box)])


def _as_column(scales: LazyTensor) -> LazyTensor:
    return Derived((*scales.shape, 1), scales.dtype, lambda box: scales.read_box(box[:1])[:, None])
