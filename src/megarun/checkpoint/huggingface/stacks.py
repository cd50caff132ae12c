"""A layer's experts saved as stacks, [experts, ...], with gate and up in one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from megarun.checkpoint.canonical import check_shape
from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.model.config import ModelConfig
from megarun.model.layers.experts import ExpertsConfig
from megarun.tensors import LazyTensor, concat, interleave

_STACK = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(_bias)?")
_SINGLE = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.(weight|bias)")


def unstack_experts(
    name: str, tensor: LazyTensor, config: ModelConfig, settings: FamilySettings
) -> Iterator[tuple[str, LazyTensor]]:
    """Any other tensor passes as it is."""
    stack = _STACK.fullmatch(name)
    if not stack or not (experts := config.first(ExpertsConfig)):
        yield name, tensor
        return
    prefix, parts, is_bias = stack[1], stack[2].split("_"), bool(stack[3])
    sides = [len(parts) * experts.size, experts.latent_size or config.hidden_size]
    shape = (experts.num_experts, *(sides[::-1] if parts == ["down"] else sides))
    shape = shape[:2] if is_bias else shape
    flipped = (shape[0], *shape[:0:-1])
    # Qwen3-VL's releases have [inputs, outputs] too, unlike later saves of the same models.
    is_flipped = settings.is_on("stacked_experts") or (
        settings.is_multimodal and tensor.shape == flipped != shape
    )
    check_shape(name, tensor, *(flipped if is_flipped else shape))
    for index, one in enumerate(tensor.unbind()):
        one = one.transposed() if is_flipped and not is_bias else one
        pieces = one.chunks(len(parts))
        if len(parts) == 2 and settings.is_on("alternating_gate_up"):
            pieces = [one.take_rows(torch.arange(first, one.shape[0], 2)) for first in (0, 1)]
        for part, piece in zip(parts, pieces, strict=True):
            yield f"{prefix}.{index}.{part}_proj.{'bias' if is_bias else 'weight'}", piece


def stack_experts(
    tensors: Mapping[str, LazyTensor], settings: FamilySettings
) -> dict[str, LazyTensor]:
    """For families that have no other form. Their matrices are [inputs, outputs]."""
    result: dict[str, list[LazyTensor]] = defaultdict(list)
    for name, tensor in tensors.items():
        if not (single := _SINGLE.fullmatch(name)):
            result[name] = [tensor]
            continue
        prefix, part, kind = single.groups()
        if part == "gate":
            continue
        if part == "up":
            part, gate = "gate_up", tensors[name.replace(".up_proj.", ".gate_proj.")]
            alternates = settings.is_on("alternating_gate_up")
            tensor = interleave(gate, tensor) if alternates else concat([gate, tensor])
        suffix, tensor = ("_bias", tensor) if kind == "bias" else ("", tensor.transposed())
        result[f"{prefix}.{part}_proj{suffix}"].append(tensor.unsqueeze(0))
    return {name: concat(pieces) for name, pieces in result.items()}
