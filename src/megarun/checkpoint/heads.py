"""Finds the head of a classifier or a critic among a save's tensors."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.types import Checkpoint, check_shape
from megarun.errors import CheckpointError
from megarun.model.config import ModelConfig
from megarun.model.head import HEAD_BIAS, HEAD_WEIGHT, Head
from megarun.tensors import LazyTensor, in_memory

Found = tuple[Head | None, dict[str, LazyTensor]]  # with its weights, by canonical name

# Their token classifiers call the head `classifier`, and the others' `score`.
_WITH_CLASSIFIER = ("GPT2", "GPTNeoX", "GPTBigCode", "Falcon")
_SAVED_NAME = re.compile(r"((module|_orig_mod)\.)*(score|classifier|output_layer)\.(weight|bias)")


def canonical_head_name(saved_name: str) -> str | None:
    """For a model that is known to have a head: otherwise `output_layer` gives its logits."""
    match = _SAVED_NAME.fullmatch(saved_name)
    return match and f"head.{match[4]}"


def take_huggingface_head(
    tensors: dict[str, LazyTensor], settings: SavedSettings, config: ModelConfig
) -> Found:
    """Removes it from `tensors`. Only the class's name says how transformers uses it."""
    classes = settings.peek("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if not name.endswith(("ForSequenceClassification", "ForTokenClassification")):
        is_bare = name.endswith("Model") and not name.endswith("HeadModel")
        has_logits = config.tied_output or "lm_head.weight" in tensors
        return Head("backbone") if is_bare and not has_logits else None, {}
    weights = _take(tensors, config)
    count, names = weights[HEAD_WEIGHT].shape[0], settings.peek("id2label")
    names = {str(key): label for key, label in names.items()} if isinstance(names, Mapping) else {}
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    problem_type = settings.get(str, "problem_type")
    if name.endswith("ForTokenClassification"):
        return Head("token classifier", labels, None, problem_type), weights
    pad_id = settings.get(int, "pad_token_id")
    return Head("sequence classifier", labels, pad_id, problem_type), weights


def take_megatron_head(tensors: dict[str, LazyTensor], config: ModelConfig, tp: int) -> Found:
    """Removes it from `tensors`. A critic of slime or verl has an `output_layer` of one row."""
    output = tensors.get("output_layer.weight")
    if output is None or output.shape[:1] not in ((1,), (tp,)) or config.vocab_size <= tp:
        return None, {}
    # Each rank's file has a whole copy, and those have been joined as if they were shards.
    for name in filter(canonical_head_name, list(tensors)):
        copies = tensors[name].read()
        if not (copies == copies[:1]).all():
            raise CheckpointError(f"the ranks of this critic disagree on {name}, or it holds NaN")
        tensors[name] = tensors[name].narrow(0, 0, 1)
    return Head("critic", ("LABEL_0",)), _take(tensors, config)


def head_for_transformers(
    checkpoint: Checkpoint, architecture: str
) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """What a head changes in the config.json of a causal `architecture`, and its tensors."""
    if (head := checkpoint.head) is None:
        return {}, {}
    family = architecture.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    values: dict[str, Any] = {"tie_word_embeddings": False, "architectures": [f"{family}Model"]}
    if not head.labels:
        return values, {}
    values |= {"id2label": dict(enumerate(head.labels)), "problem_type": head.problem_type}
    weights, module = checkpoint.head_weights, "score"
    if head.kind == "sequence classifier":
        values["architectures"] = [f"{family}ForSequenceClassification"]
        values["pad_token_id"] = head.pad_id  # which decides the token that is read
    else:
        values["architectures"] = [f"{family}ForTokenClassification"]
        zeros = torch.zeros(len(head.labels), dtype=weights[HEAD_WEIGHT].dtype)
        weights.setdefault(HEAD_BIAS, in_memory(zeros))
        module = "classifier" if family in _WITH_CLASSIFIER else "score"
    return values, {name.replace("head", module): tensor for name, tensor in weights.items()}


def _take(tensors: dict[str, LazyTensor], config: ModelConfig) -> dict[str, LazyTensor]:
    names = {canonical: name for name in tensors if (canonical := canonical_head_name(name))}
    weights = {canonical: tensors.pop(name) for canonical, name in names.items()}
    if HEAD_WEIGHT not in weights or not weights[HEAD_WEIGHT].shape:
        raise CheckpointError("the model is a classifier, but its score.weight is missing")
    count = weights[HEAD_WEIGHT].shape[0]
    shapes = {HEAD_WEIGHT: (max(count, 1), config.hidden_size), HEAD_BIAS: (count,)}
    for canonical, weight in weights.items():
        check_head_tensor(names[canonical], weight, shapes[canonical])
    return weights


def check_head_tensor(saved_name: str, tensor: LazyTensor, shape: tuple[int, ...]) -> None:
    check_shape(saved_name, tensor, *shape)
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
        raise CheckpointError(f"{saved_name} is {tensor.dtype}; a head must be in 16 or 32 bits")
