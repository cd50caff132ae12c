"""One Megatron save: an iteration's folder, or one rank's file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megarun.checkpoint.heads import take_megatron_head
from megarun.checkpoint.huggingface.config import read_config as read_huggingface_config
from megarun.checkpoint.megatron.config import count_layers, read_config
from megarun.checkpoint.megatron.layer_configs import PATTERNS, read_patterns, sublayers_per_layer
from megarun.checkpoint.megatron.names import (
    canonical_names,
    to_canonical,
    usual_saved_name,
    with_connections_kind,
)
from megarun.checkpoint.megatron.rank_files import (
    RANK_FOLDER,
    RankFiles,
    from_rank_files,
    read_rank_file,
    read_rank_files,
)
from megarun.checkpoint.megatron.run_config import RUN_CONFIG
from megarun.checkpoint.megatron.saved_model import (
    EMBEDDING,
    FREQUENCIES,
    OUTPUT,
    POSITIONS,
    SavedModel,
    from_sharded,
    is_training_only,
    read_fp8_scales,
    to_core_name,
    unwrapped,
)
from megarun.checkpoint.megatron.settings import apply_conventions, describe, expect_settings
from megarun.checkpoint.megatron.tokenizer import read_tokenizer
from megarun.checkpoint.runs import ITERATION, TRACKER
from megarun.checkpoint.saved_settings import Overrides, SavedSettings, SettingsSource
from megarun.checkpoint.storage.dist_checkpoint import MANIFEST, read_common_state, read_distributed
from megarun.checkpoint.storage.files import Blob, DiskFolder, IncompleteError
from megarun.checkpoint.types import (
    Checkpoint,
    add_one,
    check_shape,
    count_rows,
    match_schema,
    match_weights,
    unit_rows,
    unpair_rotary_rows,
)
from megarun.errors import CheckpointError, OptionError
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import AttentionConfig, HeadsConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.recurrent import MambaConfig
from megarun.tensors import LazyTensor
from megarun.text.loader import as_token_ids
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

_LAYER = re.compile(r"decoder\.layers\.(\d{1,9})\.(.*)")
_MTP = re.compile(r"mtp\.layers\.(\d{1,3})\.(.*)")
MTP_MODULES = {
    "enorm": "embedding_norm",
    "hnorm": "hidden_norm",
    "eh_proj": "join",
    "final_layernorm": "final_norm",
}
# How the names in a hybrid's layer start, the more particular first.
_KINDS = {"mixer.": "M", "self_attention.A_log": "G", "self_attention.": "*", "mlp.router.": "E"}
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
# Two files could disagree on these, and no shape would show which is right.
_UNSEEN_IN_TENSORS = """
    layernorm_epsilon layernorm_zero_centered_gamma moe_router_pre_softmax moe_router_topk
    moe_router_score_function moe_router_topk_scaling_factor rope_scaling rotary_base
    rotary_interleaved rotary_percent seq_len_interpolation_factor softmax_scale
