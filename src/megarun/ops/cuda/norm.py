"""RMSNorm and LayerNorm, fused with the residual addition."""

import triton
import triton.language as tl

from megarun.ops.cuda.functions import Pointer, take_turn


@triton.jit
def norm(
    out: Pointer,
    x: Pointer,  # [tokens, stride]; program (token, head) takes `size` of a row
    add: Pointer,  # or None
    weight: Pointer,  # [heads, size]
    bias: Pointer,  # or None
    stride: tl.constexpr,
    size: tl.constexpr,
    epsilon: tl.constexpr,
    centered: tl.constexpr,
) -> None:
    take_turn()
    lanes = tl.arange(0, triton.next_power_of_2(size))
    inside, columns = lanes < size, tl.program_id(1) * size + lanes
    at = tl.program_id(0).to(tl.int64) * stride + columns
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if add is not None:
        values += tl.load(add + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(x + at, values, mask=inside)
    if centered:
        values = tl.where(inside, values - tl.sum(values) / size, 0.0)
    values *= 1 / tl.sqrt_rn(tl.sum(values * values) / size + epsilon)
    values *= tl.load(weight + columns, mask=inside, other=0.0)
    if bias is not None:
        values += tl.load(bias + columns, mask=inside, other=0.0)
    tl.store(out + at, values, mask=inside)
