"""Each set of kernels, as a test parameter."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from megarun.ops.cpu.backend import CpuOps
from megarun.ops.cpu.target import bfloat16_unit
from support import simulated_card

_HAS_GPU = torch.cuda.is_available()
_NO_INTERPRETER = [
    pytest.mark.slow,
    pytest.mark.skipif(_HAS_GPU, reason="the kernels are compiled for the GPU"),
    # NumPy remarks on the infinities and unwritten lanes that the kernels mask.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy"),
]

# bfloat16 products are wrong in Triton's interpreter.
INTERPRETED = [
    pytest.param(f"interpreter-{dtype}", marks=_NO_INTERPRETER) for dtype in ("float32", "float16")
]
ON_GPU = [
    pytest.param(f"cuda-{dtype}", marks=pytest.mark.gpu)
    for dtype in ("float32", "float16", "bfloat16")
]
ALL = ["cpu", *INTERPRETED, *ON_GPU]
# The interpreter's sums are NumPy's, whose order varies with the tile.
BIT_EXACT = ["cpu", *ON_GPU]
# As GPUs older than Ada take FP8.
WITHOUT_FP8_UNITS = [
    pytest.param("interpreter-float16-bytes", marks=_NO_INTERPRETER),
    pytest.param("cuda-bfloat16-bytes", marks=pytest.mark.gpu),
]
# Without the instructions for pairs, plain ones stand in.
BFLOAT16_UNITS = [
    "pairs",
    pytest.param("amx", marks=pytest.mark.skipif(bfloat16_unit() != "amx", reason="no AMX")),
]
BATCH_SIZES = (1, 2, 7, 16, 17, 64, 65, 200, 1024)
GPU_WIDTHS = (1536, 3072, 6144)
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_ops(backend):
    if backend == "cpu":
        return CpuOps(num_threads=2)
    from megarun.ops.cuda.backend import CudaOps

    where, dtype, *as_bytes = backend.split("-")
    ops = CudaOps(torch.device("cuda:0" if where == "cuda" else "cpu"), getattr(torch, dtype))
    if where == "interpreter":
        _hurry_the_interpreter()
        ops.num_attention_programs = 8  # it takes as long over an idle one
    if as_bytes:
        ops.has_fp8_units = False
    return ops


@cache
def _hurry_the_interpreter():
    """It patches all of `triton.language` anew at every call of a helper, where once is enough.

    It also repeats each integer operation for a check of overflow that only debug mode reads.
    """
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    first_call = InterpretedFunction.__call__

    def call(helper, *args, **keywords):
        if helper.fn in helper.rewritten_fn:
            return helper.rewrite()(*args, **keywords)
        return first_call(helper, *args, **keywords)

    InterpretedFunction.__call__ = call


def randn(ops, *shape, dtype=None):
    return torch.randn(shape).to(ops.device, dtype or ops.dtype)


def assert_close(ops, actual, expected):
    tolerance = _TOLERANCES[ops.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def sizes_that_take_every_tile(ops):
    """Products' rows, outputs and inputs, to be compared with those of `BATCH_SIZES` rows."""
    if ops.device.type == "cuda" and not simulated_card.IS_ON:
        return [(4096, width, 1024) for width in GPU_WIDTHS]
    return [(300, 100, 200), (300, 50, 200)]
