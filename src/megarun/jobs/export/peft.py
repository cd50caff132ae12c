"""Writes any trainer's LoRA adapter as PEFT would have, under transformers' names."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.functional import pad

from megarun.checkpoint.adapters import Rearrangement, read_adapters
from megarun.checkpoint.huggingface.names import from_canonical
from megarun.checkpoint.huggingface.peft import CONFIG
from megarun.checkpoint.loader import open_local
from megarun.checkpoint.loose_tensors import Naming
from megarun.checkpoint.probes import numbered
from megarun.checkpoint.storage.tensor_files import write_safetensors
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, OptionError, summarize
from megarun.jobs.export.folder import (
    Exported,
    appearing_whole,
    count_bytes,
    describe_source,
    in_type,
    require_language_model,
    write_texts,
)
from megarun.model.lora import Adapter, LowRank, join_rows
from megarun.tensors import LazyTensor, in_memory
from megarun.util import Advance, ignore_progress


def export_peft(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 0,  # PEFT reads one file
    advance: Advance = ignore_progress,
) -> Exported:
    """`checkpoint` is the adapter, opened as a model. Nothing is rounded unless `dtype` is set."""
    require_language_model(checkpoint)
    if checkpoint.base is None:
        raise OptionError(f"{checkpoint.path} is a whole model, and peft is a format for adapters")
    if checkpoint.averaged:
        raise OptionError("a mean of adapters has no single low-rank form; export it merged")
    base = open_local(checkpoint.base, replace(checkpoint.overrides, base=None))
    (adapter,) = read_adapters({checkpoint.version: str(checkpoint.path)}, base)
    naming = Naming(base)
    # vLLM reads one rank and one alpha, so smaller ranks are padded and other scales folded in.
    scale = next(iter(adapter.values())).scale or 1.0
    relative = {name: each._replace(scale=each.scale / scale) for name, each in adapter.items()}
    changes = dict(_by_module(relative, base, naming))
    rank = max(len(change.down) for change in changes.values())
    tensors: dict[str, LazyTensor] = {}
    for module, (up, down, _) in changes.items():
        pair = {"A": pad(down, (0, 0, 0, rank - len(down))), "B": pad(up, (0, rank - len(down)))}
        for letter, matrix in pair.items():
            name = f"base_model.model.{module}.lora_{letter}.weight"
            tensors[name] = in_type(name, in_memory(matrix), dtype, matrix.dtype)
    alpha = scale * rank
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _base_name(base),
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": list(changes),
        "fan_in_fan_out": naming.family.is_on("transposed_matrices"),
        "bias": "none",
    }
    with appearing_whole(folder, count_bytes(tensors.values())) as draft:
        with (draft / "adapter_model.safetensors").open("wb") as file:
            write_safetensors(file, tensors, advance)
        write_texts(draft, describe_source(checkpoint, []) | {CONFIG: json.dumps(config, indent=2)})
        (copy,) = read_adapters({"the export": str(draft)}, base)
        if lost := adapter.keys() - copy.keys():
            raise CheckpointError(f"the export would read back without {summarize(sorted(lost))}")
    return Exported(f"PEFT adapter for {naming.family.family.architecture}", [])


def _by_module(adapter: Adapter, base: Checkpoint, naming: Naming) -> Iterator[tuple[str, LowRank]]:
    """One change for each of transformers' linears that has any, as [outputs, inputs]."""
    config, family = replace(base.config, mtp_layers=()), naming.family
    for name, tensor in from_canonical(base.weights, config, family).items():
        parts = [part for part in naming.canonical(name, tensor) if part in adapter]
        if not parts:
            continue
        if len(tensor.shape) != 2:
            raise CheckpointError(f"{name} is no linear in transformers, so it takes no adapter")
        rows, columns = (naming.canonical(name, numbered(tensor.shape, dim)) for dim in (0, 1))
        moves = [Rearrangement.of(rows[part], columns[part]) for part in parts]
        placed = [(move.rows, adapter[part]) for move, part in zip(moves, parts, strict=True)]
        change = join_rows(placed, tensor.shape[1 if moves[0].is_transposed else 0])
        # The parts of a fused matrix share their ranks, of which each may use only some.
        used = change.up.any(dim=0)
        if used.any():
            change = change._replace(up=change.up[:, used], down=change.down[used])
        yield name.removesuffix(".weight"), change


def _base_name(base: Checkpoint) -> str:
    """Its id, if it lies in the hub's cache."""
    cached = re.search(r"/models--([^/]+)/snapshots/", base.path.as_posix())
    return cached[1].replace("--", "/") if cached else str(base.path)
