"""Writes a checkpoint as a Hugging Face folder."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from megarun.checkpoint.heads import head_for_transformers
from megarun.checkpoint.huggingface.equivalent import equivalent_of
from megarun.checkpoint.huggingface.names import from_canonical
from megarun.checkpoint.storage.tensor_files import write_safetensors
from megarun.checkpoint.types import Checkpoint
from megarun.jobs.export.folder import (
    Exported,
    all_in_type,
    appearing_whole,
    count_bytes,
    describe_source,
    find_left_out,
    write_texts,
)
from megarun.jobs.export.tokenizer import generation_config, special_token_ids, tokenizer_files
from megarun.tensors import LazyTensor
from megarun.text.tokenizer import MissingTokenizer
from megarun.util import Advance, ignore_progress

logger = logging.getLogger(__name__)


def export_checkpoint(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 5 * 10**9,
    advance: Advance = ignore_progress,
) -> Exported:
    """Nothing is rounded unless `dtype` is given."""
    equivalent = equivalent_of(checkpoint)
    mtp_layers = checkpoint.config.mtp_layers
    config = replace(checkpoint.config, mtp_layers=mtp_layers[: equivalent.num_mtp_layers])
    weights = {**checkpoint.weights, **checkpoint.mtp_weights}
    head_settings, head_tensors = head_for_transformers(checkpoint, equivalent.family.architecture)
    bias = equivalent.family.modules.get("layers.#.mlp.router.choice_bias", "").partition("#")[2]
    named = from_canonical(weights, config, equivalent) | head_tensors
    tensors = all_in_type(named, dtype, checkpoint.dtype, bias)
    shards = _divide(tensors, max_shard_bytes)
    total_bytes = count_bytes(tensors.values())
    index = {
        "metadata": {"total_size": total_bytes},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    token_ids = special_token_ids(checkpoint.tokenizer)
    type_name = str(dtype or checkpoint.dtype).removeprefix("torch.")
    # Where an end token is part of the maths, as for n-grams, the family's own stands.
    settings = {**token_ids, **equivalent.saved.layers[0].values, **head_settings}
    documents = {
        **({"model.safetensors.index.json": index} if len(shards) > 1 else {}),
        "generation_config.json": generation_config(checkpoint.tokenizer),
        "config.json": settings | {"torch_dtype": type_name},
    }
    texts = {name: json.dumps(document, indent=2) for name, document in documents.items()}
    if isinstance(checkpoint.tokenizer, MissingTokenizer):
        logger.warning("The export has %s.", checkpoint.tokenizer.problem)
    else:
        texts = tokenizer_files(checkpoint.tokenizer, equivalent.family.model_type) | texts

    left_out = find_left_out(checkpoint, equivalent.num_mtp_layers)
    with appearing_whole(folder, total_bytes) as draft:
        for name, shard in shards.items():
            with (draft / name).open("wb") as file:
                write_safetensors(file, shard, advance)
        # config.json comes last, so that the draft of a killed export never opens as a model.
        write_texts(draft, describe_source(checkpoint, left_out) | texts)
    return Exported(settings["architectures"][0], left_out)


def _divide(tensors: Mapping[str, LazyTensor], max_bytes: int) -> dict[str, dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if count_bytes([tensor]) > room:
            shards.append({})
            room = max_bytes
        shards[-1][name] = tensor
        room -= count_bytes([tensor])
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, start=1)
    }
