"""A folder with a config.json, and weights in one file or several."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megarun.checkpoint.heads import take_huggingface_head
from megarun.checkpoint.huggingface.config import find_family, read_config
from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.huggingface.names import (
    count_mtp_layers,
    is_irrelevant,
    language_name,
    predicts_ahead,
    to_canonical,
)
from megarun.checkpoint.huggingface.quantized import dequantize, is_activation_scale
from megarun.checkpoint.saved_settings import Overrides, SavedSettings, SettingsSource
from megarun.checkpoint.storage.files import Blob, DiskFolder, Folder, IncompleteError, parsing
from megarun.checkpoint.storage.pickles import read_torch_save
from megarun.checkpoint.storage.tensor_files import read_safetensors
from megarun.checkpoint.types import Checkpoint, match_schema
from megarun.errors import CheckpointError, OptionError, summarize
from megarun.model.config import ModelConfig
from megarun.tensors import LazyTensor
from megarun.text.loader import as_token_ids, holds_tokenizer, load_tokenizer
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

# The `model_type` of a release, and that of its `text_config` where it names none.
_RELEASES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "kimi_k2",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "muse_spark": "muse_spark_text",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_exp": "qwen4_exp_text",
    "qwen4_moe": "qwen4_moe_text",
    "step3p7": "step3p5",
}
# These rotate by an image's rows and columns too, which for text all equal the position.
_WITH_IMAGE_POSITIONS = ("qwen2_5_vl", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text")
# Where their defaults are not those of the text model.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen2_5_vl": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen3_vl": {"rope_theta": 5e5},
    "qwen3_vl_moe": {"rope_theta": 5e5, "norm_topk_prob": True},
}
_OF_THE_WHOLE = ("tie_word_embeddings", "quantization_config", "dtype", "torch_dtype")
_ABOUT_IMAGES = re.compile("vision_|image_|video_")

_Tensors = dict[str, LazyTensor]
_OUTPUT = "lm_head.weight"
_COPIED_TABLES = (".embed_tokens.weight", ".shared_head.head.weight")  # in each MTP layer


def is_multimodal(values: Mapping[str, Any]) -> bool:
    return str(values.get("model_type")) in _RELEASES


def language_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    text = values.get("text_config")
    if not isinstance(text, dict):  # Qwen2.5-VL has them at the top
        text = {name: value for name, value in values.items() if not _ABOUT_IMAGES.match(name)}
    settings = text | {name: values[name] for name in _OF_THE_WHOLE if values.get(name) is not None}
    if text.get("ple_layer_ids"):  # Qwen4's n-grams end at the text model's own end token
        settings["ngram_end_id"] = text.get("eos_token_id")
    if values.get("eos_token_id") is not None:
        settings["eos_token_id"] = values["eos_token_id"]
    if text.get("model_type") in (None, values["model_type"], *_WITH_IMAGE_POSITIONS):
        settings["model_type"] = _RELEASES[values["model_type"]]
    return _DEFAULTS.get(values["model_type"], {}) | settings


def read_pickled(blob: Blob) -> _Tensors:
    state = read_torch_save(blob)
    if not isinstance(state, dict) or not all(isinstance(v, LazyTensor) for v in state.values()):
        raise CheckpointError(f"{blob.name} holds something other than named tensors")
    return {str(name): tensor for name, tensor in state.items()}


_STORAGES: dict[str, tuple[str, Callable[[Blob], _Tensors]]] = {
    "model.safetensors": ("safetensors", read_safetensors),
    "pytorch_model.bin": ("torch", read_pickled),
}


def recognizes(path: Path) -> bool:
    return (_folder_of(path) / "config.json").is_file()


def read(path: Path, overrides: Overrides, weights: Folder | None = None) -> Checkpoint:
    """`weights` is for those that are not at `path` yet."""
    if overrides.base:
        raise OptionError(f"base is for LoRA adapters, and {path} is a whole model")
    folder = DiskFolder(_folder_of(path))
    settings = read_settings(folder, overrides)
    saved_settings = settings.saved
    storage, saved = _read_tensors(weights or folder)
    other_towers = {name: tensor for name, tensor in saved.items() if not language_name(name)}
    saved, ignored = _language_model(saved)
    saved, formats = dequantize(saved, saved_settings)
    tokenizer = _find_tokenizer(folder.path, overrides.tokenizer)
    tokenizer.end_ids |= as_token_ids(saved_settings.get(object, "eos_token_id"))
    config = read_config(saved_settings, len(saved), tokenizer, count_mtp_layers(saved, settings))
    ignored += [name for name, tensor in saved.items() if is_irrelevant(name, tensor)]
    head, head_weights = take_huggingface_head(saved, saved_settings, config)
    config = replace(config, tied_output=True, mtp_layers=()) if head else config
    if config.tied_output and _OUTPUT in saved and not head:
        ignored += _drop_tied_output(saved, settings)
    for name in ignored:
        saved.pop(name, None)
    ahead = {name: saved.pop(name) for name in list(saved) if predicts_ahead(name, settings)}
    mtp_weights, unused = _read_mtp_weights(ahead, config, settings)
    config = config if mtp_weights else replace(config, mtp_layers=())
    return Checkpoint(
        path=folder.path,
        format=" in ".join([f"Hugging Face {storage}", *formats[:1]]),
        config=config,
        weights=match_schema(config, to_canonical(saved, config, settings)) | head_weights,
        head=head,
        mtp_weights=mtp_weights,
        tokenizer=tokenizer,
        settings=saved_settings,
        ignored=ignored + unused,
        other_towers=other_towers,
    )


def _read_mtp_weights(
    tensors: _Tensors, config: ModelConfig, settings: FamilySettings
) -> tuple[_Tensors, list[str]]:
    """With the names that it did not use. The model runs without them, so a misfit is no error."""
    if not config.mtp_layers:
        return {}, list(tensors)
    own = {name: tensor for name, tensor in tensors.items() if not name.endswith(_COPIED_TABLES)}
    try:
        found = to_canonical(own, config, settings, has_prefix=True)
        expected = [weight.name for weight in config.mtp_weights()]
        if misfits := sorted(found.keys() ^ expected):
            raise CheckpointError(f"missing or unused: {summarize(misfits, 2)}")
        if any(tensor.dtype.itemsize < 2 for tensor in found.values()):
            raise CheckpointError("they are quantised in an unknown way")
    except CheckpointError as error:
        settings.saved.notes.append(f"Ignoring the multi-token prediction layers: {error}.")
        return {}, list(tensors)
    return found, [name for name in tensors if name not in own]


def read_settings(folder: Folder, overrides: Overrides) -> FamilySettings:
    values = folder.blob("config.json").read_settings()
    release = values["model_type"] if is_multimodal(values) else None
    values = language_settings(values) if release else values
    layer = SettingsSource("config.json", values, writers=("huggingface",))
    saved = SavedSettings([*overrides.settings, layer])
    if release:
        saved.notes.append(
            f"This {release} release is multimodal. Only its language model runs, on text alone."
        )
    return FamilySettings(find_family(saved), saved, is_multimodal=bool(release))


def _language_model(tensors: _Tensors) -> tuple[_Tensors, list[str]]:
    """With the names that are left out. A release's names outlast its config in a fine-tune."""
    kept, ignored = {}, []
    for name, tensor in tensors.items():
        own = language_name(name)
        if own is None or is_activation_scale(name):
            ignored.append(name)
        elif own in kept:
            raise CheckpointError(f"{own} is saved twice, once as {name}")
        else:
            kept[own] = tensor
    return kept, ignored


