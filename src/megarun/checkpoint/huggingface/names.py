"""Between transformers' tensors and canonical ones, in both directions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from megarun.checkpoint.canonical import add_one, check_shape
from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.experts import ExpertsConfig
from megarun.model.layers.latent import LatentConfig
from megarun.tensors import LazyTensor, Shape, concat

_BUFFERS = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_KINDS = {"choice_bias": "e_score_correction_bias"}


def is_irrelevant(name: str, tensor: LazyTensor, settings: FamilySettings) -> bool:
    """Masks and frequencies, absent shared experts, and layers that predict later tokens."""
    first = settings.require(int, "num_hidden_layers")
    num_extra = settings.get(int, "num_nextn_predict_layers") or 0
    layer = re.match(r"model\.layers\.(\d{1,9})\.", name)
    is_extra = bool(layer and first <= int(layer[1]) < first + num_extra)
    return is_extra or bool(_BUFFERS.fullmatch(name)) or (".shared_" in name and not tensor.numel)


def to_canonical(
    tensors: Mapping[str, LazyTensor], config: ModelConfig, settings: FamilySettings
) -> dict[str, LazyTensor]:
    """A tensor that is not recognised keeps its name."""
    left = dict(_in_usual_form(tensors, settings))
    if (experts := config.first(ExpertsConfig)) and experts.num_experts > len(left):
        raise CheckpointError(f"{experts.num_experts} experts cannot be in {len(left)} tensors")
    weights: dict[str, LazyTensor] = {}
    for saved_name, parts in _group_by_saved_name(config, settings).items():
        if (tensor := left.pop(saved_name, None)) is None:
            continue
        first, (_, *columns) = next(iter(parts.items()))
        shape = (sum(shape[0] for shape in parts.values()), *columns)
        if first in ("embedding.weight", "output.weight"):
            shape = (settings.require(int, "vocab_size"), *columns)
        is_transposed = _is_transposed(first, settings)
        check_shape(saved_name, tensor, *(shape[::-1] if is_transposed else shape))
        if is_transposed:
            tensor = tensor.transposed()
        if _is_zero_centered(first, settings):
            tensor = add_one(tensor)
        rows = _saved_rows(parts, config, settings)
        weights |= {name: tensor.take_rows(rows[name]) if rows else tensor for name in parts}
    # A leftover must not pass for the canonical tensor of the same name.
    return weights | {f"'{name}'": tensor for name, tensor in left.items()}


def from_canonical(
    weights: Mapping[str, LazyTensor], config: ModelConfig, settings: FamilySettings
) -> dict[str, LazyTensor]:
    tensors = {}
    for saved_name, parts in _group_by_saved_name(config, settings).items():
        first = next(iter(parts))
        tensor = concat([weights[name] for name in parts])
        if rows := _saved_rows(parts, config, settings):
            tensor = tensor.take_rows(torch.cat(list(rows.values())).argsort())
        if _is_zero_centered(first, settings):
            tensor = tensor.in_float32(lambda scale: scale - 1)
        tensors[saved_name] = tensor.transposed() if _is_transposed(first, settings) else tensor
    return tensors


def saved_name_of(name: str, settings: FamilySettings) -> str:
    module, _, kind = name.rpartition(".")
    if module.endswith(".query") and settings.get(int, "q_lora_rank") is not None:
        module += "_up"
    template = settings.family.modules[_NUMBER.sub("#", module)]
    return (
        f"{template.replace('#', '{}').format(*_NUMBER.findall(module))}.{_KINDS.get(kind, kind)}"
    )


def _group_by_saved_name(
    config: ModelConfig, settings: FamilySettings
) -> dict[str, dict[str, Shape]]:
    groups: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape, *_ in config.weights():
        groups[saved_name_of(name, settings)][name] = shape
    return groups


def _in_usual_form(
    tensors: Mapping[str, LazyTensor], settings: FamilySettings
) -> Iterator[tuple[str, LazyTensor]]:
    """Undoes two variations: names without the body's prefix, and experts saved as stacks."""
    body = settings.family.modules["embedding"].partition(".")[0] + "."
    has_prefix = any(name.startswith(body) for name in tensors)
    for name, tensor in tensors.items():
        if not has_prefix and not name.startswith("lm_head."):
            name = body + name
        layer = ".".join(_NUMBER.findall(name))
        stack = _STACKED_EXPERTS.fullmatch(name)
        if not (layer.isdigit() and "num_experts" in settings.family.settings):
            yield name, tensor
        elif name.endswith(".mlp.gate.weight"):
            yield saved_name_of(f"layers.{layer}.mlp.router.weight", settings), tensor
        elif stack and tensor.numel and len(tensor.shape) == 3:
            parts = stack[2].split("_")
            size = tensor.shape[1] // len(parts)
            check_shape(name, tensor, tensor.shape[0], size * len(parts), tensor.shape[2])
            for index in range(tensor.shape[0]):
                for part, rows in zip(parts, tensor.select(index).chunks(len(parts)), strict=True):
                    canonical = f"layers.{layer}.mlp.experts.{index}.{part}.weight"
                    yield saved_name_of(canonical, settings), rows
        else:
            yield name, tensor


def _saved_rows(
    parts: Mapping[str, Shape], config: ModelConfig, settings: FamilySettings
) -> dict[str, Tensor]:
    """Which rows of one saved tensor make each of its canonical `parts`; empty if it is as is."""
    first, latent = next(iter(parts)), config.first(LatentConfig)
    sizes = [shape[0] for shape in parts.values()]
    if latent and first.endswith((".query.weight", ".latent_down.weight")):
        size = latent.head_size if first.endswith(".query.weight") else sizes[0]
        heads = torch.arange(sizes[0]).view(-1, size)
        plain, rotating = heads.split_with_sizes(
            [size - latent.rotary_size, latent.rotary_size], dim=1
        )
        if settings.is_on("rope_interleave"):
            rotating = torch.cat([rotating[:, 0::2], rotating[:, 1::2]], dim=1)
        return {first: torch.cat([rotating, plain], dim=1).flatten()}
    if len(parts) == 1:
        return {}
    # Latent keys and values alternate by head. GPT-2's queries, keys and values lie end to end.
    num_runs = latent.num_heads if latent else 1
    runs = (
        torch.arange(sum(sizes))
        .view(num_runs, -1)
        .split_with_sizes([s // num_runs for s in sizes], dim=1)
    )
    return {name: rows.flatten() for name, rows in zip(parts, runs, strict=True)}


def _is_transposed(name: str, settings: FamilySettings) -> bool:
    is_matrix = name.startswith("layers.") and name.endswith(".weight") and "_norm." not in name
    return is_matrix and settings.is_on("transposed_matrices")


def _is_zero_centered(name: str, settings: FamilySettings) -> bool:
    return name.endswith("_norm.weight") and settings.is_on("zero_centered_norms")
