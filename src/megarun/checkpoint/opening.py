"""Finds out what is at a path, and hands it to the reader of that family."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megarun.checkpoint.huggingface import save as huggingface
from megarun.checkpoint.huggingface.hub import download_model
from megarun.checkpoint.megatron import save as megatron
from megarun.checkpoint.nemo import save as nemo
from megarun.checkpoint.saved_settings import Layer
from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.types import Checkpoint, Overrides
from megarun.collector import collector_paused
from megarun.errors import CheckpointError, OptionError

PathLike = str | os.PathLike[str]
ConfigSource = PathLike | Mapping[str, Any] | Layer

# Each has `recognizes(path)` and `read(path, overrides)`. NeMo's saves are made of Megatron's,
# which can hold a Hugging Face config.json, so the order matters.
_FAMILIES = (nemo, megatron, huggingface)


@collector_paused()  # A large save's metadata is millions of small objects.
def open_checkpoint(
    model: PathLike,
    *,
    tokenizer: PathLike | None = None,
    config: ConfigSource | Sequence[ConfigSource] | None = None,
    base: PathLike | None = None,
) -> Checkpoint:
    """Reads metadata only. Of several `config` sources, the last wins."""
    overrides = Overrides(
        None if tokenizer is None else os.fspath(tokenizer),
        [_as_layer(source) for source in reversed(_as_list(config))],
        None if base is None else os.fspath(base),
    )
    try:
        path = _locate(model)
        family = next((family for family in _FAMILIES if family.recognizes(path)), None)
        if family is None:
            raise CheckpointError(f"{path} is not a Megatron, NeMo or Hugging Face checkpoint")
        checkpoint: Checkpoint = family.read(path, overrides)
    except OSError as error:
        raise CheckpointError(f"cannot read {model}: {error}") from error
    checkpoint.settings.check_all_used()
    return checkpoint


def _locate(model: PathLike) -> Path:
    path = Path(model).expanduser()
    if os.fspath(model) and (path.exists() or nemo.recognizes(path.absolute())):
        return path.absolute()
    is_hub_id = isinstance(model, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model)
    if is_hub_id and not path.name.endswith((".nemo", ".ckpt", ".pt")):
        return download_model(os.fspath(model))
    raise CheckpointError(f"{os.fspath(model)!r} does not exist")


def _as_list(config: object) -> list[Any]:
    if isinstance(config, list | tuple) and not isinstance(config, Layer):
        return list(config)
    return [] if config is None else [config]


def _as_layer(source: Any) -> Layer:
    if isinstance(source, Layer):
        return source
    if isinstance(source, Mapping):
        return Layer("--set", source, is_explicit=True, is_override=True)
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"config must be a path or a mapping, not {source!r}")
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "config.json"
    return Layer(str(path), Blob.of_file(path).read_settings(), is_override=True)
