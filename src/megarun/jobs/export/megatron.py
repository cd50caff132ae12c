"""Writes a checkpoint as a Megatron-LM run, from which training can start at any layout."""

import json
import logging
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import torch

from megarun.checkpoint.huggingface.config import find_family
from megarun.checkpoint.huggingface.family import FamilySettings
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.megatron import sharded
from megarun.checkpoint.megatron.arguments import (
    DEFAULTS,
    Arguments,
    as_flags,
    as_settings,
    model_arguments,
)
from megarun.checkpoint.megatron.settings import megatron_conventions
from megarun.checkpoint.megatron.spellings import describes_huggingface_model
from megarun.checkpoint.megatron.torch_dist import write_torch_dist
from megarun.checkpoint.runs import TRACKER
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, summarize
from megarun.jobs.export.folder import (
    Exported,
    all_in_type,
    appearing_whole,
    count_bytes,
    describe_source,
    find_left_out,
    require_language_model,
    write_texts,
)
from megarun.jobs.export.tokenizer import generation_config, tokenizer_files
from megarun.model.config import find_differences
from megarun.text.tokenizer import MissingTokenizer, NullTokenizer
from megarun.util import Advance, collector_paused, ignore_progress

logger = logging.getLogger(__name__)

FLAGS_FILE = "megatron_flags.txt"
_ITERATION = "release"  # from which training starts afresh; Bridge refuses a tracker of 0
_ABOUT_THE_SAVE = {
    "ckpt_format": "torch_dist",
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "no_save_optim": True,
    "no_save_rng": True,
}


@collector_paused()  # A model with many experts is a great many small objects.
def export_megatron(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 5 * 10**9,
    advance: Advance = ignore_progress,
) -> Exported:
    """Nothing is rounded unless `dtype` is given."""
    require_language_model(checkpoint)
    usual = dtype or checkpoint.dtype
    arguments: Arguments = {"bf16": usual == torch.bfloat16, "fp16": usual == torch.float16}
    arguments |= model_arguments(checkpoint.config, _conventions(checkpoint.settings))
    depth, settings = arguments.get("mtp_num_layers", 0), as_settings(arguments)
    config = replace(checkpoint.config, mtp_layers=checkpoint.config.mtp_layers[:depth])
    weights = {**checkpoint.weights, **checkpoint.mtp_weights}
    named = sharded.from_canonical(weights, config, settings)
    tensors = all_in_type(named, dtype, checkpoint.dtype, "expert_bias")
    is_numbered = sharded.has_numbered_layers(settings)
    stacks = sharded.stack(tensors, not is_numbered)
    extra_states = sharded.extra_state_keys(tensors, not is_numbered)

    tokenizer_folder = Path(_ITERATION, "tokenizer")
    files, of_tokenizer = _tokenizer(checkpoint, folder.expanduser().resolve() / tokenizer_folder)
    arguments |= of_tokenizer
    flags = as_flags(arguments | {"tokenizer_type": arguments["tokenizer_type"] or "NullTokenizer"})
    if checkpoint.may_have_padding:  # so that its rows do not pass for tokens from now on
        arguments["vocab_size"] = None
    common = {
        "args": Namespace(**DEFAULTS | arguments | _ABOUT_THE_SAVE),
        "checkpoint_version": 3.0,
        "iteration": 0,
        "content_metadata": {
            "singleton_local_shards": False,
            "non_homogeneous_layers": is_numbered,
        },
    }
    left_out = find_left_out(checkpoint, depth)
    with appearing_whole(folder, count_bytes(stacks.values())) as draft:
        generation = json.dumps(generation_config(checkpoint.tokenizer), indent=2)
        write_texts(draft / _ITERATION, {"generation_config.json": generation})
        if files:
            write_texts(draft / tokenizer_folder, files)
        write_torch_dist(draft / _ITERATION, stacks, extra_states, common, max_shard_bytes, advance)
        texts = {FLAGS_FILE: f"{flags}\n", TRACKER: _ITERATION}
        write_texts(draft, describe_source(checkpoint, left_out) | texts)
        _check_copy(replace(checkpoint, config=config), open_checkpoint(draft))
    return Exported("Megatron run", left_out)


def _conventions(saved: SavedSettings) -> SavedSettings:
    """Bridge builds a model from its family's config, so the tensors must lie as that expects."""
    if not any(map(describes_huggingface_model, saved.layers)):
        return saved
    return SavedSettings([megatron_conventions(FamilySettings(find_family(saved), saved))])


def _tokenizer(checkpoint: Checkpoint, folder: Path) -> tuple[dict[str, str], Arguments]:
    """Its files, and the arguments that find them in `folder`."""
    tokenizer, vocab_size = checkpoint.tokenizer, checkpoint.config.vocab_size
    if isinstance(tokenizer, MissingTokenizer):
        logger.warning("The export has %s.", tokenizer.problem)
        return {}, {"tokenizer_type": None, "vocab_size": vocab_size}
    if isinstance(tokenizer, NullTokenizer):
        ids = {"vocab_size": vocab_size, "null_tokenizer_eod_id": tokenizer.eos_id}
        return {}, {"tokenizer_type": "NullTokenizer", **ids}
    arguments = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(folder)}
    return tokenizer_files(tokenizer, model_type=""), arguments


def _check_copy(source: Checkpoint, copy: Checkpoint) -> None:
    """The settings, every shape, and each tensor's last row. `verify` reads all the rest."""
    wrong = [each.name for each in find_differences(source.config, copy.config)]
    own, its = ({**side.weights, **side.mtp_weights} for side in (source, copy))
    for name, shape, *_ in source.config.all_weights():
        if name not in its or its[name].shape != shape:
            wrong.append(name)
            continue
        a, b = (side[name].narrow(0, shape[0] - 1, 1).read().float() for side in (own, its))
        # `dtype` may have rounded it, and a zero-centred norm as `scale - 1`.
        rounding = torch.finfo(copy.dtype).eps
        if not a.allclose(
            b, rtol=rounding, atol=rounding * ("norm" in name or 1e-4), equal_nan=True
        ):
            wrong.append(name)
    if wrong:
        raise CheckpointError(f"the export would read back with another {summarize(wrong)}")
