"""What distributed checkpoints hold, whichever backend wrote them."""

import math
from typing import NamedTuple

from megarun.checkpoint.storage.files import Blob, IncompleteError
from megarun.tensors import Mosaic


class Contents(NamedTuple):
    backend: str
    tensors: dict[str, Mosaic]  # whole, whatever the layout that saved them
    objects: dict[str, Blob]  # by `key/shard_<offset>_<shape>`; each is a `torch.save`


def check_tiled(name: str, tensor: Mosaic) -> None:
    """Fail unless the chunks form a grid that covers the tensor. An optimizer's need not."""
    pieces = [(origin, piece.shape) for origin, piece in tensor.pieces if piece.numel]
    cuts = [
        sorted({(origin[dim], origin[dim] + shape[dim]) for origin, shape in pieces})
        for dim in range(len(tensor.shape))
    ]
    is_gapless = all(
        [start for start, _ in runs] + [size] == [0] + [stop for _, stop in runs]
        for runs, size in zip(cuts, tensor.shape, strict=True)
    )
    if not is_gapless or len(pieces) != math.prod(map(len, cuts)):
        raise IncompleteError(f"a chunk of {name} is missing: those saved do not cover it")