""".split()

_OWN_FILES = (MANIFEST, ".metadata", "common.pt", RUN_CONFIG, TRACKER)
_HOW_TO_DESCRIBE = "Say which model it is with --config FILE, or --set KEY=VALUE for each setting"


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
    ahead = {name: tensor for name, tensor in saved.tensors.items() if name.startswith("mtp.")}
    depths = {found[1] for found in map(_MTP.fullmatch, ahead) if found}
    if config is None:
        settings.overrule_saved(SettingsSource("the tensors", _observe(saved, layers)))
        _observe_pattern(settings, layers)
        _check_depth(count_layers(settings), layers)
        config = read_config(settings, vocab_size, len(depths))
        settings.expect_agreement(_UNSEEN_IN_TENSORS)
    else:
        if len(layers) == 2 * config.num_layers:  # Bridge saves Qwen3.5 one sublayer a layer
            _observe_pattern(settings, layers, is_hybrid=True)
        _check_depth(config.num_layers * _per_layer(settings), layers)
        config = replace(config, vocab_size=vocab_size)

    tensors = {name: tensor for name, tensor in saved.tensors.items() if name not in ahead}
    ignored = list(saved.ignored)
    if frequencies := tensors.pop(FREQUENCIES, None):
        config = _with_frequencies(config, frequencies)
    head, head_weights = take_megatron_head(tensors, config, saved.layout.get("tp", 1))
    config = replace(config, tied_output=True) if head else config
    if config.tied_output and OUTPUT in tensors:
        _check_copy(tensors[EMBEDDING], tensors.pop(OUTPUT), vocab_size)
        ignored.append(OUTPUT)
    found, saved_names = to_canonical(tensors, config, _per_layer(settings))
    guess_name = partial(usual_saved_name, config=config)
    weights = match_schema(config, found, lambda name: saved_names.get(name) or guess_name(name))
    try:
        mtp_weights = _read_mtp_weights(ahead, config, settings)
    except CheckpointError as error:  # the model runs without them
        if ahead:
            settings.notes.append(f"Ignoring the multi-token prediction layers: {error}.")
        config, mtp_weights = replace(config, mtp_layers=()), {}
        ignored += ahead
    return Checkpoint(
        path=path,
        format=format,
        config=config,
        weights=_rearrange(weights, config, settings) | head_weights,
        head=head,
        mtp_weights=mtp_weights,
        tokenizer=tokenizer,
        settings=settings,
        saved_layout={**_stated_layout(settings), **saved.layout},
        ignored=ignored,
        may_have_padding=_may_have_padding(settings, tokenizer),
        fp8_scales=partial(read_fp8_scales, saved.extra_states, weights),
    )


def canonical_reader(
    config: ModelConfig, settings: SavedSettings
) -> Callable[[str, LazyTensor], dict[str, LazyTensor]]:
    """Gives the canonical parts of one whole tensor, and none for one that plays no part."""
    per_layer = _per_layer(settings)

    def read(saved_name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        name = to_core_name(unwrapped(saved_name), config.post_norm_epsilon is not None)
        is_ahead = name.startswith("mtp.")
        if is_training_only(name) or name == FREQUENCIES or (is_ahead and not config.mtp_layers):
            return {}
        if is_ahead:
            return _mtp_parts(name, tensor, config, settings)
        if not canonical_names(with_connections_kind(name, config, per_layer)):
            raise CheckpointError(f"{saved_name} is not one of this model's tensors")
        return _rearrange(to_canonical({name: tensor}, config, per_layer)[0], config, settings)

    return read


def _per_layer(settings: SavedSettings) -> int:
    return sublayers_per_layer(next(iter(read_patterns(settings)), ""))


def _read_mtp_weights(
    saved: Mapping[str, LazyTensor], config: ModelConfig, settings: SavedSettings
) -> dict[str, LazyTensor]:
    found: dict[str, LazyTensor] = {}
    for name, tensor in saved.items():
        found |= _mtp_parts(name, tensor, config, settings)
    return match_weights(config.mtp_weights(), found)


def _mtp_parts(
    name: str, tensor: LazyTensor, config: ModelConfig, settings: SavedSettings
) -> dict[str, LazyTensor]:
    """Its layers are read as those of a model of their own."""
    match = _MTP.fullmatch(name)
    if not match or not (layers := (config.mtp_layers[int(match[1]) :] or [()])[0]):
        raise CheckpointError(f"{name} is unused")
    alone, (module, _, rest) = replace(config, layers=layers), match[2].partition(".")
    parts = {f"{MTP_MODULES.get(module, module)}.{rest}": tensor}
    if module == "mtp_model_layer" and rest.startswith("layers."):
        parts, _ = to_canonical({f"decoder.{rest}": tensor}, alone, len(layers[0]))
    elif module == "mtp_model_layer":
        parts, _ = to_canonical({f"decoder.layers.0.{rest}": tensor}, alone)
    parts = _rearrange(parts, alone, settings)
    return {f"mtp_layers.{int(match[1])}.{each}": part for each, part in parts.items()}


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


def _may_have_padding(settings: SavedSettings, tokenizer: Tokenizer) -> bool:
    if not isinstance(tokenizer, MissingTokenizer) or (settings.get(int, "vocab_size") or 0) > 0:
        return False
    is_unpadded = settings.peek("make_vocab_size_divisible_by") == 1 and (
        settings.peek("tensor_model_parallel_size") == 1
    )
    return not (is_unpadded or settings.get(bool, "keep_padding_rows"))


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
    if "mlp.normalization.weight" in names:
        facts["saved_tp"] = saved.layout.get("tp")
    if saved.precore_layers == "transformer_engine":
        facts["use_te_activation_func"] = True
    return facts


def _observe_pattern(
    settings: SavedSettings, layers: Mapping[int, list[str]], is_hybrid: bool = False
) -> None:
    """Early Mamba saves have only the ratios from which their pattern was made."""
    if settings.peek("parallel_mixers"):
        return
    pattern = "".join(
        next(
            (kind for start, kind in _KINDS.items() if any(n.startswith(start) for n in names)), "-"
        )
        for names in layers.values()
    )
    if (is_hybrid or "M" in pattern) and not any(map(settings.peek, PATTERNS)):
        settings.overrule_saved(SettingsSource("the tensors", {PATTERNS[0]: pattern}))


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
    has_normed_head = settings.get(bool, "use_normhead")
    if has_normed_head and config.tied_output:
        raise settings.unsupported("use_normhead", "is not supported with a tied output")
    latent, paired = config.first(MlaConfig), None
    if settings.get(bool, "rotary_interleaved"):
        paired = next((each for each in config.every(AttentionConfig) if each.rotary), None)
    paired_index = None
    if latent and latent.indexer and settings.get(bool, "dsa_indexer_rope_interleaved"):
        paired_index = latent.indexer

    def rearrange(name: str, weight: LazyTensor) -> LazyTensor:
        if is_zero_centered and name.endswith("norm.weight") and not _is_mambas_own(name, config):
            weight = add_one(weight)
        if has_normed_head and name == "output.weight":
            weight = unit_rows(weight)
        if paired and paired.rotary and re.search(r"\.attention\.(query|key)", name):
            weight = unpair_rotary_rows(weight, paired.head_size, paired.rotary.num_dims)
        if latent and name.endswith((".attention.query.weight", ".latent_down.weight")):
            head_size = latent.head_size if ".query." in name else weight.shape[0]
            weight = _rotating_rows_first(weight, head_size, latent.rotary_size)
        if paired_index and latent and re.search(r"\.index_(query|key)", name):
            weight = unpair_rotary_rows(weight, paired_index.head_size, latent.rotary_size)
        return weight

    return {name: rearrange(name, weight) for name, weight in weights.items()}


def _is_mambas_own(name: str, config: ModelConfig) -> bool:
    match = re.fullmatch(r"layers\.(\d+)\.recurrent\.output_norm\.weight", name)
    layers = config.layers[int(match[1]) :][:1] if match else ()
    return any(isinstance(layer[0], MambaConfig) for layer in layers)


def _rotating_rows_first(weight: LazyTensor, head_size: int, num_dims: int) -> LazyTensor:
    """Latent attention saves the rotating dims last in each head, always as neighbouring pairs."""
    rows = torch.arange(weight.shape[0]).view(-1, head_size).roll(num_dims, dims=1)
    return unpair_rotary_rows(weight.take_rows(rows.flatten()), head_size, num_dims)


def recognizes(path: Path) -> bool:
    if path.is_file():
        return path.suffix == ".pt"
    if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
        return False
    return _is_iteration(path) or bool(ITERATION.fullmatch(path.name))


def widen(path: Path) -> Path:
    """One rank's file or folder stands for the save that it is part of, as its tokenizer does."""
    is_part = path.name in _OWN_FILES or path.suffix == ".distcp"
    if path.is_file() and (is_part or RANK_FOLDER.fullmatch(path.parent.name)):
        path = path.parent
    is_tokenizer = path.name == "tokenizer" and _is_iteration(path.parent)
    return path.parent if is_tokenizer or RANK_FOLDER.fullmatch(path.name) else path


