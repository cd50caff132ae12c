"""Writes a checkpoint as a Hugging Face folder."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarun import __version__
from megarun.checkpoint.huggingface.equivalent import equivalent_of
from megarun.checkpoint.huggingface.names import from_canonical
from megarun.checkpoint.storage.tensor_files import write_safetensors
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, OptionError, summarize
from megarun.tensors import Box, Derived, LazyTensor
from megarun.text import tokenizer_json
from megarun.text.huggingface import Backend, HuggingFaceTokenizer
from megarun.text.sentencepiece import SentencePieceTokenizer, parse_model
from megarun.text.tiktoken import TiktokenTokenizer
from megarun.text.tokenizer import MissingTokenizer, NullTokenizer, Tokenizer, sample_texts
from megarun.text.tokenizer_config import QWEN2, QWEN3_5, Companions, rebuilt
from megarun.text.tokenizer_json import BYTE_OF_LETTER, Definition
from megarun.util import Advance, ignore_progress

_PLAIN_CLASS = "PreTrainedTokenizerFast"
# For these models, transformers 5 splits text as Qwen does, whatever tokenizer.json says, unless
# the folder names a class of its own. It imports that module only under `trust_remote_code`.
_FORCED_CLASSES = {"qwen2": QWEN2, "qwen3_5_moe_text": QWEN3_5}
_OWN_CLASS = {"auto_map": {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}}
_OWN_MODULE = {
    "tokenization_plain.py": f"from transformers import {_PLAIN_CLASS}\n\n\n"
    f"class PlainTokenizer({_PLAIN_CLASS}):\n    pass\n"
}

logger = logging.getLogger(__name__)

# Of the ignored tensors: Megatron's, and transformers' layers past the last.
_PREDICTS_AHEAD = re.compile(r"((model|module)\.)*mtp[._]|model\.layers\.\d+\.eh_proj")
_SOURCE_FILE = "megarun_export.json"
_CHOICE_BIASES = ("correction_bias", "expert_bias")  # rounding them changes routes


def tokenizer_files(tokenizer: Tokenizer, model_type: str) -> dict[str, str]:
    """The text of each file, by name."""
    definition = _define(tokenizer)
    splits = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.splits_special_tokens
    opening = tokenizer.encode("", add_special_tokens=True)
    if Backend(json.dumps(definition)).encode("", add_special_tokens=True) != opening:
        pieces = [(tokenizer.piece(token_id), token_id) for token_id in opening]
        definition["post_processor"] = tokenizer_json.surrounding(pieces, [])
    files = {"tokenizer.json": json.dumps(definition, ensure_ascii=False)}
    backend = Backend(files["tokenizer.json"], splits)
    for text in sample_texts(tokenizer):
        if backend.encode(text, True) != tokenizer.encode(text, add_special_tokens=True):
            raise CheckpointError(
                f"{tokenizer.source} has no exact form as a tokenizer.json: the ids would differ "
                f"for {text!r}. Name one that is to be exported with --tokenizer"
            )

    optional = {
        "chat_template": _chat_templates(tokenizer),
        "split_special_tokens": splits,
        "sanitize_control_tokens": tokenizer.guards_special_tokens,
    }
    settings = {
        "tokenizer_class": _PLAIN_CLASS,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **tokenizer.template_tokens,
        **{name: value for name, value in optional.items() if value},
    }
    if (forced := _FORCED_CLASSES.get(model_type)) and not _splits_as(forced, definition):
        settings, files = settings | _OWN_CLASS, files | _OWN_MODULE
    return {**files, "tokenizer_config.json": json.dumps(settings, indent=2)}


def _chat_templates(tokenizer: Tokenizer) -> object:
    if not tokenizer.tool_template:
        return tokenizer.chat_template
    named = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
    return [{"name": name, "template": text} for name, text in named.items() if text]


def _splits_as(class_name: str, definition: Definition) -> bool:
    def splitting(each: Definition) -> object:
        steps = (each["pre_tokenizer"] or {}).get("pretokenizers", [])
        return each["normalizer"], [it.get("pattern") or it.get("add_prefix_space") for it in steps]

    empty = tokenizer_json.definition_of(tokenizer_json.bpe({}, []))
    return splitting(definition) == splitting(rebuilt(empty, class_name, Companions()))


def _define(tokenizer: Tokenizer) -> Definition:
    match tokenizer:
        case HuggingFaceTokenizer():
            return dict(json.loads(tokenizer.definition))
        case SentencePieceTokenizer():
            proto = parse_model(tokenizer.processor.serialized_model_proto())
            added = _added(tokenizer, {*tokenizer.special_ids, *tokenizer.appended})
            return tokenizer_json.from_sentencepiece(proto) | {"added_tokens": added}
        case TiktokenTokenizer():
            return _from_tiktoken(tokenizer)
    assert isinstance(tokenizer, NullTokenizer)
    numbers = {str(token_id): token_id for token_id in range(tokenizer.vocab_size)}
    return tokenizer_json.definition_of(
        {"type": "WordLevel", "vocab": numbers, "unk_token": "<unk>"},
        pre_tokenizer={"type": "WhitespaceSplit"},
        added_tokens=_added(tokenizer, tokenizer.end_ids, single_word=True),
    )


def _from_tiktoken(tokenizer: TiktokenTokenizer) -> Definition:
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    specials = {tokenizer.piece(token_id): token_id for token_id in sorted(tokenizer.special_ids)}
    ranks = {
        "".join(letters[byte] for byte in tokenizer.token_bytes(token_id)): token_id
        for token_id in range(len(specials), tokenizer.vocab_size)
    }
    return tokenizer_json.definition_of(
        tokenizer_json.bpe(
            ranks | specials, tokenizer_json.derive_merges(ranks), ignore_merges=True
        ),
        pre_tokenizer=tokenizer_json.split_into_bytes(tokenizer.pattern),
        decoder=tokenizer_json.byte_level(),
        added_tokens=_added(tokenizer, tokenizer.special_ids),
    )


def _added(tokenizer: Tokenizer, token_ids: Iterable[int], **flags: bool) -> list[Definition]:
    return [
        tokenizer_json.added_token(
            i,
            {"content": tokenizer.piece(i), "special": i in tokenizer.special_ids}
            | {"normalized": False, **flags},
        )
        for i in sorted(token_ids)
    ]


def export_checkpoint(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 5 * 10**9,
    advance: Advance = ignore_progress,
) -> str:
    """Gives the name of the class in transformers. Nothing is rounded unless `dtype` is given."""
    equivalent = equivalent_of(checkpoint)
    mtp_layers = checkpoint.config.mtp_layers
    config = replace(checkpoint.config, mtp_layers=mtp_layers[: equivalent.num_mtp_layers])
    weights = {**checkpoint.weights, **checkpoint.mtp_weights}
    tensors = {
        name: _in_type(name, tensor, dtype, checkpoint.dtype)
        for name, tensor in from_canonical(weights, config, equivalent).items()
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
        "config.json": {**equivalent.saved.layers[0].values, **token_ids, "torch_dtype": type_name},
    }
    texts = {name: json.dumps(document, indent=2) for name, document in documents.items()}
    if isinstance(checkpoint.tokenizer, MissingTokenizer):
        logger.warning("The export has %s.", checkpoint.tokenizer.problem)
    else:
        texts = tokenizer_files(checkpoint.tokenizer, equivalent.family.model_type) | texts

    left_out = _left_out(checkpoint, equivalent.num_mtp_layers)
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
    return equivalent.family.architecture


def _left_out(checkpoint: Checkpoint, num_mtp_layers: int) -> list[str]:
    depth = len(checkpoint.config.mtp_layers)
    dropped = [f"depth {index + 1}" for index in range(num_mtp_layers, depth)]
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
