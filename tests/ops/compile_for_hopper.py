"""Compiles every kernel that real models launch for sm_90, which needs no GPU. Prints their names.

A script of its own, because a process that has loaded Triton's interpreter cannot compile.
"""

import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from megarun.ops.cuda.backend import CudaOps
from megarun.ops.types import (
    Activation,
    AttentionSpec,
    Epilogue,
    Filters,
    LayerCache,
    Matrices,
    Norm,
    Paging,
    Recipe,
    Routing,
    Scaling,
)

SHARED_MEMORY_BYTES = 227 * 1024
E4M3 = torch.float8_e4m3fn


class CompilingOps(CudaOps):
    def launch(self, kernel, grid, *args, **options):
        values = dict(zip(kernel.arg_names, args, strict=False))
        values |= {name: options.pop(name) for name in kernel.arg_names if name in options}
        constants = {
            p.name: values[p.name]
            for p in kernel.params
            if p.is_constexpr or values[p.name] is None
        }
        types = {n: "constexpr" if n in constants else mangle_type(v) for n, v in values.items()}
        signature = {name: types[name] for name in kernel.arg_names}
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, kind in enumerate(signature.values())
            if kind.startswith("*")
        }
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, aligned),
            target=GPUTarget("cuda", 90, 32),
            options=options | {"enable_fp_fusion": False},
        )
        assert compiled.metadata.shared <= SHARED_MEMORY_BYTES, (compiled.name, constants)
        assert "tf32" not in compiled.asm["ptx"], compiled.name
        if compiled.name == "linear":
            check_product(compiled, values)
        print(compiled.name)


def check_product(compiled, values):
    """What the same bits in every tile rest on, and that loads overlap the arithmetic."""
    ptx, ttir = compiled.asm["ptx"], compiled.asm["ttir"]
    if values["weight"].dtype == E4M3:
        assert re.search(r"wgmma\S+e4m3\.e4m3", ptx) and "mma.sync" not in ptx
    if "scf.for" in ttir:
        assert "cp.async" in ptx
    else:
        start = re.search(r"tt\.dot %\w+, %\w+, (%\w+)", ttir)[1]
        assert f"{start} = arith.constant dense<0.0" in ttir, "the sum starts from the bias"


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_products(ops):
    gated = Epilogue(Activation.SILU, gated=True)
    for rows, width in [
        (1, 2048),
        (1, 28672),
        (64, 28672),
        (128, 4096),
        (1024, 4096),
        (4096, 28672),
    ]:
        matrices = Matrices(empty(1, width, 4096, dtype=ops.dtype), None, width, gated)
        ops.linear(empty(rows, 4096, dtype=ops.dtype), matrices)
    ragged = Epilogue(Activation.GELU, softcap=30.0, in_float32=True)
    experts = Matrices(empty(60, 1401, 200, dtype=ops.dtype), empty(60, 1401), 1401, ragged)
    ops.linear(empty(8, 200, dtype=ops.dtype), experts, empty(61, dtype=torch.int32))
    shallow = Matrices(empty(1, 64, 32, dtype=ops.dtype), empty(1, 64), 64, Epilogue())
    ops.linear(empty(1, 32, dtype=ops.dtype), shallow)


def launch_fp8_products(ops):
    def multiply(recipe, rows, width, groups=1):
        factors = empty(groups, width, 128 if recipe == Recipe.MXFP8 else 1)
        scaling = Scaling(recipe, factors, empty(groups))
        weight, gated = empty(groups, width, 4096, dtype=E4M3), Epilogue(Activation.SILU, True)
        bounds = empty(groups + 1, dtype=torch.int32) if groups > 1 else None
        matrices = Matrices(weight, None, width, gated, scaling=scaling)
        ops.linear(empty(rows, 4096, dtype=ops.dtype), matrices, bounds)

    multiply(Recipe.ROWWISE, 1, 4096)
    if ops.dtype != torch.bfloat16:
        return
    for rows, width in [(1, 28672), (128, 4096), (1024, 4096), (4096, 28672)]:
        multiply(Recipe.ROWWISE, rows, width)
    for recipe in Recipe:
        multiply(recipe, 8, 1536, groups=128)
    ops.has_fp8_units = False
    multiply(Recipe.ROWWISE, 1, 4096)


def launch_attention(ops):
    llama = AttentionSpec(32, 8, 128, 128, 0.1)
    gemma = AttentionSpec(14, 2, 256, 256, 0.1, softcap=50.0, window=4096)
    deepseek = AttentionSpec(128, 1, 576, 512, 0.1, latent=True)
    indices = empty(4, 4, dtype=torch.int32)
    for spec in (llama, replace(llama, key_size=80, value_size=80), gemma, deepseek):
        stores = [empty(4, *shape, dtype=ops.dtype) for shape in ops.cache_shapes(spec)]
        qkv = empty(1, (spec.num_heads + 2 * spec.num_groups) * spec.key_size, dtype=ops.dtype)
        ops.attend(
            qkv, empty(1, 64), LayerCache(stores[0], stores[-1]), Paging(*[indices] * 4), spec
        )


def launch_the_rest(ops):
    x, logits, indices = (
        empty(4, 5120, dtype=ops.dtype),
        empty(4, 128256),
        empty(4, 8, dtype=torch.int32),
    )
    ops.norm(empty(4, 5120), Norm(empty(5120), empty(5120), 1e-5, True), x)
    ops.norm_heads(x, Norm(empty(36, 128), None, 1e-6, False))
    ops.route(empty(4, 60), None, Routing(4))
    ops.route(empty(4, 256), empty(256), Routing(8, True, True, 2.5, 8, 4, 2))
    ops.combine(x, indices, empty(4, 8))
    ops.log_sum_exp(logits)
    ops.filter_logits(logits, Filters(empty(4), indices, empty(4), empty(4)))
    ops.add_noise(logits, indices)


if __name__ == "__main__":
    for launch_some in (launch_products, launch_fp8_products, launch_attention, launch_the_rest):
        launch_some(CompilingOps(torch.device("meta"), getattr(torch, sys.argv[1])))
