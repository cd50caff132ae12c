"""Tells models apart by their content, whatever their path, format or saved layout."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from megarun.checkpoint.types import Checkpoint
from megarun.model.config import ModelConfig
from megarun.model.layers.experts import ExpertsConfig
from megarun.model.layers.latent import LatentConfig
from megarun.model.sublayer import SublayerConfig
from megarun.tensors import LazyTensor
from megarun.text.null import NullTokenizer
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

# Records hold these digests: changing what goes into one needs a new record version.
_SAMPLED_WEIGHTS = 1 << 24
_STRIPES = 4
_BY_LAYER = ("rotary", "window", "has_experts")
_PROBE = " Hello,  wörld!\n\t1234567 it's ＯＫ 你好 🙂"


def fingerprint(checkpoint: Checkpoint) -> dict[str, str]:
    defaults = checkpoint.default_options
    return {
        **({"sampling defaults": _digest(defaults)} if defaults else {}),
        "settings": _digest(_settings(dataclasses.replace(checkpoint.config, predictors=()))),
        "weights": _digest_weights(checkpoint.weights),
        "tokenizer": _digest(_describe(checkpoint.tokenizer)),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _settings(config: ModelConfig) -> dict[str, Any]:
    """Layers of attention and an MLP are flattened, which is the form that version 1 hashed."""
    flat: dict[str, Any] = _plain(config) | {"layers": []}
    for layer in config.layers:
        shared = {name: value for sublayer in layer for name, value in _flatten(sublayer).items()}
        own = {name: shared.pop(name) for name in _BY_LAYER if name in shared}
        flat["layers"].append(own)
        is_usual = [sublayer.slot for sublayer in layer] == ["attention", "mlp"]
        if not is_usual or any(flat.setdefault(name, it) != it for name, it in shared.items()):
            return {"sublayers": _plain(config)}
    return flat


def _flatten(sublayer: SublayerConfig) -> dict[str, Any]:
    values: dict[str, Any] = _plain(sublayer)
    own = [name for name in type(sublayer).__annotations__ if name in values]
    if isinstance(sublayer, LatentConfig):
        values["latent"] = {name: values.pop(name) for name in own}
        values["num_groups"] = values["num_heads"]
    elif isinstance(sublayer, ExpertsConfig):
        values["experts"] = {name: values.pop(name) for name in own}
        values |= {"mlp_size": values["experts"].pop("dense_size", None), "has_experts": "1"}
    return values


def _plain(value: Any) -> Any:
    """Defaults are left out, so that a setting added later changes no old model's digest."""
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if getattr(value, field.name) != field.default
        }
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, int | float):
        # One save says 8 and another 8.0, and a computed value's last bits vary with the machine.
        return f"{value:.10g}"
    return value


def _digest_weights(weights: Mapping[str, LazyTensor]) -> str:
    digest = hashlib.sha256()
    is_small = sum(weight.numel for weight in weights.values()) <= _SAMPLED_WEIGHTS
    for name, weight in sorted(weights.items()):
        share = weight.numel if is_small else _SAMPLED_WEIGHTS // len(weights)
        digest.update(name.encode())
        for part in _sample(weight, share):
            digest.update(part.read().float().contiguous().numpy().data)
    return digest.hexdigest()


def _sample(weight: LazyTensor, share: int) -> Iterator[LazyTensor]:
    """About `share` values, as runs of whole rows from the first to the last.

    Training moves nearly every value of a tensor that it touches, so any rows will show it.
    """
    num_rows = weight.shape[0]
    length = max(1, share * num_rows // (weight.numel * _STRIPES))
    if weight.numel <= share or num_rows <= length * _STRIPES:
        yield weight
        return
    for stripe in range(_STRIPES):
        yield weight.narrow(0, stripe * (num_rows - length) // (_STRIPES - 1), length)


def _describe(tokenizer: Tokenizer) -> list[Any]:
    ends = sorted(tokenizer.end_ids)
    if isinstance(tokenizer, MissingTokenizer):
        return ends
    probe = "0" if isinstance(tokenizer, NullTokenizer) else _PROBE
    written = tokenizer.as_written()
    return [
        list(map(written.piece, range(written.vocab_size))),
        written.encode(probe, add_special_tokens=True),
        tokenizer.bos_id,
        ends,
        tokenizer.chat_template,
    ]
