"""LayerNorm and RMSNorm."""

import numpy as np
from numpy import float32 as f32

from megarun.ops.cpu.jit import Array, address, advance, kernel, share_of
from megarun.ops.cpu.simd import sum_of


@kernel
def norm(
    out: Array,  # shaped as `x`, and may be `x`
    x: Array,  # [tokens, at least heads * size]
    add: Array,  # shaped as `x`, or empty
    weight: Array,  # [heads * size]
    bias: Array,  # shaped as `weight`, or empty
    room: Array,  # [parts, size]
    epsilon: float,
    centered: bool,
    part: int,
    num_parts: int,
) -> None:
    size = room.shape[1]
    scratch = advance(address(room), part * size)
    for token in share_of(len(x), part, num_parts):
        for start in range(0, len(weight), size):
            at = token * x.shape[1] + start
            source, target = advance(address(x), at), advance(address(out), at)
            if add.size:
                addend = advance(address(add), at)
                for i in range(size):
                    source[i] += addend[i]
            mean = sum_of(source, size) / f32(size) if centered else f32(0)
            for i in range(size):
                scratch[i] = (source[i] - mean) * (source[i] - mean)
            scale = f32(1) / np.sqrt(sum_of(scratch, size) / f32(size) + f32(epsilon))
            weights = advance(address(weight), start)
            for i in range(size):
                scratch[i] = (source[i] - mean) * scale * weights[i]
            if bias.size:
                biases = advance(address(bias), start)
                for i in range(size):
                    scratch[i] += biases[i]
            for i in range(size):
                target[i] = scratch[i]
