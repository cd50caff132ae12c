"""Each set of kernels, as a test parameter."""

import pytest
import torch

from megarun.ops.cpu.backend import CpuOps

_HAS_GPU = torch.cuda.is_available()
_NO_INTERPRETER = pytest.mark.skipif(_HAS_GPU, reason="the kernels are compiled for the GPU")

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


def make_ops(backend):
    if backend == "cpu":
        ops = CpuOps()
        ops.num_threads = 2
        return ops
    from megarun.ops.cuda.backend import CudaOps

    where, dtype = backend.split("-")
    return CudaOps(torch.device("cuda:0" if where == "cuda" else "cpu"), getattr(torch, dtype))
