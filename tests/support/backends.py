"""Each set of kernels, as a test parameter."""

import pytest
import torch

from megarun.ops.cpu.backend import CpuOps

_HAS_GPU = torch.cuda.is_available()
_NO_INTERPRETER = [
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
BATCH_SIZES = (1, 2, 7, 16, 17, 64, 65, 200, 1024)


def make_ops(backend):
    if backend == "cpu":
        ops = CpuOps()
        ops.num_threads = 2
        return ops
    from megarun.ops.cuda.backend import CudaOps

    where, dtype, *as_bytes = backend.split("-")
    ops = CudaOps(torch.device("cuda:0" if where == "cuda" else "cpu"), getattr(torch, dtype))
    if as_bytes:
        ops.has_fp8_units = False
    return ops


def size_that_takes_every_tile(ops):
    """A product's rows, outputs and inputs, to be compared with those of `BATCH_SIZES` rows."""
    return (4096, 4096, 1024) if ops.device.type == "cuda" else (300, 100, 200)
