"""Makes a `Checkpoint` of a `SavedModel` and its settings."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megarun.checkpoint.canonical import (
    add_one,
    check_shape,
    count_rows,
    match_schema,
    unpair_rotary_rows,
)
from megarun.checkpoint.megatron.settings.config import read_config
from megarun.checkpoint.megatron.tensors.canonical_names import to_canonical, usual_saved_name
from megarun.checkpoint.megatron.tensors.fp8_scales import read_fp8_scales
from megarun.checkpoint.megatron.tensors.saved_model import (
    EMBEDDING,
    FREQUENCIES,
    OUTPUT,
    POSITIONS,
    SavedModel,
)
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig, HeadsConfig
from megarun.model.layers.latent import LatentConfig
from megarun.tensors import LazyTensor
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

_LAYER = re.compile(r"decoder\.layers\.(\d{1,9})\.(.*)")
_BERT = re.compile(r"(lm_head\.dense|pooler|binary_head)\..*")
# A tensor's presence switches its setting on, since forks add these under flags of their own.
_SWITCHES = {
    "add_bias_linear": r"mlp\.(.*\.)?linear_fc[12]\.bias",
    "add_dense_bias": r"self_attention\.linear_proj\.bias",
    "add_qkv_bias": r"self_attention\.linear_qkv\.bias",
    "moe_router_bias": r"mlp\.router\.bias",
    "moe_router_enable_expert_bias": r"mlp\.router\.expert_bias",
    "moe_shared_expert_gate": r"mlp\.shared_experts\.gate_weight",
    "q_proj_layernorm": r"self_attention\.linear_q_proj\.layer_norm_weight",
}
_LAYOUT = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
_SAMPLED_ROWS = 16


def assemble(
    saved: SavedModel,
    settings: SavedSettings,
    tokenizer: Tokenizer,
    *,
    path: Path,
    format: str,
    config: ModelConfig | None = None,
) -> Checkpoint:
    """`config` is for settings that are not Megatron's."""
    if bert := next(filter(_BERT.fullmatch, saved.tensors), None):
        raise CheckpointError(f"{path} is a BERT model (it has {bert}), which cannot generate text")
    vocab_size = _count_tokens(saved, settings, tokenizer)
    layers = _names_by_layer(saved)
    if config is None:
        settings.overrule_saved(SettingsSource("the tensors", _observe(saved, layers)))
        _check_depth(settings.require(int, "num_layers", "encoder_num_layers"), layers)
        config = read_config(settings, vocab_size)
    else:
        _check_depth(config.num_layers, layers)
        config = replace(config, vocab_size=vocab_size)

    tensors, ignored = dict(saved.tensors), list(saved.ignored)
    if frequencies := tensors.pop(FREQUENCIES, None):
        config = _with_frequencies(config, frequencies)
    if config.tied_output and OUTPUT in tensors:
        _check_copy(tensors[EMBEDDING], tensors.pop(OUTPUT), vocab_size)
        ignored.append(OUTPUT)
    found, saved_names = to_canonical(tensors, config)
    guess_name = partial(usual_saved_name, config=config)
    weights = match_schema(config, found, lambda name: saved_names.get(name) or guess_name(name))
    return Checkpoint(
        path=path,
        format=format,
        config=config,
        weights=_rearrange(weights, config, settings),
        tokenizer=tokenizer,
        settings=settings,
        saved_layout={**_stated_layout(settings), **saved.layout},
        ignored=ignored,
        fp8_scales=partial(read_fp8_scales, saved.extra_states, weights),
    )


def _stated_layout(settings: SavedSettings) -> dict[str, int]:
    sizes = {axis: settings.peek(name) for axis, name in _LAYOUT.items()}
    stated = {axis: size for axis, size in sizes.items() if type(size) is int}
    return {"tp": 1, "pp": 1, "vpp": 1, "ep": 1} | stated if stated else {}


def _count_tokens(saved: SavedModel, settings: SavedSettings, tokenizer: Tokenizer) -> int:
    num_rows = count_rows(saved.tensors, EMBEDDING)
    if settings.get(bool, "keep_padding_rows"):  # as the trainer's softmax does
        return num_rows
    stated = settings.get(int, "vocab_size") or 0  # Pai-Megatron-Patch saves -1
    if stated > 0 and isinstance(tokenizer, MissingTokenizer):
        return min(num_rows, stated)
    count = tokenizer.real_rows(num_rows)
    is_overruled = stated != count and tokenizer.kind not in ("null", "none")
    if is_overruled and settings.source_of("vocab_size") == "--set":
        settings.notes.append(f"No effect: vocab_size in --set. The tokenizer has {count} tokens.")
    return count


