"""A recurrent layer's projections and convolutions, which are saved in parts or rank by rank."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate

from megarun.errors import CheckpointError
from megarun.tensors import LazyTensor, Mosaic, concat

FUSED = re.compile(r"(.*\.(mixer|self_attention))\.(in_proj|conv1d)\.(?:weight|bias)")
_PARTS = {
    ("mixer", "in_proj"): ("z", "x", "B", "C", "dt"),
    ("mixer", "conv1d"): ("x", "B", "C"),
    ("self_attention", "in_proj"): ("query", "key", "value", "z", "beta", "alpha"),
    ("self_attention", "conv1d"): ("query", "key", "value"),
}


def join_named_parts(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Distributed checkpoints have a key for each part."""
    joined = dict(tensors)
    for name, tensor in tensors.items():
        if FUSED.fullmatch(name) and isinstance(tensor, Mosaic) and len(tensor.pieces) > 1:
            raise CheckpointError(f"{name} is not supported: its ranks' parts are not told apart")
    for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors):
        if (fused := FUSED.fullmatch(name)) and name not in tensors:
            names = [f"{name}.{part}" for part in _PARTS[fused[2], fused[3]]]
            shapes = [tensors[each].shape if each in tensors else () for each in names]
            if all(shape and shape[1:] == shapes[0][1:] for shape in shapes):
                joined[name] = concat([joined.pop(each) for each in names])
    return joined


def join_ranks(name: str, shards: Mapping[str, Sequence[LazyTensor]]) -> LazyTensor:
    """Each rank holds its own share of every part. The layer's other tensors give their sizes."""
    fused = FUSED.fullmatch(name)
    assert fused

    def size(other: str, dim: int) -> int:
        parts = shards.get(f"{fused[1]}.{other}")
        return parts[0].shape[dim] if parts and parts[0].shape else 0

    values, heads = size("out_proj.weight", -1), size("A_log", 0)
    keys = (size("conv1d.weight", 0) - values) // 2
    sizes = dict.fromkeys(("z", "x", "value"), values) | dict.fromkeys(
        ("dt", "beta", "alpha"), heads
    )
    lengths = [sizes.get(part, keys) for part in _PARTS[fused[2], fused[3]]]
    if min(lengths) < 1 or sum(lengths) != shards[name][0].shape[0]:
        raise CheckpointError(f"{name} does not fit the other tensors of its layer")
    runs = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return concat(
        [part.narrow(0, start, length) for start, length in runs for part in shards[name]]
    )
