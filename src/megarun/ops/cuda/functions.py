"""What the kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from megarun.ops.types import Activation

# One type to Triton, whose compiler accepts no annotations but its own.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor

_SILU = tl.constexpr(Activation.SILU.value)
_GELU = tl.constexpr(Activation.GELU.value)
_GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
_QUICK_GELU = tl.constexpr(Activation.QUICK_GELU.value)
_RELU = tl.constexpr(Activation.RELU.value)
_SQUARED_RELU = tl.constexpr(Activation.SQUARED_RELU.value)
_SIGMOID = tl.constexpr(Activation.SIGMOID.value)


@triton.jit
def take_turn() -> None:
    """Every kernel must begin with this: from Hopper on, it is launched before the last has ended.

    It waits for that one's writes, then lets the next be launched, which hides the launch's delay.
    """
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def sigmoid(x: Block) -> Block:
    return 1 / (1 + tl.exp(tl.minimum(-x, 88.0)))


@triton.jit
def soft_cap(x: Block, cap: tl.constexpr) -> Block:
    return cap * (2 * sigmoid(x * (2 / cap)) - 1)


@triton.jit
def activate(x: Block, activation: tl.constexpr) -> Block:
    if activation == _SILU:
        x = x * sigmoid(x)
    elif activation == _GELU:
        x = 0.5 * x * (1 + tl.math.erf(x * 0.7071067811865476))
    elif activation == _GELU_TANH:
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation == _QUICK_GELU:
        x = x * sigmoid(1.702 * x)
    elif activation == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif activation == _SQUARED_RELU:
        x = tl.where(x < 0, 0.0, x * x)
    elif activation == _SIGMOID:
        x = sigmoid(x)
    return x
