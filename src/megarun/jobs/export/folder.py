"""Writes a checkpoint as a Hugging Face folder."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarun import __version__
from megarun.checkpoint.huggingface.names import from_canonical
from megarun.checkpoint.huggingface.twin import twin_of
from megarun.checkpoint.storage.safetensors import write_safetensors
from megarun.checkpoint.types import Checkpoint
from megarun.errors import OptionError, summarize
from megarun.jobs.export.tokenizer import tokenizer_files
from megarun.tensors import Box, Derived, LazyTensor
from megarun.text.tokenizer import MissingTokenizer, Tokenizer
from megarun.util.progress import Advance, ignore_progress

logger = logging.getLogger(__name__)

# Of the ignored tensors: Megatron's, and transformers' layers past the last.
_PREDICTS_AHEAD = re.compile(r"((model|module)\.)*mtp[._]|model\.layers\.\d+\.eh_proj")
_SOURCE_FILE = "megarun_export.json"
_CHOICE_BIASES = ("correction_bias", "expert_bias")  # rounding them changes routes


def export_checkpoint(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 5 * 10**9,
    advance: Advance = ignore_progress,
) -> str:
    """Gives the name of the class in transformers. Nothing is rounded unless `dtype` is given."""
    twin = twin_of(checkpoint)
    predictors = checkpoint.config.predictors
    config = replace(checkpoint.config, predictors=predictors[: twin.num_predictors])
    weights = {**checkpoint.weights, **checkpoint.predictor_weights}
    tensors = {
        name: _in_type(name, tensor, dtype, checkpoint.dtype)
        for name, tensor in from_canonical(weights, config, twin).items()
    }
    shards = _divide(tensors, max_shard_bytes)
    total_bytes = sum(map(_num_bytes, tensors.values()))
    index = {
        "metadata": {"total_size": total_bytes},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    token_ids = _token_ids(checkpoint.tokenizer)
    type_name = str(dtype or checkpoint.dtype).removeprefix("torch.")
    documents = {
        **({"model.safetensors.index.json": index} if len(shards) > 1 else {}),
        "generation_config.json": _generation_config(checkpoint.tokenizer) | token_ids,
        "config.json": {**twin.saved.layers[0].values, **token_ids, "torch_dtype": type_name},
    }
    texts = {name: json.dumps(document, indent=2) for name, document in documents.items()}
    if isinstance(checkpoint.tokenizer, MissingTokenizer):
        logger.warning("The export has %s.", checkpoint.tokenizer.problem)
    else:
        texts = tokenizer_files(checkpoint.tokenizer, twin.family.model_type) | texts

    left_out = _left_out(checkpoint, twin.num_predictors)
    for part in left_out:
        logger.warning("The export lacks %s.", part)
    source = {
        "megarun": __version__,
        # Without the folders above, since exports get published.
        "source": "/".join(checkpoint.path.parts[-2:]),
        "version": checkpoint.version,
        "format": checkpoint.format,
        "left_out": left_out,
    }
    texts = {_SOURCE_FILE: json.dumps(source, indent=2)} | texts

    with _appearing_whole(folder, total_bytes) as draft:
        for name, shard in shards.items():
            with (draft / name).open("wb") as file:
                write_safetensors(file, shard, advance)
        # config.json comes last, so that the draft of a killed export never opens as a model.
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")
    return twin.family.architecture


def _left_out(checkpoint: Checkpoint, num_predictors: int) -> list[str]:
    depth = len(checkpoint.config.predictors)
    dropped = [f"depth {index + 1}" for index in range(num_predictors, depth)]
    if not depth:
        dropped = [name for name in checkpoint.ignored if _PREDICTS_AHEAD.match(name)]
    parts = {
        "the multi-token prediction layers": dropped,
        "all but the language model": list(checkpoint.other_towers),
    }
    return [f"{part}: {summarize(names, 2)}" for part, names in parts.items() if names]


@contextmanager
def _appearing_whole(folder: Path, num_bytes: int) -> Iterator[Path]:
    """A draft beside `folder`, which takes its name once all of it is on the disk."""
    try:
        target = folder.expanduser().resolve()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise OptionError(f"{folder} already exists and is not an empty folder")
        if target.is_mount() or target == Path.cwd():
            raise OptionError(f"{folder} is in use and cannot be replaced; name a folder inside it")
        target.parent.mkdir(parents=True, exist_ok=True)
        if num_bytes > (free := shutil.disk_usage(target.parent).free):
            raise OptionError(
                f"the export needs {num_bytes / 1e9:.1f} GB, "
                f"but {target.parent} has {free / 1e9:.1f} GB free"
            )
        with tempfile.TemporaryDirectory(prefix=".megarun-export-", dir=target.parent) as scratch:
            draft = Path(scratch, "draft")  # unlike `scratch`, it gets the usual permissions
            draft.mkdir()
            yield draft
            for path in draft.iterdir():
                with path.open("ab") as file:
                    os.fsync(file.fileno())
            draft.rename(target)
    except OSError as error:
        raise OptionError(f"cannot write {folder}: {error.strerror}") from error


def _in_type(
    name: str, tensor: LazyTensor, chosen: torch.dtype | None, usual: torch.dtype
) -> LazyTensor:
    if chosen is None or name.endswith(_CHOICE_BIASES):
        # Norms are fp32 here for the sake of `1 + weight`, and mostly fit their saved type again.
        if len(tensor.shape) > 1 or not torch.equal((v := tensor.read()).to(usual).to(v.dtype), v):
            return tensor
        chosen = usual

    def read_box(box: Box) -> Tensor:
        values = tensor.read_box(box)
        converted = values.to(chosen)
        if (converted.isinf() & values.isfinite()).any():
            raise OptionError(f"{name} has values too large for {chosen}")
        return converted

    return Derived(tensor.shape, chosen, read_box)


def _divide(tensors: Mapping[str, LazyTensor], max_bytes: int) -> dict[str, dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if _num_bytes(tensor) > room:
            shards.append({})
            room = max_bytes
        shards[-1][name] = tensor
        room -= _num_bytes(tensor)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, start=1)
    }


def _num_bytes(tensor: LazyTensor) -> int:
    return tensor.numel * tensor.dtype.itemsize


def _generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """`_from_model_config` would tell transformers that it may discard the rest."""
    return {name: v for name, v in tokenizer.generation_config.items() if name[:1] != "_"}


def _token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """Nulls are written too, or the family's own defaults would take their place."""
    end_ids = sorted(tokenizer.end_ids)
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": end_ids[0] if len(end_ids) == 1 else end_ids or None,
        "pad_token_id": None,
    }