def _is_iteration(path: Path) -> bool:
    return any(
        name in _OWN_FILES or name.endswith(".distcp") or RANK_FOLDER.fullmatch(name)
        for name in DiskFolder(path).names()
    )


def read(path: Path, overrides: Overrides) -> Checkpoint:
    if overrides.base:
        raise OptionError(f"base is for LoRA adapters, and {path} is a whole model")
    folder = DiskFolder(path.parent if path.is_file() else path)
    files: RankFiles
    if path.is_file():
        files = {(0,): read_rank_file(Blob.of_file(path))}
    elif not _is_iteration(path):
        raise IncompleteError(f"{path} has no {MANIFEST} and no mp_rank folders")
    else:
        files = {} if MANIFEST in folder else read_rank_files(folder)
    contents = None if files else read_distributed(folder)
    common = read_common_state(folder, contents) if contents else next(iter(files.values()))
    if common.get("modelopt_state") or "modelopt_state" in folder:
        raise CheckpointError(f"{path} has a modelopt_state: quantised saves are not supported")

    folders = [folder.path, *([path.parent] if ITERATION.fullmatch(path.name) else [])]
    description = describe(folders, overrides.beside, common.get("args"), overrides.settings)
    if description is None and contents and not common and "common.pt" not in folder:
        raise IncompleteError(f"{path} lacks common.pt, which holds its args. {_HOW_TO_DESCRIBE}")
    if description is None and any(folders[-1].glob("*train_state.pt")):
        raise IncompleteError(f"{path} lacks Megatron-Bridge's {RUN_CONFIG}. {_HOW_TO_DESCRIBE}")
    if description is None:
        raise CheckpointError(f"{path} has no args or config.json. {_HOW_TO_DESCRIBE}")
    writer, settings, is_huggingface = description
    saved = from_sharded(contents) if contents else from_rank_files(path, files, settings)
    tokenizer = read_tokenizer(settings, folder.path, overrides.tokenizer, saved.num_embedding_rows)
    config = None
    if is_huggingface:
        tokenizer.end_ids |= as_token_ids(settings.get(object, "eos_token_id"))
        config = read_huggingface_config(settings, len(saved.tensors), tokenizer)
    else:
        apply_conventions(settings, saved)
    format = f"{writer} {contents.backend if contents else 'torch'}"
    checkpoint = assemble(saved, settings, tokenizer, path=path, format=format, config=config)
    if not is_huggingface:
        expect_settings(settings)
    return checkpoint
