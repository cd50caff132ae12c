"""Apertus's activation, whose constants are learned."""

import triton
import triton.language as tl
from torch import Tensor

from megarun.ops.cuda.elementwise import WIDTH, Pointer, softplus, take_turn
from megarun.ops.cuda.launcher import CudaLauncher


@triton.jit
def xielu(values: Pointer, constants: Pointer, size: tl.constexpr) -> None:
    """Program (row, run of columns)."""
    take_turn()
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    at = values + tl.program_id(0).to(tl.int64) * size + columns
    x, beta = tl.load(at, columns < size, 0.0).to(tl.float32), tl.load(constants + 2)
    above = softplus(tl.load(constants)) * x * x
    below = tl.exp(tl.minimum(x, tl.load(constants + 3))) - 1 - x
    below *= beta + softplus(tl.load(constants + 1))
    tl.store(at, tl.where(x > 0, above, below) + beta * x, columns < size)


def launch_xielu(ops: CudaLauncher, x: Tensor, constants: Tensor) -> None:
    ops.launch(xielu, (len(x), triton.cdiv(x.shape[1], WIDTH.value)), x, constants, x.shape[1])
