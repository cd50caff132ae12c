"""generation_config.json: more tokens that end an answer, and the model's own way of sampling."""

import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from megarun.errors import CheckpointError, OptionError, summarize
from megarun.options import Options
from megarun.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FILE_NAME = "generation_config.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The lengths are limits, which each request sets for itself.
_BOOKKEEPING = (
    *("do_sample", "transformers_version", "use_cache", "cache_implementation"),
    *("max_length", "max_new_tokens", "chat_format", "max_window_size", "trust_remote_code"),
)
_NEUTRAL = dict.fromkeys(
    ("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty"), 1
)


def adopt_generation_config(tokenizer: Tokenizer, folders: Sequence[Path]) -> None:
    """Every file's end tokens count. For the rest, a later folder's file replaces an earlier's."""
    for path in (folder / FILE_NAME for folder in folders):
        if path.is_file():
            try:
                tokenizer.generation_config = dict(json.loads(path.read_bytes()))
            except (OSError, ValueError, TypeError, RecursionError) as error:
                raise CheckpointError(f"{path} is damaged ({error})") from error
            tokenizer.end_ids |= as_token_ids(tokenizer.generation_config.get("eos_token_id"))


def as_token_ids(value: object) -> frozenset[int]:
    return frozenset(i for i in (value if isinstance(value, list) else [value]) if type(i) is int)


def default_options(tokenizer: Tokenizer, ignored: Collection[str]) -> dict[str, Any]:
    saved = {name: v for name, v in tokenizer.generation_config.items() if v is not None}
    chosen = {name: saved[name] for name in _SAMPLING if name in saved}
    if saved.get("do_sample") is False:
        chosen["temperature"] = 0.0
    if not chosen:
        logger.warning("model_defaults has no effect: no %s says how to sample.", FILE_NAME)
    unused = [
        name
        for name, value in saved.items()
        if name not in (*_SAMPLING, *_BOOKKEEPING, *ignored)
        if value and value != _NEUTRAL.get(name)
        if not (name.startswith(("_", "output_", "return_")) or name.endswith("_token_id"))
    ]
    if unused:
        raise OptionError(
            f"model_defaults cannot follow {summarize(unused)} in {FILE_NAME}. To sample without, "
            f"add:\n  --ignore-settings {','.join(unused)}"
        )
    try:
        return Options(**chosen).given()
    except OptionError as error:
        raise CheckpointError(f"in {FILE_NAME}, {error}") from error