def _names_by_layer(saved: SavedModel) -> dict[int, list[str]]:
    layers: dict[int, list[str]] = {}
    for match in filter(None, map(_LAYER.fullmatch, saved.tensors)):
        layers.setdefault(int(match[1]), []).append(match[2])
    return dict(sorted(layers.items()))


def _check_depth(num_layers: int, layers: Mapping[int, list[str]]) -> None:
    if num_layers != len(layers):
        raise CheckpointError(f"num_layers is {num_layers}, but the tensors hold {len(layers)}")


def _observe(saved: SavedModel, layers: Mapping[int, list[str]]) -> dict[str, Any]:
    """What the tensors say better than the saved settings do."""
    names = {name for layer in layers.values() for name in layer}
    facts: dict[str, Any] = {
        setting: True
        for setting, pattern in _SWITCHES.items()
        if any(re.fullmatch(pattern, name) for name in names)
    }
    if "add_bias_linear" not in facts and "add_dense_bias" not in facts:
        facts["add_bias_linear"] = False
    sparse = [
        int(any(name.startswith(("mlp.router.", "mlp.experts.")) for name in layer))
        for layer in layers.values()
    ]
    if any(sparse):
        facts["moe_layer_freq"] = sparse
    if POSITIONS in saved.tensors:
        facts["max_position_embeddings"] = count_rows(saved.tensors, POSITIONS)
    if saved.precore_layers == "transformer_engine":
        facts["use_te_activation_func"] = True
    return facts


def _with_frequencies(config: ModelConfig, saved: LazyTensor) -> ModelConfig:
    rotary = next((each.rotary for each in config.every(HeadsConfig)), None)
    if not rotary:
        raise CheckpointError(f"{FREQUENCIES} is unused: the settings have no rotary positions")
    check_shape(FREQUENCIES, saved, rotary.num_dims // 2)
    rotary = replace(rotary, saved_frequencies=tuple(saved.read().float().tolist()))
    return config.changing(HeadsConfig, lambda each: replace(each, rotary=each.rotary and rotary))


def _check_copy(embedding: LazyTensor, output: LazyTensor, vocab_size: int) -> None:
    """The last pipeline stage saves its copy of a tied embedding. A few rows tell if it is one."""
    length = min(_SAMPLED_ROWS, vocab_size)
    if output.shape != embedding.shape or not torch.equal(
        *(table.narrow(0, 0, length).read().float() for table in (embedding, output))
    ):
        raise CheckpointError(
            f"{OUTPUT} is unused: the settings tie it to the embedding, from which it differs. "
            "To use it, add --set untie_embeddings_and_output_weights=true"
        )


def _rearrange(
    weights: Mapping[str, LazyTensor], config: ModelConfig, settings: SavedSettings
) -> dict[str, LazyTensor]:
    is_zero_centered = settings.get(bool, "layernorm_zero_centered_gamma")
    latent, paired = config.first(LatentConfig), None
    if settings.get(bool, "rotary_interleaved"):
        paired = next((each for each in config.every(AttentionConfig) if each.rotary), None)

    def rearrange(name: str, weight: LazyTensor) -> LazyTensor:
        if is_zero_centered and name.endswith("norm.weight"):
            weight = add_one(weight)
        if paired and paired.rotary and re.search(r"\.attention\.(query|key)", name):
            weight = unpair_rotary_rows(weight, paired.head_size, paired.rotary.num_dims)
        if latent and name.endswith((".query.weight", ".latent_down.weight")):
            head_size = latent.head_size if ".query." in name else weight.shape[0]
            weight = _rotating_rows_first(weight, head_size, latent.rotary_size)
        return weight

    return {name: rearrange(name, weight) for name, weight in weights.items()}


def _rotating_rows_first(weight: LazyTensor, head_size: int, num_dims: int) -> LazyTensor:
    """Latent attention saves the rotating dims last in each head, always as neighbouring pairs."""
    rows = torch.arange(weight.shape[0]).view(-1, head_size).roll(num_dims, dims=1)
    return unpair_rotary_rows(weight.take_rows(rows.flatten()), head_size, num_dims)
