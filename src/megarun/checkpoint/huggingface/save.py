"""A folder with a config.json and safetensors files."""

from pathlib import Path

from megarun.checkpoint.huggingface.config import read_config
from megarun.checkpoint.huggingface.names import is_irrelevant, to_canonical
from megarun.checkpoint.matching import match_schema
from megarun.checkpoint.saved_settings import Layer, SavedSettings
from megarun.checkpoint.storage.files import DiskFolder, Folder, parsing
from megarun.checkpoint.storage.safetensors import read_safetensors
from megarun.checkpoint.types import Checkpoint, Overrides
from megarun.errors import OptionError
from megarun.tensors import LazyTensor
from megarun.text.files import holds_tokenizer, load_tokenizer
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

_INDEX = "model.safetensors.index.json"


def recognizes(path: Path) -> bool:
    return (path / "config.json").is_file()


def read(path: Path, overrides: Overrides) -> Checkpoint:
    if overrides.base:
        raise OptionError(f"base is for LoRA adapters, and {path} is a whole model")
    folder = DiskFolder(path)
    layer = Layer("config.json", folder.blob("config.json").read_settings())
    settings = SavedSettings([*overrides.settings, layer])
    tokenizer = _find_tokenizer(path, overrides.tokenizer)
    tokenizer.end_ids |= _read_end_ids(folder, settings)
    saved = _read_tensors(folder)
    config = read_config(settings, len(saved), tokenizer)
    relevant = {name: tensor for name, tensor in saved.items() if not is_irrelevant(name, config)}
    return Checkpoint(
        path=path,
        format="Hugging Face safetensors",
        config=config,
        weights=match_schema(config, to_canonical(relevant, config)),
        tokenizer=tokenizer,
        settings=settings,
        ignored=[name for name in saved if name not in relevant],
    )


def _read_tensors(folder: Folder) -> dict[str, LazyTensor]:
    files = ["model.safetensors"]
    if _INDEX in folder:
        with parsing(_INDEX):
            files = sorted(
                set(map(str, folder.blob(_INDEX).read_settings()["weight_map"].values()))
            )
    shards = [read_safetensors(folder.blob(file)) for file in files]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def _find_tokenizer(path: Path, override: str | None) -> Tokenizer:
    if override or holds_tokenizer(path):
        return load_tokenizer(override or str(path))
    return MissingTokenizer.not_found([path])


def _read_end_ids(folder: Folder, settings: SavedSettings) -> frozenset[int]:
    named = [settings.get(object, "eos_token_id")]
    if "generation_config.json" in folder:
        named.append(folder.blob("generation_config.json").read_settings().get("eos_token_id"))
    lists = [value if isinstance(value, list) else [value] for value in named]
    return frozenset(value for values in lists for value in values if isinstance(value, int))
