"""What stored jobs and results depend on, and how those of earlier versions are read.

A digest in a record must come out the same for ever, so nothing here may follow a renaming.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch

from megarun.checkpoint.huggingface.families import FAMILIES
from megarun.checkpoint.types import Checkpoint
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import HeadsConfig
from megarun.model.layers.base import SublayerConfig
from megarun.model.layers.mla import MlaConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.rope import LinearScaling
from megarun.tensors import LazyTensor
from megarun.text.tokenizer import MissingTokenizer, NullTokenizer, Tokenizer

# Records hold these digests: changing what goes into one needs a new record version.
_LAST_CHANGED_IN = 3
_SAMPLED_TOKENS = 4096
_PROBES = (
    "Steps:\n\n1. Mix.\n\n2. Bake.\n    31  42\r\n\n\n  x = camelCase(1234567) ",
    " They'RE e\u0301 ﬁne; नमस्ते мир <s>a</s> b<|endoftext|>c",
)
_SAMPLED_WEIGHTS = 1 << 24
_STRIPES = 4
_BY_LAYER = ("rotary", "window", "has_experts")
# Fields and canonical weights, as they were named when digests were first stored.
_STORED_FIELDS = {
    "num_kv_heads": "num_groups",
    "kv_lora_rank": "latent_rank",
    "q_lora_rank": "query_rank",
    "min_dt": "min_step",
}
_STORED_WEIGHTS = {
    ".recurrent.dt_bias": ".recurrent.step_bias",
    ".recurrent.dt.": ".recurrent.step.",
    ".recurrent.beta.": ".recurrent.rate.",
    ".recurrent.a_log": ".recurrent.decay_log",
    ".recurrent.D": ".recurrent.skip",
}
_FIRST_PROBE = " Hello,  wörld!\n\t1234567 it's ＯＫ 你好 🙂"


def fingerprint(checkpoint: Checkpoint, record_version: int = _LAST_CHANGED_IN) -> dict[str, str]:
    """Tells models apart by their content, whatever their path, format or saved layout."""
    defaults, config = checkpoint.default_options, checkpoint.config
    if record_version < 3:
        config = dataclasses.replace(config, context_length=_context_until_0_2(checkpoint))
    digests = {
        **({"sampling defaults": _digest(defaults)} if defaults else {}),
        "settings": _digest(_settings(dataclasses.replace(config, mtp_layers=()))),
        "weights": _digest_weights(checkpoint.weights),
        "tokenizer": _digest(_describe(checkpoint.tokenizer)),
    }
    if record_version >= 3:
        behaviour = _behaviour(checkpoint.tokenizer, checkpoint.tokenizer.vocab_size)
        digests["tokenizer"] = _digest([digests["tokenizer"], behaviour])
    return digests


def had_other_ids_in_0_2(tokenizer: Tokenizer) -> bool:
    """0.2.0 tokenised as transformers 5 does, and not as training did."""
    then = tokenizer.under_transformers_5()
    size = tokenizer.vocab_size
    return then is not tokenizer and _behaviour(then, size) != _behaviour(tokenizer, size)


def changes_since_0_2(checkpoint: Checkpoint) -> dict[str, bool]:
    """What 0.2.0 took to be otherwise in this save."""
    settings, tokenizer = checkpoint.settings, checkpoint.tokenizer
    was_bare = settings.peek("tokenizer_hf_no_include_special_tokens")
    is_megatrons = settings.peek("tokenizer_type") == "HuggingFaceTokenizer"
    lost_bos = (
        is_megatrons and not was_bare and tokenizer.adds_bos is False and tokenizer.has_own_bos
    )
    is_interleaved = settings.source_of("rotary_interleaved") == "the model_type" and settings.peek(
        "rotary_interleaved"
    )
    epsilon = "attention_latent_norm_epsilon"
    has_own_epsilon = (
        settings.source_of(epsilon) == "the model_type" and settings.peek(epsilon) != 1e-6
    )
    has_own_base = settings.source_of("rotary_base") == "rope_theta in args"
    return {
        "ids": bool(lost_bos) or had_other_ids_in_0_2(tokenizer),
        "maths": bool(is_interleaved) or has_own_base or has_own_epsilon,
    }


def _context_until_0_2(checkpoint: Checkpoint) -> int:
    """A config.json's length was multiplied by a linear RoPE factor."""
    config, settings = checkpoint.config, checkpoint.settings
    heads = config.first(HeadsConfig)
    scaling = heads.rotary.scaling if heads and heads.rotary else None
    model_type = settings.peek("model_type")
    if not isinstance(scaling, LinearScaling) or model_type not in FAMILIES.keys() - {
        "gemma3_text"
    }:
        return config.context_length
    length = settings.peek("max_position_embeddings") or config.context_length
    return int(max(length, length * scaling.factor))


def _behaviour(tokenizer: Tokenizer, size: int) -> list[Any]:
    """Equal vocabularies can differ in their merges, and in how they split text."""
    if isinstance(tokenizer, MissingTokenizer | NullTokenizer):
        return []
    pieces = (tokenizer.token_bytes(i) for i in range(0, size, 1 + size // _SAMPLED_TOKENS))
    texts = [*_PROBES, b"".join(pieces).decode(errors="ignore")]
    return [tokenizer.tool_template, *(tokenizer.encode(text, True) for text in texts)]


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
    own = [name for name in map(_stored_field, type(sublayer).__annotations__) if name in values]
    if isinstance(sublayer, MlaConfig):
        values["latent"] = {name: values.pop(name) for name in own}
        values["num_groups"] = values["num_heads"]
    elif isinstance(sublayer, MoeConfig):
        values["experts"] = {name: values.pop(name) for name in own}
        values |= {"mlp_size": values["experts"].pop("dense_size", None), "has_experts": "1"}
    return values


def _stored_field(name: str) -> str:
    return _STORED_FIELDS.get(name, name)


def _stored_weight(name: str) -> str:
    for now, then in _STORED_WEIGHTS.items():
        name = name.replace(now, then)
    return name


def _plain(value: Any) -> Any:
    """Defaults are left out, so that a setting added later changes no old model's digest."""
    if dataclasses.is_dataclass(value):
        return {
            _stored_field(field.name): _plain(getattr(value, field.name))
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
    for name, weight in sorted((_stored_weight(name), it) for name, it in weights.items()):
        share = weight.numel if is_small else _SAMPLED_WEIGHTS // len(weights)
        digest.update(name.encode())
        for part in _sample(weight, share):
            # A float would lose the low bits of a hash's multiplier.
            wide = torch.float32 if part.dtype.is_floating_point else torch.int64
            digest.update(part.read().to(wide).contiguous().numpy().data)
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
    probe = "0" if isinstance(tokenizer, NullTokenizer) else _FIRST_PROBE
    return [
        list(map(tokenizer.piece, range(tokenizer.vocab_size))),
        tokenizer.encode(probe, add_special_tokens=True),
        tokenizer.bos_id,
        ends,
        tokenizer.chat_template,
    ]