def _folder_of(path: Path) -> Path:
    is_part = path.name.startswith(("config.json", "model", "pytorch_model"))
    is_part = is_part and path.suffix in (".json", ".safetensors", ".bin") and path.is_file()
    return path.parent if is_part else path


def _read_tensors(folder: Folder) -> tuple[str, _Tensors]:
    for name, (storage, read_file) in _STORAGES.items():
        if name in folder:
            return storage, read_file(folder.blob(name))
        if (index := f"{name}.index.json") in folder:
            return storage, _read_shards(folder, folder.blob(index), read_file)
    raise IncompleteError(f"{folder} has no weights: {' and '.join(_STORAGES)} are missing")


def _read_shards(folder: Folder, index: Blob, read_file: Callable[[Blob], _Tensors]) -> _Tensors:
    with parsing(index.name):
        files = sorted(set(map(str, index.read_settings()["weight_map"].values())))
    tensors: _Tensors = {}
    for file in files:
        shard = read_file(folder.blob(file))
        if repeated := sorted(shard.keys() & tensors.keys()):
            raise CheckpointError(f"{file} repeats {summarize(repeated)} from another shard")
        tensors |= shard
    return tensors


def _drop_tied_output(saved: _Tensors, settings: FamilySettings) -> list[str]:
    """A tied table can be saved under either name, or both. Gives the name of a spare copy."""
    name = f"{settings.family.modules['embedding']}.weight"
    embedding = saved.get(name) or saved.get(name.partition(".")[2])
    if embedding is None:
        saved[name] = saved.pop(_OUTPUT)
        return []
    # Training an untied output moves every row, so a few are enough to tell.
    tables = (embedding, saved[_OUTPUT])
    if embedding.shape != saved[_OUTPUT].shape or not (
        len(embedding.shape) == 2
        and torch.equal(*(t.narrow(0, 0, min(64, t.shape[0])).read().float() for t in tables))
    ):
        raise CheckpointError(
            f"tie_word_embeddings is on, but {_OUTPUT} differs from {name}; "
            "to use both, --set tie_word_embeddings=false"
        )
    return [_OUTPUT]


def _find_tokenizer(path: Path, override: str | None) -> Tokenizer:
    if override or holds_tokenizer(path):
        return load_tokenizer(override or str(path))
    return MissingTokenizer.not_found([path])
