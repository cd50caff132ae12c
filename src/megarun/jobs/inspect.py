"""What a checkpoint is, from its metadata alone."""

import json
import math
import reprlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any

from megarun.checkpoint.huggingface.equivalent import NoEquivalentError, equivalent_of
from megarun.checkpoint.loader import Save
from megarun.checkpoint.runs import is_marked_finished
from megarun.checkpoint.saved_settings import SavedSettings, SettingError
from megarun.checkpoint.types import Checkpoint
from megarun.model.config import describe
from megarun.ops.types import AttentionSpec, RowSpec, StateSpec
from megarun.stores import NUM_THREADS
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

_CACHE_ITEM_BYTES = {"cpu": 4, "gpu": 2}


def summarize_checkpoint(checkpoint: Checkpoint, run: Sequence[Save] = ()) -> dict[str, Any]:
    """Plain data that JSON can hold. docs/tools.md lists the keys."""
    config = checkpoint.config
    return {
        "path": str(checkpoint.path),
        "version": checkpoint.version,
        "saves": _describe_saves(run, checkpoint.version),
        "format": checkpoint.format,
        "complete": True,  # opening checks that every tensor's bytes are there
        "skipped": list(checkpoint.skipped),
        "saved_layout": dict(checkpoint.saved_layout),
        "dtype": str(checkpoint.dtype).removeprefix("torch."),
        "parameters": checkpoint.num_parameters,
        "memory": _describe_memory(checkpoint),
        "tokenizer": _describe_tokenizer(checkpoint.tokenizer),
        "exports_as": _name_equivalent(checkpoint),
        "prediction_depth": len(config.mtp_layers),
        "architecture": describe(config),
        **_describe_settings(checkpoint.settings),
        "refusals": list(checkpoint.refusals),
        "ignored_tensors": list(checkpoint.ignored),
    }


def summarize_refusal(path: str, error: SettingError) -> dict[str, Any]:
    """What was read before a setting that megarun cannot follow."""
    described = _describe_settings(error.settings or SavedSettings([]))
    # The reader stopped early, so an unread setting is not an unknown one.
    return {"path": path, **described, "unknown_settings": {}, "refusals": [str(error)]}


def _describe_saves(run: Sequence[Save], opened: str) -> list[dict[str, Any]]:
    """Parsing every save would take minutes, so an earlier one is taken at its writer's word."""
    names = [save.path.name for save in run]
    earlier = [save.path for save in run[: names.index(opened) if opened in names else 0]]
    with ThreadPoolExecutor(NUM_THREADS) as threads:  # a store takes a while over each
        finished = set(compress(earlier, threads.map(is_marked_finished, earlier)))
    return [
        {
            "iteration": save.iteration,
            "path": str(save.path),
            "complete": save.path.name == opened or save.path in finished or save.complete,
        }
        for save in run
    ]


def _describe_settings(settings: SavedSettings) -> dict[str, Any]:
    return {
        "settings": {
            name: {"value": _plain(value), "source": source}
            for name, (value, source) in settings.origins.items()
        },
        "unknown_settings": {name: _plain(value) for name, value in settings.unknown().items()},
        "assumed_settings": settings.assumed,
        "notes": list(dict.fromkeys(settings.notes)),
    }


def _describe_memory(checkpoint: Checkpoint) -> dict[str, int]:
    caches = checkpoint.config.caches()
    cached = sum(spec.values_per_token for spec in caches if isinstance(spec, AttentionSpec))
    rows = [spec for spec in caches if isinstance(spec, RowSpec) and not spec.window]
    cached += math.ceil(sum(spec.values_per_token for spec in rows))
    states = [spec for spec in caches if isinstance(spec, StateSpec)]
    shapes = [shape for spec in states for shape in (spec.recent_shape, spec.state_shape)]
    return {
        "weights_bytes": sum(
            weight.numel * weight.dtype.itemsize for weight in checkpoint.weights.values()
        ),
        "state_bytes_per_sequence": 4 * sum(map(math.prod, shapes)),
        **{
            f"{device}_cache_bytes_per_token": cached * item_bytes
            for device, item_bytes in _CACHE_ITEM_BYTES.items()
        },
    }


def _describe_tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, MissingTokenizer):
        return {"kind": tokenizer.kind, "problem": tokenizer.problem}
    return {
        "kind": tokenizer.kind,
        "source": tokenizer.source,
        "vocab_size": tokenizer.vocab_size,
        "bos_id": tokenizer.bos_id,
        "end_ids": sorted(tokenizer.end_ids),
        "has_chat_template": tokenizer.chat_template is not None,
    }


def _name_equivalent(checkpoint: Checkpoint) -> str | None:
    try:
        return equivalent_of(checkpoint).family.architecture
    except NoEquivalentError:
        return None


def _plain(value: Any) -> Any:
    """A saved setting may be anything that a pickle can hold."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return reprlib.repr(value)
