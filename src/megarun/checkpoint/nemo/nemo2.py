"""NeMo 2: a folder with `context` and `weights`, which may be only an adapter's."""

from dataclasses import replace
from pathlib import Path

from megarun.checkpoint.adapters.megatron import take_changes, whole_adapter
from megarun.checkpoint.adapters.saved import SavedAdapter, warn_of_other_base
from megarun.checkpoint.megatron.tensors.saved_model import EMBEDDING, SavedModel
from megarun.checkpoint.megatron.to_checkpoint import assemble
from megarun.checkpoint.nemo.gemma import with_global_rotary
from megarun.checkpoint.nemo.graphs import from_fiddle
from megarun.checkpoint.nemo.locating import find_saves, is_nemo2
from megarun.checkpoint.nemo.lora import has_adapters, merge_adapters
from megarun.checkpoint.nemo.nemo2_settings import (
    BARE_CONTEXT,
    FULL_CONTEXT,
    has_gemma3_layers,
    read_settings,
)
from megarun.checkpoint.nemo.tokenizer import nemo2_tokenizer
from megarun.checkpoint.nemo.weights import read_sharded
from megarun.checkpoint.saved_settings import SavedSettings, SettingsSource
from megarun.checkpoint.storage.files import DiskFolder, Folder, IncompleteError, parsing
from megarun.checkpoint.types import Checkpoint, Overrides
from megarun.errors import CheckpointError, OptionError

_ADAPTER_METADATA = "adapter_metadata.json"
_FIRST_PROJECTION = "decoder.layers.0.self_attention.linear_proj.weight"


def refuse_base(path: Path, overrides: Overrides) -> None:
    if overrides.base:
        raise OptionError(f"base is for LoRA adapters, and {path} is not one")


def read(path: Path, overrides: Overrides) -> Checkpoint:
    folder = DiskFolder(path)
    settings = read_settings(_read_context(folder / "context"), overrides.settings)
    model, backend = read_sharded(folder / "weights")
    format = f"NeMo 2 {backend}"
    base_path = None
    if _is_adapter(path, model):
        base_path = _find_base(path, overrides.base)
        warn_of_other_base(path, _named_base(path) if overrides.base else None, base_path)
        base, _ = read_sharded(DiskFolder(base_path / "weights"))
        ignored = [*base.ignored, *model.ignored]
        model = replace(base, tensors={**base.tensors, **model.tensors}, ignored=ignored)
        format += " LoRA"
    else:
        refuse_base(path, overrides)
    model = replace(model, tensors=merge_adapters(model.tensors, settings))
    _correct_head_size(settings, model)

    tokenizer = nemo2_tokenizer(
        settings, path / "context", overrides.tokenizer, model.num_embedding_rows
    )
    checkpoint = assemble(model, settings, tokenizer, path=path, format=format)
    checkpoint = replace(checkpoint, base=base_path)
    if has_gemma3_layers(settings):
        return replace(checkpoint, config=with_global_rotary(checkpoint.config, settings))
    return checkpoint


def read_adapter(path: Path) -> SavedAdapter | None:
    """None if it is a whole model."""
    folder = DiskFolder(path)
    model, _ = read_sharded(folder / "weights")
    if not _is_adapter(path, model):
        return None
    settings, left = read_settings(_read_context(folder / "context"), ()), dict(model.tensors)
    changes = take_changes(left, settings, "model_transform")
    return whole_adapter(SavedAdapter(path, "NeMo 2 LoRA", changes, left, _named_base(path)))


def _is_adapter(path: Path, model: SavedModel) -> bool:
    return _names_a_base(path) or (has_adapters(model.tensors) and EMBEDDING not in model.tensors)


def _named_base(path: Path) -> str | None:
    if not _names_a_base(path):
        return None
    saved = (DiskFolder(path) / "weights").blob(_ADAPTER_METADATA).read_settings()
    return str(saved.get("model_ckpt_path"))


def _read_context(context: Folder) -> SettingsSource:
    """`model.yaml` is preferred, since it has the defaults of the version that wrote it."""
    if FULL_CONTEXT in context:
        values = context.blob(FULL_CONTEXT).read_settings()
        # Most of the file is the config, and what is left of that would still parse.
        if BARE_CONTEXT in context and not values.keys() & {"optim", "tokenizer"}:
            raise IncompleteError(
                f"{context}/{FULL_CONTEXT} is cut short; remove it to use {BARE_CONTEXT}"
            )
        return SettingsSource(FULL_CONTEXT, values)
    if BARE_CONTEXT not in context:
        raise IncompleteError(f"{context} has neither {FULL_CONTEXT} nor {BARE_CONTEXT}")
    graph = context.blob(BARE_CONTEXT)
    with parsing(graph.name):
        return SettingsSource(BARE_CONTEXT, dict(from_fiddle(graph.read_settings())))


def _names_a_base(path: Path) -> bool:
    return (path / "weights" / _ADAPTER_METADATA).is_file()


def _find_base(adapter: Path, override: str | None) -> Path:
    """Only where it was said to be: another model of the same shape would merge just as well."""
    if override is None:
        saved = (DiskFolder(adapter) / "weights").blob(_ADAPTER_METADATA).read_settings()
        name = str(saved.get("model_ckpt_path"))
        places = list(dict.fromkeys([adapter / name, Path(name).absolute()]))
    else:
        places = [Path(override).expanduser().absolute()]
    for place in places:
        try:
            found = find_saves(place)
        except OSError:  # a saved path may lie in another user's home
            continue
        if len(found) == 1 and is_nemo2(found[0]) and not _names_a_base(found[0]):
            return found[0]
    raise CheckpointError(
        f"{adapter} is a LoRA adapter, and there is no whole NeMo 2 model at "
        f"{' or '.join(map(str, places))}; name its base model's folder with --base"
    )


def _correct_head_size(settings: SavedSettings, model: SavedModel) -> None:
    """A class's default may have changed since, as that of Gemma 2 27B did."""
    is_saved = any("kv_channels" in layer.values for layer in settings.layers[:-1])
    projection = model.tensors.get(_FIRST_PROJECTION)
    if not is_saved and settings.peek("kv_channels") and projection and projection.shape:
        size = projection.shape[-1] // max(1, settings.require(int, "num_attention_heads"))
        settings.overrule_saved(SettingsSource("the tensors", {"kv_channels": size}))
