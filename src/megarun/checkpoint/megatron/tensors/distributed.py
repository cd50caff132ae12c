"""From the tensors of a distributed checkpoint to a `SavedModel`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from megarun.checkpoint.canonical import join_gated
from megarun.checkpoint.megatron.tensors.recurrent_parts import join_named_parts
from megarun.checkpoint.megatron.tensors.saved_model import (
    EXTRA_STATE,
    SavedModel,
    is_training_only,
    join_glu_halves,
    to_core_name,
    unwrapped,
)
from megarun.checkpoint.storage.stored import Contents, check_tiled
from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor, Mosaic

# Where a name lacks a number, the tensor's next dim counts layers or experts.
_STACKS = (
    (re.compile(r"^decoder\.layers\.(?=\D)"), "decoder.layers.{}."),
    (re.compile(r"\.mlp\.experts\.experts\."), ".mlp.experts.{}."),
)
_MAX_STACK = 1 << 14


def from_sharded(contents: Contents) -> SavedModel:
    relevant: dict[str, Mosaic] = {}
    ignored = list(dict.fromkeys(key.partition("/")[0] for key in contents.objects))
    for name, tensor in contents.tensors.items():
        if is_training_only(unwrapped(name)) or not tensor.numel:
            ignored.append(name)
        else:
            check_tiled(name, tensor)
            if relevant.setdefault(to_core_name(unwrapped(name)), tensor) is not tensor:
                raise CheckpointError(f"{name} is saved under two names")

    tensors: dict[str, LazyTensor] = {}
    for name, tensor in relevant.items():
        num_ranks = _count_interleaved_ranks(name, relevant)
        for part_name, part in _unstack(name, tensor):
            if part_name in tensors:
                raise CheckpointError(f"{part_name} is saved twice")
            tensors[part_name] = join_gated(part.chunks(num_ranks)) if num_ranks > 1 else part
    tensors = join_named_parts(join_glu_halves(tensors))
    return SavedModel(tensors, ignored, extra_states=_extra_states(contents))


def _unstack(name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    for pattern, numbered in _STACKS:
        if pattern.search(name) and len(tensor.shape) > 1 and tensor.shape[0] <= _MAX_STACK:
            for index, part in enumerate(tensor.unbind()):
                yield from _unstack(pattern.sub(numbered.format(index), name, count=1), part)
            return
    yield name, tensor


def _count_interleaved_ranks(name: str, tensors: Mapping[str, Mosaic]) -> int:
    """Before 0.8, a gated bias kept each rank's [gate; up] together, unlike its weight.

    That shows in its chunks, which are twice as long as the weight's.
    """
    weight = tensors.get(name.removesuffix("bias") + "weight")
    bias = tensors[name]
    is_pair = name.endswith("linear_fc1.bias") and weight and weight.shape[:-1] == bias.shape != ()
    if not weight or not is_pair:
        return 1
    length = bias.pieces[0][1].shape[-1]
    is_interleaved = length == 2 * weight.pieces[0][1].shape[-2] and bias.shape[-1] % length == 0
    return bias.shape[-1] // length if is_interleaved else 1


def _extra_states(contents: Contents) -> dict[str, list[object]]:
    states: dict[str, list[object]] = defaultdict(list)
    for key, blob in contents.objects.items():
        module, found, shard = unwrapped(key).partition(f"{EXTRA_STATE}/shard_")
        if found:
            indices = map(int, re.findall(r"[0-9]{1,9}", shard))
            for pattern, numbered in _STACKS:
                if pattern.search(module):
                    module = pattern.sub(numbered.format(next(indices, 0)), module)
            states[module].append(blob)
    return states
