"""One rank's state dict, flattened and under core names, but still its own shard of the model."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from megarun.checkpoint.megatron.tensors.saved_model import (
    EXTRA_STATE,
    SavedModel,
    is_training_only,
    join_glu_halves,
    to_core_name,
    unwrapped,
)
from megarun.checkpoint.storage.stored import Stored
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor

_MAX_DEPTH = 6
_EXTRA_STATE = re.compile(rf"(.*){re.escape(EXTRA_STATE)}")


def model_chunks(file: Mapping[str, Any]) -> list[object]:
    """`model`, or under a virtual pipeline `model0`, `model1` and so on."""
    if "model" in file:
        return [file["model"]]
    names = itertools.takewhile(file.__contains__, map("model{}".format, itertools.count()))
    return [file[name] for name in names]


def read_rank_state(state: object) -> SavedModel:
    if not isinstance(state, Mapping):
        raise CheckpointError("a rank's model is not a dictionary of tensors")
    tensors: dict[str, LazyTensor] = {}
    ignored, extra_states = [], {}
    saved = {unwrapped(name): value for name, value in _flatten(state) if value is not None}
    for saved_name, value in saved.items():
        name = to_core_name(saved_name)
        if is_training_only(name) or (isinstance(value, LazyTensor) and not value.numel):
            ignored.append(saved_name)
            if extra := _EXTRA_STATE.fullmatch(name):
                extra_states[extra[1]] = [value]
        elif not isinstance(value, LazyTensor):
            raise CheckpointError(
                f"{saved_name} is not a plain tensor, but {value!r:.100}: "
                "quantised parameters, as from fp8_param_gather, are not supported"
            )
        elif tensors.setdefault(name, value) is not value:
            raise CheckpointError(f"{saved_name} is saved under two names")

    precore_layers = None
    if any(name.startswith("language_model.") for name in saved):
        has_te_names = any(".layernorm_mlp." in name for name in saved)
        precore_layers = "transformer_engine" if has_te_names else "megatron"
    return SavedModel(join_glu_halves(tensors), ignored, {}, extra_states, precore_layers)


def ungroup_experts(tensors: Mapping[str, LazyTensor], count: int) -> dict[str, LazyTensor]:
    """Old grouped experts are [count, inputs, outputs] in memory, whatever shape was saved."""
    result = {}
    for name, tensor in tensors.items():
        grouped = re.fullmatch(r"(.*\.mlp\.experts\.)weight([12])", name)
        if not grouped:
            result[name] = tensor
            continue
        is_first = grouped[2] == "1"
        if not isinstance(tensor, Stored) or len(tensor.shape) != 2:
            raise CheckpointError(f"{name} is not a matrix")
        hidden, total = tensor.shape if is_first else tensor.shape[::-1]
        if count < 1 or total % count:
            raise CheckpointError(f"{name} of shape {list(tensor.shape)} is not {count} experts")
        shape = (hidden, total // count) if is_first else (total // count, hidden)
        for index, expert in enumerate(tensor.view(count, *shape).unbind()):
            result[f"{grouped[1]}{index}.linear_fc{grouped[2]}.weight"] = expert.transposed()
    return result


def _flatten(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and prefix.count(".") < _MAX_DEPTH:
            if not is_training_only(name):
                yield from _flatten(value, f"{name}.")
        else:
            yield name, value
